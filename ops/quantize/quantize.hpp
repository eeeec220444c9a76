// What the fp8 kernels of both back ends share, and what the CPU's norms use of them.
#pragma once

#include <optional>

#include "expression/expression.hpp"
#include "ops/quantize/declared.hpp"
#include "tile/fp8_scale.cuh"

namespace opkiln::quantize {

/// How a call is cut into blocks. A band is the rows of a matrix that share one row of scales.
/// Blocks of one column are seen transposed, so that a block always runs along rows.
struct Blocks {
  explicit Blocks(const Problem& problem);

  CallView call;
  Tensor x;
  Tensor codes;
  Tensor scales;
  /// The scales that the call gives, spread to the shape of `scales`.
  std::optional<Tensor> given;
  /// For gated_activation_fp8: the expression that combines the two halves of a row of x.
  const expression::Expression* gate = nullptr;
  std::int64_t width = 0;  ///< Of a row of codes.
  std::int64_t matrix_rows = 1;
  std::int64_t matrix_bands = 1;
  std::int64_t rows = 1;     ///< Of a block.
  std::int64_t columns = 0;  ///< Of a block.
};

/// The CPU's two steps, amax and encoding, over contiguous values of a floating dtype.
float finite_peak(const void* values, DType dtype, std::int64_t count);
void encode(const void* values, DType dtype, std::int64_t count, float scale, std::uint8_t* codes,
            std::int64_t code_stride);

}  // namespace opkiln::quantize

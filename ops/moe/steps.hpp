// A grouped_matmul or moe call as its steps, which the reference and every kernel use.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "ops/matmul/product.hpp"
#include "ops/moe/cuda/parameters.cuh"
#include "ops/moe/declared.hpp"

namespace opkiln::moe {

using matmul::Matrix;

/// What follows from the settings of a moe call. It is the problem's `details`.
struct Epilogues {
  matmul::Epilogue gate_up;
  matmul::Epilogue down;
  matmul::Epilogue activation;  ///< That of gate_up, less its gain and bias.
};

/// The tensors of one of moe's two products.
struct Layer {
  matmul::Weight weight;
  TensorArgument gain;
  TensorArgument bias;

  static std::array<Layer, 2> both_of(const CallView& call);
};

/// Rows offsets[g]:offsets[g + 1] of a, times b[g]. The groups are the batch, and only b varies
/// along it.
struct GroupedProduct : matmul::Product {
  using Product::Product;

  [[nodiscard]] std::int64_t groups() const { return batch[0]; }

  Matrix offsets;
  /// The epilogue in steps, for kernels that round between them: sums * gain + bias, where each
  /// is [groups, rows of b], and then `activation`.
  std::optional<Matrix> gain;
  std::optional<Matrix> bias;
  const matmul::Epilogue* activation = &epilogue;
  bool gathers = false;  ///< a has a row for each token, and each pick reads its token's row.
};

/// What moe has around its products: a sort of the picks by expert, and a weighted sum.
struct Routing {
  std::int64_t tokens;
  std::int64_t top_k;
  std::int64_t first_expert;
  matmul::Input x;
  Matrix ids;
  Matrix weights;
  Matrix y;
  Matrix rows;  ///< `rows` and `sources` are as in SortParameters.
  Matrix sources;
};

/// The products of a call, and their workspace layout. Building one allocates nothing.
struct Steps {
  /// With `may_quantize`, products with float8 weights take their inputs in float8 too, from one
  /// buffer that they use in turn.
  explicit Steps(const Problem& problem, bool may_quantize = false);

  /// Of a group, for estimates.
  [[nodiscard]] double mean_rows() const;
  /// Unsorted, an expert's weights are read again for each later token that picks it. This is the
  /// factor by which that is likely to lengthen the call.
  [[nodiscard]] double rereading() const;

  /// A contiguous matrix at the end of the workspace.
  Matrix allocate(DType dtype, std::int64_t rows, std::int64_t columns);

  /// grouped_matmul's one product; or moe's gated product, then its down product.
  InlineVector<GroupedProduct, 2> products;
  std::optional<Routing> routing;
  bool quantizes = false;
  std::int64_t workspace_bytes = 0;
};

}  // namespace opkiln::moe

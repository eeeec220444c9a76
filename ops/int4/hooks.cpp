// What int4.op cannot say in text.
#include <algorithm>
#include <bit>
#include <cmath>

#include "ops/int4/declared.hpp"
#include "ops/matmul/product.hpp"
#include "tile/product/int4_layout.cuh"

namespace opkiln::int4 {

using namespace tile::gemm::int4;  // NOLINT(google-build-using-namespace)

/// Writes the same bytes as the formula, without its indirect call for each element.
void pack_on_cpu(const Arguments& p, std::int64_t begin, std::int64_t end) {
  for (std::int64_t task = begin; task < end; ++task) {
    const std::int64_t slab = task / p.bricks;
    const std::int64_t first = task % p.bricks * brick_columns;
    const auto to = p.packed.row(slab, task % p.bricks).pointer<tile::u8>();
    for (int row = 0; row < slab_rows / 2; ++row) {
      const auto codes_of = [&](std::int64_t weight_row) {
        const auto codes = p.codes.row((slab * slab_rows) + weight_row);
        return [from = codes.pointer<const tile::u8>(), size = codes.size](std::int64_t k) {
          return k < size ? *from.at(k) & 15 : 0;
        };
      };
      const auto low = codes_of(row);
      const auto high = codes_of(row + 8);
#pragma GCC unroll 64
      for (int i = 0; i < brick_columns; ++i) {
        *to.at(byte_of(row, i)) = static_cast<tile::u8>(low(first + i) | (high(first + i) << 4));
      }
    }
  }
}

void refine_product(Inference& inference) {
  const CallView call(inference);
  const auto format = call.zeros ? matmul::Format::int4 : matmul::Format::fp4;
  matmul::check_packed(inference.call, {format, call.b, call.b_scale, call.zeros},
                       {call.features, call.k}, call.gain);
  matmul::refine_linear_of(inference, format, call.zeros.slot, call.gain);
}

/// A kernel may round the weight to the dtype of x. A gate's error grows with the value.
Tolerance tolerance(const Problem& problem) {
  const CallView call(problem);
  const auto bits = [](DType dtype) {
    if (dtype == DType::float32) return 14;
    return dtype == DType::float16 ? 10 : 7;
  };
  return {std::ldexp(call.gated ? 8 : 2, std::max(bits(call.y->dtype) - bits(call.a->dtype), 0))};
}

/// Gives an example its codes' shape, and resizes its scales and zeros if they no longer fit k.
void complete_weight(const Workload& /*workload*/, Call& example) {
  const CallView call(example);
  const Tensor scales = *call.b_scale;
  const std::int64_t k = call.a->size(-1);
  example.set("codes", Tensor::fake(matmul::packed_shape({scales.size(0), k}), DType::uint8));
  if (scales.size(1) > 0 && k % (16 * scales.size(1)) == 0) return;
  const std::int64_t group = std::int64_t{1} << std::countr_zero(static_cast<unsigned>(k | 128));
  const Tensor fitting = Tensor::fake({scales.size(0), k / group}, scales.dtype);
  example.set("scales", fitting);
  if (call.zeros) example.set("zeros", Tensor::fake(fitting.shape, call.zeros->dtype));
}

}  // namespace opkiln::int4

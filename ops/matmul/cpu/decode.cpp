// Turns inputs of every format into float32, for the CPU kernels.
#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <limits>

#include "cpu/simd_targets.hpp"
#include "ops/matmul/cpu/tile.hpp"
#include "tile/product/int4_layout.cuh"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/matmul/cpu/decode.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::matmul::HWY_NAMESPACE {
namespace {

using namespace cpu::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)
using namespace int4;                // NOLINT(google-build-using-namespace)

void decode_codes(const Input& input, const std::uint8_t* bricks, int slab_row, std::int64_t depth,
                  float* to) {
  const Bricks<const std::uint8_t> codes{bricks, 0, input.column_stride, input.byte_stride};
  std::array<float, 16> values{};
  for (int code = 0; code < 16; ++code) {
    values[code] = input.format == Format::fp4 ? e2m1_value(code) : static_cast<float>(code);
  }
  for (std::int64_t k = 0; k < depth; ++k) to[k] = values[codes.code(slab_row, k)];
}

}  // namespace

void decode_rows(const Product& product, const Bindings& bindings, const Input& input,
                 const Place& place, float* to, std::int64_t stride) {
  const std::int64_t first = place.column / input.block_k;
  const std::int64_t groups = ((place.column + place.columns - 1) / input.block_k) + 1 - first;
  std::array<float, max_decoded_depth + lanes> scales;
  std::array<float, max_decoded_depth + lanes> zeros{};
  for (std::int64_t row = place.row; row < place.row + place.rows; ++row, to += stride) {
    const auto at = [&](const Matrix& matrix, std::int64_t its_row, std::int64_t column) {
      return reinterpret_cast<const std::uint8_t*>(
          product.at(bindings, matrix, place.batch, its_row, column));
    };
    if (is_packed(input.format)) {
      decode_codes(input, at(input, row / slab_rows, place.column / brick_columns),
                   static_cast<int>(row % slab_rows), place.columns, to);
    } else {
      read_row(input, at(input, row, place.column), place.columns, to);
    }
    if (input.format == Format::dense) continue;
    read_row(input.scales, at(input.scales, row / input.block_rows, first), groups, scales.data());
    if (input.format == Format::int4)
      read_row(input.zeros, at(input.zeros, row, first), groups, zeros.data());
    for (std::int64_t group = 0, k = 0; group < groups; ++group) {
      const std::int64_t end =
          std::min(place.columns, ((first + group + 1) * input.block_k) - place.column);
      for (; k < end; ++k) to[k] = (to[k] - zeros[group]) * scales[group];
    }
  }
}

}  // namespace opkiln::matmul::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::matmul {

HWY_EXPORT(decode_rows);

void decode(const Product& product, const Bindings& bindings, const Input& input,
            const Place& place, float* to, std::int64_t stride) {
  HWY_DYNAMIC_DISPATCH(decode_rows)(product, bindings, input, place, to, stride);
}

}  // namespace opkiln::matmul
#endif

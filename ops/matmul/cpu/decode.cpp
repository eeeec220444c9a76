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

/// Decodes a vector of fp8 codes without forming subnormal floats, which are slow on some CPUs.
HWY_INLINE Floats decode_fp8(const std::uint8_t* codes) {
  const hn::DFromV<Words> words;
  const Words bits =
      hn::PromoteTo(words, hn::LoadU(hn::Rebind<std::uint8_t, decltype(f32)>(), codes));
  const Words size = hn::And(bits, hn::Set(words, 0x7FU));
  const Floats ordinal = hn::ConvertTo(f32, hn::BitCast(i32, size));
  const Floats normal =
      hn::BitCast(f32, hn::Add(hn::ShiftLeft<20>(size), hn::Set(words, (127U - 7U) << 23U)));
  Floats value = hn::IfThenElse(hn::Lt(ordinal, hn::Set(f32, 8)),
                                hn::Mul(ordinal, hn::Set(f32, 0x1p-9F)), normal);
  value = hn::IfThenElse(hn::Eq(ordinal, hn::Set(f32, 0x7F)),
                         hn::Set(f32, std::numeric_limits<float>::quiet_NaN()), value);
  return hn::Or(value, hn::BitCast(f32, hn::ShiftLeft<24>(hn::Xor(bits, size))));
}

/// Decodes and scales `depth` codes of a row, starting at a boundary of the 128-wide scale blocks.
void decode_fp8_row(const Input& input, const std::uint8_t* row, const float* row_scales,
                    std::int64_t depth, float* to) {
  // Local copies cannot alias the stores, so they stay in registers.
  const std::int64_t code_stride = input.column_stride;
  const std::int64_t scale_stride = input.scales.column_stride;
  const std::int64_t ahead = 4 * input.row_stride;
  const int k_shift = std::countr_zero(static_cast<unsigned>(input.block_k));
  for (std::int64_t first = 0; first < depth; first += scale_block) {
    const std::int64_t count = std::min<std::int64_t>(scale_block, depth - first);
    const std::uint8_t* codes = row + (first * code_stride);
    std::uint8_t gathered[scale_block];
    if (count < scale_block || code_stride != 1) {
      std::ranges::fill(gathered, 0);
      copy_strided(codes, code_stride, gathered, 1, count);
      codes = gathered;
    } else {
      prefetch_far(codes + ahead);
      prefetch_far(codes + ahead + per_cache_line<std::uint8_t>);
    }
    const float* scales = row_scales + ((first >> k_shift) * scale_stride);
    const Floats scale = hn::Set(f32, *scales);
    for (std::int64_t i = 0; i < count; i += lanes) {
      const Floats factor =
          k_shift > 0 ? scale
                      : load(scales + (i * scale_stride), std::min(lanes, count - i), scale_stride);
      store(hn::Mul(decode_fp8(codes + i), factor), to + first + i);
    }
  }
}

/// A line is the 64 bytes of a brick that hold two of its rows. A step decodes 16 of its columns.
constexpr int step_columns = 16;

/// Decodes the 64 weights in the low or high nibbles of a line. Each 32 share a scale and a zero.
HWY_INLINE void decode_int4_line(const std::uint8_t* line, int shift, const float* scales,
                                 const float* zeros, float* to) {
#if HWY_TARGET == HWY_SCALAR
  for (int column = 0; column < brick_columns; ++column) {
    const auto code = static_cast<float>((line[byte_of(0, column)] >> shift) & 15);
    to[column] = (code - zeros[column / 32]) * scales[column / 32];
  }
#else
  // Each step's four words are brought together, where one shuffle of bytes can reach them.
  HWY_ALIGN static constexpr std::uint32_t order[step_columns] = {0, 2, 4, 6, 8, 10, 12, 14,
                                                                  1, 3, 5, 7, 9, 11, 13, 15};
  constexpr hn::Full128<std::uint32_t> quad;
  hn::Vec<decltype(quad)> steps[4];
  hn::LoadInterleaved4(quad, reinterpret_cast<const std::uint32_t*>(line), steps[0], steps[1],
                       steps[2], steps[3]);
#pragma GCC unroll 4
  for (int step = 0; step < 4; ++step) {
    HWY_ALIGN std::uint32_t words[4];
    hn::Store(hn::ShiftRightSame(steps[step], shift), quad, words);
    const Words bytes = hn::LoadDup128(u32, words);
#pragma GCC unroll 4
    for (int i = 0; i < step_columns; i += lanes) {
      const Words codes =
          hn::And(hn::TableLookupBytes(bytes, hn::Load(u32, order + i)), hn::Set(u32, 15));
      const Floats centred =
          hn::Sub(hn::ConvertTo(f32, hn::BitCast(i32, codes)), hn::Set(f32, zeros[step / 2]));
      store(hn::Mul(centred, hn::Set(f32, scales[step / 2])), to + (step * step_columns) + i);
    }
  }
#endif
}

/// Decodes `depth` codes of a slab's row, from the brick at `bricks` on.
void decode_int4_row(const Input& input, const std::uint8_t* bricks, int slab_row,
                     const float* scales, const float* zeros, std::int64_t depth, float* to) {
  const Bricks<const std::uint8_t> codes{bricks, input.row_stride, input.column_stride,
                                         input.byte_stride};
  const int k_shift = std::countr_zero(static_cast<unsigned>(input.block_k));
  const bool in_place = codes.byte_stride == 1 && codes.brick_stride % 4 == 0 &&
                        reinterpret_cast<std::uintptr_t>(bricks) % 4 == 0;
  for (std::int64_t k = 0; k < depth; k += brick_columns) {
    const std::uint8_t* line = &codes.at(0, k / brick_columns, byte_of(slab_row, 0));
    HWY_ALIGN std::uint8_t gathered[brick_columns];
    if (in_place) {
      prefetch_far(line + codes.slab_stride);
    } else {
      copy_strided(line, codes.byte_stride, gathered, 1, brick_columns);
      line = gathered;
    }
    const std::int64_t left = k >> k_shift;
    const std::int64_t right = (k + 32) >> k_shift;
    const float line_scales[] = {scales[left], scales[right]};
    const float line_zeros[] = {zeros[left], zeros[right]};
    decode_int4_line(line, slab_row / 8 * 4, line_scales, line_zeros, to + k);
  }
}

}  // namespace

void decode_rows(const Product& product, const Bindings& bindings, const Input& input,
                 const Place& place, float* to, std::int64_t stride) {
  // A function from a row of `matrix` to its element at `column`.
  const auto rows_of = [&](const Matrix& matrix, std::int64_t column) {
    return [top = reinterpret_cast<const std::uint8_t*>(
                product.at(bindings, matrix, place.batch, 0, column)),
            bytes = matrix.row_stride * size_of(matrix.dtype)](std::int64_t row) {
      return top + (row * bytes);
    };
  };
  const std::int64_t end = place.row + place.rows;
  const std::int64_t group = place.column / input.block_k;
  if (input.format == Format::dense) {
    const auto values = rows_of(input, place.column);
    for (std::int64_t row = place.row; row < end; ++row, to += stride) {
      read_row(input, values(row), place.columns, to);
    }
  } else if (input.format == Format::fp8) {
    const auto codes = rows_of(input, place.column);
    const auto scales = rows_of(input.scales, group);
    for (std::int64_t row = place.row; row < end; ++row, to += stride) {
      decode_fp8_row(input, codes(row),
                     reinterpret_cast<const float*>(scales(row / input.block_rows)), place.columns,
                     to);
    }
  } else {
    const auto slabs = rows_of(input, place.column / brick_columns);
    const auto scale_rows = rows_of(input.scales, group);
    const auto zero_rows = rows_of(input.zeros, group);
    // If k ends halfway through a brick, the other half reads one more group, hence the padding.
    std::array<float, (max_decoded_depth / 32) + lanes> scales{};
    std::array<float, (max_decoded_depth / 32) + lanes> zeros{};
    for (std::int64_t row = place.row; row < end; ++row, to += stride) {
      read_row(input.scales, scale_rows(row), place.columns / input.block_k, scales.data());
      read_row(input.zeros, zero_rows(row), place.columns / input.block_k, zeros.data());
      decode_int4_row(input, slabs(row / slab_rows), static_cast<int>(row % slab_rows),
                      scales.data(), zeros.data(), place.columns, to);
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

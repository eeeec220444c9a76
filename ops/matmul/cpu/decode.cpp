// Turns inputs of every format into rows of float32, for the CPU kernels.
#include <algorithm>
#include <array>
#include <cstdint>

#include "cpu/simd_targets.hpp"
#include "ops/matmul/cpu/tile.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/matmul/cpu/decode.cpp"
#include <hwy/foreach_target.h>

#include "ops/matmul/cpu/codes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::matmul::HWY_NAMESPACE {
namespace {

/// Decodes and scales part of a row. Its first scale ends at column `end`, and the rest cover
/// `size`.
HWY_INLINE void decode_fp8_row(const Float8* codes, std::int64_t stride, std::int64_t columns,
                               const float* scale, std::int64_t end, std::int64_t size, float* to) {
  std::int64_t k = 0;
  if (stride == 1 && size % float8_run == 0) {
    for (; k + float8_run <= columns; k += float8_run) {
      if (k == end) {
        ++scale;
        end += size;
      }
      Floats run[float8_run / lanes];
      load_run(codes + k, run);
      const Floats factor = hn::Set(f32, *scale);
#pragma GCC unroll 8
      for (int i = 0; i < float8_run / lanes; ++i) {
        store(hn::Mul(hn::Mul(run[i], hn::Set(f32, float8_run_unit)), factor),
              to + k + (i * lanes));
      }
    }
  }
  if (k == columns) return;
  widen(codes + (k * stride), stride, columns - k, to + k);
  for (; k < columns; ++scale, end += size) {
    for (const float factor = *scale; k < std::min(end, columns); ++k) to[k] *= factor;
  }
}

void decode_fp8(const Region& region, float* to, std::int64_t stride) {
  const Input& input = region.input;
  const Place& whole = region.place;
  std::array<float, wide_scales_floats> wide;
  WideScales scales;
  // No more columns at a time than there is room for scales.
  for (std::int64_t column = 0; column < whole.columns; column += max_groups) {
    Region part = region;
    Place& place = part.place;
    place.column += column;
    place.columns = std::min(max_groups, whole.columns - column);
    const Groups groups(input, region.product.k, place);
    for (std::int64_t top = 0; top < whole.rows; top += slab_rows) {
      place.row = whole.row + top;
      place.rows = std::min<std::int64_t>(slab_rows, whole.rows - top);
      scales.read(part, input.scales, groups, wide.data());
      const auto* codes = reinterpret_cast<const Float8*>(part.at(input, place.row, place.column));
      for (std::int64_t row = 0; row < place.rows; ++row) {
        // Each row is a short run on another page, which the processor does not foresee.
        for (std::int64_t i = 0; i < place.columns; i += per_cache_line<Float8>) {
          prefetch_far(codes + ((row + 4) * input.row_stride) + i);
        }
        decode_fp8_row(codes + (row * input.row_stride), input.column_stride, place.columns,
                       scales[row], groups.first_end, groups.size,
                       to + ((top + row) * stride) + column);
      }
    }
  }
}

template <class Codes>
void decode_packed(const Region& region, float* to, std::int64_t stride) {
  const Input& input = region.input;
  const Place& place = region.place;
  const Groups groups(input, region.product.k, place);
  std::array<StepGroups, max_decoded_depth / brick_columns> steps;
  find_groups(groups, place, brick_columns, steps.data());
  std::array<std::array<float, wide_scales_floats>, 2> wide;
  std::array<std::uint8_t, max_decoded_depth / brick_columns * brick_bytes> spare;
  std::array<float, max_decoded_depth> unwanted;
  WideScales scales;
  WideScales zeros;
  const std::int64_t end = place.row + place.rows;
  for (std::int64_t top = place.row - (place.row % slab_rows); top < end; top += slab_rows) {
    Region slab = region;
    slab.place.row = top;
    slab.place.rows = std::min<std::int64_t>(slab_rows, end - top);
    scales.read(slab, input.scales, groups, wide[0].data());
    if constexpr (Codes::has_zeros) zeros.read(slab, input.zeros, groups, wide[1].data());
    const Piece piece = Codes::piece_of(slab, spare.data());
    const auto row_at = [&](int i) {
      return top + i >= place.row && top + i < end ? to + ((top + i - place.row) * stride)
                                                   : unwanted.data();
    };
    for (int pair = 0; pair < slab_pairs; ++pair) {
      float* const rows[] = {row_at(pair), row_at(pair + slab_pairs)};
      for (std::int64_t step = 0, count = ceil_div(place.columns, brick_columns); step < count;
           ++step) {
        // The values wait here, since a store to `rows` would make the compiler read the scales
        // again.
        Floats values[2][brick_columns / lanes];
        const auto keep = [&](int half, int position, Floats code) HWY_ATTR
            __attribute__((always_inline)) {
              const int row = pair + (half * slab_pairs);
              if constexpr (Codes::has_zeros)
                code = hn::Sub(code, Codes::spread(zeros[row], steps[step], position));
              values[half][position / lanes] =
                  hn::Mul(code, Codes::spread(scales[row], steps[step], position));
            };
        Codes().decode(piece, piece.data + (pair * piece.pair_stride) + (step * piece.step_stride),
                       [&](int position, Floats upper, Floats lower) HWY_ATTR
                       __attribute__((always_inline)) {
                         keep(0, position, upper);
                         keep(1, position, lower);
                       });
#pragma GCC unroll 16
        for (int i = 0; i < brick_columns; i += lanes) {
          store(values[0][i / lanes], rows[0] + (step * brick_columns) + i);
          store(values[1][i / lanes], rows[1] + (step * brick_columns) + i);
        }
      }
    }
  }
}

}  // namespace

void decode_rows(const Region& region, float* to, std::int64_t stride, bool as_bricks) {
  const Input& input = region.input;
  const Place& place = region.place;
  if (input.format == Format::int4) return decode_packed<PackedCodes<true>>(region, to, stride);
  if (input.format == Format::fp4) return decode_packed<PackedCodes<false>>(region, to, stride);
  if (input.format == Format::fp8) decode_fp8(region, to, stride);
  const std::byte* from = region.at(input, place.row, place.column);
  const std::int64_t row_bytes = input.row_stride * size_of(input.dtype);
  for (std::int64_t row = 0; row < place.rows; ++row, to += stride) {
    if (input.format == Format::dense) read_row(input, from + (row * row_bytes), place.columns, to);
    std::fill(to + place.columns, to + round_up(place.columns, brick_columns), 0.0F);
    if (as_bricks) order_as_bricks(to, place.columns);
  }
}

}  // namespace opkiln::matmul::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::matmul {

HWY_EXPORT(decode_rows);

void decode(const Region& region, float* to, std::int64_t stride) {
  HWY_DYNAMIC_DISPATCH(decode_rows)(region, to, stride, false);
}

void decode_to_multiply(const Region& region, float* to, std::int64_t stride) {
  HWY_DYNAMIC_DISPATCH(decode_rows)(region, to, stride, is_packed(region.product.b.format));
}

}  // namespace opkiln::matmul
#endif

// The product of few rows and a quantised b. The codes are read once, in place, and go from
// registers straight into the dot products.
#include <algorithm>
#include <array>
#include <cstdint>

#include "cpu/simd_targets.hpp"
#include "ops/matmul/cpu/tile.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/matmul/cpu/streaming_codes.cpp"
#include <hwy/foreach_target.h>

#include "ops/matmul/cpu/codes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::matmul::HWY_NAMESPACE {
namespace {

/// The rows of a that are multiplied as the codes are decoded. Each has two registers of sums.
constexpr int first_rows = vector_registers == 32 ? 8 : 4;
/// Further rows take the decoded weights from L1, this many at a time.
constexpr int further_rows = vector_registers == 32 ? 12 : 6;
/// The most floats of a that a piece multiplies. They stay in L1 for all the rows of a slab.
constexpr std::int64_t floats_per_piece = stream_depth;

/// A piece of b, with what it takes to multiply it.
struct Work {
  Piece piece;
  const WideScales* scales;
  const WideScales* zeros;
  const StepGroups* groups;
  std::int64_t steps;
  const float* a;
  std::int64_t rows;
  const float* a_sums;  ///< From negate_step_sums, for a lone row.
  float* partial;       ///< A vector for each row of a and each row of the slab.
  std::int64_t ahead;   ///< The bytes from a slab's codes to those of the next.
  bool is_first;        ///< Of those that share the scales.
};

/// The dot products of `Height` rows of a with two rows of b.
template <int Height>
struct PairSums {
  HWY_INLINE PairSums() {
#pragma GCC unroll 32
    for (int i = 0; i < 2 * Height; ++i) sums[i] = hn::Zero(f32);
  }

  HWY_INLINE void add(const float* a, Floats upper, Floats lower) {
#pragma GCC unroll 16
    for (int row = 0; row < Height; ++row) {
      const Floats value = pinned(hn::Load(f32, a + (row * stream_stride)));
      sums[2 * row] = pinned(hn::MulAdd(value, upper, sums[2 * row]));
      sums[(2 * row) + 1] = pinned(hn::MulAdd(value, lower, sums[(2 * row) + 1]));
    }
  }

  HWY_INLINE void add_to(float* partial) const {
#pragma GCC unroll 32
    for (int i = 0; i < 2 * Height; ++i, partial += slab_pairs * lanes) {
      hn::Store(hn::Add(sums[i], hn::Load(f32, partial)), f32, partial);
    }
  }

  Floats sums[2 * Height];
};

/// Multiplies up to `Height` rows of a by two rows of weights, whose vectors alternate.
template <int Height>
HWY_NOINLINE void add_decoded(const float* a, std::int64_t rows, const float* weights,
                              std::int64_t depth, float* partial) {
  if constexpr (Height > 1) {
    if (rows < Height) return add_decoded<Height - 1>(a, rows, weights, depth, partial);
  }
  PairSums<Height> sums;
#pragma GCC unroll 2
  for (const float* end = a + depth; a != end; a += lanes, weights += 2 * lanes) {
    sums.add(a, pinned(hn::Load(f32, weights)), pinned(hn::Load(f32, weights + lanes)));
  }
  sums.add_to(partial);
}

/// Adds a piece's products, with `Height` rows of a at first and then, if `HasMore`, the rest.
template <class Codes, int Height, bool HasMore = false>
HWY_NOINLINE void add_piece(const Work& given) {
  if constexpr (Height > 1 && !HasMore) {
    if (given.rows < Height) return add_piece<Codes, Height - 1>(given);
  }
  const Work work = given;  // No store can alias a copy, so it stays in registers.
  const Piece& piece = work.piece;
  HWY_ALIGN float decoded[HasMore ? 2 * floats_per_piece / Height : lanes];
  for (int pair = 0; pair < slab_pairs; ++pair) {
    const float* const scales[] = {(*work.scales)[pair], (*work.scales)[pair + slab_pairs]};
    const float* const zeros[] = {(*work.zeros)[pair], (*work.zeros)[pair + slab_pairs]};
    if (work.is_first) {
      work.scales->prefetch_next(pair);
      if constexpr (Codes::has_zeros) work.zeros->prefetch_next(pair);
    }
    PairSums<Height> total;
    const std::uint8_t* codes = piece.data + (pair * piece.pair_stride);
    const float* a = work.a;
#pragma GCC unroll 1
    for (std::int64_t step = 0; step < work.steps; ++step) {
      Codes::prefetch(piece, codes, (pair * work.steps) + step, work.ahead);
      const StepGroups& groups = work.groups[step];
      Floats scale[2];
      Floats zero[2];
      const auto spread = [&](int position) HWY_ATTR __attribute__((always_inline)) {
        for (int half = 0; half < 2; ++half) {
          scale[half] = pinned(Codes::spread(scales[half], groups, position));
          if constexpr (Codes::has_zeros) zero[half] = Codes::spread(zeros[half], groups, position);
        }
      };
      spread(0);
      if constexpr (Height == 1 && lanes >= 4) {
        // With one row, scaling the step's sums is less work than scaling its weights.
        PairSums<1> own;
        if constexpr (Codes::has_zeros) own.add(work.a_sums + (step * lanes), zero[0], zero[1]);
        Codes().decode(piece, codes,
                       [&](int position, Floats upper, Floats lower) HWY_ATTR
                       __attribute__((always_inline)) { own.add(a + position, upper, lower); });
        for (int half = 0; half < 2; ++half) {
          total.sums[half] = hn::MulAdd(own.sums[half], scale[half], total.sums[half]);
        }
      } else {
        Codes().decode(
            piece, codes,
            [&](int position, Floats upper, Floats lower) HWY_ATTR __attribute__((always_inline)) {
              if constexpr (lanes < 4) spread(position);
              if constexpr (Codes::has_zeros) {
                upper = hn::MulSub(upper, scale[0], hn::Mul(zero[0], scale[0]));
                lower = hn::MulSub(lower, scale[1], hn::Mul(zero[1], scale[1]));
              } else {
                upper = hn::Mul(upper, scale[0]);
                lower = hn::Mul(lower, scale[1]);
              }
              if constexpr (HasMore) {
                float* const to = decoded + (2 * ((step * Codes::step_columns) + position));
                hn::Store(upper, f32, to);
                hn::Store(lower, f32, to + lanes);
              }
              total.add(a + position, upper, lower);
            });
      }
      codes += piece.step_stride;
      a += Codes::step_columns;
    }
    total.add_to(work.partial + (pair * lanes));
    for (std::int64_t row = Height; HasMore && row < work.rows; row += further_rows) {
      add_decoded<further_rows>(work.a + (row * stream_stride), work.rows - row, decoded,
                                a - work.a, work.partial + (((row * slab_rows) + pair) * lanes));
    }
  }
}

/// What a zero of 1 adds to each lane's sum over a step.
void negate_step_sums(const float* a, std::int64_t depth, float* to) {
  for (std::int64_t k = 0; k < depth; k += brick_columns, to += lanes) {
    Floats sum = hn::Zero(f32);
    for (int i = 0; i < brick_columns; i += lanes) sum = hn::Sub(sum, load(a + k + i));
    store(sum, to);
  }
}

template <class Codes>
void stream(const Tile& tile) {
  const Product& product = tile.product;
  const Input& b = product.b;
  const std::int64_t rows = tile.place.rows;
  const std::int64_t piece_depth = std::bit_floor<std::uint64_t>(floats_per_piece / rows);
  const auto add =
      rows > first_rows ? add_piece<Codes, first_rows, true> : add_piece<Codes, first_rows>;
  float* const a = tile.scratch;
  float* const partial = a + (rows * stream_stride);
  float* const a_sums = partial + (rows * slab_rows * lanes);
  float* const wide = a_sums + (stream_depth / 4);
  auto* const spare = reinterpret_cast<std::uint8_t*>(wide + (2 * wide_scales_floats));
  std::array<StepGroups, stream_depth / Codes::step_columns> steps;
  WideScales scales;
  WideScales zeros;

  for (std::int64_t k = 0; k < product.k; k += stream_depth) {
    const std::int64_t depth = std::min(stream_depth, product.k - k);
    const Region a_region = tile.region(product.a, tile.place.row, rows, k, depth);
    decode_to_multiply(a_region, a, stream_stride);
    if (Codes::has_zeros && rows == 1) negate_step_sums(a, depth, a_sums);
    const Groups groups(b, product.k, a_region.place);
    find_groups(groups, a_region.place, Codes::step_columns, steps.data());

    for (std::int64_t first = tile.place.column; const Tile::Part& part : tile.parts) {
      const std::int64_t end = first + tile.place.columns;
      for (std::int64_t top = first - (first % slab_rows); top < end; top += slab_rows) {
        const std::int64_t count = std::min<std::int64_t>(slab_rows, product.b_rows() - top);
        const Region slab = tile.region(b, top, count, k, depth);
        scales.read(slab, b.scales, groups, wide);
        if constexpr (Codes::has_zeros) {
          zeros.read(slab, b.zeros, groups, wide + wide_scales_floats);
        }
        std::fill_n(partial, rows * slab_rows * lanes, 0.0F);
        for (std::int64_t column = 0; column < depth; column += piece_depth) {
          const std::int64_t columns = std::min(piece_depth, depth - column);
          const Piece piece =
              Codes::piece_of(tile.region(b, top, count, k + column, columns), spare);
          add({.piece = piece,
               .scales = &scales,
               .zeros = &zeros,
               .groups = &steps[column / Codes::step_columns],
               .steps = ceil_div(columns, Codes::step_columns),
               .a = a + column,
               .rows = rows,
               .a_sums = a_sums,
               .partial = partial,
               .ahead = b.row_stride * (is_packed(b.format) ? 1 : slab_rows),
               .is_first = column == 0});
        }
        for (std::int64_t row = 0; row < rows; ++row) {
          for (std::int64_t i = std::max(top, first); i < std::min(top + slab_rows, end); ++i) {
            float& sum = part.sums[(row * tile.sums_stride) + i - first];
            const float more =
                sum_of_lanes(load(partial + (((row * slab_rows) + i - top) * lanes)));
            sum = (k == 0 ? 0 : sum) + (more * Codes::unit);
          }
        }
      }
      first += product.n;
    }
  }
}

}  // namespace

void stream_codes(const Tile& tile) {
  const Input& b = tile.product.b;
  if (b.format == Format::int4) return stream<PackedCodes<true>>(tile);
  if (b.format == Format::fp4) return stream<PackedCodes<false>>(tile);
  constexpr int wide_step = 2 * fp8_step_columns;
  const bool fits = b.block_k % wide_step == 0 && tile.product.k % wide_step == 0;
  fits ? stream<Fp8Codes<wide_step>>(tile) : stream<Fp8Codes<fp8_step_columns>>(tile);
}

}  // namespace opkiln::matmul::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::matmul {

HWY_EXPORT(stream_codes);

void sum_streaming_codes(const Tile& tile) { HWY_DYNAMIC_DISPATCH(stream_codes)(tile); }

bool can_stream_codes(const Product& product) {
  const Input& b = product.b;
  return is_packed(b.format) || (b.column_stride == 1 && b.block_k % fp8_step_columns == 0);
}

}  // namespace opkiln::matmul
#endif

// The quantising kernels: one that holds a block in registers, three passes for any block, and one
// for scales that are given.
#pragma once

#include "ops/quantize/parameters.cuh"
#include "tile/fp8_codes.cuh"
#include "tile/scalar.cuh"

namespace opkiln::quantize {

using namespace tile::fp8;
using Code = tile::float8_e4m3fn;

/// Loads `size` adjacent values from x. Unless `Gate` is void, each value is Gate applied to two
/// elements of x that are `half` apart, rounded to T as gated_activation does.
template <class T, class Gate, int size>
struct Loader {
  static constexpr bool gated = !tile::is_same<Gate, void>;
  static constexpr int parts = gated ? 2 : 1;
  /// A lone element is held as the float that it widens to.
  using Values = tile::Vector<tile::Conditional<size == 1, float, T>, size>;

  TILE_DEVICE void prefetch(const T* x, tile::i64 half) const {
#pragma unroll
    for (int part = 0; part < parts; ++part) tile::prefetch_to_l2(x + part * half);
  }
  TILE_DEVICE void load(const T* x, tile::i64 half) {
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      if constexpr (size == 1) {
        held[part].words[0] = __float_as_uint(tile::to_float(x[part * half]));
      } else {
        held[part] = tile::load_vector<size>(x + part * half);
      }
    }
  }
  /// The values, with any gate applied. They are zeros if nothing was loaded.
  TILE_DEVICE Values get() const {
    if constexpr (!gated) {
      return held[0];
    } else {
      return Values::generate([&](int i) {
        const float out = tile::apply_to_pair<Gate>(held[0][i], held[1][i]);
        return size == 1 ? tile::to_float(tile::from_float<T>(out)) : out;
      });
    }
  }

  Values held[parts] = {};
};

/// A team of threads reads a block once and keeps it in registers.
template <class T, class Gate, int width, int block_rows, int block_columns, int team_threads,
          int teams>
TILE_DEVICE void quantize_blocks(const BlocksParameters& p) {
  constexpr int row_chunks = block_columns / chunk_size;
  constexpr int count = tile::ceil_div(block_rows * row_chunks, team_threads);
  constexpr tile::u32 band_blocks = tile::ceil_div(width, block_columns);
  using Chunk = Loader<T, Gate, chunk_size>;

  if (p.releases_early) tile::release_successor();

  // Find this thread's chunks. A thread past the last block loads nothing but joins its team.
  const int thread = threadIdx.x % team_threads;
  const int team = threadIdx.x / team_threads;
  const tile::u32 block = blockIdx.x * teams + team;
  const tile::u32 band = block / band_blocks;
  const int first_column = block % band_blocks * block_columns;
  tile::u32 first_row = band;
  int rows = 1;
  if constexpr (block_rows > 1) {
    const tile::u32 matrix = p.matrix_bands.quotient(band);
    const tile::u32 above = (band - matrix * p.matrix_bands.value) * block_rows;
    first_row = matrix * p.matrix_rows + above;
    rows = tile::min<tile::u32>(p.matrix_rows - above, block_rows);
  }
  const auto row = [&](int c) {
    return block_rows == 1 ? 0 : (c * team_threads + thread) / row_chunks;
  };
  const auto column = [&](int c) {
    return first_column + (c * team_threads + thread - row(c) * row_chunks) * chunk_size;
  };
  const auto holds = [&](int c) {
    constexpr bool is_ragged = width % block_columns != 0 || block_columns == width;
    return block < p.blocks && row(c) < rows && (!is_ragged || column(c) < width);
  };
  const auto start = p.tensors.rows.locate(first_row);
  const auto x = [&](int c) {
    return static_cast<const T*>(p.tensors.x) + start[of_x] + row(c) * p.row_strides[of_x] +
           column(c);
  };
  Code* codes = static_cast<Code*>(p.tensors.codes) + start[of_codes];
  float* scale_address = p.tensors.scale_at(band, block % band_blocks);
  Chunk chunks[count];

  // Prefetch to L2 before the PDL wait, which then hides the DRAM latency.
#pragma unroll
  for (int c = 0; c < count; ++c) {
    if (holds(c)) chunks[c].prefetch(x(c), width);
  }
  tile::wait_for_predecessor();
  tile::release_successor();

  // Put every load in flight before the first use.
#pragma unroll
  for (int c = 0; c < count; ++c) {
    if (holds(c)) chunks[c].load(x(c), width);
  }
  typename Chunk::Values values[count];
  float peak = 0;
#pragma unroll
  for (int c = 0; c < count; ++c) {
    values[c] = chunks[c].get();
    peak = fold_peak(peak, values[c]);
  }
  __shared__ GroupPeak<team_threads> team_peaks[teams];
  const BlockScale scale(team_peaks[team](peak, thread));

#pragma unroll
  for (int c = 0; c < count; ++c) {
    if (!holds(c)) continue;
    tile::store_vector(codes + row(c) * p.row_strides[of_codes] + column(c),
                       scale.encode(values[c]));
  }
  if (thread == 0 && block < p.blocks) *scale_address = scale.value;
}

/// Three launches: reset every scale to the minimum, raise it to the scale of each strip in its
/// block, and write the codes. An integer atomicMax does the raising, since positive floats order
/// as their bits do, and a maximum is the same in any order.
template <class T, class Gate, int size>
struct Strips {
  using i64 = tile::i64;
  using Step = Loader<T, Gate, size>;

  static TILE_DEVICE void reset_scales(const StripsParameters& p) {
    tile::wait_for_predecessor();
    tile::release_successor();
    for (i64 block = thread(); block < p.blocks; block += threads()) {
      *p.tensors.scale_at(block / p.band_blocks, block % p.band_blocks) = scale_for(0);
    }
  }

  static TILE_DEVICE void raise_scales(const StripsParameters& p) {
    // A warp keeps its peak until it moves to another block, which saves atomics.
    float* current = nullptr;
    float peak = 0;
    const auto publish = [&] {
      const tile::u32 bits = __float_as_uint(scale_for(peak_among<tile::warp_size>(peak)));
      if (current != nullptr && tile::lane_index() == 0) {
        atomicMax(reinterpret_cast<tile::u32*>(current), bits);
      }
      peak = 0;
    };
    for_each_strip(p, [&](float* scale, const Step* steps, auto /*write*/) {
      if (scale != current) publish();
      current = scale;
#pragma unroll
      for (int s = 0; s < strip_steps; ++s) peak = fold_peak(peak, steps[s].get());
    });
    publish();
  }

  static TILE_DEVICE void write_codes(const StripsParameters& p) {
    for_each_strip(p, [&](const float* stored, const Step* steps, auto write) {
      const auto scale = BlockScale::of(*stored);
#pragma unroll
      for (int s = 0; s < strip_steps; ++s) write(s, scale, steps[s].get());
    });
  }

 private:
  static TILE_DEVICE i64 thread() { return i64{blockIdx.x} * strips_block_threads + threadIdx.x; }
  static TILE_DEVICE i64 threads() { return i64{gridDim.x} * strips_block_threads; }

  template <class Body>
  static TILE_DEVICE void for_each_strip(const StripsParameters& p, Body body) {
    const auto strides = size == 1 ? p.column_strides : tile::Offsets<2>{{1, 1}};
    tile::wait_for_predecessor();
    tile::release_successor();
#pragma unroll 1
    for (i64 strip = thread() / tile::warp_size; strip < p.strips;
         strip += threads() / tile::warp_size) {
      const i64 row = strip / p.row_strips;
      const i64 in_row = strip - row * p.row_strips;
      const i64 begin = in_row * p.strip_columns;
      const i64 end = tile::min(begin + p.strip_columns, p.width);
      const auto column = [&](int s) {
        return begin + (s * tile::warp_size + tile::lane_index()) * size;
      };
      const auto start = p.tensors.rows.locate(row);
      Step steps[strip_steps];
#pragma unroll
      for (int s = 0; s < strip_steps; ++s) {
        if (column(s) >= end) continue;
        steps[s].load(static_cast<const T*>(p.tensors.x) + start[of_x] + column(s) * strides[of_x],
                      p.width * strides[of_x]);
      }
      const i64 band = row / p.matrix_rows * p.matrix_bands + row % p.matrix_rows / p.band_rows;
      body(p.tensors.scale_at(band, p.band_blocks == 1 ? 0 : in_row), steps,
           [&](int s, const BlockScale& scale, const typename Step::Values& values) {
             if (column(s) >= end) return;
             Code* codes = static_cast<Code*>(p.tensors.codes) + start[of_codes] +
                           column(s) * strides[of_codes];
             if constexpr (size == 1) {
               *codes = scale.encode(values[0]);
             } else {
               tile::store_vector(codes, scale.encode(values));
             }
           });
    }
  }
};

/// Divides by any float32, with the codes of a correctly rounded quotient. These are the steps of
/// div.rn, but the reciprocal is found once and no input takes a slow path.
class Divider {
 public:
  TILE_DEVICE explicit Divider(float scale)
      : factor_(fabsf(scale) > 0x1P50F    ? 0x1P-100F
                : fabsf(scale) < 0x1P-50F ? 0x1P100F
                                          : 1),
        divisor_(scale * factor_) {
    const float rough = tile::fn::quick_reciprocal(divisor_);
    inverse_ = either(fmaf(rough, fmaf(-divisor_, rough, 1), rough), rough);
  }

  TILE_DEVICE float operator()(float value) const {
    value *= factor_;
    const float rough = value * inverse_;
    return either(fmaf(fmaf(-divisor_, rough, value), inverse_, rough), rough);
  }

 private:
  /// A Newton step turns infinity into NaN, and may lose the sign of a zero.
  static TILE_DEVICE float either(float refined, float rough) {
    return fabsf(refined) > 0 ? refined : rough;
  }

  /// Moves an extreme scale so far in that no step leaves the normal range, unless the code
  /// saturates or is zero anyway.
  float factor_;
  float divisor_;
  float inverse_;
};

/// One pass over the pieces of x. The first piece of a block also copies its scale to the result.
template <class T, class Scale, int size, class Index>
TILE_DEVICE void quantize_by_given(const GivenParameters<Index>& p) {
  constexpr Piece shape = piece_for(size);
  constexpr Index block_pieces = given_block_threads / shape.lanes;
  const auto strides = size == 1 ? p.column_strides : tile::Offsets<2>{{1, 1}};
  const int lane = threadIdx.x % shape.lanes;
  if (p.releases_early) tile::release_successor();

  Index next = blockIdx.x * block_pieces + threadIdx.x / shape.lanes;
  do {
    // A thread past the last piece loads nothing, but it waits for the predecessor too.
    const Index piece = tile::min(next, p.pieces - 1);
    const Index row = p.row_pieces.quotient(piece);
    const Index in_row = piece - row * p.row_pieces.value;
    const Index block = p.block_pieces.quotient(in_row);
    const Index matrix = p.matrix_rows.quotient(row);
    const Index in_matrix = row - matrix * p.matrix_rows.value;
    const Index above = p.band_rows.quotient(in_matrix);
    const Index band = matrix * p.matrix_bands + above;
    const bool starts_block = next == piece && lane == 0 &&
                              in_row == block * p.block_pieces.value &&
                              in_matrix == above * p.band_rows.value;
    const Index column = in_row * shape.columns + lane * size;
    const auto offset = [&](int s) { return s * shape.lanes * size; };
    const auto holds = [&](int s) { return next == piece && column + offset(s) < p.width; };

    auto at = p.tensors.rows.locate(row);
    at.advance(column, strides);
    const T* x = static_cast<const T*>(p.tensors.x) + at[of_x];
    Code* codes = static_cast<Code*>(p.tensors.codes) + at[of_codes];
    const Scale* given =
        static_cast<const Scale*>(p.given) + p.given_bands.locate(band)[0] + block * p.given_stride;
    float* copy = starts_block ? p.tensors.scale_at(band, block) : nullptr;
    Loader<T, void, size> steps[shape.steps];
#pragma unroll
    for (int s = 0; s < shape.steps; ++s) {
      if (holds(s)) steps[s].prefetch(x + offset(s), 0);
    }
    if (starts_block) tile::prefetch_to_l2(given);
    tile::wait_for_predecessor();
    tile::release_successor();

#pragma unroll
    for (int s = 0; s < shape.steps; ++s) {
      if (holds(s)) steps[s].load(x + offset(s), 0);
    }
    const float scale = tile::to_float(*given);
    const Divider divide(scale);
#pragma unroll
    for (int s = 0; s < shape.steps; ++s) {
      if (!holds(s)) continue;
      const auto quotient = [&](int i) { return divide(steps[s].get()[i]); };
      if constexpr (size == 1) {
        *codes = tile::from_float<Code>(quotient(0));
      } else {
        tile::store_vector(codes + offset(s), tile::Vector<Code, size>::generate(quotient));
      }
    }
    if (starts_block) *copy = scale;

    // Only the general kernel can have more pieces than its grid covers.
    next += gridDim.x * block_pieces;
  } while (size == 1 && next < p.pieces);
}

}  // namespace opkiln::quantize

// The dot products of the kernel for a single row. Thread t holds the 16-byte chunks t, t +
// threads, ... of a, and multiplies them by the same chunks of b's rows in shared memory.
#pragma once

#include "ops/matmul/cuda/parameters.cuh"
#include "tile/barrier.cuh"
#include "tile/fp8_codes.cuh"

namespace opkiln::matmul {

template <class T, OneRowConfig config>
struct RowChunks {
  static constexpr int threads = OneRowConfig::consumer_warps * tile::warp_size;
  static constexpr int elements = 16 / sizeof(T);
  static constexpr int count = tile::ceil_div(config.k, elements* threads);
  using Chunk = tile::Vector<T, elements>;

  static TILE_DEVICE int start(int chunk) { return (chunk * threads + threadIdx.x) * elements; }
  static TILE_DEVICE bool has(int chunk) {
    return (chunk + 1) * threads * elements <= config.k ||
           (chunk * threads + threadIdx.x) * elements < config.k;
  }
  static TILE_DEVICE Chunk from_shared(const T* row, int chunk) {
    return *static_cast<const Chunk*>(
        __builtin_assume_aligned(row + (chunk * threads + threadIdx.x) * elements, 16));
  }
};

/// For 16-bit elements, in plain multiply-adds.
template <class T_, OneRowConfig config_>
class DenseDot {
 public:
  using T = T_;
  static constexpr OneRowConfig config = config_;
  struct ScaleTable {};

  template <class Parameters>
  static TILE_DEVICE void request_scales(const Parameters&, ScaleTable&, int, int, int) {}
  static TILE_DEVICE void await_scales() {}

  template <class Parameters>
  TILE_DEVICE explicit DenseDot(const Parameters& p) {
#pragma unroll
    for (int c = 0; c < Chunks::count; ++c) {
      if (Chunks::has(c)) {
        a_[c] = tile::load_vector<8>(static_cast<const T*>(p.a) +
                                     (c * Chunks::threads + threadIdx.x) * 8);
      }
    }
  }

  /// This warp's share of each row's sum, in its first lane.
  TILE_DEVICE void multiply(float (&sums)[config.stage_rows],
                            const T (&rows)[config.stage_rows][config.k], const ScaleTable&, int,
                            int, int) const {
#pragma unroll
    for (int i = 0; i < config.stage_rows; ++i) sums[i] = dot(rows[i]);
#pragma unroll
    for (int step = 1; step < tile::warp_size; step *= 2) {
#pragma unroll
      for (float& sum : sums) sum += __shfl_xor_sync(tile::all_lanes, sum, step);
    }
  }

 private:
  using Chunks = RowChunks<T, config>;

  TILE_DEVICE float dot(const T* row) const {
    float sums[2] = {};
#pragma unroll
    for (int c = 0; c < Chunks::count; ++c) {
      if (!Chunks::has(c)) break;
      const auto b = Chunks::from_shared(row, c);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i % 2] = fmaf(a_[c][i], b[i], sums[i % 2]);
    }
    return sums[0] + sums[1];
  }

  typename Chunks::Chunk a_[Chunks::count] = {};
};

/// For float8 elements, widened to float16 for the tensor cores. Each quad gives mma its 64 values
/// of k as one row of the left operand (from b) and one column of the right (from a), so its dot
/// product lands on the diagonal. The left operand's other eight rows take a second row of b.
///
/// a has elements of type A, and scales of type SA if it is float8. Those of b, of type SB, are
/// laid out as `blocks` along k for each 2^`row_shift` rows.
template <class A, class SA, class SB, OneRowConfig config_, int blocks, int row_shift>
class Fp8Dot {
 public:
  using T = tile::float8_e4m3fn;
  static constexpr OneRowConfig config = config_;
  /// The most rows of scales that one pass can touch.
  static constexpr int table_rows = (OneRowConfig::pass_sums >> row_shift) + 1;
  /// The scales of b for one pass.
  struct ScaleTable {
    float values[2][table_rows][blocks];
  };

  /// Starts to fill the table for `part` of a pass over the columns [first, end).
  template <class Parameters>
  static TILE_DEVICE void request_scales(const Parameters& p, ScaleTable& table, int part,
                                         int first, int end) {
    const Scales& scales = p.b_scales;
    const int top = (part * p.n + first) >> row_shift;
    const int rows = ((part * p.n + end - 1) >> row_shift) - top + 1;
#pragma unroll 1
    for (int i = threadIdx.x; i < rows * blocks; i += Chunks::threads) {
      tile::fp8::copy_scale(
          &table.values[part][i / blocks][i % blocks],
          scales.view.at<const SB>(scales.rows.divisor.quotient((top + i / blocks) << row_shift),
                                   scales.k.divisor.quotient(i % blocks * scale_block)));
    }
    tile::commit_copies();
  }
  static TILE_DEVICE void await_scales() {
    tile::wait_for_copies<0>();
    tile::sync_threads<Chunks::threads>();
  }

  template <class Parameters>
  TILE_DEVICE explicit Fp8Dot(const Parameters& p) {
    tile::Vector<A, 16> values[Chunks::count] = {};
#pragma unroll
    for (int c = 0; c < Chunks::count; ++c) {
      if (Chunks::has(c))
        values[c] = tile::load_vector<16>(static_cast<const A*>(p.a) + Chunks::start(c));
      scales_[c] = 1;
      if constexpr (tile::is_same<A, T>) {
        const Scales& scales = p.a_scales;
        const u32 block = scales.k.divisor.quotient(block_of(c) * scale_block);
        scales_[c] = tile::load_scalar(scales.view.at<const SA>(0, block)).real;
      }
    }
#pragma unroll
    for (int c = 0; c < Chunks::count; ++c) hold(c, values[c]);
  }

  /// Gives this warp's share of each row's sum, in its first lane. The stage holds b's rows from
  /// `row` on, and the pass began at row `first`. Both already include the offset of `part`.
  TILE_DEVICE void multiply(float (&sums)[config.stage_rows],
                            const T (&rows)[config.stage_rows][config.k], const ScaleTable& table,
                            int part, int first, int row) const {
    const bool is_odd = tile::lane_index() / 4 % 2 != 0;
#pragma unroll
    for (int i = 0; i < config.stage_rows; i += 2) {
      const float* b_scales[2];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        sums[i + r] = 0;
        const int line = ((row + i + r) >> row_shift) - (first >> row_shift);
        b_scales[r] = table.values[part][tile::min(line, table_rows - 1)];
      }
#pragma unroll
      for (int c = 0; c < Chunks::count; ++c) {
        typename Chunks::Chunk b[2] = {};
        if (Chunks::has(c)) {
          b[0] = Chunks::from_shared(rows[i], c);
          b[1] = Chunks::from_shared(rows[i + 1], c);
        }
        float products[4] = {};
#pragma unroll
        for (int j = 0; j < 8; j += 2) {
          tile::mma_eight_columns<tile::float16>(products,
                                                 {widen_pair(b[0], j), widen_pair(b[1], j),
                                                  widen_pair(b[0], j + 1), widen_pair(b[1], j + 1)},
                                                 a_[c][j], a_[c][j + 1]);
        }
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          sums[i + r] = fmaf(is_odd ? products[2 * r + 1] : products[2 * r],
                             scales_[c] * b_scales[r][blocks > 1 ? block_of(c) : 0], sums[i + r]);
        }
      }
    }
    // The diagonal is in lanes 4 g + g / 2.
#pragma unroll
    for (int bit = 1; bit < 8; bit *= 2) {
#pragma unroll
      for (float& sum : sums) sum += __shfl_xor_sync(tile::all_lanes, sum, 4 * bit + bit / 2);
    }
  }

 private:
  using Chunks = RowChunks<T, config>;

  /// Keeps a chunk of a as float16.
  TILE_DEVICE void hold(int chunk, const tile::Vector<A, 16>& values) {
    float inverse = 1;
    if constexpr (tile::is_same<A, tile::bfloat16>) {
      // A power of two takes the quad's largest value to the top of float16's range.
      const u32 peak = __float_as_uint(tile::fp8::peak_among<4>(tile::fp8::fold_peak(0, values)));
      const u32 exponent = tile::max(peak >> 23, 15U) - 14;
      scales_[chunk] = __uint_as_float(exponent << 23);
      inverse = __uint_as_float((254 - exponent) << 23);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if constexpr (tile::is_same<A, T>) {
        a_[chunk][i] = widen_pair(values, i);
      } else {
        a_[chunk][i] =
            tile::pack_pair<tile::float16>(values[2 * i] * inverse, values[2 * i + 1] * inverse);
      }
    }
  }

  /// The scale block that a chunk lies in. A chunk past the end of k takes the last block.
  static TILE_DEVICE int block_of(int chunk) {
    return tile::min(Chunks::start(chunk), config.k - 1) / scale_block;
  }
  static TILE_DEVICE u32 widen_pair(const typename Chunks::Chunk& codes, int pair) {
    return tile::widen_float8_pair(codes.words[pair / 2], pair % 2);
  }

  u32 a_[Chunks::count][8];
  float scales_[Chunks::count];
};

}  // namespace opkiln::matmul

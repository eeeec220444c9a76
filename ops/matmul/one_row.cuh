// The Hopper kernel for a single row, as in decoding one sequence.
//
// Each SM takes an equal run of the weight's rows, which is one long stretch of memory. The row of
// a stays in registers, spread over the block, so the products are plain multiply-adds and k is
// never split between SMs.
#pragma once

#include "ops/matmul/epilogue.cuh"
#include "tile/pipeline.cuh"
#include "tile/shared_tile.cuh"
#include "tile/tma.cuh"

namespace opkiln::matmul {

template <class T, OneRowDesign design, class E>
class OneRow {
 public:
  static TILE_DEVICE void run(const OneRowParameters<E::view_count>& p) {
    Shared& shared = tile::shared_memory<Shared>();
    const int warp = tile::warp_index();
    tile::release_successor();
    if (warp == warps && tile::elect_lane()) shared.pipeline.initialize(1, warps);
    __syncthreads();

    // In pairs, as the epilogue takes them.
    const int pairs = tile::ceil_div(p.n, 2);
    const auto start_of = [&](u32 block) {
      return tile::min<int>(2 * (static_cast<tile::u64>(pairs) * block / gridDim.x), p.n);
    };
    const int begin = start_of(blockIdx.x);
    const int end = start_of(blockIdx.x + 1);
    if (warp < warps) {
      consume(p, shared, begin, end);
    } else if (tile::elect_lane()) {
      produce(p, shared, begin, end);
    }
  }

 private:
  using Cursor = tile::Cursor<design.stages>;
  static constexpr int warps = OneRowDesign::consumer_warps;
  static constexpr int threads = warps * tile::warp_size;
  static constexpr int pass_columns = OneRowDesign::pass_sums / E::accumulators;
  static constexpr int chunks = tile::ceil_div(design.k, 8 * threads);

  struct Shared {
    alignas(128) T ring[design.stages][design.stage_rows][design.k];
    alignas(16) float sums[E::accumulators][pass_columns][warps];
    tile::Pipeline<design.stages> pipeline;
  };
  static_assert(sizeof(Shared) <= design.shared_bytes());

  /// Calls `action(part, row, count)` for each stage of the pass over columns [first, end).
  template <class Action>
  static TILE_DEVICE void for_each_stage(int first, int end, Cursor& at, Action action) {
#pragma unroll 1
    for (int part = 0; part < E::accumulators; ++part) {
#pragma unroll 1
      for (int row = first; row < end; row += design.stage_rows, at.advance()) {
        action(part, row, tile::min(end - row, design.stage_rows));
      }
    }
  }

  static TILE_DEVICE void produce(const OneRowParameters<E::view_count>& p, Shared& shared,
                                  int begin, int end) {
    constexpr u32 row_bytes = design.k * sizeof(T);
    if (!p.constant_b) tile::wait_for_predecessor();
    Cursor at;

#pragma unroll 1
    for (int first = begin; first < end; first += pass_columns) {
      for_each_stage(
          first, tile::min(first + pass_columns, end), at, [&](int part, int row, int count) {
            const T* from = static_cast<const T*>(p.b) + (part * p.n + row) * p.b_row_stride;
            shared.pipeline.acquire(at, count * row_bytes);
#pragma unroll 1
            for (int i = 0; i < count; ++i, from += p.b_row_stride) {
              tile::load_bytes_once(shared.ring[at.stage][i], from, row_bytes,
                                    shared.pipeline.full(at.stage));
            }
          });
    }
  }

  static TILE_DEVICE bool has_chunk(int chunk) {
    return (chunk + 1) * threads * 8 <= design.k || (chunk * threads + threadIdx.x) * 8 < design.k;
  }

  static TILE_DEVICE void consume(const OneRowParameters<E::view_count>& p, Shared& shared,
                                  int begin, int end) {
    const Sheet<int, tiled_batch_axes> sheet{{}, 1, p.n};
    const int own_pair = 2 * threadIdx.x;
    if (begin + own_pair < end) {
      E::template prefetch<1, 1, 1>(p.views, sheet, 0, begin + own_pair, 0);
    }
    tile::wait_for_predecessor();
    tile::Vector<T, 8> a[chunks] = {};
#pragma unroll
    for (int c = 0; c < chunks; ++c) {
      if (has_chunk(c))
        a[c] = tile::load_vector<8>(static_cast<const T*>(p.a) + (c * threads + threadIdx.x) * 8);
    }

    Cursor at;
#pragma unroll 1
    for (int first = begin; first < end; first += pass_columns) {
      const int pass_end = tile::min(first + pass_columns, end);
      const bool finishes = first + own_pair < pass_end;
      typename E::template Run<2> pair;
      if (finishes) pair.load(p.views, sheet, 0, first + own_pair);

      for_each_stage(first, pass_end, at, [&](int part, int row, int count) {
        shared.pipeline.wait(at);
        float sums[design.stage_rows];
#pragma unroll
        for (int i = 0; i < design.stage_rows; ++i) sums[i] = dot(a, shared.ring[at.stage][i]);
#pragma unroll
        for (int step = 1; step < tile::warp_size; step *= 2) {
#pragma unroll
          for (float& sum : sums) sum += __shfl_xor_sync(tile::all_lanes, sum, step);
        }
        __syncwarp();
        shared.pipeline.release(at.stage);
#pragma unroll
        for (int i = 0; i < design.stage_rows; ++i) {
          if (tile::lane_index() == 0 && i < count) {
            shared.sums[part][row - first + i][threadIdx.x / tile::warp_size] = sums[i];
          }
        }
      });

      tile::sync_threads<threads>();
      if (finishes) {
#pragma unroll
        for (int i = 0; i < 2 * E::accumulators; ++i) {
          float sum = 0;
#pragma unroll
          for (const float part : shared.sums[i / 2][own_pair + i % 2]) sum += part;
          pair.inputs[i / 2][i % 2] = sum;
        }
        pair.apply();
        pair.store(p.views, sheet, 0, first + own_pair);
      }
      if (pass_end < end) tile::sync_threads<threads>();
    }
  }

  /// This thread's share of one row.
  static TILE_DEVICE float dot(const tile::Vector<T, 8> (&a)[chunks], const T* row) {
    float sums[2] = {};
#pragma unroll
    for (int c = 0; c < chunks; ++c) {
      if (!has_chunk(c)) break;
      const auto b = *static_cast<const tile::Vector<T, 8>*>(
          __builtin_assume_aligned(row + (c * threads + threadIdx.x) * 8, 16));
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i % 2] = fmaf(a[c][i], b[i], sums[i % 2]);
    }
    return sums[0] + sums[1];
  }
};

}  // namespace opkiln::matmul

// The Hopper kernel for a single row, as in decoding one sequence.
//
// Each SM takes an equal run of the weight's rows, which is one long stretch of memory. The row of
// a stays in registers, spread over the block, so k is never split between SMs.
#pragma once

#include "ops/matmul/cuda/one_row_dot.cuh"
#include "tile/product/epilogue.cuh"
#include "tile/shared_tile.cuh"
#include "tile/stages.cuh"
#include "tile/tma.cuh"

namespace opkiln::matmul {

template <class Dot, class E>
class OneRow {
 public:
  static TILE_DEVICE void run(const OneRowParameters<E::view_count>& p) {
    Shared& shared = tile::shared_memory<Shared>();
    const int warp = tile::warp_index();
    tile::release_successor();
    if (warp == warps && tile::elect_lane()) shared.pipeline.initialize(1, warps);
    __syncthreads();

    // The blocks divide the columns in pairs, since the epilogue takes two at a time.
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
  using T = typename Dot::T;
  static constexpr OneRowConfig config = Dot::config;
  using PipelineState = tile::PipelineState<config.stages>;
  static constexpr int warps = OneRowConfig::consumer_warps;
  static constexpr int threads = warps * tile::warp_size;
  static constexpr int pass_columns = OneRowConfig::pass_sums / E::accumulators;

  struct Shared {
    alignas(128) T ring[config.stages][config.stage_rows][config.k];
    alignas(16) float sums[E::accumulators][pass_columns][warps];
    tile::ThreadStageBarriers<config.stages> pipeline;
    typename Dot::ScaleTable scales;
  };
  static_assert(sizeof(Shared) <= config.shared_bytes());

  /// Calls `action(part, row, count)` for each stage of the pass over columns [first, end).
  template <class Action>
  static TILE_DEVICE void for_each_stage(int first, int end, PipelineState& at, Action action) {
#pragma unroll 1
    for (int part = 0; part < E::accumulators; ++part) {
#pragma unroll 1
      for (int row = first; row < end; row += config.stage_rows, at.advance()) {
        action(part, row, tile::min(end - row, config.stage_rows));
      }
    }
  }

  static TILE_DEVICE void produce(const OneRowParameters<E::view_count>& p, Shared& shared,
                                  int begin, int end) {
    constexpr u32 row_bytes = config.k * sizeof(T);
    if (!p.constant_b) tile::wait_for_predecessor();
    PipelineState at;
    PipelineState oldest;
    int asked = 0;

#pragma unroll 1
    for (int first = begin; first < end; first += pass_columns) {
      for_each_stage(
          first, tile::min(first + pass_columns, end), at, [&](int part, int row, int count) {
            const T* from = static_cast<const T*>(p.b) + (part * p.n + row) * p.b_row_stride;
            if (++asked > p.in_flight) {
              shared.pipeline.wait(oldest);
              oldest.advance();
            }
            shared.pipeline.acquire(at, count * row_bytes);
            // Float8 rows are short, so contiguous ones share one bulk copy.
            if (sizeof(T) == 1 && p.b_row_stride == config.k) {
              return tile::load_bytes_once(shared.ring[at.stage], from, count * row_bytes,
                                           shared.pipeline.full(at.stage));
            }
#pragma unroll 1
            for (int i = 0; i < count; ++i, from += p.b_row_stride) {
              tile::load_bytes_once(shared.ring[at.stage][i], from, row_bytes,
                                    shared.pipeline.full(at.stage));
            }
          });
    }
  }

  static TILE_DEVICE void consume(const OneRowParameters<E::view_count>& p, Shared& shared,
                                  int begin, int end) {
    const TiledResult matrix{{}, 1, p.n};
    const int own_pair = 2 * threadIdx.x;
    if (begin + own_pair < end) {
      E::template prefetch<1, 1, 1>(p.views, matrix, 0, begin + own_pair, 0);
    }
    const auto request_scales = [&](int first) {
#pragma unroll
      for (int part = 0; part < E::accumulators; ++part) {
        Dot::request_scales(p, shared.scales, part, first, tile::min(first + pass_columns, end));
      }
    };
    if (p.constant_b) request_scales(begin);
    tile::wait_for_predecessor();
    if (!p.constant_b) request_scales(begin);
    const Dot a(p);

    PipelineState at;
#pragma unroll 1
    for (int first = begin; first < end; first += pass_columns) {
      const int pass_end = tile::min(first + pass_columns, end);
      const bool finishes = first + own_pair < pass_end;
      typename E::template Columns<2> pair;
      if (finishes) pair.load(p.views, matrix, 0, first + own_pair);
      Dot::await_scales();

      for_each_stage(first, pass_end, at, [&](int part, int row, int count) {
        shared.pipeline.wait(at);
        float sums[config.stage_rows];
        a.multiply(sums, shared.ring[at.stage], shared.scales, part, part * p.n + first,
                   part * p.n + row);
        shared.pipeline.release(tile::PerThreadRelease{at.stage});
#pragma unroll
        for (int i = 0; i < config.stage_rows; ++i) {
          if (tile::lane_index() == 0 && i < count) {
            shared.sums[part][row - first + i][threadIdx.x / tile::warp_size] = sums[i];
          }
        }
      });

      tile::sync_threads<threads>();
      if (pass_end < end) request_scales(pass_end);
      if (finishes) {
#pragma unroll
        for (int i = 0; i < 2 * E::accumulators; ++i) {
          float sum = 0;
#pragma unroll
          for (const float part : shared.sums[i / 2][own_pair + i % 2]) sum += part;
          pair.inputs[i / 2][i % 2].real = sum;
        }
        pair.apply();
        pair.store(p.views, matrix, 0, first + own_pair);
      }
      if (pass_end < end) tile::sync_threads<threads>();
    }
  }
};

}  // namespace opkiln::matmul

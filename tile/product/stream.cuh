// The streaming kernel for Hopper: one block for each tile, with the operands swapped so that b is
// on wgmma's 64-row side. That suits few rows of a, where reading b once is the bottleneck, and any
// weight that is decoded in registers.
//
// The blocks of a cluster split k, and add up their parts through distributed shared memory: no
// workspace, no atomics, a fixed order.
#pragma once

#include "tile/product/epilogue.cuh"
#include "tile/product/main_loop.cuh"

namespace tile::gemm {

template <class Decoder, class E>
TILE_DEVICE void multiply_streaming(const StreamParameters<E::view_count>& p) {
  using Loop = MainLoop<Decoder>;
  constexpr TileConfig config = Loop::config;
  constexpr int consumer_warps = config.tile_n / 16;
  constexpr int consumers = consumer_warps * warp_size;
  struct Shared {
    union {
      typename Loop::Stage ring[Loop::config.stages];
      float sums[Loop::config.tile_m][sums_pitch(Loop::config.tile_n)];
    };
    typename Loop::Pipeline pipeline;
  };
  static_assert(sizeof(Shared) == config.stream_bytes());
  Shared& shared = shared_memory<Shared>();
  const LoopInputs& in = p.inputs;
  const int warp = warp_index();

  // Release early, so that the next kernel's loads use DRAM during this one's epilogue.
  release_successor();
  if (warp == 0 && elect_lane()) shared.pipeline.initialize(Loop::arrivals(1), consumer_warps);
  __syncwarp();
  const auto await_barriers = [] { named_barrier_sync<Loop::config.stream_threads()>(2); };

  // Find the tile, and this block's share of k.
  const int rank = cluster_rank();
  TileGrid::Place place = in.grid.locate(cluster_id());
  if constexpr (!config.is_batched) place.batch[0] = place.batch[1] = 0;
  const TiledResult matrix{{place.batch[0], place.batch[1]}, in.grid.m, in.grid.n};
  const int first_row = place.tile_m * config.tile_m;
  const int first_column = place.tile_n * config.columns();
  const auto range = Loop::k_range(in, rank);

  typename Loop::PipelineState at;
  if (warp >= consumer_warps) {
    Loop::template produce<1>(in, warp - consumer_warps, place, range, true, shared.ring,
                              shared.pipeline, at, await_barriers);
    __syncwarp();
    if (in.cluster_k.value > 1) cluster_sync_shared();
  } else {
    await_barriers();
    if (rank == 0) {
      E::template prefetch<config.tile_m, config.columns(), consumers>(p.views, matrix, first_row,
                                                                       first_column, threadIdx.x);
    }
    Decoder decoder(in, {{place.batch[0], place.batch[1]}, first_row, first_column, range.first_k},
                    warp);
    wait_for_predecessor();
    float sums[config.tile_m / 2];
    Loop::template consume<true>(decoder, sums, warp / 4 * wgmma_rows, range.steps, shared.ring,
                                 shared.pipeline, at,
                                 [&](auto stage) { shared.pipeline.release(stage); });

    // Once no warp reads the ring, overwrite it with the sums, transposed to the result's layout.
    sync_threads<consumers>();
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < config.tile_m / 2; ++i) {
      shared.sums[i / 4 * 8 + lane % 4 * 2 + i % 2][warp * 16 + lane / 4 + i / 2 % 2 * 8] = sums[i];
    }
    // In a cluster of one, the cluster barrier is a block barrier that all must reach at one PC.
    in.cluster_k.value > 1 ? cluster_sync_shared() : sync_threads<consumers>();
    finish_sums<E, config.tile_m, config.tile_n, consumers, true>(
        shared.sums[0], p.views, matrix, first_row, first_column, rank * consumers + threadIdx.x,
        in.cluster_k.value);
  }
  // No block may leave while another reads its sums.
  if (in.cluster_k.value > 1) {
    cluster_arrive_relaxed();
    cluster_wait();
  }
}

}  // namespace tile::gemm

// The Hopper kernel for few rows, where the time goes into reading b once.
//
// The operands are swapped, so that b fills wgmma's 64-row side and the few rows of a its narrow
// one. A block makes one tile. The blocks of a cluster split k, and add up their parts through
// distributed shared memory: no workspace, no atomics, a fixed order.
#pragma once

#include "ops/matmul/scaled_loop.cuh"

namespace opkiln::matmul {

template <class Loop, class E>
TILE_DEVICE void multiply_streaming(const StreamParameters<E::view_count>& p) {
  constexpr Design design = Loop::design;
  constexpr int consumers = design.tile_n / tile::wgmma_rows * tile::warpgroup_size;
  constexpr int consumer_warps = consumers / tile::warp_size;
  constexpr int width = design.tile_n / E::accumulators;
  struct Shared {
    union {
      typename Loop::Stage ring[Loop::design.stages];
      float sums[Loop::design.tile_m][sums_pitch(Loop::design.tile_n)];
    };
    typename Loop::Pipeline pipeline;
  };
  static_assert(sizeof(Shared) == design.stream_bytes());
  Shared& shared = tile::shared_memory<Shared>();
  const HopperInputs& in = p.inputs;
  const int warp = tile::warp_index();

  // At once: the next kernels fill their rings in the gap that this one's end leaves in DRAM's
  // work.
  tile::release_successor();
  if (warp == consumer_warps && tile::elect_lane()) {
    tile::prefetch_descriptor(in.b.whole);
    shared.pipeline.initialize(Loop::arrivals(1), consumer_warps);
  }

  // Find the tile, and this block's share of its depth.
  const int rank = tile::cluster_rank();
  const TileGrid::Place place = in.grid.locate(blockIdx.x / in.cluster_k);
  const Sheet<int, tiled_batch_axes> sheet{{place.batch[0], place.batch[1]}, in.grid.m, in.grid.n};
  const int first_row = place.tile_m * design.tile_m;
  const int first_column = place.tile_n * width;
  const auto [first_k, steps] = Loop::share_of_depth(in, rank);
  __syncthreads();

  typename Loop::Cursor at;
  if (warp >= consumer_warps) {
    if (Loop::produces(warp - consumer_warps)) {
      Loop::template produce<E::accumulators, 1>(in, warp - consumer_warps, place, first_k, steps,
                                                 true, shared.ring, shared.pipeline, at);
    }
    __syncwarp();
  } else {
    if (rank == 0) {
      E::template prefetch<design.tile_m, width, consumers>(p.views, sheet, first_row, first_column,
                                                            threadIdx.x);
    }
    tile::wait_for_predecessor();
    float sums[design.tile_m / 2];
    Loop::template consume<true, (design.tile_m > 64)>(
        sums, warp / 4 * tile::wgmma_rows, steps, shared.ring, shared.pipeline, at,
        [&](auto stage) { shared.pipeline.release(stage); });

    // Once no warp reads the ring, lay the sums over it, turned back to rows of the result.
    tile::sync_threads<consumers>();
    const int lane = threadIdx.x % tile::warp_size;
#pragma unroll
    for (int i = 0; i < design.tile_m / 2; ++i) {
      shared.sums[i / 4 * 8 + lane % 4 * 2 + i % 2][warp * 16 + lane / 4 + i / 2 % 2 * 8] = sums[i];
    }
  }

  tile::cluster_sync_shared();
  if (warp < consumer_warps) {
    finish_sums<E, design.tile_m, design.tile_n, consumers, true>(
        shared.sums[0], p.views, sheet, first_row, first_column, rank * consumers + threadIdx.x,
        in.cluster_k);
  }
  // No block may leave while another reads its sums.
  if (in.cluster_k > 1) {
    tile::cluster_arrive_relaxed();
    tile::cluster_wait();
  }
}

}  // namespace opkiln::matmul

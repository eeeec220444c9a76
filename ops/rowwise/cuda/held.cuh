// Rows that are read once and stay in registers. Narrow ones share a warp, and wide ones spread
// over a cluster.
#pragma once

#include "ops/rowwise/cuda/tile.cuh"

namespace opkiln::rowwise {

template <class Tile, int stage = 0>
TILE_DEVICE void prepare_cluster() {
  if constexpr (stage == Tile::last_stage) {
    tile::fence_barrier_init();
  } else {
    expect_totals<Tile::split>(typename Tile::template Reductions<stage>());
    expect_totals<Tile::split>(typename Tile::template Scans<stage>());
    prepare_cluster<Tile, stage + 1>();
  }
}

template <int stage, bool rematerializes, class Tile>
TILE_DEVICE void run_stages(const auto& p, Tile& own) {
  constexpr Split split = Tile::split;
  if constexpr (stage > 0 && rematerializes) own.rematerialize(p.streamed >> 31);
  own.template begin<stage>(p);
  if constexpr (stage == Tile::last_stage) {
    // A result may replace an input that is constant along the row, which all must have read.
    if constexpr (stage == 0 && split.blocks > 1) tile::cluster_sync();
    if constexpr (stage == 0 && split.blocks == 1) __syncthreads();
    own.template sweep<stage>(p);
    if (blockIdx.x % split.blocks == 0) own.store_row_results(p);
  } else {
    own.template sweep<stage>(p);
    own.template reset_totals<stage>();
    own.add_chunks(typename Tile::template Reductions<stage>(), true);
    reduce<split>(typename Tile::template Reductions<stage>(), own.totals);
    scan<split>(typename Tile::template Scans<stage>(), own.running, own.totals);
    run_stages<stage + 1, rematerializes>(p, own);
  }
}

/// With `rematerializes`, each stage starts again from the packed inputs.
template <class Tile, bool rematerializes>
TILE_DEVICE void run_held(const auto& p) {
  constexpr Split split = Tile::split;
  if (p.releases_early) tile::release_successor();
  if constexpr (split.blocks > 1) {
    if (threadIdx.x == 0) prepare_cluster<Tile>();
    tile::cluster_arrive_relaxed();
  }
  Tile own(p, blockIdx.x / split.blocks);
  const int first = blockIdx.x % split.blocks * split.tile_columns;
  own.place.first_column = first;
  own.place.columns = tile::min(split.tile_columns, split.n - first);

  // Prefetch to L2 before the PDL wait, which then hides the DRAM latency.
  own.template prefetch<~0U>(p);
  tile::wait_for_predecessor();
  // A long row is faster if what only later stages read, such as a weight, is asked for first.
  // ptxas moves no load across the release.
  if constexpr (split.blocks > 1) own.template load<~0U, 1U>(p);
  tile::release_successor();
  if constexpr (split.n > 0) own.template load<split.blocks == 1 ? ~0U : 1U>(p);
  __syncwarp();  // Or ptxas may hold a load back until an earlier one has freed its registers.
  if constexpr (split.blocks > 1) tile::cluster_wait();  // Now every block can take totals.
  run_stages<0, rematerializes>(p, own);
}

}  // namespace opkiln::rowwise

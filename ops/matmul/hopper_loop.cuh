// The main loop that both Hopper kernels share: one thread keeps a ring of tiles loading, and
// warpgroups multiply them as they arrive.
#pragma once

#include "ops/matmul/epilogue.cuh"
#include "tile/pipeline.cuh"
#include "tile/shared_tile.cuh"
#include "tile/tma.cuh"
#include "tile/wgmma.cuh"

namespace opkiln::matmul {

/// Where one input's tile comes from. Its rows are two halves, which a gated product takes from
/// distant parts of b.
template <class Tile, int box_rows>
struct TileSource {
  const tile::TensorMap& map;
  int first_half;
  int second_half;
  int batch[tiled_batch_axes];
  bool multicast;  ///< The two blocks of the cluster want this tile, and each loads half for both.
  tile::CachePolicy policy;

  TILE_DEVICE tile::Coordinates box_at(int row, int k) const {
    const int source_row =
        row < Tile::rows / 2 ? first_half + row : second_half + row - Tile::rows / 2;
    return {Tile::k_major ? k : source_row, Tile::k_major ? source_row : k, batch[0], batch[1]};
  }
  TILE_DEVICE void load(Tile& to, int k, tile::Barrier& barrier) const {
#pragma unroll
    for (int row = 0; row < Tile::rows; row += box_rows) {
      if (!multicast) {
        tile::load_box(to.from_row(row), map, box_at(row, k), barrier, policy);
      } else if (row / box_rows % 2 == tile::cluster_rank()) {
        tile::multicast_box(to.from_row(row), map, box_at(row, k), barrier, 0b11);
      }
    }
  }
  TILE_DEVICE void prefetch(int k) const {
#pragma unroll
    for (int row = 0; row < Tile::rows; row += box_rows) tile::prefetch_box(map, box_at(row, k));
  }
};

template <class T_, Design design_, bool a_k_major, int a_box_rows, bool b_k_major, int b_box_rows>
struct HopperLoop {
  using T = T_;
  static constexpr Design design = design_;
  static constexpr int stages = design.stages;
  static constexpr int step_depth = design.stage_tiles * tile::tile_depth;
  using ATile = tile::SharedTile<T, design.tile_m, a_k_major>;
  using BTile = tile::SharedTile<T, design.tile_n, b_k_major>;
  using Pipeline = tile::Pipeline<stages>;
  using Cursor = tile::Cursor<stages>;

  struct Stage {
    ATile a[design.stage_tiles];
    BTile b[design.stage_tiles];
  };

  /// By one thread: loads `steps` stages of the tile at `place`, from depth `first_k`. For a
  /// kernel's first tile it also waits for the previous kernel, having put b on its way.
  template <int accumulators>
  static TILE_DEVICE void produce(const HopperInputs& in, const TileGrid::Place& place, int first_k,
                                  int steps, bool is_first_tile, Stage* ring, Pipeline& pipeline,
                                  Cursor& at) {
    const int row = place.tile_m * design.tile_m;
    const int column = place.tile_n * (design.tile_n / accumulators);
    const int* batch = place.batch;
    const TileSource<ATile, a_box_rows> a{
        in.a,
        row,
        row + design.tile_m / 2,
        {batch[0] * in.a_batch_steps[0], batch[1] * in.a_batch_steps[1]},
        in.cluster_n > 1,
        tile::CachePolicy::of(false)};
    const TileSource<BTile, b_box_rows> b{
        in.b,
        column,
        column + (accumulators > 1 ? in.grid.n : design.tile_n / 2),
        {batch[0] * in.b_batch_steps[0], batch[1] * in.b_batch_steps[1]},
        in.cluster_m > 1,
        tile::CachePolicy::of(in.b_is_read_once)};
    const auto load = [&](const auto& source, auto& tiles, int step, int stage) {
#pragma unroll
      for (int i = 0; i < design.stage_tiles; ++i) {
        source.load(tiles[i], first_k + step * step_depth + i * tile::tile_depth,
                    pipeline.full(stage));
      }
    };

    int step = 0;
    if (is_first_tile) {
      // A constant b can fill the ring at once. Any other can still come as far as L2.
      const int early = tile::min(steps, stages);
      if (in.constant_b) {
#pragma unroll 1
        for (; step < early; ++step, at.advance()) {
          pipeline.acquire(at, sizeof(Stage));
          load(b, ring[step].b, step, step);
        }
      } else {
#pragma unroll 1
        for (int k = 0; k < early * step_depth; k += tile::tile_depth) b.prefetch(first_k + k);
      }
      tile::wait_for_predecessor();
#pragma unroll 1
      for (int stage = 0; stage < step; ++stage) load(a, ring[stage].a, stage, stage);
    }
#pragma unroll 1
    for (; step < steps; ++step, at.advance()) {
      pipeline.acquire(at, sizeof(Stage));
      load(b, ring[at.stage].b, step, at.stage);
      load(a, ring[at.stage].a, step, at.stage);
    }
  }

  /// By one warpgroup: sums = its 64 rows of a, from `row`, times all of b; or, `swapped`, its 64
  /// rows of b times all of a. With `overlaps`, a stage is queued before the last one has finished,
  /// which keeps the tensor cores busy but holds each stage for longer. `steps` is at least 1.
  template <bool swapped, bool overlaps, int count, class Release>
  static TILE_DEVICE void consume(float (&sums)[count], int row, int steps, const Stage* ring,
                                  Pipeline& pipeline, Cursor& at, Release release) {
    u32 previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.advance()) {
      pipeline.wait(at);
      tile::pin_registers(sums);
      tile::wgmma_begin();
#pragma unroll
      for (int k = 0; k < step_depth; k += tile::wgmma_depth) {
        const ATile& a = ring[at.stage].a[k / tile::tile_depth];
        const BTile& b = ring[at.stage].b[k / tile::tile_depth];
        const int inner = k % tile::tile_depth;
        const bool adds = k > 0 || step > 0;
        if constexpr (swapped) {
          tile::wgmma<T, b_k_major, a_k_major>(sums, b.descriptor(row, inner),
                                               a.descriptor(0, inner), adds);
        } else {
          tile::wgmma<T, a_k_major, b_k_major>(sums, a.descriptor(row, inner),
                                               b.descriptor(0, inner), adds);
        }
      }
      tile::wgmma_commit();
      tile::wgmma_wait<overlaps ? 1 : 0>();
      if (!overlaps || step > 0) release(overlaps ? previous : at.stage);
      previous = at.stage;
    }
    if constexpr (overlaps) {
      tile::wgmma_wait<0>();
      release(previous);
    }
    tile::pin_registers(sums);
  }
};

}  // namespace opkiln::matmul

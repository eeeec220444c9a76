// The main loop that both Hopper kernels share: a few threads keep a ring of tiles loading, and
// warpgroups multiply them as they arrive.
#pragma once

#include "ops/matmul/epilogue.cuh"
#include "tile/pipeline.cuh"
#include "tile/shared_tile.cuh"
#include "tile/tma.cuh"
#include "tile/wgmma.cuh"

namespace opkiln::matmul {

/// One thread's share of the loads of one input's tile: box `feeder`, and every `feeders`-th after
/// it. A thread that issued all of a stage's boxes would take longer than their products do.
///
/// The tile has `parts` runs of rows, which a gated product takes from distant parts of b. Rows
/// past the edge keep what the stage held, and their sums are dropped.
template <class Tile, int box_rows, int parts, int feeders>
class Feed {
 public:
  TILE_DEVICE Feed(const Input& input, const TileGrid::Place& place, int first_row, int part_rows,
                   int feeder)
      : batch_{place.batch[0] * input.batch_steps[0], place.batch[1] * input.batch_steps[1]},
        mode_(input.mode),
        // The two blocks of a cluster each load half for both.
        issues_(mode_ != LoadMode::multicast || feeder == tile::cluster_rank()),
        first_box_row_(feeder * box_rows) {
    constexpr int run = Tile::rows / parts;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int row = first_box_row_ + i * feeders * box_rows;
      const int left = row < Tile::rows ? tile::max(part_rows - first_row - row % run, 0) : 0;
      const int lines = Tile::k_major || left == 0 ? tile::min(left, box_rows) : box_rows;
      boxes_[i] = {lines == box_rows ? &input.whole : &input.edge,
                   row / run * part_rows + first_row + row % run, lines > 0};
      bytes_ += lines * tile::line_bytes;
    }
  }

  TILE_DEVICE u32 bytes() const { return bytes_; }

  TILE_DEVICE void load(Tile& tile, int k, tile::Barrier& barrier) const {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if (!issues_ || !boxes_[i].is_live) continue;
      void* to = tile.from_row(first_box_row_ + i * feeders * box_rows);
      if (mode_ == LoadMode::once) {
        tile::load_box_once(to, *boxes_[i].map, coordinates(i, k), barrier);
      } else if (feeders == 2 && mode_ == LoadMode::multicast) {
        tile::multicast_box(to, *boxes_[i].map, coordinates(i, k), barrier, 0b11);
      } else {
        tile::load_box(to, *boxes_[i].map, coordinates(i, k), barrier);
      }
    }
  }
  TILE_DEVICE void prefetch(int k) const {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if (issues_ && boxes_[i].is_live) tile::prefetch_box(*boxes_[i].map, coordinates(i, k));
    }
  }
  TILE_DEVICE void prefetch_descriptor() const {
    if (boxes_[0].is_live) tile::prefetch_descriptor(*boxes_[0].map);
  }

 private:
  struct Box {
    const tile::TensorMap* map;
    int row;
    bool is_live;
  };
  static constexpr int count = tile::ceil_div(Tile::rows / box_rows, feeders);

  TILE_DEVICE tile::Coordinates coordinates(int box, int k) const {
    const int row = boxes_[box].row;
    return {Tile::k_major ? k : row, Tile::k_major ? row : k, batch_[0], batch_[1]};
  }

  Box boxes_[count];
  int batch_[tiled_batch_axes];
  LoadMode mode_;
  bool issues_;
  int first_box_row_;
  u32 bytes_ = 0;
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

  /// By one thread in each of 2 * `feeders` warps: loads `steps` stages of the tile at `place`,
  /// from depth `first_k`. For a kernel's first tile it waits for the previous kernel as need be.
  template <int accumulators, int feeders>
  static TILE_DEVICE void produce(const HopperInputs& in, int warp, const TileGrid::Place& place,
                                  int first_k, int steps, bool is_first_tile, Stage* ring,
                                  Pipeline& pipeline, Cursor& at) {
    const auto run = [&](const auto& feed, auto tiles) {
      int k = first_k;
#pragma unroll 1
      for (int step = 0; step < steps; ++step, at.advance()) {
        pipeline.acquire(at, design.stage_tiles * feed.bytes());
#pragma unroll
        for (int i = 0; i < design.stage_tiles; ++i, k += tile::tile_depth) {
          feed.load((ring[at.stage].*tiles)[i], k, pipeline.full(at.stage));
        }
      }
    };
    if (warp < feeders) {
      const Feed<BTile, b_box_rows, accumulators, feeders> b(
          in.b, place, place.tile_n * (design.tile_n / accumulators), in.grid.n, warp);
      // A constant b fills the ring at once. Any other can still come as far as L2.
      if (is_first_tile && !in.constant_b) {
        const int early = tile::min(steps, stages) * step_depth;
#pragma unroll 1
        for (int k = 0; k < early; k += tile::tile_depth) b.prefetch(first_k + k);
        tile::wait_for_predecessor();
      }
      run(b, &Stage::b);
    } else {
      const Feed<ATile, a_box_rows, 1, feeders> a(in.a, place, place.tile_m * design.tile_m,
                                                  in.grid.m, warp - feeders);
      if (is_first_tile) {
        a.prefetch_descriptor();
        tile::wait_for_predecessor();
      }
      run(a, &Stage::a);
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

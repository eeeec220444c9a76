// The main loop that both Hopper kernels share: a few threads keep a ring of tiles loading, and
// warpgroups multiply them as they arrive.
#pragma once

#include "ops/matmul/epilogue.cuh"
#include "tile/products.cuh"
#include "tile/stages.cuh"
#include "tile/tma.cuh"

namespace opkiln::matmul {

TILE_DEVICE void prefetch_descriptors(const Input& input) {
  tile::prefetch_descriptor(input.whole);
  tile::prefetch_descriptor(input.edge);
}

/// One thread's share of the loads of one input's tile: box `feeder`, and every `feeders`-th after
/// it. A thread that issued all of a stage's boxes would take longer than their products do.
///
/// The tile has `parts` runs of rows, which a gated product takes from distant parts of b. Rows
/// past the edge keep what the stage held, and their sums are dropped.
template <class Tile, int box_rows, int parts, int feeders, bool may_multicast = feeders == 2>
class Feed {
 public:
  TILE_DEVICE Feed(const Input& input, const TileGrid::Place& place, int first_row, int part_rows,
                   int feeder)
      : batch_{place.batch[0] * input.batch_steps[0], place.batch[1] * input.batch_steps[1]},
        mode_(input.mode),
        // The two blocks of a cluster each load half for both.
        issues_(mode_ != LoadMode::multicast || feeders == 1 || feeder == tile::cluster_rank()),
        first_box_row_(feeder * box_rows) {
    constexpr int run = Tile::rows / parts;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int row = first_box_row_ + i * feeders * box_rows;
      const int part = parts > 1 ? row / run : 0;
      const int row_in_part = first_row + row - part * run;
      const int left = row < Tile::rows ? tile::max(part_rows - row_in_part, 0) : 0;
      const int lines = Tile::k_major || left == 0 ? tile::min(left, box_rows) : box_rows;
      boxes_[i] = {lines == box_rows ? &input.whole : &input.edge, part * part_rows + row_in_part,
                   lines > 0};
      if (may_multicast && feeders == 1 && mode_ == LoadMode::multicast) {
        boxes_[i].is_live &= i % 2 == tile::cluster_rank();
      }
      bytes_ += lines * tile::line_bytes;
    }
  }

  TILE_DEVICE u32 bytes() const { return bytes_; }
  /// For a tile that turns out, on the device, to have no other reader.
  TILE_DEVICE void read_once() { mode_ = LoadMode::once; }

  TILE_DEVICE void load(Tile& tile, int k, tile::Barrier& barrier) const {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if (!issues_ || !boxes_[i].is_live) continue;
      void* to = tile.from_row(first_box_row_ + i * feeders * box_rows);
      if (mode_ == LoadMode::once) {
        tile::load_box_once(to, *boxes_[i].map, coordinates(i, k), barrier);
      } else if (may_multicast && mode_ == LoadMode::multicast) {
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
  static constexpr int line_depth = tile::line_bytes / sizeof(T);
  static constexpr int step_depth = design.stage_tiles * line_depth;
  using ATile = tile::SharedPanel<T, design.tile_m, a_k_major>;
  using BTile = tile::SharedPanel<T, design.tile_n, b_k_major>;
  using Pipeline = tile::StageBarriers<stages>;
  using Cursor = tile::Cursor<stages>;

  struct Stage {
    ATile a[design.stage_tiles];
    BTile b[design.stage_tiles];
  };

  struct Depth {
    int first_k;
    int steps;
  };
  /// Of the block that takes this part of k.
  static TILE_DEVICE Depth share_of_depth(const HopperInputs& in, u32 part) {
    const u32 steps = tile::ceil_div(in.grid.k, step_depth);
    const int first = steps * part / in.cluster_k;
    return {first * step_depth, static_cast<int>(steps * (part + 1) / in.cluster_k) - first};
  }

  /// Those that `produce` makes at each stage.
  static TILE_DEVICE constexpr int arrivals(int feeders) { return 2 * feeders; }
  /// Whether this lane takes part in `produce`.
  static TILE_DEVICE bool produces(int /*warp*/) { return tile::elect_lane(); }

  /// Loads `steps` stages of one input, from depth `k`, into the member `tiles` of each.
  template <class TileFeed, class Tiles>
  static TILE_DEVICE void fill(const TileFeed& feed, Tiles tiles, int k, int steps, Stage* ring,
                               Pipeline& pipeline, Cursor& at) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.advance(), k += step_depth) {
      pipeline.acquire(at, design.stage_tiles * feed.bytes());
#pragma unroll
      for (int i = 0; i < design.stage_tiles; ++i) {
        feed.load((ring[at.stage].*tiles)[i], k + i * line_depth, pipeline.full(at.stage));
      }
    }
  }

  /// By one thread in each of 2 * `feeders` warps: loads `steps` stages of the tile at `place`,
  /// from depth `first_k`. For a kernel's first tile it waits for the previous kernel as need be.
  template <int accumulators, int feeders, bool may_multicast = feeders == 2>
  static TILE_DEVICE void produce(const HopperInputs& in, int warp, const TileGrid::Place& place,
                                  int first_k, int steps, bool is_first_tile, Stage* ring,
                                  Pipeline& pipeline, Cursor& at) {
    if (warp < feeders) {
      const Feed<BTile, b_box_rows, accumulators, feeders, may_multicast> b(
          in.b, place, place.tile_n * (design.tile_n / accumulators), in.grid.n, warp);
      // A constant b fills the ring at once. Any other can still come as far as L2.
      if (is_first_tile && !in.constant_b) {
        const int early = tile::min(steps, stages) * step_depth;
#pragma unroll 1
        for (int k = 0; k < early; k += line_depth) b.prefetch(first_k + k);
        tile::wait_for_predecessor();
      }
      fill(b, &Stage::b, first_k, steps, ring, pipeline, at);
    } else {
      const Feed<ATile, a_box_rows, 1, feeders, may_multicast> a(
          in.a, place, place.tile_m * design.tile_m, in.grid.m, warp - feeders);
      if (is_first_tile) {
        prefetch_descriptors(in.a);
        tile::wait_for_predecessor();
      }
      fill(a, &Stage::a, first_k, steps, ring, pipeline, at);
    }
  }

  /// By one warpgroup: sums = its 64 rows of a, from `row`, times all of b; or, `swapped`, its 64
  /// rows of b times all of a. With `overlaps`, a stage is queued before the last one has finished,
  /// which keeps the tensor cores busy but holds each stage for longer. `steps` is at least 1.
  template <bool swapped, bool overlaps, int count, class Barriers, class Release>
  static TILE_DEVICE void consume(float (&sums)[count], int row, int steps, const Stage* ring,
                                  Barriers& pipeline, Cursor& at, Release release) {
    u32 previous = 0;
    tile::define_registers(sums);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.advance()) {
      pipeline.wait(at);
      tile::pin_registers(sums);
      tile::wgmma_begin();
#pragma unroll
      for (int i = 0; i < design.stage_tiles; ++i) {
        const Stage& stage = ring[at.stage];
        if constexpr (swapped) {
          tile::multiply_by_warpgroup(sums, stage.b[i], row, stage.a[i], i > 0 || step > 0);
        } else {
          tile::multiply_by_warpgroup(sums, stage.a[i], row, stage.b[i], i > 0 || step > 0);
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

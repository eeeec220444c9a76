// One warp's TMA loads of an input's tiles.
#pragma once

#include "tile/product/parameters.cuh"
#include "tile/tma.cuh"

namespace tile::gemm {

using Batch = int[tiled_batch_axes];

template <LoadMode mode>
struct ModeTag {};

template <LoadMode mode>
TILE_DEVICE void load_box_in(ModeTag<mode>, void* to, const TensorMap& map, Coordinates at,
                             Barrier& barrier) {
  if constexpr (mode == LoadMode::plain) load_box(to, map, at, barrier);
  if constexpr (mode == LoadMode::once) load_box_once(to, map, at, barrier);
  if constexpr (mode == LoadMode::multicast) multicast_box(to, map, at, barrier, 0b11);
  if constexpr (mode == LoadMode::multicast_once) multicast_box_once(to, map, at, barrier, 0b11);
}

/// Calls `body(tag)`, so that a loop of loads inside it tests the mode only once.
template <bool may_multicast, class Body>
TILE_DEVICE void with_mode(LoadMode mode, Body body) {
  if (mode == LoadMode::once) {
    body(ModeTag<LoadMode::once>{});
  } else if (!may_multicast || mode == LoadMode::plain) {
    body(ModeTag<LoadMode::plain>{});
  } else if constexpr (may_multicast) {
    mode == LoadMode::multicast ? body(ModeTag<LoadMode::multicast>{})
                                : body(ModeTag<LoadMode::multicast_once>{});
  }
}

/// Loads box `loader` of each tile, and every `loaders`-th after it. A whole warp makes it, from
/// uniform values, so that the loads need no moves to uniform registers.
///
/// The tile has `parts` runs of rows, each from its own `part_rows` of the input. Rows past the
/// edge keep what the stage held, and their sums are dropped.
template <class Tile, int box_rows, int parts, int loaders, bool may_multicast>
class TileLoader {
 public:
  TILE_DEVICE TileLoader(const TmaInput& input, const Batch& batch, int first_row, int part_rows,
                         int loader)
      : batch_{batch[0] * input.batch_steps[0], batch[1] * input.batch_steps[1]},
        mode_(input.mode),
        // The two blocks of a cluster each load half for both.
        issues_(mode_ < LoadMode::multicast || loaders == 1 || loader == cluster_rank()),
        first_box_row_(loader * box_rows) {
    constexpr int run = Tile::rows / parts;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int row = first_box_row_ + i * loaders * box_rows;
      const int part = parts > 1 ? row / run : 0;
      const int row_in_part = first_row + row - part * run;
      const int left = row < Tile::rows ? max(part_rows - row_in_part, 0) : 0;
      const int lines = Tile::k_major || left == 0 ? min(left, box_rows) : box_rows;
      boxes_[i] = {lines == box_rows ? &input.whole : &input.edge, part * part_rows + row_in_part,
                   lines > 0};
      if (may_multicast && loaders == 1 && mode_ >= LoadMode::multicast) {
        boxes_[i].is_live &= i % 2 == cluster_rank();
      }
      bytes_ += lines * line_bytes;
    }
  }

  /// The bytes that this loader's boxes bring for each 128-byte line of k.
  TILE_DEVICE u32 bytes() const { return bytes_; }
  /// Switches to evict-first loads, for a tile that turns out at run time to have no other reader.
  TILE_DEVICE void read_once() { mode_ = LoadMode::once; }

  TILE_DEVICE void with_mode(auto body) const { gemm::with_mode<may_multicast>(mode_, body); }

  /// By one lane: starts loading a stage, from depth `k` on.
  template <int lines>
  TILE_DEVICE void load(auto mode, Tile (&tiles)[lines], int k, Barrier& barrier) const {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if (!issues_ || !boxes_[i].is_live) continue;
#pragma unroll
      for (int line = 0; line < lines; ++line) {
        load_box_in(mode, tiles[line].from_row(first_box_row_ + i * loaders * box_rows),
                    *boxes_[i].map, coordinates(i, k + line * Tile::columns), barrier);
      }
    }
  }
  /// Prefetches one line of k to L2.
  TILE_DEVICE void prefetch(int k) const {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if (issues_ && boxes_[i].is_live) prefetch_box(*boxes_[i].map, coordinates(i, k));
    }
  }

 private:
  struct Box {
    const TensorMap* map;
    int row;
    bool is_live;
  };
  static constexpr int count = ceil_div(Tile::rows / box_rows, loaders);

  TILE_DEVICE Coordinates coordinates(int box, int k) const {
    const int row = boxes_[box].row;
    return {Tile::k_major ? k : row, Tile::k_major ? row : k, batch_[0], batch_[1]};
  }

  Box boxes_[count];
  Batch batch_;
  LoadMode mode_;
  bool issues_;
  int first_box_row_;
  u32 bytes_ = 0;
};

}  // namespace tile::gemm

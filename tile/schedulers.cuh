// Tile schedulers for a persistent grid of any size along x. Loop over one in `kernel` and in
// `produce`, and both see the same tiles in the same order. So do all blocks of a cluster.
#pragma once

#include "tile/block.cuh"
#include "tile/tile_order.cuh"

namespace tile {

/// This block's share of `count` jobs, each given as `locate(index)`. A block takes `run`
/// neighbouring jobs at a time.
template <class Locate>
class Jobs {
 public:
  TILE_DEVICE Jobs(u32 count, Locate locate, u32 run = 1)
      : count_(count), run_(run), locate_(locate) {}

  struct End {};
  TILE_DEVICE Jobs begin() const { return *this; }
  TILE_DEVICE End end() const { return {}; }
  TILE_DEVICE bool operator!=(End) const { return index() < count_; }
  TILE_DEVICE void operator++() { ++round_; }
  TILE_DEVICE auto operator*() const { return locate_(index()); }

 private:
  TILE_DEVICE u32 index() const {
    return (round_ / run_ * cluster_count() + cluster_index()) * run_ + round_ % run_;
  }

  u32 count_;
  u32 run_;
  Locate locate_;
  u32 round_ = 0;
};

/// This block's share of the indices [0, count). A negative `count` gives none.
TILE_DEVICE auto each_index(int count) {
  return Jobs(max(count, 0), [](u32 index) { return static_cast<int>(index); });
}

struct Corner {
  int row;
  int column;
};

/// The corners of a matrix's tiles, in an order that keeps the inputs of a product in L2.
template <int tile_rows, int tile_columns>
TILE_DEVICE auto each_tile(int rows, int columns) {
  const u32 down = ceil_div<u32>(rows, tile_rows);
  const u32 across = ceil_div<u32>(columns, tile_columns);
  return Jobs(down * across, [=](u32 index) {
    const auto [row, column] = grouped_place(index, down, across, ceil_div(2048, tile_rows));
    return Corner{static_cast<int>(row) * tile_rows, static_cast<int>(column) * tile_columns};
  });
}

struct RowsOf {
  int problem;
  int row;
};

/// Row tiles for `problems` problems of `rows` each, where later rows take longer, as under a
/// causal mask. A block takes a long tile and then a short one, which balances the load while
/// keeping few problems in L2 at a time.
template <int tile_rows>
TILE_DEVICE auto each_causal_tile(int problems, int rows) {
  const u32 tiles = ceil_div<u32>(rows, tile_rows);
  const auto locate = [=](u32 index) {
    const u32 turn = index % tiles;
    const u32 tile = turn % 2 == 0 ? tiles - 1 - turn / 2 : turn / 2;
    return RowsOf{static_cast<int>(index / tiles), static_cast<int>(tile) * tile_rows};
  };
  return Jobs(problems * tiles, locate, problems * tiles > cluster_count() ? 2 : 1);
}

}  // namespace tile

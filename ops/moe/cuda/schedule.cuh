// The grouped tile scheduler. Each block builds the same table from the offsets, in shared memory.
#pragma once

#include "ops/moe/cuda/parameters.cuh"
#include "tile/grid.cuh"

namespace opkiln::moe {

/// Some rows of one group, by one tile of its columns.
struct GroupTile {
  int group;
  int first_row;
  int rows;
  int column;
  bool is_whole_group;
};

/// Where each group's rows and tiles start. A group that is too tall for one tile is cut into equal
/// parts, of whole steps of `row_step` rows.
template <int capacity, int tile_rows, bool is_sorted>
class TileTable {
 public:
  /// By one warp. Each lane takes a run of groups; those past the last are empty.
  TILE_DEVICE void fill(const auto& p) {
    constexpr int run = capacity / tile::warp_size;
    const int lane = tile::fresh_lane_index();
    const auto before_lane = [&](int value, auto combine) {
      value = __shfl_up_sync(tile::all_lanes, tile::scan_lanes(value, combine), 1);
      return lane == 0 ? 0 : value;
    };
    int starts[run + 1];
#pragma unroll
    for (int i = 0; i <= run; ++i) {
      starts[i] =
          p.groups.offset(tile::min<int>(lane * run + i, p.groups.count), 0, p.inputs.grid.m);
    }
#pragma unroll
    for (int i = 1; i <= run; ++i) starts[i] = tile::max(starts[i], starts[i - 1]);
    const int least = before_lane(starts[run], [](int a, int b) { return tile::max(a, b); });
    int tiles[run + 1] = {};
#pragma unroll
    for (int i = 0; i <= run; ++i) {
      starts[i] = tile::max(starts[i], least);
      if (i > 0)
        tiles[i] = tiles[i - 1] + tile::ceil_div<u32>(starts[i] - starts[i - 1], tile_rows);
    }
    const int earlier = before_lane(tiles[run], [](int a, int b) { return a + b; });
#pragma unroll
    for (int i = 0; i <= run; ++i) {
      if (i < run || lane == tile::warp_size - 1) {
        entries_[lane * run + i] = {starts[i], earlier + tiles[i]};
      }
    }
  }

  TILE_DEVICE int first_row() const { return entries_[0].start; }
  TILE_DEVICE int end_row() const { return entries_[capacity].start; }
  TILE_DEVICE u32 tile_count(u32 columns) const {
    return entries_[capacity].tiles_before * columns;
  }

  /// By a whole warp. A group's tiles are neighbours, so its rows and weights come from DRAM once.
  TILE_DEVICE GroupTile locate(u32 index, u32 columns, u32 row_step = 16) const {
    constexpr u32 band_rows = 2048;
    const int lane = tile::fresh_lane_index();
    int passed = 0;
#pragma unroll
    for (int i = 1; i <= capacity; i += tile::warp_size) {
      passed += entries_[i + lane].tiles_before * columns <= index;
    }
    const int group = __reduce_add_sync(tile::all_lanes, passed);
    const Entry entry = entries_[group];
    const Entry next = entries_[group + 1];
    const u32 parts = next.tiles_before - entry.tiles_before;
    const int rows = next.start - entry.start;
    index -= entry.tiles_before * columns;
    if (parts == 1) return {group, entry.start, rows, static_cast<int>(index), true};
    // The bands are equally tall: a thin last one would read all of the weight for little work.
    constexpr u32 band = band_rows / tile_rows;
    const u32 bands = tile::max((parts + band / 2) / band, 1U);
    const auto [part, column] =
        tile::grouped_place(index, parts, columns, tile::ceil_div(parts, bands));
    const int height = tile::ceil_div<u32>(rows, row_step * parts) * row_step;
    const int row = part * height;
    return {group, entry.start + row, tile::min(height, rows - row), static_cast<int>(column),
            false};
  }

 private:
  struct alignas(8) Entry {
    int start;
    int tiles_before;
  };
  Entry entries_[capacity + 1];
};

/// The table for so few picks that they rarely share an expert: each pick is a one-row tile, so no
/// sort is needed.
template <int capacity, int tile_rows>
class TileTable<capacity, tile_rows, false> {
 public:
  /// By one warp.
  TILE_DEVICE void fill(const auto& p) {
    const int pick = tile::lane_index();
    const int expert = p.picks.expert_of(pick < p.picks.count ? p.picks.id_of(pick) : -1);
    const u32 here = __ballot_sync(tile::all_lanes, expert < p.picks.experts);
    if (expert < p.picks.experts) entries_[__popc(here & ((1U << pick) - 1))] = {expert, pick};
    if (pick == 0) count_ = __popc(here);
  }

  TILE_DEVICE u32 tile_count(u32 columns) const { return count_ * columns; }

  TILE_DEVICE GroupTile locate(u32 index, u32 columns, u32 /*row_step*/ = 1) const {
    const Entry entry = entries_[index / columns];
    return {entry.expert, entry.pick, 1, static_cast<int>(index % columns), true};
  }

 private:
  struct alignas(8) Entry {
    int expert;
    int pick;
  };
  Entry entries_[capacity];
  int count_;
};

}  // namespace opkiln::moe

// How the rows and the columns of a tile in registers are spread over the threads.
//
// A layout is one axis for the rows and one for the columns. Each has:
//
//   size                  Its length.
//   slots, at(), holds()  How many of its indices a thread has, the index in each slot, and whether
//                         that is below `size`.
//   run, span             The slots that cover one contiguous range, in a thread and in a warp.
//   lanes, warps, blocks  How many lanes, warps and blocks the axis is spread over.
#pragma once

#include "tile/block.cuh"

namespace tile::detail {

/// Stands for the rows of a PerColumn, or the columns of a PerRow.
struct Broadcast {
  static constexpr int size = 1;
  static constexpr int slots = 1;
  static constexpr int run = 1;
  static constexpr int blocks = 1;
  static constexpr int row_lanes = 0;
  static constexpr int row_warps = 0;
  static constexpr bool is_mma = false;
  static TILE_DEVICE int at(int) { return 0; }
  static TILE_DEVICE bool holds(int) { return true; }
};

/// Neighbouring lanes of neighbouring warps share a row.
template <int lanes_, int warps_, int blocks_ = 1>
struct ColumnAxis {
  static constexpr int lanes = lanes_;
  static constexpr int warps = warps_;
  static constexpr int blocks = blocks_;
  static constexpr int lane_stride = 1;
  /// The threads that share a row, which the two axes of a layout agree on.
  static constexpr int row_lanes = lanes;
  static constexpr int row_warps = warps;
  /// A line is a set of threads that hold the whole axis between them.
  static constexpr int lines = block_threads / (lanes * warps);

  static TILE_DEVICE int lane() { return threadIdx.x % lanes; }
  static TILE_DEVICE int warp() {
    return warps == block_warps ? threadIdx.x / warp_size : threadIdx.x / warp_size % warps;
  }
  static TILE_DEVICE int line() {
    if (lines == 1) return 0;
    return threadIdx.x / (warps * warp_size) * (warp_size / lanes) + lane_index() / lanes;
  }
};

/// The rows that go with ColumnAxis<row_lanes, row_warps>.
template <int row_lanes_, int row_warps_>
struct RowAxis {
  static constexpr int row_lanes = row_lanes_;
  static constexpr int row_warps = row_warps_;
  static constexpr int lanes = warp_size / row_lanes;
  static constexpr int warps = block_warps / row_warps;
  static constexpr int blocks = 1;
  static constexpr int lane_stride = row_lanes;
  static constexpr int lines = row_lanes * row_warps;
  static constexpr int run = 1;

  static TILE_DEVICE int lane() { return lane_index() / row_lanes; }
  static TILE_DEVICE int warp() { return warps == 1 ? 0 : threadIdx.x / (row_warps * warp_size); }
  static TILE_DEVICE int line() {
    return threadIdx.x / warp_size % row_warps * row_lanes + threadIdx.x % row_lanes;
  }
};

/// Rows go round-robin to groups of `threads`.
template <int size_, int threads>
struct CyclicRows : RowAxis<min(threads, warp_size), ceil_div(threads, warp_size)> {
  static_assert(block_threads % threads == 0 &&
                    (threads % warp_size == 0 || warp_size % threads == 0),
                "the threads of a row divide the block's, and are a power of two or whole warps");
  static constexpr int size = size_;
  static constexpr int groups = block_threads / threads;
  static constexpr int slots = ceil_div(size, groups);
  static constexpr int span = 1;
  static constexpr bool is_mma = false;
  static TILE_DEVICE int at(int slot) {
    return slot * groups + (groups == 1 ? 0 : threadIdx.x / threads);
  }
  static TILE_DEVICE bool holds(int slot) { return (slot + 1) * groups <= size || at(slot) < size; }
};

/// Runs of `run` contiguous columns go round-robin to `threads` threads in each of `blocks`.
template <int size_, int threads, int run_, int blocks>
struct CyclicColumns : ColumnAxis<min(threads, warp_size), ceil_div(threads, warp_size), blocks> {
  static_assert(run_ > 0 && 8 % run_ == 0, "a run is 1, 2, 4 or 8 columns");
  static_assert(blocks == 1 || threads >= warp_size,
                "a row of a ClusterTile needs at least a warp of each block: take fewer rows");
  static constexpr int size = size_;
  static constexpr int run = run_;
  static constexpr int span = run;
  static constexpr int round = blocks * threads * run;
  static constexpr int slots = ceil_div(size, round) * run;
  static constexpr bool is_mma = false;
  static TILE_DEVICE int at(int slot) {
    const int thread = threads == block_threads ? threadIdx.x : threadIdx.x % threads;
    return ((slot / run * blocks + (blocks == 1 ? 0 : block_rank())) * threads + thread) * run +
           slot % run;
  }
  static TILE_DEVICE bool holds(int slot) {
    return (slot / run + 1) * round <= size || at(size % run == 0 ? slot / run * run : slot) < size;
  }
};

/// Rows in the accumulator layout. Warps take 16 rows round-robin, or every warp has every row.
template <int size_, int row_warps>
struct MmaRows : RowAxis<4, row_warps> {
  static_assert(size_ > 0 && size_ % 16 == 0, "the rows of an MmaTile are a multiple of 16");
  using Axis = RowAxis<4, row_warps>;
  static constexpr int size = size_;
  static constexpr int slots = size / (8 * Axis::warps);
  static constexpr int span = 2;
  static constexpr bool is_mma = true;
  static TILE_DEVICE int at(int slot) {
    return (slot / 2 * Axis::warps + Axis::warp()) * 16 + slot % 2 * 8 +
           threadIdx.x % warp_size / 4;
  }
  static TILE_DEVICE bool holds(int) { return true; }
};

/// A quad's lanes hold two of every 8 columns each. Warps that share rows alternate by 16 columns.
template <int size_, int warps>
struct MmaColumns : ColumnAxis<4, warps> {
  static constexpr int size = size_;
  static constexpr int run = 2;
  static constexpr int span = warps == 1 ? 2 : 4;
  static constexpr int round = 4 * span * warps;
  static constexpr int slots = ceil_div(size, round) * span;
  static constexpr bool is_mma = true;
  static TILE_DEVICE int at(int slot) {
    const int thread = threadIdx.x % 4 + (warps == 1 ? 0 : threadIdx.x / warp_size * 8);
    return slot / span * round + (slot % span / 2 * 4 + thread) * 2 + slot % 2;
  }
  static TILE_DEVICE bool holds(int slot) {
    return (slot / span + 1) * round <= size || at(size % 2 == 0 ? slot / 2 * 2 : slot) < size;
  }
};

/// One column for each warp that holds part of `Columns`. Every warp holds all these columns.
template <class Columns, int size_ = Columns::warps * Columns::blocks>
struct PartColumns : ColumnAxis<min(ceil_power_of_two(size_), Columns::lanes), 1> {
  static constexpr int size = size_;
  static constexpr int run = 1;
  static constexpr int span = 1;
  static constexpr int round = min(ceil_power_of_two(size), Columns::lanes);
  static constexpr int slots = ceil_div(size, round);
  static constexpr int row_lanes = Columns::row_lanes;
  static constexpr int row_warps = Columns::row_warps;
  static constexpr bool is_mma = false;
  static TILE_DEVICE int at(int slot) { return slot * round + threadIdx.x % round; }
  static TILE_DEVICE bool holds(int slot) { return (slot + 1) * round <= size || at(slot) < size; }
};

/// The default threads for a row: an even share of the block, but enough to read 128 bytes at once.
TILE_PORTABLE constexpr int threads_for_a_row(int rows, int columns) {
  const int share = block_threads / rows;
  if (share >= warp_size && share % warp_size == 0 && share * rows == block_threads) return share;
  const int least = min(8, ceil_power_of_two(ceil_div(columns, 8)));
  return clamp(ceil_power_of_two(share + 1) / 2, least, warp_size);
}

/// The warps share the columns of a product only if it lacks 16 rows for each of them.
TILE_PORTABLE constexpr int warps_for_an_mma_row(int rows) {
  return rows % (16 * block_warps) == 0 ? 1 : block_warps;
}

}  // namespace tile::detail

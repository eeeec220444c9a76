// Integer reductions and searches among the threads that share a row: a block, or a cluster.
#pragma once

#include "ops/sample/cuda/parameters.cuh"
#include "ops/sample/draw.cuh"
#include "tile/grid.cuh"

namespace opkiln::sample {

/// The sum must be below 2^63. redux adds 32 bits, so the values are summed in parts of 21 bits.
TILE_DEVICE u64 warp_sum(u64 value) {
  const auto part = [&](int shift) {
    const u32 bits = static_cast<u32>(value >> shift) & 0x1fffffU;
    return u64{__reduce_add_sync(tile::all_lanes, bits)} << shift;
  };
  return part(0) + part(21) + part(42);
}

TILE_DEVICE u64 warp_max(u64 value) {
  const auto own = static_cast<u32>(value >> 32);
  const u32 high = __reduce_max_sync(tile::all_lanes, own);
  const u32 low = __reduce_max_sync(tile::all_lanes, own == high ? static_cast<u32>(value) : 0U);
  return u64{high} << 32 | low;
}

TILE_DEVICE u64 exclusive_scan(u64 value) {
  return tile::scan_lanes(value, [](u64 a, u64 b) { return a + b; }, tile::lane_index()) - value;
}

struct ReductionScratch {
  u64 of_warps[tile::warp_size];
  u64 of_search[tile::warp_size];
  /// Double-buffered, since one block may reach the next reduction while another reads this one.
  u64 of_blocks[2][most_row_blocks];
};

/// The index where a running sum passes a target, and the target minus the sum before that index.
struct Crossing {
  int index;
  u64 rest;
};

/// Every thread of a block must make the same calls. For reduce() and sync(), every block must too.
template <int threads, bool may_cluster>
class RowThreads {
 public:
  static constexpr int warps = threads / tile::warp_size;

  TILE_DEVICE RowThreads(ReductionScratch& scratch, int blocks)
      : scratch_(scratch), blocks_(may_cluster ? blocks : 1) {
    if (may_cluster && blocks_ > 1) tile::cluster_arrive_relaxed();
  }

  TILE_DEVICE int blocks() const { return blocks_; }
  TILE_DEVICE int rank() const { return blockIdx.x & (blocks_ - 1); }

  /// Waits until every block has started. Call it once, before any access to another block.
  TILE_DEVICE void await_start() const {
    if (may_cluster && blocks_ > 1) tile::cluster_wait();
  }

  TILE_DEVICE void sync() const {
    if (may_cluster && blocks_ > 1) return tile::cluster_sync();
    __syncthreads();
  }

  /// Maps a shared variable to block `rank`. A sync() must follow its use, or that block may exit.
  template <class T>
  TILE_DEVICE T* in_block(T* shared, int rank) const {
    if (may_cluster && blocks_ > 1) asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
    return shared;
  }

  /// Sums a shared variable over the blocks. As in_block() does, it needs a sync() after it.
  template <class T>
  TILE_DEVICE T sum_of_blocks(T* shared) const {
    if (!may_cluster || blocks_ <= 1) return *shared;
    T sum = 0;
#pragma unroll
    for (int rank = 0; rank < most_row_blocks; ++rank) {
      // With no branch around them, the loads are in flight together.
      const T value = *in_block(shared, rank & (blocks_ - 1));
      sum += rank < blocks_ ? value : 0;
    }
    return sum;
  }

  /// Gives every thread the result. `of_warp` is warp_sum or warp_max.
  template <class OfWarp>
  TILE_DEVICE u64 reduce(u64 value, OfWarp of_warp) {
    phase_ ^= 1;
    value = of_warp(value);
    if (tile::lane_index() == 0) scratch_.of_warps[warp()] = value;
    __syncthreads();
    if (warp() == 0) {
      value = of_warp(by_lane(scratch_.of_warps, warps));
      if (tile::lane_index() < blocks_) {
        *in_block(&scratch_.of_blocks[phase_][rank()], tile::lane_index()) = value;
      }
    }
    sync();
    return of_warp(by_lane(scratch_.of_blocks[phase_], blocks_));
  }

  /// After a reduce() that summed: the warp at which that sum passes `target`. The index is -1 in
  /// the other blocks. A barrier must come before the next reduce().
  TILE_DEVICE Crossing crossing_warp(u64 target) const {
    const u64* sums = scratch_.of_blocks[phase_];
    // Here and below, a difference that would be negative wraps around and fails the comparison.
    target -= warp_sum(by_lane(sums, rank()));
    if (target >= sums[rank()]) return {-1, 0};
    const u64 own = by_lane(scratch_.of_warps, warps);
    target -= exclusive_scan(own);
    const int index = __ffs(__ballot_sync(tile::all_lanes, target < own)) - 1;
    return {index, __shfl_sync(tile::all_lanes, target, index)};
  }

  /// Within this block, sums `value_at(i)` for i below `count`. Where that passes `target`, one
  /// thread calls `found(i, rest, value)` before a barrier. Returns whether it did.
  template <class Index, class ValueAt, class Found>
  TILE_DEVICE bool search(Index count, u64 target, ValueAt value_at, Found found) const {
#pragma unroll 1
    for (Index first = 0; first < count; first += threads) {
      const Index i = first + static_cast<int>(threadIdx.x);
      const u64 value = i < count ? value_at(i) : 0;
      const u64 of_warp = warp_sum(value);
      if (tile::lane_index() == 0) scratch_.of_search[warp()] = of_warp;
      __syncthreads();
      const u64 total = warp_sum(by_lane(scratch_.of_search, warps));
      u64 rest = target - warp_sum(by_lane(scratch_.of_search, warp()));
      if (rest < of_warp) {
        rest -= exclusive_scan(value);
        if (rest < value) found(i, rest, value);
      }
      __syncthreads();
      if (target < total) return true;
      target -= total;
    }
    return false;
  }

  static TILE_DEVICE int warp() { return threadIdx.x / tile::warp_size; }

 private:
  static TILE_DEVICE u64 by_lane(const u64* values, int count) {
    return tile::lane_index() < count ? values[tile::lane_index()] : 0;
  }

  ReductionScratch& scratch_;
  int blocks_;
  int phase_ = 0;
};

}  // namespace opkiln::sample

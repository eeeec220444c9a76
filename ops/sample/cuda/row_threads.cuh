// Integer reductions and searches among the threads that share a row: a block, a cluster, or
// blocks that meet in the workspace.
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

template <Link link>
struct ReductionScratch {
  u64 of_warps[tile::warp_size];
  u64 of_search[tile::warp_size];
  /// Double-buffered, since one block may reach the next reduction while another reads this one.
  u64 of_blocks[2][most_row_blocks(link)];
};

/// The index where a running sum passes a target, and the target minus the sum before that index.
struct Crossing {
  int index;
  u64 rest;
};

/// A block's place among those that share its row.
struct RowShare {
  int blocks;
  int rank;
  i64 thread_chunks;
  Exchange* exchange = nullptr;
};

/// Every thread of a block must make the same calls. For reduce() and sync(), every block must too.
///
/// Nothing promises that blocks linked by the workspace run at the same time, so one that waits too
/// long gives up. From then on it tells the others nothing, and its results mean nothing.
template <int threads, Link link>
class RowThreads {
 public:
  static constexpr int warps = threads / tile::warp_size;
  static constexpr bool may_cluster = link == Link::cluster;

  TILE_DEVICE RowThreads(ReductionScratch<link>& scratch, const RowShare& share)
      : scratch_(scratch),
        exchange_(share.exchange),
        blocks_(link == Link::none ? 1 : share.blocks),
        rank_(link == Link::none ? 0 : share.rank) {
    if (may_cluster && blocks_ > 1) tile::cluster_arrive_relaxed();
  }

  TILE_DEVICE int rank() const { return rank_; }
  TILE_DEVICE bool uses_workspace() const { return link == Link::workspace && blocks_ > 1; }
  TILE_DEVICE bool gave_up() const { return link == Link::workspace && gave_up_; }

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

  /// Comes between counting into a shared histogram and the sum_of_blocks() of its bins.
  template <class Count>
  TILE_DEVICE void share_bins(Count* bins) {
    sync();
    if (!uses_workspace()) return;
    u64* const totals = exchange_->bins[histograms_++];
    for (int bin = threadIdx.x; bin < bin_count; bin += threads) {
      atomicAdd(&totals[bin], u64{1} << 32 | bins[bin]);
    }
    for (int bin = threadIdx.x; bin < bin_count; bin += threads) {
      bins[bin] = static_cast<u32>(await(&totals[bin], 32, blocks_));
    }
    sync_after_waits();
  }

  /// Sums a shared variable over the blocks. As in_block() does, it needs a sync() after it.
  template <class T>
  TILE_DEVICE T sum_of_blocks(T* shared) const {
    if (!may_cluster || blocks_ <= 1) return *shared;
    T sum = 0;
#pragma unroll
    for (int rank = 0; rank < most_row_blocks(link); ++rank) {
      // With no branch around them, the loads are in flight together.
      const T value = *in_block(shared, rank & (blocks_ - 1));
      sum += rank < blocks_ ? value : 0;
    }
    return sum;
  }

  /// Gives every thread the result. `of_warp` is warp_sum or warp_max. Through the workspace,
  /// a block's result must be below 2^62.
  template <class OfWarp>
  TILE_DEVICE u64 reduce(u64 value, OfWarp of_warp) {
    if (gave_up()) return 0;
    phase_ ^= 1;
    const int lane = tile::lane_index();
    reduce_block(value, of_warp, [&](u64 own) {
      if (lane >= blocks_) return;
      if (uses_workspace()) {
        u64* const words = exchange_->sums[phase_];
        if (lane == rank_) send(&words[lane], own, sums_ / 2);
        scratch_.of_blocks[phase_][lane] = receive(&words[lane], sums_ / 2);
      } else {
        *in_block(&scratch_.of_blocks[phase_][rank()], lane) = own;
      }
    });
    ++sums_;
    sync_after_waits();
    return gave_up() ? 0 : of_warp(by_lane(scratch_.of_blocks[phase_], blocks_));
  }

  /// The first launch of blocks that meet in the workspace.
  TILE_DEVICE void start_exchange(u64 peak, bool needs_bins) const {
    if (needs_bins) {
      for (int i = rank_ * threads + threadIdx.x; i < most_radix_passes * bin_count;
           i += blocks_ * threads) {
        exchange_->bins[i / bin_count][i % bin_count] = 0;
      }
    }
    reduce_block(
        peak, [](u64 value) { return warp_max(value); },
        [&](u64 own) {
          if (threadIdx.x != 0) return;
          exchange_->peaks[rank_] = own;
          exchange_->sums[0][rank_] = exchange_->sums[1][rank_] = 0;
          if (rank_ == 0) exchange_->token = 0;
        });
  }
  /// The largest peak that start_exchange() was given.
  TILE_DEVICE u64 exchanged_peak() const { return warp_max(by_lane(exchange_->peaks, blocks_)); }

  /// One thread of the row sends a token, and every thread must then receive it. A reduce() comes
  /// between two tokens, so all have read the first before the second is sent.
  template <class Id>
  TILE_DEVICE void send_token(Token<Id>* shared, Token<Id> token) const {
    if (uses_workspace()) {
      return send(&exchange_->token, u64{static_cast<u32>(token.id)} << 32 | bits_of(token.logit),
                  tokens_);
    }
#pragma unroll 1
    for (int rank = 0; rank < blocks_; ++rank) *in_block(shared, rank) = token;
  }
  template <class Id>
  TILE_DEVICE Token<Id> receive_token(Token<Id>* shared) {
    if (uses_workspace() && !gave_up() && threadIdx.x == 0) {
      const u64 word = receive(&exchange_->token, tokens_);
      *shared = {__uint_as_float(static_cast<u32>(word)), static_cast<Id>(word >> 32)};
    }
    ++tokens_;
    sync_after_waits();
    return *shared;
  }

  /// After a reduce() that summed: the warp at which that sum passes `target`. The index is -1 in
  /// the other blocks. A barrier must come before the next reduce().
  TILE_DEVICE Crossing crossing_warp(u64 target) const {
    if (gave_up()) return {-1, 0};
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
  static constexpr int tag_shift = 62;
  /// Each is a round trip to L2, so they last a millisecond or two.
  static constexpr int most_polls = 4096;

  /// The first warp calls `use` with the block's result.
  template <class OfWarp, class Use>
  TILE_DEVICE void reduce_block(u64 value, OfWarp of_warp, Use use) const {
    value = of_warp(value);
    if (tile::lane_index() == 0) scratch_.of_warps[warp()] = value;
    __syncthreads();
    if (warp() == 0) use(of_warp(by_lane(scratch_.of_warps, warps)));
  }

  /// Tells a word's `turn`th value from the one before it, and from the zero that it starts as.
  static TILE_DEVICE u32 tag_of(u32 turn) { return 1 + turn % 2; }

  static TILE_DEVICE void send(u64* word, u64 value, u32 turn) {
    asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(word),
                 "l"(u64{tag_of(turn)} << tag_shift | value)
                 : "memory");
  }
  TILE_DEVICE u64 receive(const u64* word, u32 turn) {
    return await(word, tag_shift, tag_of(turn)) & ((u64{1} << tag_shift) - 1);
  }

  /// Reads a word until its bits from `shift` up are `tag`.
  TILE_DEVICE u64 await(const u64* word, int shift, u32 tag) {
#pragma unroll 1
    for (int poll = 0; poll < most_polls; ++poll) {
      u64 value;
      asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
      if (value >> shift == tag) return value;
    }
    gave_up_ = true;
    return 0;
  }

  /// A sync() after which all threads have given up if one has.
  TILE_DEVICE void sync_after_waits() {
    if constexpr (link == Link::workspace) {
      gave_up_ = __syncthreads_or(gave_up_);
    } else {
      sync();
    }
  }

  static TILE_DEVICE u64 by_lane(const u64* values, int count) {
    return tile::lane_index() < count ? values[tile::lane_index()] : 0;
  }

  ReductionScratch<link>& scratch_;
  Exchange* exchange_;
  int blocks_;
  int rank_;
  int phase_ = 0;
  // How many of each have been exchanged.
  u32 sums_ = 0;
  u32 tokens_ = 0;
  int histograms_ = 0;
  bool gave_up_ = false;
};

}  // namespace opkiln::sample

// Scheduling on the device, with no planning kernel. The work of all sequences lies end to end, and
// a warp finds the sequence at a position by a prefix sum over 32 sequences at a time.
#pragma once

#include "ops/attention/batch.cuh"
#include "tile/grid.cuh"

namespace opkiln::attention {

/// One lane's state of the prefix sum. The warp holds sequences first to first + 31, one to a lane.
struct ScanState {
  u32 start = 0;  ///< Where the work of the first lane's sequence begins.
  u32 end = 0;    ///< Where the work of this lane's sequence ends.
  int first = -tile::warp_size;
  MinOffsets<int> least;
};

/// A whole warp uses it together. `work_of(sequence)` gives a sequence's amount of work, which
/// `is_even` if all have the same.
template <class WorkOf>
class WorkScan {
 public:
  TILE_DEVICE WorkScan(const Batch& batch, Indexing indexing, bool is_even, ScanState& scan_state,
                       WorkOf work_of)
      : batch_(batch),
        indexing_(indexing),
        is_even_(is_even),
        count_(static_cast<int>(batch.sequences) + (indexing.is_uniform() ? 0 : 2)),
        state_(scan_state),
        work_of_(work_of) {}

  /// The work of all sequences. Call it before the first seek.
  TILE_DEVICE u32 total() {
    if (is_even_) return count_ * even_work();
    advance();
    u32 sum = end_at(tile::warp_size - 1);
    if (count_ <= tile::warp_size) return sum;
    u32 rest = 0;
    MinOffsets<int> least = state_.least;
#pragma unroll 2
    for (int first = tile::warp_size; first < count_; first += tile::warp_size) {
      rest += own_work(first, least);
    }
    return sum + __reduce_add_sync(tile::all_lanes, rest);
  }

  /// Finds the sequence that holds `position`, and how far into it that is; false past the end.
  /// Positions must not decrease from call to call.
  TILE_DEVICE bool seek(u32 position, Sequence<int>& sequence, u32& offset) {
    int index;
    MinOffsets<int> least;
    if (is_even_) {
      const u32 work_each = even_work();
      if (position >= count_ * work_each) return false;
      index = position / work_each;
      offset = position - index * work_each;
    } else {
      while (position >= end_at(tile::warp_size - 1)) {
        if (state_.first + tile::warp_size >= count_) return false;
        advance();
      }
      const int lane = __popc(__ballot_sync(tile::all_lanes, state_.end <= position));
      const u32 before = end_at(lane - 1);
      index = state_.first + lane;
      offset = position - (lane == 0 ? state_.start : before);
      least = least_at(state_.least, lane);
    }
    sequence = batch_.clamped(least, batch_.read_sequence(index, indexing_), indexing_);
    return true;
  }

 private:
  TILE_DEVICE u32 even_work() const { return work_of_(batch_.read_sequence(0, indexing_)); }
  TILE_DEVICE u32 end_at(int lane) const { return __shfl_sync(tile::all_lanes, state_.end, lane); }
  TILE_DEVICE MinOffsets<int> least_at(MinOffsets<int> own, int lane) const {
    return {indexing_.has_q_offsets ? __shfl_sync(tile::all_lanes, own.q, lane) : 0,
            indexing_.has_packed_keys() ? __shfl_sync(tile::all_lanes, own.kv, lane) : 0};
  }

  /// The work of this lane's sequence among the 32 from `first` on. It also updates `least`.
  TILE_DEVICE u32 own_work(int first, MinOffsets<int>& least) const {
    const int index = first + tile::fresh_lane_index();
    const Sequence<int> given = batch_.read_sequence(tile::min(index, count_ - 1), indexing_);
    const MinOffsets<int> last = least_at(least, tile::warp_size - 1);
    const auto higher = [](int a, int b) { return tile::max(a, b); };
    if (indexing_.has_q_offsets) least.q = higher(tile::scan_lanes(given.q_begin, higher), last.q);
    if (indexing_.has_packed_keys())
      least.kv = higher(tile::scan_lanes(given.kv_begin, higher), last.kv);
    return index < count_ ? work_of_(batch_.clamped(least, given, indexing_)) : 0;
  }

  TILE_DEVICE void advance() {
    state_.start = end_at(tile::warp_size - 1);
    state_.first += tile::warp_size;
    state_.end = state_.start + tile::scan_lanes(own_work(state_.first, state_.least),
                                                 [](u32 a, u32 b) { return a + b; });
  }

  const Batch& batch_;
  Indexing indexing_;
  bool is_even_;
  int count_;
  ScanState& state_;
  WorkOf work_of_;
};

}  // namespace opkiln::attention

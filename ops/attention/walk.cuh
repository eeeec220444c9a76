// Scheduling on the device. Each sequence has a weight of work, the weights lie end to end, and a
// warp finds the sequence at a position by reading the lengths for itself.
#pragma once

#include "ops/attention/view.cuh"
#include "tile/grid.cuh"

namespace opkiln::attention {

/// One lane's part of how far a walk has come: to 32 sequences, one to a lane.
template <class Int, class Position>
struct Window {
  Position start = 0;
  Position end = 0;  ///< Of this lane's sequence.
  Int first = -tile::warp_size;
};

/// A whole warp uses it together. `weigh(sequence)` gives a Position.
template <class Int, class Position, class Weigh>
class Walk {
 public:
  TILE_DEVICE Walk(const View& view, Form form, Window<Int, Position>& window, Weigh weigh)
      : view_(view),
        form_(form),
        count_(static_cast<Int>(view.batch) + (form.is_dense() ? 0 : 2)),
        window_(window),
        weigh_(weigh) {}

  /// Only before the first seek, and for 32-bit positions.
  TILE_DEVICE Position total() {
    if (form_.is_dense()) return count_ * weight_of(0);
    advance();
    Position sum = end_at(tile::warp_size - 1);
    if (count_ <= tile::warp_size) return sum;
    Position rest = 0;
#pragma unroll 2
    for (Int i = tile::warp_size + tile::lane_index(); i < count_; i += tile::warp_size) {
      rest += weight_of(i);
    }
    return sum + __reduce_add_sync(tile::all_lanes, rest);
  }

  /// Finds the sequence that holds `position`, and how far into it that is; false past the end.
  /// Positions must not decrease from call to call.
  TILE_DEVICE bool seek(Position position, Sequence<Int>& sequence, Position& offset) {
    Int index;
    if (form_.is_dense()) {
      const Position weight = weight_of(0);
      if (position >= count_ * weight) return false;
      index = position / weight;
      offset = position - index * weight;
    } else {
      while (position >= end_at(tile::warp_size - 1)) {
        if (window_.first + tile::warp_size >= count_) return false;
        advance();
      }
      const int lane = __popc(__ballot_sync(tile::all_lanes, window_.end <= position));
      const Position before = end_at(lane - 1);
      index = window_.first + lane;
      offset = position - (lane == 0 ? window_.start : before);
    }
    sequence = view_.sequence(index, form_);
    return true;
  }

 private:
  TILE_DEVICE Position weight_of(Int index) const { return weigh_(view_.sequence(index, form_)); }
  TILE_DEVICE Position end_at(int lane) const {
    return __shfl_sync(tile::all_lanes, window_.end, lane);
  }

  TILE_DEVICE void advance() {
    const int lane = tile::lane_index();
    window_.start = end_at(tile::warp_size - 1);
    window_.first += tile::warp_size;
    Position end = window_.first + lane < count_ ? weight_of(window_.first + lane) : 0;
#pragma unroll
    for (int step = 1; step < tile::warp_size; step *= 2) {
      const Position before = __shfl_up_sync(tile::all_lanes, end, step);
      if (lane >= step) end += before;
    }
    window_.end = window_.start + end;
  }

  const View& view_;
  Form form_;
  Int count_;
  Window<Int, Position>& window_;
  Weigh weigh_;
};

}  // namespace opkiln::attention

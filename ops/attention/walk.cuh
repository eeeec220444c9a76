// Scheduling on the device. Each sequence has a weight of work, the weights lie end to end, and a
// warp finds the sequence at a position by reading the lengths for itself.
#pragma once

#include "ops/attention/view.cuh"
#include "tile/grid.cuh"

namespace opkiln::attention {

/// The 32 sequences that a walk has reached. Each lane holds one of them.
template <class Int, class Position>
struct Window {
  Position start = 0;
  Position end = 0;  ///< Of this lane's sequence.
  Int first = -tile::warp_size;
  Floors<Int> floors;  ///< Of this lane's sequence.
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
    if (form_.is_dense()) return count_ * dense_weight();
    advance();
    Position sum = end_at(tile::warp_size - 1);
    if (count_ <= tile::warp_size) return sum;
    Position rest = 0;
    Floors<Int> floors = window_.floors;
#pragma unroll 2
    for (Int first = tile::warp_size; first < count_; first += tile::warp_size) {
      rest += own_weight(first, floors);
    }
    return sum + __reduce_add_sync(tile::all_lanes, rest);
  }

  /// Finds the sequence that holds `position`, and how far into it that is; false past the end.
  /// Positions must not decrease from call to call.
  TILE_DEVICE bool seek(Position position, Sequence<Int>& sequence, Position& offset) {
    Int index;
    Floors<Int> floors;
    if (form_.is_dense()) {
      const Position weight = dense_weight();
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
      floors = floors_at(window_.floors, lane);
    }
    sequence = view_.held_to(floors, view_.given_sequence(index, form_), form_);
    return true;
  }

 private:
  TILE_DEVICE Position dense_weight() const { return weigh_(view_.given_sequence(Int{0}, form_)); }
  TILE_DEVICE Position end_at(int lane) const {
    return __shfl_sync(tile::all_lanes, window_.end, lane);
  }
  TILE_DEVICE Floors<Int> floors_at(Floors<Int> own, int lane) const {
    return {form_.has_q_offsets ? __shfl_sync(tile::all_lanes, own.q, lane) : 0,
            form_.has_packed_keys() ? __shfl_sync(tile::all_lanes, own.kv, lane) : 0};
  }

  /// Of this lane's sequence among the 32 from `first` on. `floors` moves on from the 32 before.
  TILE_DEVICE Position own_weight(Int first, Floors<Int>& floors) const {
    const Int index = first + tile::fresh_lane_index();
    const Sequence<Int> given = view_.given_sequence(tile::min(index, count_ - 1), form_);
    const Floors<Int> last = floors_at(floors, tile::warp_size - 1);
    const auto higher = [](Int a, Int b) { return tile::max(a, b); };
    if (form_.has_q_offsets) floors.q = higher(tile::scan_lanes(given.q_begin, higher), last.q);
    if (form_.has_packed_keys())
      floors.kv = higher(tile::scan_lanes(given.kv_begin, higher), last.kv);
    return index < count_ ? weigh_(view_.held_to(floors, given, form_)) : 0;
  }

  TILE_DEVICE void advance() {
    window_.start = end_at(tile::warp_size - 1);
    window_.first += tile::warp_size;
    window_.end = window_.start + tile::scan_lanes(own_weight(window_.first, window_.floors),
                                                   [](Position a, Position b) { return a + b; });
  }

  const View& view_;
  Form form_;
  Int count_;
  Window<Int, Position>& window_;
  Weigh weigh_;
};

}  // namespace opkiln::attention

// How a warp finds its way in the batch of a recurrent op, whose lengths only the device knows.
#pragma once

#include "tile/formula/sequences.cuh"
#include "tile/grid.cuh"

namespace tile {

/// Serves find_sequence() as a formula's team does. A tile kernel's tokens fit in an int.
struct WarpTeam {
  template <class Term, class Combine>
  TILE_DEVICE i64 reduce(int count, int least, Term term, Combine) const {
#pragma unroll 4
    for (int i = lane_index(); i < count; i += warp_size) least = max<int>(least, term(i));
    return __reduce_max_sync(all_lanes, least);
  }
};

/// A Sequence, as one lane holds it.
struct LaneSequence {
  [[nodiscard]] TILE_DEVICE int length() const { return slot < 0 ? 0 : end - begin; }

  int index;
  int begin;
  int end;
  int slot;
};

/// Calls `visit` for 32 sequences at a time, one to a lane, for as long as it returns true. Lanes
/// past the last get empty ones. The call has offsets.
template <class Arguments, class Visit>
TILE_DEVICE void scan_sequences(const Arguments& p, Visit visit) {
  const auto offset = [&](int i) -> int { return sequence_offset(p, i); };
  int reached = offset(0);
  for (int first = 0; first < p.bounds - 1; first += warp_size) {
    const int index = first + lane_index();
    const i64 slot = is_given(p.slots) ? p.slots.get(index) : index;
    const int end = scan_lanes(max(reached, offset(index + 1)), max<int>);
    const int before = __shfl_up_sync(all_lanes, end, 1);
    const int row = slot >= 0 && slot < p.pool ? static_cast<int>(slot) : -1;
    if (!visit(LaneSequence{index, lane_index() == 0 ? reached : before, end, row})) return;
    reached = __shfl_sync(all_lanes, end, warp_size - 1);
  }
}

}  // namespace tile

// The sequences of a recurrent op's batch, for its formula and its CPU kernels. `p` has the op's
// offsets, slots, fresh and snapshots.
#pragma once

#include "tile/portable.cuh"

namespace tile {

/// The index one past the last sequence stands for the padding, which has no slot.
struct Sequence {
  [[nodiscard]] TILE_PORTABLE bool is_live() const { return slot >= 0 && begin < end; }

  /// Visits the tokens whose results are zeros.
  template <class Visit>
  TILE_PORTABLE void for_each_idle_token(Visit visit) const {
    for (i64 token = 0; token < leading; ++token) visit(token);
    for (i64 token = begin; slot < 0 && token < end; ++token) visit(token);
  }

  i64 begin;
  i64 end;
  i64 slot;     ///< -1 if it lies outside the pool.
  i64 leading;  ///< For the padding, the tokens before the first sequence.
  bool is_fresh;
};

template <class Arguments>
TILE_PORTABLE i64 sequence_count(const Arguments& p) {
  return p.has_offsets ? p.bounds - 1 : p.tokens;
}

template <class Arguments, class Team>
TILE_PORTABLE Sequence find_sequence(const Arguments& p, i64 index, Team team) {
  const auto offset = [&](i64 i) {
    return p.has_offsets ? clamp<i64>(p.offsets.get(i), 0, p.tokens) : i;
  };
  const auto larger = [](i64 a, i64 b) { return max(a, b); };
  const i64 begin = team.reduce(p.has_offsets ? index : 0, offset(index), offset, larger);
  if (index == sequence_count(p)) return {begin, p.tokens, -1, offset(0), false};
  const i64 slot = p.has_slots ? p.slots.get(index) : index;
  return {begin, max(begin, offset(index + 1)), slot >= 0 && slot < p.pool ? slot : -1, 0,
          p.fresh.get(index) != 0};
}

/// The row that receives the state after `token`, or -1. A sequence's own row gets its last state.
template <class Arguments>
TILE_PORTABLE i64 snapshot_row(const Arguments& p, i64 token, i64 slot) {
  const i64 row = p.snapshots.get(token);
  return p.has_snapshots && row >= 0 && row < p.pool && row != slot ? row : -1;
}

}  // namespace tile

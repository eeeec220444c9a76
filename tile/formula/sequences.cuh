// The sequences of a recurrent op's batch, for its formula and its kernels. `p` has the op's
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

/// A tile kernel knows this as it is compiled. A formula sees an absent tensor as an empty one.
template <class Indices>
TILE_PORTABLE bool is_given(const Indices& indices) {
  if constexpr (requires { Indices::is_present; }) {
    return Indices::is_present;
  } else {
    return indices.size(0) > 0;
  }
}

template <class Arguments>
TILE_PORTABLE i64 sequence_count(const Arguments& p) {
  return is_given(p.offsets) ? p.bounds - 1 : p.tokens;
}

template <class Arguments>
TILE_PORTABLE i64 sequence_offset(const Arguments& p, i64 index) {
  return is_given(p.offsets) ? clamp<i64>(p.offsets.get(index), 0, p.tokens) : index;
}

/// `begin` is where the sequence before it ends.
template <class Arguments>
TILE_PORTABLE Sequence sequence_from(const Arguments& p, i64 index, i64 begin) {
  if (index == sequence_count(p)) return {begin, p.tokens, -1, sequence_offset(p, 0), false};
  const i64 slot = is_given(p.slots) ? p.slots.get(index) : index;
  return {begin, max(begin, sequence_offset(p, index + 1)), slot >= 0 && slot < p.pool ? slot : -1,
          0, p.fresh.get(index) != 0};
}

template <class Arguments, class Team>
TILE_PORTABLE Sequence find_sequence(const Arguments& p, i64 index, Team team) {
  if (!is_given(p.offsets)) return sequence_from(p, index, index);
  const auto offset = [&](i64 i) { return sequence_offset(p, i); };
  const auto larger = [](i64 a, i64 b) { return max(a, b); };
  return sequence_from(p, index, team.reduce(index, offset(index), offset, larger));
}

/// The row that receives the state after `token`, or -1. A sequence's own row gets its last state.
template <class Arguments>
TILE_PORTABLE i64 snapshot_row(const Arguments& p, i64 token, i64 slot) {
  const i64 row = p.snapshots.get(token);
  return is_given(p.snapshots) && row >= 0 && row < p.pool && row != slot ? row : -1;
}

}  // namespace tile

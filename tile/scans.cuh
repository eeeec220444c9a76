// Inclusive scans of a tile in registers along its rows or down its columns. The whole block calls
// them together, and the order of combining is fixed.
#pragma once

#include "tile/exchange.cuh"

namespace tile {
namespace detail {

/// Scans one run of slots across the lanes, starting from `carry`. Returns the new carry.
template <class Axis, class At, class Combine>
TILE_DEVICE float scan_run(At at, float carry, Combine combine) {
  constexpr int last = Axis::run - 1;
#pragma unroll
  for (int i = 1; i <= last; ++i) at(i) = combine(at(i - 1), at(i));
  float through = at(last);
#pragma unroll
  for (int distance = 1; distance < Axis::lanes; distance *= 2) {
    const float earlier = __shfl_up_sync(all_lanes, through, distance * Axis::lane_stride);
    through = Axis::lane() >= distance ? combine(earlier, through) : through;
  }
  at(last) = through = combine(carry, through);
  if constexpr (last > 0) {
    const float earlier = __shfl_up_sync(all_lanes, through, Axis::lane_stride);
    const float before = Axis::lane() == 0 ? carry : earlier;
#pragma unroll
    for (int i = 0; i < last; ++i) at(i) = combine(before, at(i));
  }
  const int lanes_after = Axis::lanes - 1 - Axis::lane();
  return __shfl_sync(all_lanes, through, lane_index() + lanes_after * Axis::lane_stride);
}

/// Scans `count` sequences in place, whose elements are `at(sequence, slot)`. Slots outside the
/// tile come last, so their garbage affects no valid element.
template <class Axis, int count, class At, class Combine>
TILE_DEVICE void scan(At at, float identity, Combine combine) {
  static_assert(Axis::blocks == 1, "a scan stays within a block: use a RowTile, not a ClusterTile");
  // Each warp scans its contiguous spans, and then combines each with the total before it.
  constexpr int span = Axis::warps == 1 ? Axis::slots : Axis::span;
  constexpr int rounds = Axis::slots / span;
  float totals[count * rounds];
#pragma unroll
  for (int i = 0; i < count * rounds; ++i) {
    totals[i] = identity;
#pragma unroll
    for (int first = 0; first < span; first += Axis::run) {
      const auto in_run = [&](int slot) -> float& {
        return at(i / rounds, i % rounds * span + first + slot);
      };
      totals[i] = scan_run<Axis>(in_run, totals[i], combine);
    }
  }
  if constexpr (Axis::warps > 1) {
    float carry = identity;
    const auto finish = [&](int i, auto total_of) {
      if (i % rounds == 0) carry = identity;
      float before = carry;
#pragma unroll
      for (int warp = 0; warp < Axis::warps; ++warp) {
        before = warp == Axis::warp() ? carry : before;
        carry = combine(carry, total_of(warp));
      }
#pragma unroll
      for (int slot = 0; slot < span; ++slot) {
        float& value = at(i / rounds, i % rounds * span + slot);
        value = combine(before, value);
      }
    };
    across_warps<Axis, count * rounds>([&](int i) { return totals[i]; }, finish);
  }
}

}  // namespace detail

/// Each element combined with those before it in its row, as `combine(earlier, later)`. That is
/// associative, with this identity. A PerColumn is one row.
template <class Tile, class Combine>
TILE_DEVICE auto scan_rows(const Tile& tile, float identity, Combine combine) {
  static_assert(!detail::is_per_row<Tile>, "a PerRow is one column: scan it with column_cumsum()");
  auto result = unpack(tile);
  const auto at = [&](int row, int column) -> float& { return result.slot(row, column); };
  detail::scan<typename Tile::Columns, Tile::Rows::slots>(at, identity, combine);
  return result;
}

/// The same with those above it in its column. A PerRow is one column.
template <class Tile, class Combine>
TILE_DEVICE auto scan_columns(const Tile& tile, float identity, Combine combine) {
  static_assert(!detail::is_per_column<Tile>, "a PerColumn is one row: scan it with row_cumsum()");
  auto result = unpack(tile);
  const auto at = [&](int column, int row) -> float& { return result.slot(row, column); };
  detail::scan<typename Tile::Rows, Tile::Columns::slots>(at, identity, combine);
  return result;
}

template <class Tile>
TILE_DEVICE auto row_cumsum(const Tile& tile) {
  return scan_rows(tile, 0, [](float a, float b) { return a + b; });
}
template <class Tile>
TILE_DEVICE auto column_cumsum(const Tile& tile) {
  return scan_columns(tile, 0, [](float a, float b) { return a + b; });
}

}  // namespace tile

// Reductions of a tile in registers along its rows or its columns. The whole block calls them
// together, and the order of combining is fixed.
#pragma once

#include "tile/register_tile.cuh"

namespace tile {
namespace detail {

/// Over the lanes whose numbers differ in the bits from `least` up to, but not including, `most`.
template <int least, int most, class Combine>
TILE_DEVICE float across_lanes(float value, Combine combine) {
#pragma unroll
  for (int distance = least; distance < min(most, warp_size); distance *= 2) {
    value = combine(value, __shfl_xor_sync(all_lanes, value, distance));
  }
  return value;
}

/// Of `term(0)` to `term(count - 1)`, in four chains so that the steps overlap.
template <int count, class Term, class Combine>
TILE_DEVICE float fold(Term term, Combine combine) {
  constexpr int chains = count >= 8 ? 4 : 1;
  float partial[chains];
#pragma unroll
  for (int i = 0; i < count; ++i) {
    partial[i % chains] = i < chains ? term(i) : combine(partial[i % chains], term(i));
  }
  if constexpr (chains == 1) {
    return partial[0];
  } else {
    return combine(combine(partial[0], partial[1]), combine(partial[2], partial[3]));
  }
}

}  // namespace detail

/// One value for each row. `combine` is associative and commutative, with this identity.
template <class Rows, class Columns, class Combine>
TILE_DEVICE auto reduce_rows(const Registers<Rows, Columns>& tile, float identity,
                             Combine combine) {
  static_assert(!is_same<Columns, detail::Broadcast>, "a PerRow has no columns to reduce");
  constexpr int warps = Columns::threads / warp_size;
  // The last use of the shared memory below must be over. This early, the barrier is hidden.
  if constexpr (warps > 1) sync_block();
  Registers<Rows, detail::Broadcast> result;
#pragma unroll
  for (int row = 0; row < Rows::slots; ++row) {
    const auto term = [&](int column) {
      return Columns::holds(column) ? tile.slot(row, column) : identity;
    };
    result.slot(row, 0) = detail::across_lanes<1, Columns::threads>(
        detail::fold<Columns::slots>(term, combine), combine);
  }
  if constexpr (warps > 1) {
    alignas(16) __shared__ float parts[Rows::slots][block_warps];
    const int warp = threadIdx.x / warp_size;
#pragma unroll
    for (int row = 0; row < Rows::slots; ++row) parts[row][warp] = result.slot(row, 0);
    sync_block();
    const int first = warps == block_warps ? 0 : warp / warps * warps;
#pragma unroll
    for (int row = 0; row < Rows::slots; ++row) {
      result.slot(row, 0) =
          detail::fold<warps>([&](int other) { return parts[row][first + other]; }, combine);
    }
  }
  return result;
}

/// One value for each column.
template <class Rows, class Columns, class Combine>
TILE_DEVICE auto reduce_columns(const Registers<Rows, Columns>& tile, float identity,
                                Combine combine) {
  static_assert(!is_same<Rows, detail::Broadcast>, "a PerColumn has no rows to reduce");
  static_assert(!is_same<Columns, detail::Broadcast>, "reduce the columns of a whole tile");
  constexpr int group_threads = max(Columns::threads, warp_size);
  constexpr int groups = block_threads / group_threads;
  Registers<detail::Broadcast, Columns> result;
#pragma unroll
  for (int column = 0; column < Columns::slots; ++column) {
    const auto term = [&](int row) { return Rows::holds(row) ? tile.slot(row, column) : identity; };
    result.slot(0, column) = detail::across_lanes<Columns::threads, warp_size>(
        detail::fold<Rows::slots>(term, combine), combine);
  }
  if constexpr (groups > 1) {
    // A wide tile takes several passes, since static shared memory is scarce.
    constexpr int most_floats = 2048;
    constexpr int pass = min(Columns::slots, most_floats / (groups * Columns::threads));
    __shared__ float parts[groups][pass][Columns::threads];
    const int thread = threadIdx.x % Columns::threads;
#pragma unroll
    for (int first = 0; first < Columns::slots; first += pass) {
      sync_block();
#pragma unroll
      for (int i = 0; i < pass; ++i) {
        if (first + i >= Columns::slots) continue;
        parts[threadIdx.x / group_threads][i][thread] = result.slot(0, first + i);
      }
      sync_block();
#pragma unroll
      for (int i = 0; i < pass; ++i) {
        if (first + i >= Columns::slots) continue;
        result.slot(0, first + i) =
            detail::fold<groups>([&](int group) { return parts[group][i][thread]; }, combine);
      }
    }
  }
  return result;
}

#define TILE_REDUCTIONS(name, identity, combined)                                     \
  template <class Tile>                                                               \
  TILE_DEVICE auto row_##name(const Tile& tile) {                                     \
    return reduce_rows(tile, identity, [](float a, float b) { return combined; });    \
  }                                                                                   \
  template <class Tile>                                                               \
  TILE_DEVICE auto column_##name(const Tile& tile) {                                  \
    return reduce_columns(tile, identity, [](float a, float b) { return combined; }); \
  }
TILE_REDUCTIONS(sum, 0, a + b)
TILE_REDUCTIONS(max, -infinity, fmaxf(a, b))
TILE_REDUCTIONS(min, infinity, fminf(a, b))
#undef TILE_REDUCTIONS

}  // namespace tile

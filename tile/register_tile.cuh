// Tiles of floats that the block holds in registers, and the work on their elements.
//
// A thread holds the elements where a few rows cross a few columns. Neighbouring threads share
// their rows, so a row reduction needs only shuffles, and a broadcast costs nothing.
#pragma once

#include "tile/layouts.cuh"

namespace tile {

template <class Rows_, class Columns_>
struct Registers {
  using Rows = Rows_;
  using Columns = Columns_;
  static_assert((Rows::row_lanes == Columns::row_lanes && Rows::row_warps == Columns::row_warps) ||
                    Rows::row_lanes * Columns::row_lanes == 0,
                "this PerRow and this PerColumn are spread over the threads in different ways: "
                "take both from one Tile");
  /// One value for each row, or for each column. Both broadcast against the tile.
  using PerRow = Registers<Rows, detail::Broadcast>;
  using PerColumn = Registers<detail::Broadcast, Columns>;
  static constexpr int rows = Rows::size;
  static constexpr int columns = Columns::size;
  /// Row slots in a slab. In an MmaTile, a slab is a warp's m16 accumulator: two rows to a thread.
  static constexpr int slab_rows = Rows::is_mma && Columns::is_mma ? 2 : 1;

  Registers() = default;
  TILE_DEVICE explicit Registers(float value) {
    for_each_slot([&](int row, int column) { slot(row, column) = value; });
  }

  /// Calls `visit(row slot, column slot)` for each of this thread's elements.
  template <class Visit>
  static TILE_DEVICE void for_each_slot(Visit visit) {
#pragma unroll
    for (int row = 0; row < Rows::slots; ++row) {
#pragma unroll
      for (int column = 0; column < Columns::slots; ++column) visit(row, column);
    }
  }
  TILE_DEVICE float& slot(int row, int column) {
    row = Rows::slots == 1 ? 0 : row;
    column = Columns::slots == 1 ? 0 : column;
    return slabs[row / slab_rows]
                [slab_rows == 2 ? column / 2 * 4 + row % 2 * 2 + column % 2 : column];
  }
  TILE_DEVICE float slot(int row, int column) const {
    return const_cast<Registers*>(this)->slot(row, column);
  }
  TILE_DEVICE float value() const {
    static_assert(Rows::slots * Columns::slots == 1,
                  "value() needs a tile of which each thread has one element: use map()");
    return slot(0, 0);
  }

  float slabs[Rows::slots / slab_rows][Columns::slots * slab_rows];
};

/// Laid out for reading and writing memory: a thread has runs of contiguous columns.
template <int rows, int columns, int row_threads = detail::threads_for_a_row(rows, columns),
          int run = 8>
using RowTile = Registers<detail::CyclicRows<rows, row_threads>,
                          detail::CyclicColumns<columns, row_threads, run, 1>>;

/// A RowTile whose columns are spread over the blocks of the cluster. Each has `row_threads` of a
/// row's threads.
template <int rows, int columns, int row_threads = detail::threads_for_a_row(rows, columns),
          int run = 8>
using ClusterTile = Registers<detail::CyclicRows<rows, row_threads>,
                              detail::CyclicColumns<columns, row_threads, run, cluster_blocks>>;

/// Laid out as the accumulators of mma and wgmma are.
template <int rows, int columns>
using MmaTile = Registers<detail::MmaRows<rows, detail::warps_for_an_mma_row(rows)>,
                          detail::MmaColumns<columns, detail::warps_for_an_mma_row(rows)>>;

/// A copy of some of an MmaTile's columns. No value changes its thread.
template <int first, int count, int rows, int columns>
TILE_DEVICE auto columns_of(
    const Registers<detail::MmaRows<rows, 1>, detail::MmaColumns<columns, 1>>& tile) {
  static_assert(first % 16 == 0 && first + count <= columns,
                "columns_of() starts at a multiple of 16, and ends inside the tile");
  MmaTile<rows, count> part;
  part.for_each_slot([&](int r, int c) { part.slot(r, c) = tile.slot(r, first / 4 + c); });
  return part;
}

template <class T>
inline constexpr bool is_registers = false;
template <class Rows, class Columns>
inline constexpr bool is_registers<Registers<Rows, Columns>> = true;

namespace detail {

using Uniform = Registers<Broadcast, Broadcast>;

template <class Tile>
inline constexpr bool is_per_row = is_same<typename Tile::Columns, Broadcast>;
template <class Tile>
inline constexpr bool is_per_column = is_same<typename Tile::Rows, Broadcast>;
template <class Tile>
inline constexpr bool is_full = !is_per_row<Tile> && !is_per_column<Tile>;
/// Whether a thread has each even column together with the next.
template <class Tile>
inline constexpr bool has_pairs = Tile::Columns::run > 1 && Tile::columns % 2 == 0;

template <class A, class B>
TILE_DEVICE auto joined_axis(A, B) {
  static_assert(is_same<A, B> || is_same<A, Broadcast> || is_same<B, Broadcast>,
                "these tiles do not fit together: they differ in size, or one is a RowTile and "
                "the other an MmaTile. Use Tile::PerRow and Tile::PerColumn to broadcast, or "
                "convert<Tile>()");
  if constexpr (is_same<A, Broadcast>) {
    return B{};
  } else {
    return A{};
  }
}

/// The tile that these tiles and numbers broadcast to.
template <class... Values>
struct Joined {
  using Tile = Uniform;
};
template <class Number, class... Rest>
struct Joined<Number, Rest...> : Joined<Rest...> {};
template <class First, class... Rest>
  requires is_registers<First>
struct Joined<First, Rest...> {
  using Others = typename Joined<Rest...>::Tile;
  using Tile =
      Registers<decltype(joined_axis(typename First::Rows{}, typename Others::Rows{})),
                decltype(joined_axis(typename First::Columns{}, typename Others::Columns{}))>;
};

template <class Value>
TILE_DEVICE float value_at(const Value& value, int row, int column) {
  if constexpr (is_registers<Value>) {
    return value.slot(row, column);
  } else {
    return value;
  }
}

}  // namespace detail

/// The tile of `function(elements...)`. Numbers, PerRow and PerColumn broadcast.
template <class Function, class... Values>
TILE_DEVICE auto map(Function function, const Values&... values) {
  static_assert((is_registers<Values> || ...), "a map needs at least one tile in registers");
  using Tile = typename detail::Joined<Values...>::Tile;
  Tile result;
  // Avoids for_each_slot(), because each layer of lambdas adds to the compile time.
#pragma unroll
  for (int row = 0; row < Tile::Rows::slots; ++row) {
#pragma unroll
    for (int column = 0; column < Tile::Columns::slots; ++column) {
      result.slot(row, column) = function(detail::value_at(values, row, column)...);
    }
  }
  return result;
}

/// The tile of `function(row, column, elements...)`, with coordinates that count within the tile.
template <class Function, class... Values>
TILE_DEVICE auto map_at(Function function, const Values&... values) {
  static_assert((is_registers<Values> || ...), "a map needs at least one tile in registers");
  using Tile = typename detail::Joined<Values...>::Tile;
  Tile result;
  Tile::for_each_slot([&](int row, int column) {
    result.slot(row, column) = 0;
    // The function may use its coordinates to write memory, so skip slots outside the tile.
    if (!Tile::Rows::holds(row) || !Tile::Columns::holds(column)) return;
    result.slot(row, column) = function(Tile::Rows::at(row), Tile::Columns::at(column),
                                        detail::value_at(values, row, column)...);
  });
  return result;
}

#define TILE_ARITHMETIC(sign)                                                  \
  template <class A, class B>                                                  \
    requires(is_registers<A> || is_registers<B>)                               \
  TILE_DEVICE auto operator sign(const A& a, const B& b) {                     \
    return map([](float x, float y) { return x sign y; }, a, b);               \
  }                                                                            \
  template <class Rows, class Columns, class B>                                \
  TILE_DEVICE void operator sign##=(Registers<Rows, Columns>& a, const B& b) { \
    a = a sign b;                                                              \
  }
TILE_ARITHMETIC(+)
TILE_ARITHMETIC(-)
TILE_ARITHMETIC(*)
TILE_ARITHMETIC(/)
#undef TILE_ARITHMETIC

template <class Tile>
  requires is_registers<Tile>
TILE_DEVICE auto operator-(const Tile& tile) {
  return map([](float x) { return -x; }, tile);
}

}  // namespace tile

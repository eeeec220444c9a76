// A Place holds the addresses and bounds of a tile in global memory. A kernel can compute its
// places before the PDL wait, so that loads and stores have their addresses ready.
#pragma once

#include "tile/global_view.cuh"
#include "tile/register_tile.cuh"

namespace tile {

/// This thread's share of a `Tile` in a Matrix.
template <class Tile_, class View>
struct Place {
  using Tile = Tile_;
  using Rows = typename Tile::Rows;
  using Columns = typename Tile::Columns;
  using Element = typename View::Element;
  using Pointer = decltype(View::data);

  /// `row_of(slot)` gives the matrix row for each of this thread's row slots.
  template <class RowOf>
  TILE_DEVICE Place(const View& matrix, RowOf row_of, int column)
      : first_column(column), columns(matrix.columns), column_stride(matrix.column_stride) {
#pragma unroll
    for (int r = 0; r < Rows::slots; ++r) {
      const auto row = row_of(r);
      starts[r] = matrix.address(static_cast<int>(row), column + Columns::at(0));
      has_row[r] = Rows::holds(r) && row == static_cast<int>(row) &&
                   static_cast<u32>(row) < static_cast<u32>(matrix.rows);
    }
  }

  /// The address `distance` columns past the thread's first. A constant one costs no register.
  TILE_DEVICE Pointer address(int r, int distance) const {
    return starts[r] + distance * column_stride;
  }
  /// Whether row slot `r` and `column`, counted from the tile's first, lie inside the matrix.
  TILE_DEVICE bool holds(int r, int column) const {
    return has_row[r] && static_cast<u32>(first_column + column) < static_cast<u32>(columns);
  }

  /// Calls `visit(row slot, column slot, address, is inside)` for every `step`-th column.
  template <int step, class Visit>
  TILE_DEVICE void for_each(Visit visit) const {
    // A tile that spans whole rows needs no column check, which the compiler may not see itself.
    const bool spans_rows = !Columns::is_mma && first_column == 0 && columns == Tile::columns;
#pragma unroll
    for (int r = 0; r < Rows::slots; ++r) {
#pragma unroll
      for (int c = 0; c < Columns::slots; c += step) {
        visit(r, c, address(r, Columns::at(c) - Columns::at(0)),
              Columns::holds(c) && (spans_rows ? has_row[r] : holds(r, Columns::at(c))));
      }
    }
  }

  /// Promises that no row lies outside the tensor, which saves the row checks and fill values.
  TILE_DEVICE Place with_rows_inside(bool promises = true) const {
    Place place = *this;
#pragma unroll
    for (int r = 0; r < Rows::slots; ++r) place.has_row[r] = promises ? Rows::holds(r) : has_row[r];
    return place;
  }

  Pointer starts[Rows::slots];
  bool has_row[Rows::slots];
  int first_column;
  int columns;
  i64 column_stride;
};

namespace detail {

template <class Tile, class View>
TILE_DEVICE Place<Tile, View> place_in(const View& matrix, int row, int column) {
  return {matrix, [&](int slot) { return row + Tile::Rows::at(slot); }, column};
}

template <class Tile, class View>
TILE_DEVICE auto place_of(const View& view, int row, int column) {
  static_assert(is_full<Tile>, "a PerRow or a PerColumn has one index, not two");
  return place_in<Tile>(view_of<2>(view), row, column);
}

template <class Tile, class View>
TILE_DEVICE auto place_of(const View& view, int first = 0) {
  static_assert(!is_full<Tile>, "a whole tile needs its first row and its first column");
  if constexpr (is_per_row<Tile>) {
    return place_in<Tile>(view_of<1>(view).as_column(), first, 0);
  } else {
    return place_in<Tile>(view_of<1>(view).as_row(), 0, first);
  }
}

}  // namespace detail

/// The Place of a tile in a matrix, given its first row and column; or of a PerRow or a PerColumn
/// along one axis, given its first index.
template <class Tile, class View, class... Indices>
TILE_DEVICE auto locate(const View& view, Indices... first) {
  auto place = detail::place_of<Tile>(view, first...);
  // Computes the addresses here. Otherwise the compiler sinks that arithmetic to the use, and keeps
  // its inputs in registers until then.
#pragma unroll
  for (auto& start : place.starts) {
    asm volatile("" : "+l"(start));
    __builtin_assume(__isGlobal(start));
  }
  return place;
}

/// The Place of a tile whose rows are chosen by a tensor of indices, for a gather or a scatter. It
/// reads the indices at once from `indices`, the Place of a PerRow.
template <class Tile, class View, class Indices>
TILE_DEVICE auto locate_rows(const View& view, const Place<typename Tile::PerRow, Indices>& indices,
                             int column) {
  static_assert(is_integer<typename Indices::Element>, "rows are named by a tensor of integers");
  const auto matrix = view_of<2>(view);
  const auto row_of = [&](int slot) { return indices.has_row[slot] ? *indices.starts[slot] : -1; };
  return Place<Tile, Unqualified<decltype(matrix)>>(matrix, row_of, column);
}

}  // namespace tile

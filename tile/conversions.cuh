// Moves the elements of a tile in registers to another layout, exactly. The whole block calls these
// together.
#pragma once

#include "tile/exchange.cuh"

namespace tile {
namespace detail {

/// Converts through static shared memory, one sub-tile at a time.
template <class To, bool transposes, class From>
TILE_DEVICE To move_through_shared(const From& from) {
  static_assert(From::Columns::blocks == 1 && To::Columns::blocks == 1,
                "the columns of a ClusterTile stay where they are: use a RowTile");
  constexpr int most_floats = 4096;
  constexpr int rows = min(From::rows, From::columns == 1 ? most_floats : 64);
  constexpr int columns = min(From::columns, most_floats / ceil_power_of_two(rows));
  // The padding avoids bank conflicts along a column.
  constexpr int pitch = columns == 1 ? 1 : ceil_div(columns, 8) * 8 + 4;
  float* const window = scratch_floats<rows * pitch>();
  To to(0);
#pragma unroll
  for (int top = 0; top < From::rows; top += rows) {
#pragma unroll
    for (int left = 0; left < From::columns; left += columns) {
      const auto is_inside = [&](u32 row, u32 column) {
        return (rows == From::rows || row - top < rows) &&
               (columns == From::columns || column - left < columns);
      };
      sync_block();
      From::for_each_slot([&](int r, int c) {
        const int row = From::Rows::at(r);
        const int column = From::Columns::at(c);
        if (From::Rows::holds(r) && From::Columns::holds(c) && is_inside(row, column)) {
          window[(row - top) * pitch + column - left] = from.slot(r, c);
        }
      });
      sync_block();
      To::for_each_slot([&](int r, int c) {
        const int row = transposes ? To::Columns::at(c) : To::Rows::at(r);
        const int column = transposes ? To::Rows::at(r) : To::Columns::at(c);
        if (To::Rows::holds(r) && To::Columns::holds(c) && is_inside(row, column)) {
          to.slot(r, c) = window[(row - top) * pitch + column - left];
        }
      });
    }
  }
  return to;
}

/// Transposes an 8 x 8 block of 16-bit elements, of which each lane has two.
TILE_DEVICE u32 transpose_block(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// Whether every 8 x 8 block stays in its warp: the warps share out the rows of one MmaTile as they
/// do the columns of the other.
template <class To, class From>
TILE_PORTABLE constexpr bool transposes_within_warps() {
  if constexpr (To::slab_rows == 2 && From::slab_rows == 2) {
    return From::Rows::warps == To::Columns::warps;
  }
  return false;
}

/// movmatrix moves 16-bit elements, so the floats' low and high halves are transposed separately.
template <class To, class From>
TILE_DEVICE To transpose_within_warps(const From& from) {
  constexpr u32 low_halves = 0x5410;
  constexpr u32 high_halves = 0x7632;
  To to;
  From::for_each_slot([&](int r, int c) {
    if (c % 2 != 0) return;
    const u32 first = __float_as_uint(from.slot(r, c));
    const u32 second = __float_as_uint(from.slot(r, c + 1));
    const u32 low = transpose_block(__byte_perm(first, second, low_halves));
    const u32 high = transpose_block(__byte_perm(first, second, high_halves));
    to.slot(c / 2, 2 * r) = __uint_as_float(__byte_perm(low, high, low_halves));
    to.slot(c / 2, 2 * r + 1) = __uint_as_float(__byte_perm(low, high, high_halves));
  });
  return to;
}

}  // namespace detail

/// The same values as another kind of tile.
template <class To, class From>
TILE_DEVICE To convert(const From& from) {
  static_assert(To::rows == From::rows && To::columns == From::columns,
                "convert<Tile>() keeps the rows and the columns: transpose<Tile>() exchanges them");
  if constexpr (is_same<To, detail::Unpacked<From>>) {
    return unpack(from);
  } else {
    return detail::move_through_shared<To, false>(from);
  }
}

/// Exchanges rows and columns. It also turns a PerRow into a PerColumn, and the reverse.
template <class To, class From>
TILE_DEVICE To transpose(const From& from) {
  static_assert(To::rows == From::columns && To::columns == From::rows,
                "the Tile of transpose<Tile>() needs the rows and the columns exchanged");
  if constexpr (detail::transposes_within_warps<To, From>()) {
    return detail::transpose_within_warps<To>(from);
  } else {
    return detail::move_through_shared<To, true>(from);
  }
}

}  // namespace tile

// Layout 1 of packed int4 codes. It is a stored format: nothing here may change.
//
// A slab is 16 rows of the weight, and a brick is 64 columns of a slab in 512 bytes. A byte holds
// one column of row r in its low half, and of row r + 8 in its high half. The bytes are ordered so
// that lane l of a warp finds, in the 16 bytes at 16 l, its share of the left operand of four
// matrix instructions, one word for each.
#pragma once

#include "tile/portable.cuh"

namespace tile::gemm::int4 {

inline constexpr int slab_rows = 16;
inline constexpr int brick_columns = 64;
inline constexpr int brick_bytes = slab_rows * brick_columns / 2;

/// The byte of a brick that holds this row and column of it.
TILE_PORTABLE constexpr int byte_of(int row, int column) {
  return (row % 8 * 64) + (column % 8 / 2 * 16) + (column / 16 * 4) + (column % 2 * 2) +
         (column / 8 % 2);
}

/// The reverse: a byte's first row, and its column.
TILE_PORTABLE constexpr int row_of(int byte) { return byte / 64; }
TILE_PORTABLE constexpr int column_of(int byte) {
  return (byte / 4 % 4 * 16) + (byte % 2 * 8) + (byte / 16 % 4 * 2) + (byte / 2 % 2);
}

/// The code of a slab's row, from the byte that holds it.
TILE_PORTABLE constexpr int code_in(int byte, int row) { return (byte >> (row / 8 * 4)) & 15; }

/// The largest power of two that divides both: for a scale's `block` and a step's `depth`, the run
/// of columns that always lies within one of each.
TILE_PORTABLE constexpr int group_within(i64 block, int depth) {
  return static_cast<int>((block | depth) & -(block | depth));
}

/// Stands for the type of the zero points where there are none, as the codes are e2m1.
struct NoZeros {};

/// What a code stands for in the fp4 formats: a sign, two bits of exponent and one of mantissa.
TILE_PORTABLE constexpr float e2m1_value(int code) {
  const int exponent = (code >> 1) & 3;
  const int halves = exponent == 0 ? code & 1 : (2 + (code & 1)) << (exponent - 1);
  return static_cast<float>(halves) * (code < 8 ? 0.5F : -0.5F);
}

/// Packed codes in memory.
template <class Byte>
struct Bricks {
  Byte* data;
  i64 slab_stride;
  i64 brick_stride;
  i64 byte_stride;

  [[nodiscard]] TILE_PORTABLE Byte& at(i64 slab, i64 brick, int byte) const {
    return data[(slab * slab_stride) + (brick * brick_stride) + (byte * byte_stride)];
  }
  [[nodiscard]] TILE_PORTABLE int code(i64 row, i64 column) const {
    const auto slab_row = static_cast<int>(row % slab_rows);
    const int byte = byte_of(slab_row, static_cast<int>(column % brick_columns));
    return code_in(at(row / slab_rows, column / brick_columns, byte), slab_row);
  }
};

}  // namespace tile::gemm::int4

// A register tile that keeps its elements in their memory type. 16-bit elements take half the
// registers of floats, and a copy through it keeps every bit.
#pragma once

#include "tile/register_tile.cuh"

namespace tile {

template <class T>
inline constexpr bool is_packable = is_vector_element<T> || is_same<T, float8_e4m3fn>;

/// Elements of type T, in the layout of `Tile`. Maps and reductions read them as floats.
template <class T, class Tile>
struct Packed {
  static_assert(is_packable<T>, "a packed tile holds bfloat16, float16, float or float8_e4m3fn");
  using Rows = typename Tile::Rows;
  using Columns = typename Tile::Columns;
  using PerRow = typename Tile::PerRow;
  using PerColumn = typename Tile::PerColumn;
  static constexpr int rows = Tile::rows;
  static constexpr int columns = Tile::columns;
  static constexpr int slab_rows = 1;
  static constexpr int run = Columns::run;
  static constexpr int word_elements = 4 / sizeof(T);
  /// A run that is shorter than a register fills the low part of one.
  using Run = Vector<T, max(run, word_elements)>;

  Packed() = default;
  TILE_DEVICE explicit Packed(float value) {
    Run filled = Run::generate([&](int) { return value; });
    // The compiler does not fold the rounding of a constant, and the usual fill values need none.
    const u32 bits = __float_as_uint(value);
    if (bits == 0 || (is_same<T, bfloat16> && bits << 16 == 0)) {
#pragma unroll
      for (u32& word : filled.words) word = bits | bits >> 16;
    }
#pragma unroll
    for (auto& row : runs) {
#pragma unroll
      for (Run& each : row) each = filled;
    }
  }

  template <class Visit>
  static TILE_DEVICE void for_each_slot(Visit visit) {
    Tile::for_each_slot(visit);
  }

  TILE_DEVICE float slot(int row, int column) const {
    row = Rows::slots == 1 ? 0 : row;
    column = Columns::slots == 1 ? 0 : column;
    if constexpr (sizeof(T) == 1) {
      const u32 pair =
          widen_float8_pair(static_cast<u16>(bits_from(row, column - column % run % 2)));
      return Vector<float16, 2>{pair}[column % run % 2];
    } else {
      return runs[row][column / run][column % run];
    }
  }

  TILE_DEVICE T element(int row, int column) const {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(bits_from(row, column));
    } else {
      return {static_cast<decltype(T::bits)>(bits_from(row, column))};
    }
  }

  TILE_DEVICE void set(int row, int column, T value) {
    u32& word = runs[row][column / run].words[column % run / word_elements];
    if constexpr (sizeof(T) == 4) {
      word = __float_as_uint(value);
    } else if constexpr (run == 1) {
      word = value.bits;
    } else {
      constexpr u32 mask = (1U << 8 * sizeof(T)) - 1;
      word = (word & ~(mask << shift_of(column))) | u32{value.bits} << shift_of(column);
    }
  }

  Run runs[Rows::slots][Columns::slots / run];

 private:
  static TILE_DEVICE int shift_of(int column) {
    return column % run % word_elements * 8 * sizeof(T);
  }
  TILE_DEVICE u32 bits_from(int row, int column) const {
    return runs[row][column / run].words[column % run / word_elements] >> shift_of(column);
  }
};

template <class T, class Tile>
inline constexpr bool is_registers<Packed<T, Tile>> = true;

namespace detail {
template <class Tile>
using Unpacked = Registers<typename Tile::Rows, typename Tile::Columns>;
}  // namespace detail

/// The floats of a tile, whether it is packed or not.
template <class Tile>
TILE_DEVICE auto unpack(const Tile& tile) {
  return map([](float x) { return x; }, tile);
}

/// Returns `tile` with a fake dependency on `after`. The compiler then recomputes whatever derives
/// from the tile, instead of keeping earlier results in registers.
template <class T, class Tile>
TILE_DEVICE Packed<T, Tile> rematerialize(Packed<T, Tile> tile,
                                          const typename Tile::PerRow& after) {
#pragma unroll
  for (int row = 0; row < Tile::Rows::slots; ++row) {
    // Adding zero never gives a negative zero, but the compiler cannot tell.
    u32 sum;
    asm("add.rn.f32 %0, %1, 0f00000000;" : "=r"(sum) : "f"(after.slot(row, 0)));
    const u32 zero = sum == 0x80000000U ? ~0U : 0;
#pragma unroll
    for (auto& run : tile.runs[row]) {
#pragma unroll
      for (u32& word : run.words) word ^= zero;
    }
  }
  return tile;
}

}  // namespace tile

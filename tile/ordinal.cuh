// Floats as integers in the same order, for searching and ranking by their bits.
#pragma once

#include "tile/portable.cuh"

namespace tile {

inline constexpr int infinite_ordinal = 0x7f800000;

template <class Real>
TILE_PORTABLE bool is_nan(Real value) {
  return value != value;  // NOLINT(misc-redundant-expression)
}

/// Both zeros give 0. A NaN lies beyond the infinity of its sign.
TILE_PORTABLE int ordinal_of(float value) {
  const auto bits = bit_cast<int>(value);
  return bits < 0 ? -(bits & 0x7fffffff) : bits;
}
TILE_PORTABLE float from_ordinal(int ordinal) {
  return bit_cast<float>(ordinal < 0 ? 0x80000000U | -ordinal : ordinal);
}

/// Larger for the larger value, and among equal values for the lower index, which is below 2^32.
TILE_PORTABLE i64 rank_key(int ordinal, u32 index) {
  return static_cast<i64>((static_cast<u64>(ordinal) << 32U) | ~index);
}

}  // namespace tile

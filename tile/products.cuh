// A warp's or a warpgroup's share of a product of tiles: sums += left · rightᵀ.
//
// An operand is a SharedPanel, a SharedTile or a Transposed one, whose rows are those of the
// product and whose columns are summed over. The left one may also be Fragments in registers.
#pragma once

#include "tile/shared_tile.cuh"
#include "tile/wgmma.cuh"

namespace tile {

/// The k of one wgmma.
template <class T>
inline constexpr int instruction_depth = wgmma_depth * 2 / sizeof(T);

/// An operand that starts `first` 128-byte lines into `tile`, or past it.
template <class Tile>
struct RowsFrom {
  using Element = typename Tile::Element;
  static constexpr int columns = Tile::columns;
  static constexpr bool k_major = Tile::k_major;

  TILE_DEVICE RowsFrom(const Tile& tile, int first) : tile(tile), first(first) {}
  TILE_DEVICE u64 descriptor(int row, int k) const {
    // An addition to the low word alone needs no carry.
    const u64 start = tile.descriptor(row, k);
    return start >> 32 << 32 | static_cast<u32>(start) + first * u32{line_bytes / 16};
  }

  const Tile& tile;
  int first;
};

/// Calls `issue(part, first_column)` for parts of the sums, as one wgmma is at most 256 wide.
template <int count, class Issue>
TILE_DEVICE void in_instruction_widths(float (&sums)[count], Issue issue) {
  if constexpr (count <= 128) {
    issue(sums, 0);
  } else {
    issue(reinterpret_cast<float(&)[64]>(sums[0]), 0);
    issue(reinterpret_cast<float(&)[count - 64]>(sums[64]), 128);
  }
}

/// Issues the wgmma for 64 rows of `left`, from `row`, between wgmma_begin() and wgmma_commit().
/// Without `adds`, the product replaces the sums.
template <class Left, class Right, int count>
TILE_DEVICE void multiply_by_warpgroup(float (&sums)[count], const Left& left, int row,
                                       const Right& right, bool adds) {
#pragma unroll
  for (int k = 0; k < Right::columns; k += instruction_depth<typename Right::Element>) {
    in_instruction_widths(sums, [&](auto& part, int column) {
      wgmma<typename Right::Element, Left::k_major, Right::k_major>(
          part, left.descriptor(row, k), right.descriptor(column, k), k > 0 || adds);
    });
  }
}

/// The Fragments stand for the columns from `first_k` on.
template <class Right, int count, int steps>
TILE_DEVICE void multiply_by_warpgroup(float (&sums)[count], const Fragment (&left)[steps],
                                       const Right& right, bool adds, int first_k = 0) {
#pragma unroll
  for (int step = 0; step < steps; ++step) {
    const int k = first_k + step * instruction_depth<typename Right::Element>;
    in_instruction_widths(sums, [&](auto& part, int column) {
      wgmma<typename Right::Element, Right::k_major>(part, left[step], right.descriptor(column, k),
                                                     step > 0 || adds);
    });
  }
}

/// With mma.sync, for the slabs of 16 rows that `is_live(slab)`. `left(slab, k)` gives a Fragment.
template <class Left, class Right, class IsLive, int slabs, int count>
TILE_DEVICE void multiply_by_warp(float (&sums)[slabs][count], Left left, const Right& right,
                                  IsLive is_live) {
#pragma unroll
  for (int k = 0; k < Right::columns; k += 16) {
    // Loads dead slabs too, since ptxas does not hoist a conditional load.
    Fragment held[slabs];
#pragma unroll
    for (int slab = 0; slab < slabs; ++slab) held[slab] = left(slab, k);
#pragma unroll
    for (int column = 0; column < 2 * count; column += 16) {
      const Fragment other = right.fragment(Side::right, column, k);
#pragma unroll
      for (int slab = 0; slab < slabs; ++slab) {
        if (is_live(slab)) mma<typename Right::Element>(sums[slab] + column / 2, held[slab], other);
      }
    }
  }
}

}  // namespace tile

// A tile of 16-bit elements in shared memory, in the 128-byte swizzle that TMA, wgmma and ldmatrix
// all read without bank conflicts.
#pragma once

#include "tile/mma.cuh"

namespace tile {

/// Of the operand `offset` bytes past `address`. Where it is not k-major, each 64 of its rows lie
/// `block_bytes` after the last. Keep `offset` constant, and a step costs one addition.
TILE_DEVICE u64 wgmma_descriptor(u32 address, u32 offset, u32 block_bytes) {
  constexpr u64 pattern_stride = 8 * line_bytes / 16;
  constexpr u64 swizzle_128 = 1;
  const u32 low = address % (1 << 18) / 16 + (offset / 16 + (block_bytes / 16 << 16));
  return low | pattern_stride << 32 | swizzle_128 << 62;
}

/// `rows` by tile_depth. K-major, a 128-byte line is one row. Otherwise a line is 64 rows at one k,
/// and each 64 rows are a block of their own.
template <class T, int rows_, bool k_major_>
struct alignas(1024) SharedTile {
  static constexpr int rows = rows_;
  static constexpr bool k_major = k_major_;
  static_assert(sizeof(T) == 2, "a line holds 64 elements of 16 bits");
  static_assert(rows % (k_major ? 8 : tile_depth) == 0, "a tile is made of whole swizzle patterns");

  /// Where the rows from `row` on begin. `row` starts a swizzle pattern.
  TILE_DEVICE T* from_row(int row) { return elements + row * tile_depth; }

  /// The address of the 8 contiguous elements that start at (row, k).
  TILE_DEVICE u32 chunk_address(int row, int k) const {
    const int line = k_major ? row : row / tile_depth * tile_depth + k;
    const int chunk = (k_major ? k : row % tile_depth) / 8;
    return shared_address(elements) + line * line_bytes + (chunk ^ (line % 8)) * 16;
  }

  /// The address that this lane gives for the Fragment at (row, k).
  TILE_DEVICE u32 fragment_address(Side side, int row, int k) const {
    const int lane = threadIdx.x % warp_size;
    const int first = lane / 8 % 2 * 8;
    const int second = lane / 16 * 8;
    return chunk_address(row + (side == Side::left ? first : second) + (k_major ? lane % 8 : 0),
                         k + (side == Side::left ? second : first) + (k_major ? 0 : lane % 8));
  }
  TILE_DEVICE Fragment fragment(Side side, int row, int k) const {
    return load_fragment<!k_major>(fragment_address(side, row, k));
  }

  /// For wgmma: the 16 of depth at `k`, for the rows from `row` on.
  TILE_DEVICE u64 descriptor(int row, int k) const {
    return wgmma_descriptor(shared_address(elements) + row * line_bytes,
                            k * (k_major ? 2 : line_bytes), tile_depth * line_bytes);
  }

  T elements[rows * tile_depth];
};

/// `rows` by `width`, as k-major tiles side by side. A product takes it as it lies, with its
/// columns as k, or transposed, with its rows as k.
template <class T, int rows_, int width_>
struct WideTile {
  static constexpr int rows = rows_;
  static constexpr int width = width_;
  static constexpr int part_count = ceil_div(width, tile_depth);

  TILE_DEVICE u32 chunk_address(int row, int column) const {
    return parts[column / tile_depth].chunk_address(row, column % tile_depth);
  }
  TILE_DEVICE Fragment fragment(Side side, int row, int column) const {
    return parts[column / tile_depth].fragment(side, row, column % tile_depth);
  }
  /// For the right side.
  TILE_DEVICE Fragment transposed_fragment(int row, int column) const {
    return load_fragment<true>(
        parts[column / tile_depth].fragment_address(Side::left, row, column % tile_depth));
  }

  TILE_DEVICE u64 descriptor(int row, int column) const {
    return wgmma_descriptor(shared_address(parts) + row * line_bytes,
                            column / tile_depth * part_bytes + column % tile_depth * 2, part_bytes);
  }
  /// For the 16 rows at `row`, and all the columns.
  TILE_DEVICE u64 transposed_descriptor(int row) const {
    return wgmma_descriptor(shared_address(parts), row * line_bytes, part_bytes);
  }

  SharedTile<T, rows, true> parts[part_count];

 private:
  static constexpr int part_bytes = rows * line_bytes;
};

/// The block's dynamic shared memory as one struct. The kernel must declare no other.
template <class Layout>
TILE_DEVICE Layout& shared_memory() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return *reinterpret_cast<Layout*>(dynamic_shared);
}

}  // namespace tile

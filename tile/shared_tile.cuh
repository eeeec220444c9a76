// A tile in shared memory, in the 128-byte swizzle that TMA, wgmma and ldmatrix
// all read without bank conflicts.
#pragma once

#include "tile/mma.cuh"

namespace tile {

/// The wgmma descriptor of the operand at `address + offset`. If it is not k-major, its blocks of
/// 64 rows are `block_bytes` apart. With a constant `offset`, each k step costs one addition.
TILE_DEVICE u64 wgmma_descriptor(u32 address, u32 offset, u32 block_bytes) {
  constexpr u64 pattern_stride = 8 * line_bytes / 16;
  constexpr u64 swizzle_128 = 1;
  const u32 low = address % (1 << 18) / 16 + (offset / 16 + (block_bytes / 16 << 16));
  return low | pattern_stride << 32 | swizzle_128 << 62;
}

/// `rows` by 128 bytes of k. K-major, a 128-byte line is one row. Otherwise a line is 64 rows at
/// one k, and each 64 rows are a block of their own.
template <class T, int rows_, bool k_major_>
struct alignas(1024) SharedPanel {
  using Element = T;
  static constexpr int rows = rows_;
  static constexpr int columns = line_bytes / sizeof(T);
  static constexpr bool k_major = k_major_;
  static constexpr int chunk_elements = 16 / sizeof(T);
  static_assert(sizeof(T) == 2 || k_major, "only a panel of 16-bit elements can be transposed");
  static_assert(rows % (k_major ? 8 : tile_depth) == 0, "a shared tile's rows are a multiple of 8");

  /// The address of `row`, which must start a swizzle pattern.
  TILE_DEVICE T* from_row(int row) { return elements + row * columns; }

  /// The address of the 16 bytes that start at (row, k).
  TILE_DEVICE u32 chunk_address(int row, int k) const {
    const int line = k_major ? row : row / tile_depth * tile_depth + k;
    const int chunk = (k_major ? k : row % tile_depth) / chunk_elements;
    return shared_address(elements) + line * line_bytes + (chunk ^ (line % 8)) * 16;
  }

  /// The address that this lane gives for the Fragment at (row, k).
  TILE_DEVICE u32 fragment_address(Side side, int row, int k) const {
    const int lane = threadIdx.x % warp_size;
    const int first = lane / 8 % 2 * 8;
    const int second = lane / 16 * 8;
    return chunk_address(row + (side == Side::left ? first : second) + (k_major ? lane % 8 : 0),
                         k + (side == Side::left ? second : first) * (chunk_elements / 8) +
                             (k_major ? 0 : lane % 8));
  }
  TILE_DEVICE Fragment fragment(Side side, int row, int k) const {
    return load_fragment<!k_major>(fragment_address(side, row, k));
  }

  /// For wgmma: the 32 bytes of depth at `k`, for the rows from `row` on.
  TILE_DEVICE u64 descriptor(int row, int k) const {
    return wgmma_descriptor(shared_address(elements) + row * line_bytes,
                            k * (k_major ? int{sizeof(T)} : line_bytes), tile_depth * line_bytes);
  }

  T elements[rows * columns];
};

/// `rows` by `columns`, as k-major panels side by side.
template <class T, int rows_, int columns_>
struct SharedTile {
  using Element = T;
  static constexpr int rows = rows_;
  static constexpr int columns = columns_;
  static constexpr bool k_major = true;
  static constexpr int panel_columns = line_bytes / sizeof(T);
  static constexpr int panel_count = ceil_div(columns, panel_columns);
  static constexpr int panel_bytes = rows * line_bytes;
  static constexpr int chunk_elements = 16 / sizeof(T);
  static_assert(is_vector_element<T> || is_same<T, float8_e4m3fn>,
                "a shared tile holds bfloat16, float16, float or float8_e4m3fn");

  /// The elements of each 16 bytes of a row are contiguous.
  TILE_DEVICE T& at(u32 row, u32 column) {
    return panels[column / panel_columns].from_row(
        row)[(column % panel_columns) ^ (row % 8 * chunk_elements)];
  }
  TILE_DEVICE const T& at(u32 row, u32 column) const {
    return const_cast<SharedTile*>(this)->at(row, column);
  }

  TILE_DEVICE Fragment fragment(Side side, int row, int column) const {
    return panels[column / panel_columns].fragment(side, row, column % panel_columns);
  }
  TILE_DEVICE u64 descriptor(int row, int column) const {
    return wgmma_descriptor(
        shared_address(panels) + row * line_bytes,
        column / panel_columns * panel_bytes + column % panel_columns * int{sizeof(T)},
        panel_bytes);
  }

  SharedPanel<T, rows, true> panels[panel_count];
};

/// One warp's access to the 16 x 16 Fragments of a 16-bit SharedTile, with no barrier. It keeps one
/// address, from which each Fragment is a constant away.
template <class Tile>
class Fragments {
 public:
  TILE_DEVICE Fragments(Tile& tile, Side side)
      : first_(tile.panels[0].fragment_address(side, 0, 0)) {}

  /// `row` and `column` are multiples of 16.
  TILE_DEVICE Fragment get(int row, int column) const {
    return load_fragment<false>(address(row, column));
  }
  TILE_DEVICE void set(const Fragment& fragment, int row, int column) const {
    store_fragment(address(row, column), fragment);
  }

 private:
  TILE_DEVICE u32 address(u32 row, u32 column) const {
    return (first_ ^ column % tile_depth * 2) + column / tile_depth * Tile::panel_bytes +
           row * line_bytes;
  }

  u32 first_;
};

/// A SharedTile as a product reads it, with its rows and columns exchanged. Nothing moves.
template <class Tile>
struct Transposed {
  using Element = typename Tile::Element;
  static constexpr int rows = Tile::columns;
  static constexpr int columns = Tile::rows;
  static constexpr bool k_major = false;

  TILE_DEVICE const Element& at(u32 row, u32 column) const { return tile.at(column, row); }

  // The members below need 16-bit elements.
  TILE_DEVICE Fragment fragment(Side side, int row, int column) const {
    const Side other = side == Side::left ? Side::right : Side::left;
    return load_fragment<true>(
        tile.panels[row / tile_depth].fragment_address(other, column, row % tile_depth));
  }
  /// `row` is a multiple of 64.
  TILE_DEVICE u64 descriptor(int row, int column) const {
    return wgmma_descriptor(shared_address(&tile.panels[row / tile_depth]), column * line_bytes,
                            Tile::panel_bytes);
  }

  /// A view of a tile is often a temporary, so it is kept by value.
  Conditional<requires { Tile::is_view; }, const Tile, const Tile&> tile;
};

/// Some of a SharedTile's columns, as an operand. Narrow operands can then share its 128-byte
/// lines.
template <class Tile, int first, int count>
struct ColumnsOf {
  static_assert(first % 16 == 0 && first + count <= Tile::columns,
                "columns_of() starts at a multiple of 16, and ends inside the tile");
  using Element = typename Tile::Element;
  static constexpr int rows = Tile::rows;
  static constexpr int columns = count;
  static constexpr bool is_view = true;
  static constexpr bool k_major = true;

  TILE_DEVICE const Element& at(u32 row, u32 column) const { return tile.at(row, first + column); }
  TILE_DEVICE Fragment fragment(Side side, int row, int column) const {
    return tile.fragment(side, row, first + column);
  }
  TILE_DEVICE u64 descriptor(int row, int column) const {
    return tile.descriptor(row, first + column);
  }

  const Tile& tile;
};

template <int first, int count, class T, int rows, int columns>
TILE_DEVICE auto columns_of(const SharedTile<T, rows, columns>& tile) {
  return ColumnsOf<SharedTile<T, rows, columns>, first, count>{tile};
}

template <class T>
inline constexpr bool is_shared = false;
template <class Tile, int first, int count>
inline constexpr bool is_shared<ColumnsOf<Tile, first, count>> = true;
template <class T, int rows, int columns>
inline constexpr bool is_shared<SharedTile<T, rows, columns>> = true;
template <class Tile>
inline constexpr bool is_shared<Transposed<Tile>> = true;

template <class Tile>
  requires(is_shared<Tile> && Tile::k_major)
TILE_DEVICE Transposed<Tile> transposed(const Tile& tile) {
  return {tile};
}
template <class Tile>
TILE_DEVICE const Tile& transposed(const Transposed<Tile>& view) {
  return view.tile;
}

/// The block's dynamic shared memory as one struct. The kernel must declare no other.
template <class Layout>
TILE_DEVICE Layout& shared_memory() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return *reinterpret_cast<Layout*>(dynamic_shared);
}

}  // namespace tile

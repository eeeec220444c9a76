// Products of whole tiles by the block, on the tensor cores of either generation.
#pragma once

#include "tile/products.cuh"
#include "tile/register_tile.cuh"

namespace tile {

/// An MmaTile in 16 bits, as the left side of products.
template <class T, class Tile>
struct Rounded {
  static_assert(is_half<T>, "a tile is rounded to bfloat16 or float16");
  static_assert(Tile::slab_rows == 2, "a left side in registers is an MmaTile");
  static_assert(Tile::Columns::warps == 1,
                "a left side in registers needs 16 rows for each warp: store this one to a "
                "SharedTile first");
  using Element = T;
  static constexpr int rows = Tile::rows;
  static constexpr int columns = Tile::columns;
  static constexpr int slabs = Tile::Rows::slots / 2;

  Fragment fragments[slabs][columns / 16];
};

/// Rounds a left side once for several products. The tile itself may change while they run.
template <class T, class Tile>
TILE_DEVICE Rounded<T, Tile> rounded(const Tile& tile) {
  Rounded<T, Tile> result;
#pragma unroll
  for (int slab = 0; slab < result.slabs; ++slab) {
#pragma unroll
    for (int k = 0; k < Tile::columns; k += 16) {
      result.fragments[slab][k / 16] = rounded_fragment<T>(tile.slabs[slab], k);
      if constexpr (is_hopper) pin_registers(result.fragments[slab][k / 16]);
    }
  }
  return result;
}

namespace detail {

inline constexpr bool has_wgmma = is_hopper && block_threads % warpgroup_size == 0;

template <class Sums, class Left, class Right>
TILE_DEVICE void check_product() {
  static_assert(Sums::slab_rows == 2, "the sums of a product are an MmaTile");
  static_assert(is_shared<Right>,
                "the right side of a product is a SharedTile, or transposed() of one");
  static_assert(Left::rows == Sums::rows, "the left side and the sums need the same rows");
  static_assert(Right::columns == Sums::columns,
                "the right side and the sums need the same columns: is transposed() missing?");
  static_assert(
      Left::columns == Right::rows,
      "the left side's columns and the right side's rows differ: is transposed() missing?");
  static_assert(Left::columns % 16 == 0 && Sums::columns % 16 == 0,
                "the sizes of a product are multiples of 16");
  static_assert(Sums::Columns::slots <= 64, "a product has at most 256 columns for each warp");
  if constexpr (is_registers<Left>) {
    static_assert(Left::slab_rows == 2, "a left side in registers is an MmaTile");
    static_assert(Left::Columns::warps == 1,
                  "a left side in registers needs 16 rows for each warp: store this one to a "
                  "SharedTile first");
  } else {
    static_assert(is_same<typename Left::Element, typename Right::Element>,
                  "both sides of a product need the same element type");
  }
}

/// wgmma needs 64 rows for each warpgroup, and takes float8 only from k-major shared tiles.
template <class Sums, class Left, class Right>
TILE_PORTABLE constexpr bool uses_wgmma() {
  constexpr int element_bytes = sizeof(typename Right::Element);
  if (!has_wgmma || Sums::Columns::warps > 1) return false;
  if constexpr (element_bytes == 1 && is_shared<Left>) {
    return Left::k_major && !Right::k_major && Left::columns % 32 == 0;
  }
  return element_bytes == 2;
}

/// The first of this warp's 16 rows in a slab, which is one m16 tile for each warp along the rows.
template <class Sums>
TILE_DEVICE int slab_row(int slab) {
  return (slab * Sums::Rows::warps + Sums::Rows::warp()) * 16;
}

/// Maps a warp's local `column` to the tile's. A warp that runs past the tile's edge repeats the
/// last 16 columns, into slots that lie outside the tile.
template <class Sums>
TILE_DEVICE int warp_column(int column) {
  using Columns = typename Sums::Columns;
  if constexpr (Columns::warps == 1) return column;
  const int first = (column / 16 * Columns::warps + Columns::warp()) * 16;
  return min(first, Sums::columns - 16) + column % 16;
}

/// This warp's columns of a right side, as multiply_by_warp() reads them.
template <class Sums, class Right>
struct WarpColumns {
  using Element = typename Right::Element;
  static constexpr int columns = Right::rows;

  TILE_DEVICE Fragment fragment(Side side, int column, int k) const {
    return transposed(right).fragment(side, warp_column<Sums>(column), k);
  }

  const Right& right;
};

TILE_DEVICE u32 round_to_tf32(float value) {
  u32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

/// For elements that ldmatrix cannot load. Both operands put columns 2 t and 2 t + 1 where the
/// instruction expects k = t and t + 4, which matches an MmaTile's layout without shuffles.
template <class Sums, class Left, class Right>
TILE_DEVICE void multiply_in_tf32(Sums& sums, const Left& left, const Right& right) {
  const int pair = threadIdx.x % 4 * 2;
#pragma unroll
  for (int k = 0; k < Left::columns; k += 8) {
    u32 a[Sums::Rows::slots][2];
#pragma unroll
    for (int i = 0; i < 2 * Sums::Rows::slots; ++i) {
      if constexpr (is_registers<Left>) {
        a[i / 2][i % 2] = round_to_tf32(left.slot(i / 2, k / 4 + i % 2));
      } else {
        a[i / 2][i % 2] = round_to_tf32(to_float(left.at(Sums::Rows::at(i / 2), k + pair + i % 2)));
      }
    }
#pragma unroll
    for (int c = 0; c < Sums::Columns::slots; c += 2) {
      const int column = warp_column<Sums>(4 * c) + lane_index() / 4;
      const u32 b[] = {round_to_tf32(to_float(right.at(k + pair, column))),
                       round_to_tf32(to_float(right.at(k + pair + 1, column)))};
#pragma unroll
      for (int r = 0; r < Sums::Rows::slots; r += 2) {
        float* d = &sums.slot(r, c);
        asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, "
            "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(a[r][0]), "r"(a[r + 1][0]), "r"(a[r][1]), "r"(a[r + 1][1]), "r"(b[0]), "r"(b[1]));
      }
    }
  }
}

/// Multiplies with mma.sync, so the product is complete on return.
template <class Sums, class Left, class Right>
TILE_DEVICE void multiply_by_warps(Sums& sums, const Left& left, const Right& right) {
  using T = typename Right::Element;
  if constexpr (sizeof(T) == 2) {
    const auto fragment = [&](int slab, int k) {
      if constexpr (is_registers<Left>) {
        return rounded_fragment<T>(left.slabs[slab], k);
      } else if constexpr (is_shared<Left>) {
        return left.fragment(Side::left, slab_row<Sums>(slab), k);
      } else {
        return left.fragments[slab][k / 16];
      }
    };
    multiply_by_warp(sums.slabs, fragment, WarpColumns<Sums, Right>{right},
                     [](int) { return true; });
  } else {
    multiply_in_tf32(sums, left, right);
  }
}

template <class Sums, class Left, class Right>
TILE_DEVICE void start_product(Sums& sums, const Left& left, const Right& right, bool adds) {
  check_product<Sums, Left, Right>();
  using T = typename Right::Element;
  constexpr int slab_rows = 16 * block_warps;
  constexpr int slabs = Sums::rows / slab_rows;
  if constexpr (!uses_wgmma<Sums, Left, Right>()) {
    // finish_mma() counts only wgmma, so none may be pending from before this product.
    if constexpr (has_wgmma) wgmma_wait<0>();
    if (!adds) sums = Sums(0);
    multiply_by_warps(sums, left, right);
  } else if constexpr (is_registers<Left>) {
    detail::start_product(sums, rounded<T>(left), right, adds);
  } else {
    const int row = is_shared<Left> ? uniform(threadIdx.x / warpgroup_size) * wgmma_rows : 0;
#pragma unroll
    for (int slab = 0; slab < slabs; ++slab) {
      if (adds) pin_registers(sums.slabs[slab]);
    }
    wgmma_begin();
#pragma unroll
    for (int slab = 0; slab < slabs; ++slab) {
      if constexpr (is_shared<Left>) {
        multiply_by_warpgroup(sums.slabs[slab], left, slab * slab_rows + row, transposed(right),
                              adds);
      } else {
        multiply_by_warpgroup(sums.slabs[slab], left.fragments[slab], transposed(right), adds);
      }
    }
    wgmma_commit();
  }
}

}  // namespace detail

/// Starts sums += left · right. Until finish_mma(), leave the sums and both sides alone.
template <class Sums, class Left, class Right>
TILE_DEVICE void start_mma(Sums& sums, const Left& left, const Right& right) {
  detail::start_product(sums, left, right, true);
}

/// Starts sums = left · right.
template <class Sums, class Left, class Right>
TILE_DEVICE void start_product(Sums& sums, const Left& left, const Right& right) {
  detail::start_product(sums, left, right, false);
}

/// Waits for all but the latest `pending` products. Pass the accumulators that are then complete,
/// so that the compiler cannot read them before the wait.
template <int pending = 0, class... Sums>
TILE_DEVICE void finish_mma(Sums&... sums) {
  if constexpr (detail::has_wgmma) {
    wgmma_wait<pending>();
    const auto pin = [](auto& tile) {
#pragma unroll
      for (auto& slab : tile.slabs) pin_registers(slab);
    };
    (pin(sums), ...);
  }
}

/// sums += left · right. A left side in registers is rounded to the right side's element type if
/// that has 16 bits, and otherwise to TF32.
template <class Sums, class Left, class Right>
TILE_DEVICE void mma(Sums& sums, const Left& left, const Right& right)
  requires is_registers<Sums>
{
  start_mma(sums, left, right);
  finish_mma(sums);
}

template <class Left, class Right>
TILE_DEVICE auto product(const Left& left, const Right& right) {
  MmaTile<Left::rows, Right::columns> sums;
  start_product(sums, left, right);
  finish_mma(sums);
  return sums;
}

}  // namespace tile

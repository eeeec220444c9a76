// Loads the scales and zero points of a 4-bit weight, several groups at a time.
#pragma once

#include "tile/product/int4_codes.cuh"
#include "tile/product/parameters.cuh"
#include "tile/scalar.cuh"

namespace tile::gemm::int4 {

/// What a kernel compiles in of a 4-bit weight. Each `block` columns of a row have a scale of type
/// S and a zero of type Z. A run is how many of those can be loaded as one vector, or 0 if all of a
/// row's are the same.
template <class S, class Z, int block_, int scale_run_, int zero_run_>
struct PackedFormat {
  using Scale = S;
  using Zero = Z;
  static constexpr bool has_zeros = !is_same<Z, NoZeros>;
  static constexpr int block = block_;
  static constexpr int scale_run = scale_run_;
  static constexpr int zero_run = zero_run_;
};

/// The scales, or the zeros, of `count` neighbouring groups of one row. `repeats` groups share
/// each.
template <class S, int run, int repeats, int count>
class GroupValues {
 public:
  /// `first` is a multiple of `count`. Groups past the row's `stored` values repeat the last ones.
  /// The host has checked that an int holds any offset.
  TILE_DEVICE void load(const MatrixView& view, int row, u32 first, int stored) {
    const int stride = run == 1 ? static_cast<int>(view.column_stride) : min(run, 1);
#pragma unroll
    for (int i = 0; i < loads; ++i) {
      const int index = min<int>((first + i * width) / repeats, stored - width);
      vectors_[i] =
          load_with_neighbours<width>(static_cast<const S*>(view.data) +
                                      (row * static_cast<int>(view.row_stride) + index * stride));
    }
  }
  TILE_DEVICE float operator[](int group) const {
    return vectors_[group / width % loads][group % width].real;
  }

  /// For one-byte values: this row's and `other`'s, placed as `selector` would place byte 0 of
  /// each.
  TILE_DEVICE u32 bytes_with(const GroupValues& other, int group, u32 selector) const {
    const int vector = group / width % loads;
    const int byte = group % width;
    return __byte_perm(vectors_[vector].packed.words[byte / 4],
                       other.vectors_[vector].packed.words[byte / 4], selector + byte % 4 * 0x1111);
  }

 private:
  static constexpr int width = repeats > 1 ? 1 : group_within(count, max(run, 1));
  static constexpr int loads = run == 0 || repeats % count == 0 ? 1 : count / width;

  ScalarVector<S, width> vectors_[loads];
};

template <int run, int repeats, int count>
class GroupValues<NoZeros, run, repeats, count> {
 public:
  TILE_DEVICE void load(const MatrixView&, int, u32, int) {}
  TILE_DEVICE float operator[](int) const { return 0; }
};

/// The scales and zeros of `count` neighbouring groups of `group` columns, for two rows.
template <class Format, int group, int count>
class GroupScales {
  using S = typename Format::Scale;
  using Z = typename Format::Zero;
  static_assert(Format::block % group == 0);
  static constexpr int repeats = Format::block / group;

 public:
  /// Starts loading row `half`, from group `first` of the weight's `k` columns.
  TILE_DEVICE void load(int half, const MatrixView& scales, const MatrixView& zeros, int row,
                        u32 first, u32 k) {
    scales_[half].load(scales, row, first, k / Format::block);
    zeros_[half].load(zeros, row, first, k / Format::block);
  }

  /// Gives `Factors::of(scales, zeros)` for one of the groups.
  template <class Factors>
  TILE_DEVICE Factors get(int i) const {
    if constexpr (is_same<S, float8_e8m0fnu> && requires { Factors::of_exponents(0); }) {
      return Factors::of_exponents(scales_[0].bytes_with(scales_[1], i, 0x0400) & 0x00ff00ffU);
    } else if constexpr (is_same<S, float8_e4m3fn>) {
      const Vector<float16, 2> both{widen_float8_pair(scales_[0].bytes_with(scales_[1], i, 0x40))};
      return Factors::of({both[0], both[1]}, {zeros_[0][i], zeros_[1][i]});
    } else {
      return Factors::of({scales_[0][i], scales_[1][i]}, {zeros_[0][i], zeros_[1][i]});
    }
  }

 private:
  GroupValues<S, Format::scale_run, repeats, count> scales_[2];
  GroupValues<Z, Format::zero_run, repeats, count> zeros_[2];
};

}  // namespace tile::gemm::int4

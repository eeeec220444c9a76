// Several strided axes addressed by one flat index, such as a tensor's leading axes by its row.
#pragma once

#include "tile/portable.cuh"

namespace tile {

/// Divides as a Divisor does, for numbers of any size.
template <class Index>
struct DivisorOf {
  i64 value;

  static TILE_PORTABLE constexpr DivisorOf of(i64 divisor) { return {divisor}; }
  [[nodiscard]] TILE_PORTABLE constexpr i64 quotient(i64 dividend) const {
    return dividend / value;
  }
};
template <>
struct DivisorOf<u32> : Divisor {
  static TILE_PORTABLE constexpr DivisorOf of(i64 divisor) { return {Divisor::of(divisor)}; }
};

/// An offset in elements for each tensor.
template <int tensors>
struct Offsets {
  i64 of[tensors];

  TILE_PORTABLE i64 operator[](int tensor) const { return of[tensor]; }

  /// Recursive, because a loop is unrolled too late and costs the norm kernels four registers.
  template <int tensor = 0>
  TILE_PORTABLE void advance(i64 steps, const Offsets& strides) {
    of[tensor] += steps * strides.of[tensor];
    if constexpr (tensor + 1 < tensors) advance<tensor + 1>(steps, strides);
  }
};

/// Finds an index in tensors that have these axes, each with its own strides. `Index` is u32 for
/// fewer than 2^31 positions, which divides faster, or else i64.
template <class Index, int tensors = 1, int most_inner_ = 7>
struct StridedAxes {
  static constexpr int most_inner = most_inner_;

  [[nodiscard]] TILE_PORTABLE Offsets<tensors> locate(Index index) const {
    Offsets<tensors> offsets{};
#ifdef __CUDACC__
#pragma unroll 1
#endif
    for (int axis = 0; axis < inner_count; ++axis) {
      const Index outer = inner[axis].extent.quotient(index);
      offsets.advance(index - (outer * inner[axis].extent.value), inner[axis].strides);
      index = outer;
    }
    offsets.advance(index, outer_strides);
    return offsets;
  }

  int inner_count;  ///< Zero where the axes merge into one stride.
  Offsets<tensors> outer_strides;
  struct {
    DivisorOf<Index> extent;
    Offsets<tensors> strides;
  } inner[most_inner];  ///< Innermost first.
};

/// The "..." axes of a tile kernel's tensor.
using GroupAxes = StridedAxes<u32, 1, 3>;

}  // namespace tile

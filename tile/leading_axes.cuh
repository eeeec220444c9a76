// Finds a row in an input and in an output whose leading axes have any strides.
#pragma once

#include "tile/portable.cuh"

namespace tile {

/// In elements.
struct RowOffsets {
  i64 input;
  i64 output;
};

/// `Index` is u32 for fewer than 2^31 rows, which divides faster, or else i64.
template <class Index>
struct LeadingAxes {
  static constexpr int max_inner = 6;

  /// From the collapsed shape, and the strides of the two tensors over it.
  template <class Extents>
  static TILE_PORTABLE LeadingAxes of(const Extents& shape, const Extents& input,
                                      const Extents& output) {
    LeadingAxes axes{.outer_strides = {input[0], output[0]}};
    for (auto axis = shape.size(); axis-- > 1;) {
      axes.inner[axes.inner_count++] = {shape[axis],
                                        sizeof(Index) == 4 ? Divisor::of(shape[axis]) : Divisor{},
                                        {input[axis], output[axis]}};
    }
    return axes;
  }

  [[nodiscard]] TILE_PORTABLE RowOffsets locate(Index row) const {
    RowOffsets offsets{};
#ifdef __CUDACC__
#pragma unroll 1
#endif
    for (int a = 0; a < inner_count; ++a) {
      const auto extent = static_cast<Index>(inner[a].extent);
      const Index outer =
          sizeof(Index) == 4 ? inner[a].divisor.quotient(static_cast<u32>(row)) : row / extent;
      offsets.input += (row - (outer * extent)) * inner[a].strides.input;
      offsets.output += (row - (outer * extent)) * inner[a].strides.output;
      row = outer;
    }
    return {offsets.input + (row * outer_strides.input),
            offsets.output + (row * outer_strides.output)};
  }

  int inner_count;
  RowOffsets outer_strides;
  struct {
    i64 extent;
    Divisor divisor;
    RowOffsets strides;
  } inner[max_inner];  ///< Innermost first.
};

}  // namespace tile

// The arithmetic that the formula and the tuned kernels share, so that they give the same bits.
#pragma once

#include "tile/portable.cuh"
#ifdef __CUDACC__
#include "tile/tree_sum.cuh"
#else
#include <math.h>  // NOLINT(modernize-deprecated-headers): the device spells fma without std::
#endif

namespace opkiln::norm {

inline constexpr int chunk_bytes = 16;
inline constexpr int max_segment_chunks = 2048;

/// A row is cut into chunks, and those into segments that one block can hold. Every CUDA kernel
/// sums each chunk left to right, a segment's chunks by tile::tree_sum, and the segments left to
/// right. So the order follows from the row's width and dtype alone.
struct RowSplit {
  tile::i64 chunks;
  tile::i64 segments;
  int segment_chunks;  ///< The last segment may have fewer.

  static TILE_PORTABLE constexpr RowSplit of(tile::i64 width, int element_bytes) {
    const auto chunks =
        tile::ceil_div<tile::i64>(tile::max(width, 1LL) * element_bytes, chunk_bytes);
    const auto segments = tile::ceil_div<tile::i64>(chunks, max_segment_chunks);
    return {chunks, segments, static_cast<int>(tile::ceil_div(chunks, segments))};
  }
};

template <class Real>
TILE_PORTABLE Real affine(Real normal, Real weight, Real bias, bool has_weight, bool has_bias) {
  if (has_weight && has_bias) return fma(normal, weight, bias);
  return has_weight ? normal * weight : has_bias ? normal + bias : normal;
}

/// One Newton step makes the mean of equal elements exact, as a division would.
template <class Real>
TILE_PORTABLE Real mean_of(Real sum, Real width) {
  const Real inverse = 1 / width;
  const Real rough = sum * inverse;
  return fma(fma(-rough, width, sum), inverse, rough);
}

template <class Real>
TILE_PORTABLE Real inverse_rms(Real squares, Real inverse_width, float eps) {
#ifdef __CUDACC__
  return rsqrtf(fmaf(squares, inverse_width, eps));
#else
  return 1 / sqrt((squares * inverse_width) + eps);
#endif
}

}  // namespace opkiln::norm

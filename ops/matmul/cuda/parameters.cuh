// What the host and matmul's own kernels agree on: parameters, and the sizes of shared memory.
#pragma once

#include "tile/product/parameters.cuh"

namespace opkiln::matmul {

using namespace tile::gemm;  // NOLINT(google-build-using-namespace)
using tile::i64;
using tile::u32;

template <int view_count>
struct OneRowParameters {
  const void* a;
  const void* b;
  i64 b_row_stride;
  int n;
  bool constant_b;
  int in_flight;  ///< The most stages whose loads are outstanding, at most the ring's stages.
  Scales a_scales;
  Scales b_scales;
  View views[view_count];
};

/// A block computes its columns in passes, and each pass ends in the epilogue.
struct OneRowConfig {
  int k;
  int stage_rows;
  int stages;
  int element_bytes;

  static constexpr int consumer_warps = 8;
  static constexpr int pass_sums = 256;        ///< Sums staged in shared memory for each pass.
  static constexpr int scale_bytes = 6 << 10;  ///< Room for the scales of a float8 pass.

  [[nodiscard]] TILE_PORTABLE constexpr int shared_bytes() const {
    return (stages * stage_rows * k * element_bytes) + (pass_sums * consumer_warps * 4) + 512 +
           (element_bytes == 1 ? scale_bytes : 0);
  }
};

}  // namespace opkiln::matmul

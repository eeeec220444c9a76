// What the host and the kernel for few rows agree on: parameters, and the size of shared memory.
#pragma once

#include "tile/product/int4_layout.cuh"
#include "tile/product/parameters.cuh"

namespace tile::gemm::int4 {

template <int view_count>
struct FewRowsParameters {
  const void* x;
  i64 x_row_stride;
  int m;
  int n;
  int block_slabs;  ///< How many slabs (16 result columns each) one block computes.
  Bricks<const u8> codes;
  i64 codes_batch_stride;
  View scales;
  View zeros;
  bool constant_weight;
  View views[view_count];
};

/// A stage is one slab by one chunk of k, and each consumer warp takes `span` of that k. A block
/// computes its slabs in passes of `pass_slabs`, and each pass ends in the epilogue.
struct FewRowsConfig {
  int rows;  ///< The rows of x that a block takes.
  int warps;
  int span;
  int pass_slabs;  ///< The slabs whose sums wait in shared memory together.
  int k = 0;
  int group = 0;
  int factor_bytes = 0;  ///< For one group of two rows.
  int budget = 0;        ///< Bytes of shared memory.

  static constexpr int producer_warps = 4;

  [[nodiscard]] TILE_PORTABLE constexpr int threads() const {
    return (warps + producer_warps) * warp_size;
  }
  [[nodiscard]] TILE_PORTABLE constexpr int chunk() const { return warps * span; }
  [[nodiscard]] TILE_PORTABLE constexpr int chunks() const { return ceil_div(k, chunk()); }
  /// The stride of x in shared memory. The padding spreads the rows over the banks.
  [[nodiscard]] TILE_PORTABLE constexpr int x_pitch() const { return span + 8; }
  [[nodiscard]] TILE_PORTABLE constexpr int x_chunk_bytes() const {
    return warps * rows * x_pitch() * 2;
  }
  /// The bytes between the factors of two rows of a stage, padded in the same way.
  [[nodiscard]] TILE_PORTABLE constexpr int factor_pitch() const {
    return (chunk() / group * factor_bytes) + 16;
  }
  [[nodiscard]] TILE_PORTABLE constexpr int stage_bytes() const {
    return slab_rows / 2 * (chunk() + factor_pitch());
  }
  [[nodiscard]] TILE_PORTABLE constexpr int sums_bytes() const {
    return pass_slabs * warps * rows * slab_rows * 4;
  }
  /// The chunks of x in flight. They get the room left by a ring deep enough to hide DRAM latency.
  [[nodiscard]] TILE_PORTABLE constexpr int x_chunks() const {
    const int least_ring = (54 << 10) + (3 * stage_bytes());
    return clamp((budget - sums_bytes() - least_ring) / x_chunk_bytes(), 1, min(chunks(), 8));
  }
  [[nodiscard]] TILE_PORTABLE constexpr int bytes_beside_ring() const {
    constexpr int barrier_bytes = 512;
    return (x_chunks() * x_chunk_bytes()) + sums_bytes() + barrier_bytes;
  }
  [[nodiscard]] TILE_PORTABLE constexpr int stages() const {
    return min((budget - bytes_beside_ring()) / stage_bytes(), 24);
  }
  [[nodiscard]] TILE_PORTABLE constexpr int shared_bytes() const {
    return (stages() * stage_bytes()) + bytes_beside_ring();
  }
};

}  // namespace tile::gemm::int4

// What the host and the kernel for few rows agree on: parameters, and the size of shared memory.
#pragma once

#include "tile/product/int4_layout.cuh"
#include "tile/product/parameters.cuh"

namespace opkiln::int4 {

using namespace tile::gemm;        // NOLINT(google-build-using-namespace)
using namespace tile::gemm::int4;  // NOLINT(google-build-using-namespace)
using tile::i64;
using tile::u32;
using tile::u8;

template <int view_count>
struct FewRowsParameters {
  const void* x;
  i64 x_row_stride;
  int m;
  int n;
  int block_slabs;  ///< How many slabs (16 result columns each) one block computes.
  Bricks<const u8> codes;
  MatrixView scales;
  MatrixView zeros;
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
  int budget = 0;  ///< Bytes of shared memory.

  static constexpr int producer_warps = 4;

  [[nodiscard]] TILE_PORTABLE constexpr int threads() const {
    return (warps + producer_warps) * tile::warp_size;
  }
  [[nodiscard]] TILE_PORTABLE constexpr int chunk() const { return warps * span; }
  [[nodiscard]] TILE_PORTABLE constexpr int chunks() const { return tile::ceil_div(k, chunk()); }
  /// The stride of x in shared memory. The padding spreads the rows over the banks.
  [[nodiscard]] TILE_PORTABLE constexpr int x_pitch() const { return span + 8; }
  [[nodiscard]] TILE_PORTABLE constexpr int x_chunk_bytes() const {
    return warps * rows * x_pitch() * 2;
  }
  [[nodiscard]] TILE_PORTABLE constexpr int stage_bytes() const {
    return slab_rows * ((chunk() / 2) + (chunk() / group * 8));
  }
  [[nodiscard]] TILE_PORTABLE constexpr int sums_bytes() const {
    return pass_slabs * warps * rows * slab_rows * 4;
  }
  /// The chunks of x in flight. They get the room left by a ring deep enough to hide DRAM latency.
  [[nodiscard]] TILE_PORTABLE constexpr int x_chunks() const {
    const int least_ring = (54 << 10) + (3 * stage_bytes());
    return tile::clamp((budget - sums_bytes() - least_ring) / x_chunk_bytes(), 1,
                       tile::min(chunks(), 8));
  }
  [[nodiscard]] TILE_PORTABLE constexpr int bytes_beside_ring() const {
    constexpr int barrier_bytes = 512;
    return (x_chunks() * x_chunk_bytes()) + sums_bytes() + barrier_bytes;
  }
  [[nodiscard]] TILE_PORTABLE constexpr int stages() const {
    return tile::min((budget - bytes_beside_ring()) / stage_bytes(), 24);
  }
  [[nodiscard]] TILE_PORTABLE constexpr int shared_bytes() const {
    return (stages() * stage_bytes()) + bytes_beside_ring();
  }
};

}  // namespace opkiln::int4

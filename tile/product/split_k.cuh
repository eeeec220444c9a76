// Split-k across the blocks of a cluster, for accumulators that stay in registers.
//
// Each warp's 16 rows have one owner among the blocks. The others lay their sums in their own
// shared memory, and the owner adds them to its registers: no workspace, no atomics, a fixed order.
#pragma once

#include "tile/barrier.cuh"

namespace tile::gemm {

/// It reuses the ring's shared memory, so a block that uses it computes only one tile. Every warp
/// of the cluster calls `gather` or `arrive_without_sums`, and then `leave`.
template <int consumer_warps, int count>
class SplitK {
 public:
  /// By a consumer warp. Returns whether this block owns the warp's rows; then `sums` are complete.
  TILE_DEVICE bool gather(float (&sums)[count], u32 warp, u32 blocks) {
    const u32 rank = cluster_rank();
    // Warps 4 apart share a scheduler, so they go to different owners.
    const bool owns = (warp + warp / 4) % blocks == rank;
    auto& own = quads_[warp];
    const int lane = lane_index();
    sync_threads<consumers>();
    if (!owns) {
      // Multiplying by 1 makes a copy. Storing `sums` itself aligns its registers, and fp8 spills.
      const float one = gridDim.z;
#pragma unroll
      for (int i = 0; i < count; i += 4) {
        own[i / 4][lane] = {
            {sums[i] * one, sums[i + 1] * one, sums[i + 2] * one, sums[i + 3] * one}};
      }
    }
    cluster_sync_shared();
#pragma unroll 1
    for (u32 block = 0; owns && block < blocks; ++block) {
      if (block == rank) continue;
#pragma unroll
      for (int i = 0; i < count; i += 4) {
        const auto theirs = load_from_block(own[0][lane].values, block, i * warp_size);
#pragma unroll
        for (int e = 0; e < 4; ++e) sums[i + e] += theirs[e];
      }
    }
    cluster_arrive_relaxed();
    return owns;
  }

  /// By a producer warp, or a consumer whose rows are past the edge.
  static TILE_DEVICE void arrive_without_sums(bool is_consumer) {
    if (is_consumer) sync_threads<consumers>();
    cluster_sync_shared();
    cluster_arrive_relaxed();
  }

  /// No block may exit while another reads its sums.
  static TILE_DEVICE void leave() { cluster_wait(); }

 private:
  static constexpr int consumers = consumer_warps * warp_size;
  struct alignas(16) Quad {
    float values[4];
  };

  Quad quads_[consumer_warps][count / 4][warp_size];
};

}  // namespace tile::gemm

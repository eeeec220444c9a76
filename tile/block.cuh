// What the tile language knows of the block and the cluster that it runs in. The generated module
// defines the macros.
#pragma once

#include "tile/barrier.cuh"

#if !defined(TILE_THREADS) || !defined(TILE_CLUSTER) || !defined(TILE_SHARED_LIMIT)
#error "The tile language needs the macros that opkiln.define() sets, such as TILE_THREADS."
#endif

namespace tile {

/// The threads that run `kernel`. Those that run `produce` come after them.
inline constexpr int block_threads = TILE_THREADS;
inline constexpr int block_warps = block_threads / warp_size;
inline constexpr int producer_warps = warpgroup_size / warp_size;
/// The most bytes of shared memory that a block can have.
inline constexpr int shared_limit = TILE_SHARED_LIMIT;

/// Synchronises the threads that run `kernel`, without the producer warps.
TILE_DEVICE void sync_block() { sync_threads<block_threads>(); }

/// The blocks of a cluster, which are neighbours along the grid's first axis.
inline constexpr int cluster_blocks = TILE_CLUSTER;
static_assert(cluster_blocks == 1 || __CUDA_ARCH__ >= 900,
              "a cluster needs sm_90: make the rule for 'cluster' give 1 for older architectures");

/// This block's rank in its cluster, the cluster's index in the grid, and the number of clusters.
TILE_DEVICE int block_rank() { return blockIdx.x % cluster_blocks; }
TILE_DEVICE int cluster_index() { return blockIdx.x / cluster_blocks; }
TILE_DEVICE int cluster_count() { return gridDim.x / cluster_blocks; }

/// Synchronises the cluster. Writes before it are visible to all its threads after it.
TILE_DEVICE void sync_cluster() {
  if constexpr (cluster_blocks == 1) {
    sync_block();
  } else {
    cluster_sync();
  }
}

/// Synchronises the grid of a cooperative kernel. Writes before it are visible to all after it.
template <class Arguments>
TILE_DEVICE void sync_grid(const Arguments& p) {
  sync_block();
  if (threadIdx.x == 0) {
    if (p.grid_counters_ == nullptr) __trap();  // The kernel is not declared cooperative.
    u32* const arrived = p.grid_counters_;
    u32* const left = arrived + 1;
    const auto await = [](const volatile u32* counter, u32 value) {
      while (*counter != value) __nanosleep(32);
      __threadfence();
    };
    const u32 blocks = gridDim.x * gridDim.y * gridDim.z;
    // The last block to leave puts both counters back to zero, for the next use.
    await(left, 0);
    atomicAdd(arrived, 1);
    await(arrived, blocks);
    if (atomicAdd(left, 1) == blocks - 1) {
      atomicExch(arrived, 0);
      __threadfence();
      atomicExch(left, 0);
    }
  }
  sync_block();
}

}  // namespace tile

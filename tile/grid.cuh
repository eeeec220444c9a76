// Order between kernels (programmatic dependent launch), and between the blocks of a cluster.
#pragma once

#include "tile/memory.cuh"

namespace tile {

/// The PDL wait: returns once the previous kernel has finished and its writes are visible. Every
/// kernel calls it, even with no work, or the next kernel could overtake the previous one.
TILE_DEVICE void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Once every block has called this, the next kernel may launch and run up to its own PDL wait.
TILE_DEVICE void release_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

inline constexpr u32 all_lanes = 0xffffffffU;

/// The first lane's value, which the compiler then knows to be the same in every lane.
TILE_DEVICE int uniform(int value) { return __shfl_sync(all_lanes, value, 0); }
TILE_DEVICE int warp_index() { return uniform(threadIdx.x / warp_size); }
TILE_DEVICE int lane_index() { return threadIdx.x % warp_size; }

/// Reads the lane index again at each use. ptxas would hoist anything derived from threadIdx above
/// the producer/consumer branch, and then spill it.
TILE_DEVICE u32 fresh_lane_index() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

/// Hides where a value came from. What follows from it is then worked out here, and not kept in
/// registers from an earlier use.
TILE_DEVICE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}
TILE_DEVICE i64 opaque(i64 value) {
  asm volatile("" : "+l"(value));
  return value;
}

/// An inclusive scan across the lanes of a whole warp.
template <class Value, class Combine>
TILE_DEVICE Value scan_lanes(Value value, Combine combine, int lane = fresh_lane_index()) {
#pragma unroll
  for (int step = 1; step < warp_size; step *= 2) {
    const Value before = __shfl_up_sync(all_lanes, value, step);
    if (lane >= step) value = combine(value, before);
  }
  return value;
}

TILE_DEVICE u32 cluster_rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

/// Along x, for a cluster size that is set at launch. Without clusters, each block is one.
TILE_DEVICE u32 cluster_id() {
  u32 index;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}
TILE_DEVICE u32 launched_clusters() {
  u32 count;
  asm("mov.u32 %0, %%nclusterid.x;" : "=r"(count));
  return count;
}

/// Says only that this thread has got here; it publishes no writes.
TILE_DEVICE void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
TILE_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
TILE_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
TILE_DEVICE void cluster_sync() {
  cluster_arrive();
  cluster_wait();
}

/// A cluster_sync() that publishes only what this thread wrote to its own block's shared memory.
/// The full one waits for a round trip to L2.
TILE_DEVICE void cluster_sync_shared() {
#if TILE_COMPILER_VERSION >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  cluster_arrive_relaxed();
#else
  cluster_arrive();
#endif
  cluster_wait();
}

/// Maps a shared memory address to the same address in block `rank` of the cluster.
TILE_DEVICE u32 address_in_block(u32 shared, u32 rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared), "r"(rank));
  return address;
}

/// The same for a pointer. That block must have started, and must not have exited.
template <class T>
TILE_DEVICE T* in_block(T* shared, u32 rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
  return shared;
}

/// Loads four floats from `shared + index` in block `rank`, aligned to 16 bytes. That block must
/// have started, and must not have exited.
TILE_DEVICE Vector<float, 4> load_from_block(const float* shared, u32 rank, u32 index = 0) {
  Vector<float, 4> vector;
  u32* w = vector.words;
  asm volatile("ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
               : "r"(address_in_block(shared_address(shared), rank) + 4 * index)
               : "memory");
  return vector;
}

}  // namespace tile

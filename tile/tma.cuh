// Hopper's copy engine (TMA): one thread moves a box of a tensor. Past the tensor's edge, loads
// give zeros and stores are dropped.
#pragma once

#include "tile/barrier.cuh"

namespace tile {

/// The coordinates of a box's first element, from the contiguous axis outward.
struct Coordinates {
  int x, y, z, w;
};

/// Pass a map that is fixed at compile time: NVRTC 12.4 loses the address of a run-time choice.
TILE_DEVICE void prefetch_descriptor(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

TILE_DEVICE void load_box_once(void* to, const TensorMap& map, Coordinates at, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(to)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier.address()),
      "l"(read_once_policy())
      : "memory");
}

TILE_DEVICE void load_box(void* to, const TensorMap& map, Coordinates at, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(to)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier.address())
      : "memory");
}

/// A bulk copy of contiguous bytes, with no map. Both addresses and the size are multiples of 16.
TILE_DEVICE void load_bytes_once(void* to, const void* from, u32 bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(barrier.address()), "l"(read_once_policy())
      : "memory");
}

/// Loads the box to the same address, and signals the same barrier, in each block of the mask.
TILE_DEVICE void multicast_box(void* to, const TensorMap& map, Coordinates at, Barrier& barrier,
                               u16 blocks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(to)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier.address()), "h"(blocks)
      : "memory");
}

TILE_DEVICE void multicast_box_once(void* to, const TensorMap& map, Coordinates at,
                                    Barrier& barrier, u16 blocks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(
          shared_address(to)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier.address()), "h"(blocks),
      "l"(read_once_policy())
      : "memory");
}

/// Prefetches to L2, which is safe before wait_for_predecessor(). Before NVRTC 12.8 it does
/// nothing, as a loop of these prefetches can fault.
TILE_DEVICE void prefetch_box(const TensorMap& map, Coordinates at) {
  if constexpr (TILE_COMPILER_VERSION < 1208) return;
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w));
}

/// The address and the size are multiples of 16.
TILE_DEVICE void prefetch_bytes(const void* address, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

/// The async proxy fence. Call it after writing shared memory that TMA or wgmma will read.
TILE_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

TILE_DEVICE void store_box(const TensorMap& map, Coordinates at, const void* from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(from))
      : "memory");
}

/// Waits until at most `pending` of this thread's TMA stores are still reading shared memory.
template <int pending>
TILE_DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(pending) : "memory");
}

}  // namespace tile

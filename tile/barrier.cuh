// Barriers in shared memory. A phase ends when the expected arrivals, and on Hopper the expected
// bytes, have all come.
#pragma once

#include "tile/grid.cuh"

namespace tile {

/// Lives in shared memory.
class Barrier {
 public:
  TILE_DEVICE void initialize(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }
  /// Arrives, and makes the phase also wait for this many bytes from TMA.
  TILE_DEVICE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }
  TILE_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  /// Arrives on behalf of `count` threads. Needs sm_90.
  TILE_DEVICE void arrive(u32 count) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(count)
                 : "memory");
  }
  /// Makes the phase wait for this thread's pending copy_async. It does not count as an arrival.
  TILE_DEVICE void await_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }
  /// Arrives once the copy_async that this thread has started have landed.
  TILE_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }
  /// Arrives at the same barrier in block `rank` of the cluster.
  TILE_DEVICE void arrive_in_block(u32 rank) {
    arrive_in_cluster(address_in_block(address(), rank));
  }
  static TILE_DEVICE void arrive_in_cluster(u32 mapped) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(mapped) : "memory");
  }
  TILE_DEVICE void arrive_in_block(u32 rank, u32 count) {
    asm volatile(
        "mbarrier.arrive.shared::cluster.b64 _, [%0], %1;" ::"r"(address_in_block(address(), rank)),
        "r"(count)
        : "memory");
  }
  /// Waits until the phase of this parity has ended. A new barrier counts parity 1 as ended.
  TILE_DEVICE void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred ended;\n"
#if __CUDA_ARCH__ >= 900
        "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
#else
        "again: mbarrier.test_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
#endif
        "@!ended bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
  TILE_DEVICE u32 address() const { return shared_address(&state_); }

 private:
  u64 state_;
};

/// Call it after initialising barriers and before the block or cluster synchronises.
TILE_DEVICE void fence_barrier_init() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

/// __syncthreads() for just the first `threads` of the block.
template <int threads>
TILE_DEVICE void sync_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(threads) : "memory");
}

/// Named barriers 2 to 15. Each completes once `threads` threads have arrived: named_barrier_sync()
/// blocks until then, and named_barrier_arrive() does not.
template <int threads>
TILE_DEVICE void named_barrier_sync(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(threads) : "memory");
}
template <int threads>
TILE_DEVICE void named_barrier_arrive(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(threads) : "memory");
}

/// True in one lane of a converged warp. Unlike a test of the lane's number, it tells the compiler
/// that the code it guards can use uniform registers.
TILE_DEVICE bool elect_lane() {
#if __CUDA_ARCH__ >= 900
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
#else
  return lane_index() == 0;
#endif
}

}  // namespace tile

// The entry point around a user's kernel: it sets up shared memory, handles programmatic dependent
// launch (PDL), and splits the block into producer and consumer warps.
#pragma once

#include "tile/language.cuh"

#undef __syncthreads

/// Never launched: the host reads the block size and shared memory size from its mangled name.
template <int threads, int shared_bytes, int entry>
__global__ void opkiln_block_shape() {}

namespace tile {
namespace detail {

struct NoShared {};
struct InPlace {
  void* address;
};

template <class Arguments>
NoShared* shared_type_of(void (*)(const Arguments&));
template <class Arguments, class Shared>
Shared* shared_type_of(void (*)(const Arguments&, Shared&));

template <class Shared>
struct Constructed {
  static TILE_DEVICE void* operator new(decltype(sizeof(0)), InPlace place) {
    return place.address;
  }
  static TILE_DEVICE void operator delete(void*, InPlace) {}

  Shared shared;
};

template <int count>
TILE_DEVICE void prefetch_inputs(const Prefetch (&inputs)[count]) {
#if __CUDA_ARCH__ >= 900
  if (threadIdx.x != 0) return;
  const u64 block = blockIdx.x + u64{gridDim.x} * (blockIdx.y + gridDim.y * blockIdx.z);
#pragma unroll
  for (const Prefetch& input : inputs) {
    const u64 start = block * input.share;
    if (start >= input.total) continue;
    prefetch_bytes(static_cast<const u8*>(input.data) + start,
                   min(input.share, input.total - static_cast<u32>(start)));
  }
#endif
}

template <class Arguments, auto kernel, class Pointer>
struct EntryWith;

template <class Arguments, auto kernel, class Shared>
struct EntryWith<Arguments, kernel, Shared*> {
  static constexpr bool waits_itself = is_same<Shared, Predecessor>;
  static constexpr bool has_shared = !is_same<Shared, NoShared> && !waits_itself;
  static constexpr bool has_producer =
      requires(const Arguments& p, Shared& shared) { produce(p, shared); };
  static constexpr int producer_threads = [] {
    if constexpr (requires { Shared::producer_warps; }) return Shared::producer_warps * warp_size;
    return has_producer ? warpgroup_size : 0;
  }();
  static constexpr int threads = block_threads + producer_threads;
  static constexpr int shared_bytes = has_shared ? sizeof(Shared) : 0;

  static_assert(shared_bytes <= shared_limit,
                "the shared struct is larger than this GPU allows: use smaller tiles or fewer "
                "stages, as stages_that_fit() would");
  static_assert(has_producer || waits_itself || __is_trivially_constructible(Shared),
                "the shared struct has a Pipeline, so the source needs "
                "'void produce(const Arguments&, Shared&)' to fill it");
  static_assert(has_producer || producer_threads == 0,
                "the shared struct has producer_warps, so the source needs 'produce'");
  static_assert(threads <= 1024, "with 'produce', a kernel has at most 896 threads");
  static_assert(!has_producer || cluster_blocks == 1, "with 'produce', a kernel has no cluster");

  /// Blocks that shared memory has no room for need no registers.
  static TILE_PORTABLE constexpr int resident(int wanted) {
    return min(wanted, max(shared_limit / max(shared_bytes, 1), 1));
  }

  static TILE_DEVICE void run(const Arguments& p) {
    __builtin_assume(threadIdx.x < threads);
    start_exchanges();
    if constexpr (waits_itself) {
      Predecessor predecessor;
      kernel(p, predecessor);
      if (!predecessor.has_waited()) __trap();
    } else {
      run_after_waiting(p);
    }
  }

 private:
  static TILE_DEVICE void run_after_waiting(const Arguments& p) {
    if (p.releases_early_) release_successor();
    if constexpr (requires { prefetch(p); }) {
      prefetch(p);
    } else {
      prefetch_inputs(p.prefetches_);
    }
    if constexpr (has_producer) {
      if (threadIdx.x == 0) new (InPlace{&shared_memory<Shared>()}) Constructed<Shared>;
      __syncthreads();
    }
    Predecessor().wait();
    if constexpr (has_producer) {
      run_specialized(p, shared_memory<Shared>());
    } else if constexpr (has_shared) {
      kernel(p, shared_memory<Shared>());
    } else {
      kernel(p);
    }
  }

  // Two or more consumer warpgroups need the producers' spare registers (setmaxnreg).
  static constexpr bool trades_registers = is_hopper && producer_threads == warpgroup_size &&
                                           block_threads % warpgroup_size == 0 &&
                                           block_threads > warpgroup_size;
  static constexpr int first_registers = 65536 / threads / 8 * 8;
  static constexpr int producer_registers = block_threads == 2 * warpgroup_size ? 40 : 32;
  static constexpr int consumer_registers =
      (first_registers * threads - producer_registers * warpgroup_size) / block_threads / 8 * 8;

  static TILE_DEVICE void run_specialized(const Arguments& p, Shared& shared) {
    if (warp_index() >= block_warps) {
      if constexpr (trades_registers) shrink_registers_to<producer_registers>();
      produce(p, shared);
      if constexpr (!is_hopper) finish_chunks();
    } else {
      if constexpr (trades_registers) grow_registers_to<consumer_registers>();
      kernel(p, shared);
    }
  }
};

}  // namespace detail

template <class Arguments, auto kernel>
using Entry =
    detail::EntryWith<Arguments, kernel, decltype(detail::shared_type_of<Arguments>(kernel))>;

}  // namespace tile

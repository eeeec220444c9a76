// The barriers of a ring of shared-memory stages, which copies fill and consumer warps drain.
#pragma once

#include "tile/barrier.cuh"

namespace tile {

/// The pipeline state: a stage index and a phase. Each producer and consumer keeps its own.
template <int stages>
struct PipelineState {
  u32 stage = 0;
  u32 phase = 0;  ///< The parity of the barrier's phase.

  static TILE_DEVICE PipelineState after(u32 steps) { return {steps % stages, steps / stages % 2}; }

  /// Returns `tile` with a fake dependency on the stage (stage / 4 is 0). The compiler then
  /// recomputes addresses into it at each stage, instead of holding them in registers throughout.
  template <class Tile>
  TILE_DEVICE const Tile& rematerialize(const Tile& tile) const {
    static_assert(stages <= 4);
    return (&tile)[stage / 4];
  }

  TILE_DEVICE void advance() {
    if (++stage == stages) {
      stage = 0;
      phase ^= 1;
    }
  }
};

/// The full and free barriers of each stage, in shared memory. When `sharers` blocks of a cluster
/// multicast to each other, a stage is free only once all their consumers have released it.
template <int stages>
class StageBarriers {
 public:
  TILE_DEVICE void initialize(int producers, int consumer_warps, int sharers = 1) {
#pragma unroll
    for (int stage = 0; stage < stages; ++stage) {
      full_[stage].initialize(producers);
      free_[stage].initialize(consumer_warps * sharers);
    }
    fence_barrier_init();
  }

  /// A producer waits until the stage is free, and sets the bytes that its TMA loads will bring.
  TILE_DEVICE void acquire(const PipelineState<stages>& at, u32 bytes) {
    free_[at.stage].wait(at.phase ^ 1);
    full_[at.stage].arrive_expecting(bytes);
  }
  /// For a producer that writes the stage itself, and then arrives at full().
  TILE_DEVICE void wait_until_free(const PipelineState<stages>& at) {
    free_[at.stage].wait(at.phase ^ 1);
  }
  TILE_DEVICE Barrier& full(u32 stage) { return full_[stage]; }
  /// The producer waits until every stage that it filled has been released.
  TILE_DEVICE void drain(PipelineState<stages> at) {
#pragma unroll 1
    for (int i = 0; i < stages; ++i, at.advance()) free_[at.stage].wait(at.phase ^ 1);
  }

  TILE_DEVICE void wait(const PipelineState<stages>& at) { full_[at.stage].wait(at.phase); }
  /// By a whole consumer warp. elect_lane() keeps the address uniform, so wgmma is not held up.
  TILE_DEVICE void release(u32 stage) {
    if (elect_lane()) free_[stage].arrive();
  }
  /// Releases the stage in each of `sharers` blocks, whose cluster ranks start at `first_rank`.
  TILE_DEVICE void release(u32 stage, u32 sharers, u32 first_rank = 0) {
    const u32 lane = threadIdx.x % warp_size;
    if (lane < sharers) free_[stage].arrive_in_block(first_rank + lane);
  }
  /// A function of the stage that does the same, for a loop in which each instruction counts. It
  /// keeps its address in a register, which the shuffle stops ptxas from working out again.
  TILE_DEVICE auto releaser(u32 sharers, u32 first_rank = 0) {
    const u32 lane = lane_index();
    const u32 mapped = address_in_block(free_[0].address(), first_rank + min(lane, sharers - 1));
    return [first = __shfl_sync(all_lanes, mapped, lane), arrives = lane < sharers](u32 stage) {
      if (arrives) Barrier::arrive_in_cluster(first + stage * sizeof(Barrier));
    };
  }

 protected:
  Barrier full_[stages];
  Barrier free_[stages];
};

/// A stage that each thread has read with plain loads, and so releases for itself.
struct PerThreadRelease {
  u32 stage;
};

/// Counts consumer threads rather than warps. `sharers` is 1 or 2.
template <int stages>
class ThreadStageBarriers : public StageBarriers<stages> {
 public:
  TILE_DEVICE void initialize(int producers, int consumer_warps, int sharers = 1) {
    StageBarriers<stages>::initialize(producers, consumer_warps * warp_size, sharers);
  }
  TILE_DEVICE void release(u32 stage, u32 sharers, u32 first_rank = 0) {
    const u32 lane = threadIdx.x % warp_size;
    if (lane < sharers) this->free_[stage].arrive_in_block(first_rank + lane, warp_size);
  }
  TILE_DEVICE auto releaser(u32 sharers, u32 first_rank = 0) {
    return [this, sharers, first_rank](auto stage) { release(stage, sharers, first_rank); };
  }
  TILE_DEVICE void release(u32 stage) {
    if (lane_index() == 0) this->free_[stage].arrive(warp_size);
  }
  TILE_DEVICE void release(PerThreadRelease read, u32 sharers = 1, u32 /*first_rank*/ = 0) {
    Barrier& barrier = this->free_[read.stage];
    barrier.arrive();
    if (sharers > 1 && lane_index() == 0) barrier.arrive_in_block(cluster_rank() ^ 1, warp_size);
  }
};

}  // namespace tile

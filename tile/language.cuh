// The tile language, as a user's kernel sees it. See docs/tile-language.md.
#pragma once

#include "tile/block_product.cuh"
#include "tile/conversions.cuh"
#include "tile/functions.cuh"
#include "tile/pipeline.cuh"
#include "tile/reductions.cuh"
#include "tile/scans.cuh"
#include "tile/schedulers.cuh"
#include "tile/transfers.cuh"

namespace tile {

/// An input to prefetch to L2 before the PDL wait: `share` bytes for each block, `total` in all.
struct Prefetch {
  const void* data;
  u32 share;
  u32 total;
};

/// Compares a text setting with one of its choices, as the kernel is compiled.
TILE_PORTABLE constexpr bool same_text(const char* a, const char* b) {
  for (; *a != 0 && *a == *b; ++a) ++b;
  return *a == *b;
}

/// A kernel that takes this as its second argument starts early and does the PDL wait itself.
class Predecessor {
 public:
  /// Before this call, the kernel may compute addresses and prefetch, but not write. What it
  /// reads may be stale, and so serves only as a hint.
  TILE_DEVICE void wait() {
    // A block may send to another only once that one has set up its barriers.
    if constexpr (cluster_blocks > 1) cluster_wait();
    wait_for_predecessor();
    release_successor();
    has_waited_ = true;
  }
  TILE_DEVICE bool has_waited() const { return has_waited_; }

 private:
  bool has_waited_ = false;
};

}  // namespace tile

// Producer warps never reach a __syncthreads() in `kernel`, so the real one would deadlock.
#define __syncthreads() ::tile::sync_block()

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

/// Bytes of an input that the blocks bring to L2, `share` each, while the previous kernel finishes.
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

/// A kernel that takes one as its second argument starts while the previous kernel is at work.
class Predecessor {
 public:
  /// Until then, it may locate and prefetch, but not read or write.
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

// The threads that run `produce` would never come to the real one.
#define __syncthreads() ::tile::sync_block()

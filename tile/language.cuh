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

}  // namespace tile

// The threads that run `produce` would never come to the real one.
#define __syncthreads() ::tile::sync_block()

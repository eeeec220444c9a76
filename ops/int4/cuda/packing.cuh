// pack_int4 for any strides. A block packs a brick at a time, a byte in each thread.
#pragma once

#include "ops/int4/cuda/parameters.cuh"
#include "tile/grid.cuh"

namespace opkiln::int4 {

TILE_DEVICE void pack_bricks(const PackingParameters& p) {
  tile::wait_for_predecessor();
#pragma unroll 1
  for (i64 index = blockIdx.x; index < p.brick_count; index += gridDim.x) {
    const i64 slab = index / p.bricks_across;
    const i64 brick = index % p.bricks_across;
    p.packed.at(slab, brick, threadIdx.x) = p.codes.packed(slab, brick, threadIdx.x);
  }
}

}  // namespace opkiln::int4

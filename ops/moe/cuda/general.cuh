// The general product over the groups, for any format and strides.
#pragma once

#include "ops/moe/cuda/parameters.cuh"
#include "tile/product/general.cuh"

namespace opkiln::moe {

/// Reads row sources[i] of the input as its row i.
template <class Reader>
struct GatheringReader : Reader {
  TILE_DEVICE auto fetch(i64 row, i64 k) const { return Reader::fetch(sources[row], k); }

  const int* sources;
};

template <class AReader, class BReader, class E, bool gathers>
TILE_DEVICE void multiply_groups(const GroupedGeneralParameters<E::view_count>& parameters) {
  using Output = typename E::Output;
  constexpr i64 side = general_tile;
  const auto& p = parameters.product;
  const Groups& groups = parameters.groups;
  tile::wait_for_predecessor();
  tile::release_successor();
  const auto clear = [&](i64 begin, i64 end) {
    if (!groups.clears_rest) return;
#pragma unroll 1
    for (i64 row = begin + blockIdx.x; row < end; row += gridDim.x) {
      for (i64 i = threadIdx.x; i < p.n; i += blockDim.x)
        *p.views[0].template at<Output>(row, i) = {};
    }
  };
  // Blocks take the tiles of all groups round-robin. `next` counts from this group's first tile.
  const i64 across = tile::ceil_div(p.n, side);
  i64 next = blockIdx.x;
  i64 begin = groups.offset(0, 0, p.m);
  clear(0, begin);
#pragma unroll 1
  for (i64 group = 0; group < groups.count; ++group) {
    const ResultMatrix<i64, 1> matrix{{group}, groups.offset(group + 1, begin, p.m), p.n};
    const i64 tiles = tile::ceil_div(matrix.m - begin, side) * across;
#pragma unroll 1
    for (; next < tiles; next += gridDim.x) {
      const i64 row = begin + next / across * side;
      const auto a = [&] {
        const AReader reader(p.a, matrix.batch, gathers ? 0 : row);
        if constexpr (gathers) {
          return GatheringReader<AReader>{reader, groups.sources + row};
        } else {
          return reader;
        }
      };
      multiply_general_tile<BReader, E>(p, a(), matrix, row, next % across * side);
    }
    next -= tiles;
    begin = matrix.m;
  }
  clear(begin, p.m);
}

}  // namespace opkiln::moe

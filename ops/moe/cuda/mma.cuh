// The grouped product on the portable main loop. Blocks take the groups' tiles in turn.
#pragma once

#include "ops/moe/cuda/schedule.cuh"
#include "tile/product/mma_loop.cuh"

namespace opkiln::moe {

/// The tile table has room for `groups`. Without `sorts`, each pick is a group of its own. With
/// `gathers`, a pick's row of a is that of its token.
template <class Decoder, class E, int groups, bool sorts, bool gathers>
TILE_DEVICE void multiply_groups_by_mma(const GroupedMmaParameters<E::view_count>& parameters) {
  constexpr MmaConfig config = Decoder::config;
  using Table = TileTable<groups, config.tile_m, sorts>;
  static_assert(sizeof(Table) <= config.shared_bytes());
  const auto& p = parameters.inputs;
  const u32 columns = p.grid.order.columns;
  if (!p.constant_b) tile::wait_for_predecessor();

  // The ring leaves no room for the table, so it is built again for each tile.
  Table& table = tile::shared_memory<Table>();
#pragma unroll 1
  for (u32 index = blockIdx.x;; index += gridDim.x) {
    if (threadIdx.x < tile::warp_size) table.fill(parameters);
    __syncthreads();
    if constexpr (sorts && !gathers) {
      // Before its first tile, each block clears its share of the rows that are in no group.
      if (parameters.groups.clears_rest && index == blockIdx.x) {
        using Zeros = tile::Vector<typename E::Output, vector_width>;
        const int skipped = table.end_row() - table.first_row();
#pragma unroll 1
        for (int i = blockIdx.x; i < p.grid.m - skipped; i += gridDim.x) {
          auto* row = p.views[0].template at<typename E::Output>(
              i < table.first_row() ? i : i + skipped, 0);
#pragma unroll 1
          for (int column = portable::fresh_thread_index() * vector_width; column < p.grid.n;
               column += config.threads() * vector_width) {
            tile::store_vector(row + column, Zeros{});
          }
        }
      }
    }
    const u32 count = table.tile_count(columns);
    if (index >= count) break;
    const GroupTile own = table.locate(index, columns);
    __syncthreads();

    const portable::BlockTile block{{{own.group, 0}, own.first_row + own.rows, p.grid.n},
                                    own.first_row,
                                    own.column * config.columns()};
    if constexpr (gathers) {
      portable::multiply_tile<Decoder, E>(p, block, [&](int row) -> int {
        return sorts ? parameters.groups.sources[row] : parameters.picks.token_of(row);
      });
    } else {
      portable::multiply_tile<Decoder, E>(p, block);
    }
    if (index + gridDim.x >= count) break;
    __syncthreads();
  }
  tile::wait_for_predecessor();
}

}  // namespace opkiln::moe

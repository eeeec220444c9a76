// The order in which a product's tiles are worked on. The host compiles it too.
#pragma once

#include "tile/portable.cuh"

namespace tile {

struct TilePlace {
  u32 row;
  u32 column;
};

/// Grouped rasterisation: down `group_rows` rows of tiles, then across, so those rows stay in L2.
TILE_PORTABLE constexpr TilePlace grouped_place(u32 index, u32 rows, u32 columns, u32 group_rows) {
  const u32 group = index / (group_rows * columns);
  index -= group * group_rows * columns;
  const u32 height = min(group_rows, rows - (group * group_rows));
  // Every other group runs backward, and so starts on the columns that are still in L2.
  const u32 column = group % 2 == 0 ? index / height : columns - 1 - (index / height);
  return {(group * group_rows) + (index % height), column};
}

}  // namespace tile

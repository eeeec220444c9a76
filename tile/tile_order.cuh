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

/// The same order, for sizes that are known at launch. Dividing on the device would delay a
/// kernel's first load by most of a microsecond.
struct GroupedOrder {
  Divisor group_tiles;
  Divisor group_rows;
  Divisor last_rows;
  u32 last_group;
  u32 columns;

  static TILE_PORTABLE constexpr GroupedOrder of(i64 rows, i64 columns, i64 group_rows) {
    const i64 last = (rows - 1) / group_rows;
    return {Divisor::of(group_rows * columns), Divisor::of(group_rows),
            Divisor::of(rows - (last * group_rows)), static_cast<u32>(last),
            static_cast<u32>(columns)};
  }
  [[nodiscard]] TILE_PORTABLE constexpr TilePlace place(u32 index) const {
    const u32 group = group_tiles.quotient(index);
    index -= group * group_tiles.value;
    const Divisor height = group == last_group ? last_rows : group_rows;
    const u32 column = height.quotient(index);
    return {(group * group_rows.value) + index - (column * height.value),
            group % 2 == 0 ? column : columns - 1 - column};
  }
};

}  // namespace tile

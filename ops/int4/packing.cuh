#include "tile/product/int4_layout.cuh"

// A task is one brick. Codes past either edge read as 0.
template <class Real, class Team>
TILE_PORTABLE void formula(const Arguments& p, i64 task, Team team) {
  namespace layout = tile::gemm::int4;
  const i64 slab = task / p.bricks;
  const i64 brick = task % p.bricks;
  team.each(layout::brick_bytes, [&](i64 byte) {
    const i64 row = (slab * layout::slab_rows) + layout::row_of(static_cast<int>(byte));
    const i64 column = (brick * layout::brick_columns) + layout::column_of(static_cast<int>(byte));
    const i64 pair = (p.codes.get(row, column) & 15) | ((p.codes.get(row + 8, column) & 15) << 4);
    p.packed.set(pair, slab, brick, byte);
  });
}

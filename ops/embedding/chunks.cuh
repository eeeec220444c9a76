// embedding for aligned rows. A thread moves a few chunks of 16 bytes, and converts nothing.
using namespace tile;
using Rows = RowTile<block_rows, block_columns, row_threads, 16 / sizeof(table_type)>;

TILE_DEVICE void kernel(const Arguments& p, Predecessor& predecessor) {
  constexpr int row_blocks = ceil_div(n, block_columns);
  const int token = blockIdx.x / row_blocks * block_rows;
  const int column = blockIdx.x % row_blocks * block_columns;
  const auto ids = locate<Rows::PerRow>(p.ids, token);
  const auto y = locate<Rows>(p.y, token, column);
  if (threadIdx.x % row_threads == 0) prefetch_tile(ids);
  predecessor.wait();
  // The row of an id outside the table loads as zeros.
  store(y, load_packed(locate_rows<Rows>(p.table, ids, column)));
}

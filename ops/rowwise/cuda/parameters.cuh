// What the host and the rowwise kernels agree on.
#pragma once

#include "tile/strided_axes.cuh"

namespace opkiln::rowwise {

using tile::i64;
using tile::u32;

/// How rows are shared among threads. A team of threads works on the same rows, and holds a tile of
/// their columns in chunks: member m has the chunks m, m + members, and so on.
struct Split {
  /// The threads of a team, with those of the teams that interleave with it.
  [[nodiscard]] TILE_PORTABLE constexpr int span() const { return members * lanes; }
  [[nodiscard]] TILE_PORTABLE constexpr int warps() const {
    return tile::ceil_div(span(), tile::warp_size);
  }
  [[nodiscard]] TILE_PORTABLE constexpr int threads() const { return span() * spans; }
  /// Whether a total reaches the team from one warp. With many warps, a second barrier costs less
  /// than each warp reading every term.
  [[nodiscard]] TILE_PORTABLE constexpr bool relays() const { return blocks > 1 || warps() > 8; }

  int rows = 1;     ///< Of a team. They are neighbours along the last leading axis.
  int width = 1;    ///< The columns of a chunk.
  int chunks = 1;   ///< Of a thread.
  int members = 1;  ///< Of a team, in each block.
  int lanes = 1;    ///< Teams whose threads interleave, so that a warp reads across their rows.
  int spans = 1;    ///< Of a block.
  int blocks = 1;   ///< Of a cluster. Each has a tile of the same rows.
  int tile_columns = 0;
  int n = -1;  ///< The width of a row, if it is compiled in. Then a cluster holds it whole.
  bool is_ragged = false;  ///< A row may end within a chunk.
};

/// How an input is read, or a result written.
enum class Access : tile::u8 {
  number,
  per_row,     ///< One element for each row.
  row_vector,  ///< The same, for a result that takes a team's rows as one vector.
  row_index,   ///< An index that is constant along the row.
  column,      ///< The index along the row.
  position,    ///< The index in row-major order.
  along,       ///< In vectors along the row.
  across,      ///< In vectors across a team's rows.
  single,      ///< One element at a time.
};

/// Parameters are copied at every launch, so the usual calls get a smaller struct.
inline constexpr int capacities[] = {4, 6, 20};
inline constexpr int spare_arguments = 2;  ///< For numbers, which have no strides.

/// An item is the rows of one team. Streams come first among the arguments, and then numbers.
template <class Index, int capacity>
struct Parameters {
  Index items;
  u32 streamed;  ///< A bit for each stream that no leading axis broadcasts.
  /// Releases the next kernel before the PDL wait, so a whole chain of kernels can become resident
  /// and prefetch. It pays only while they are tiny: larger ones crowd onto the same SMs.
  bool releases_early;
  union {
    void* data;
    float real;
    i64 integer;
  } arguments[capacity + spare_arguments];
  tile::StridedAxes<Index, capacity, 6> axes;
  i64 column_strides[capacity];

  // For teams of several rows.
  i64 row_strides[capacity];
  tile::DivisorOf<Index> line_items;  ///< Along the last leading axis.
  i64 line_rows;

  // For rows that are cut into segments.
  i64 n;
  i64 segment_columns;
  i64 segments;
  i64* partials;  ///< The totals of each segment, by fold, segment, item and row.
};

}  // namespace opkiln::rowwise

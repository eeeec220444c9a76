// What the host and the fp8 kernels agree on. A band is the rows that share one row of scales.
#pragma once

#include "tile/strided_axes.cuh"

namespace opkiln::quantize {

/// Elements that a tuned kernel's thread moves at once.
inline constexpr int chunk_size = 8;

/// The order of the two tensors within a tile::Offsets.
enum RowTensor : tile::u8 { of_x, of_codes };

/// The memory of a call. `Index` is as in tile::StridedAxes.
template <class Index>
struct Tensors {
  const void* x;
  void* codes;
  float* scales;
  tile::i64 scale_stride;
  tile::StridedAxes<Index, 2> rows;
  tile::StridedAxes<Index> bands;

  [[nodiscard]] TILE_PORTABLE float* scale_at(Index band, Index block) const {
    return scales + bands.locate(band)[0] + (block * scale_stride);
  }
};

struct BlocksParameters {
  tile::u32 blocks;
  tile::u32 matrix_rows;
  tile::Divisor matrix_bands;
  bool releases_early;
  tile::Offsets<2> row_strides;  ///< Within a block of several rows.
  Tensors<tile::u32> tensors;
};

inline constexpr int strips_block_threads = 256;
/// The chunks, or single elements, that each lane takes from a strip.
inline constexpr int strip_steps = 4;

/// A strip is the part of one row, within one block, that a warp takes at once.
struct StripsParameters {
  tile::i64 strips;
  tile::i64 row_strips;
  tile::i64 strip_columns;
  tile::i64 width;
  tile::i64 matrix_rows;
  tile::i64 matrix_bands;
  tile::i64 band_rows;
  tile::i64 band_blocks;
  tile::i64 blocks;
  tile::Offsets<2> column_strides;
  Tensors<tile::i64> tensors;
};

inline constexpr int given_block_threads = 128;

/// Where scales are given, a few lanes take a piece of a row, which lies within one block.
struct Piece {
  int lanes;
  int steps;  ///< The loads of each lane.
  int columns;
};

/// `size` is that of a load: a chunk, or one element.
TILE_PORTABLE constexpr Piece piece_for(int size) {
  return size == 1 ? Piece{1, 1, 1} : Piece{8, 2, 8 * 2 * size};
}

/// The pieces of all rows are counted end to end.
template <class Index>
struct GivenParameters {
  Index pieces;
  Index width;
  tile::DivisorOf<Index> row_pieces;
  tile::DivisorOf<Index> block_pieces;  ///< Along one row of a block.
  tile::DivisorOf<Index> matrix_rows;
  tile::DivisorOf<Index> band_rows;
  Index matrix_bands;
  bool releases_early;
  tile::Offsets<2> column_strides;
  const void* given;
  tile::i64 given_stride;
  tile::StridedAxes<Index> given_bands;
  Tensors<Index> tensors;
};

}  // namespace opkiln::quantize

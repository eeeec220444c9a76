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

}  // namespace opkiln::quantize

// What the host and the quantising kernels agree on.
#pragma once

#include "tile/fp8_scale.cuh"
#include "tile/leading_axes.cuh"

namespace opkiln::quantize {

using namespace tile::fp8;

/// The side of a block that is neither one element nor a whole axis.
inline constexpr int block_side = 128;
inline constexpr int whole_axis = -1;

/// Elements that a tuned kernel's thread moves at once.
inline constexpr int chunk_size = 8;
inline constexpr int least_block_threads = 128;

/// Where a call's scales go. `Index` is as in tile::LeadingAxes.
template <class Index>
struct Scales {
  float* data;
  tile::i64 column_stride;
  tile::LeadingAxes<Index> rows;

  [[nodiscard]] TILE_PORTABLE float* at(Index row, Index column) const {
    return data + rows.locate(row).output + (column * column_stride);
  }
};

/// The rows of a matrix are cut into bands, each with one row of scales.
struct BlocksParameters {
  const void* x;
  void* codes;
  tile::u32 blocks;
  tile::u32 matrix_rows;
  tile::Divisor matrix_bands;
  bool releases_at_once;
  tile::RowOffsets row_strides;
  tile::LeadingAxes<tile::u32> rows;
  Scales<tile::u32> scales;
};

inline constexpr int strips_block_threads = 256;
/// The chunks, or single elements, that each lane takes from a strip.
inline constexpr int strip_steps = 4;

/// A strip is the part of one row, within one block, that a warp takes at once.
struct StripsParameters {
  const void* x;
  void* codes;
  tile::i64 strips;
  tile::i64 row_strips;
  tile::i64 strip_columns;
  tile::i64 width;
  tile::i64 matrix_rows;
  tile::i64 matrix_bands;
  tile::i64 band_rows;
  tile::i64 band_blocks;
  tile::i64 blocks;
  tile::RowOffsets column_strides;
  tile::LeadingAxes<tile::i64> rows;
  Scales<tile::i64> scales;
};

}  // namespace opkiln::quantize

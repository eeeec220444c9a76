// embedding on the GPU. `Bits` is an integer as wide as an element.
#pragma once

#include "ops/embedding/parameters.cuh"
#include "tile/grid.cuh"

namespace opkiln::embedding {

using tile::i64;
using tile::u32;

/// For aligned rows. A thread moves a few chunks of one row, `row_threads` apart.
template <class Bits, class Id>
TILE_DEVICE void gather_chunks(const ChunksParameters& p) {
  constexpr int chunk_size = chunk_bytes / sizeof(Bits);
  const auto& [table, ids, y, vocabulary, width, table_row_stride] = p.operands;

  const u32 thread = blockIdx.x * block_threads + threadIdx.x;
  const bool live = thread < p.threads;
  const u32 row = p.row_threads.quotient(thread);
  const u32 first_chunk = thread - row * p.row_threads.value;
  const auto column = [&](int c) {
    return i64{first_chunk + c * p.row_threads.value} * chunk_size;
  };
  const tile::RowOffsets offsets = p.axes.locate(row);
  const Id* id_source = static_cast<const Id*>(ids) + offsets.input;
  Bits* to = static_cast<Bits*>(y) + offsets.output;

  if (live && first_chunk == 0) tile::prefetch_to_l2(id_source);
  tile::wait_for_predecessor();
  tile::release_successor();
  if (!live) return;

  const i64 id = *id_source;
  const bool inside = id >= 0 && id < vocabulary;
  const Bits* from = static_cast<const Bits*>(table) + (inside ? id : 0) * table_row_stride;
  tile::Vector<Bits, chunk_size> chunks[thread_chunks] = {};
#pragma unroll
  for (int c = 0; c < thread_chunks; ++c) {
    if (inside && column(c) < width) chunks[c] = tile::load_vector<chunk_size>(from + column(c));
  }
#pragma unroll
  for (int c = 0; c < thread_chunks; ++c) {
    tile::store_vector_if(column(c) < width, to + column(c), chunks[c]);
  }
}

/// For any strides, alignment and size. A warp takes a row.
template <class Bits, class Id>
TILE_DEVICE void gather_any(const GeneralParameters& p) {
  constexpr int block_rows = block_threads / tile::warp_size;
  constexpr int batch = 8;
  const auto& [table, ids, y, vocabulary, width, table_row_stride] = p.operands;

  tile::wait_for_predecessor();
  tile::release_successor();

  for (i64 row = i64{blockIdx.x} * block_rows + threadIdx.x / tile::warp_size; row < p.rows;
       row += i64{gridDim.x} * block_rows) {
    const tile::RowOffsets offsets = p.axes.locate(row);
    const i64 id = static_cast<const Id*>(ids)[offsets.input];
    const bool inside = id >= 0 && id < vocabulary;
    const Bits* from = static_cast<const Bits*>(table) + (inside ? id : 0) * table_row_stride;
    Bits* to = static_cast<Bits*>(y) + offsets.output;
#pragma unroll 1
    for (i64 first = tile::lane_index(); first < width; first += batch * tile::warp_size) {
      Bits values[batch] = {};
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const i64 column = first + i * tile::warp_size;
        if (inside && column < width) values[i] = from[column * p.table_column_stride];
      }
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const i64 column = first + i * tile::warp_size;
        if (column < width) to[column * p.y_column_stride] = values[i];
      }
    }
  }
}

}  // namespace opkiln::embedding

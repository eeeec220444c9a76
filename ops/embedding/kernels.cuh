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

}  // namespace opkiln::embedding

// merge_attention on the GPU. A row belongs to neighbours in one warp, which all read its lse
// before one of them writes it, so that the result may replace an input.
#pragma once

#include "ops/attention_merge/parameters.cuh"
#include "ops/attention_merge/shares.cuh"
#include "tile/grid.cuh"

namespace opkiln::attention_merge {

/// Where one row lies in each tensor.
template <class T, class LseA, class LseB>
struct Row {
  using Element = T;

  const T* out_a;
  const LseA* lse_a;
  const T* out_b;
  const LseB* lse_b;
  T* output;
  float* lse;

  template <class Divisor, class Index>
  static TILE_DEVICE Row at(const Parameters<Divisor>& p, Index row) {
    PerTensor start{};
#pragma unroll 1
    for (int axis = 0; axis < p.inner_axis_count; ++axis) {
      const Index outer = p.inner_axes[axis].extent.quotient(row);
      start.advance(row - outer * p.inner_axes[axis].extent.value, p.inner_axes[axis].strides);
      row = outer;
    }
    start.advance(row, p.outer_strides);
    return {static_cast<const T*>(p.out_a) + start.out_a,
            static_cast<const LseA*>(p.lse_a) + start.lse_a,
            static_cast<const T*>(p.out_b) + start.out_b,
            static_cast<const LseB*>(p.lse_b) + start.lse_b,
            static_cast<T*>(p.output) + start.output,
            p.lse + start.lse};
  }

  TILE_DEVICE Shares<float> read_shares() const {
    return Shares<float>::of(tile::to_float(*lse_a), tile::to_float(*lse_b));
  }
};

/// For rows of `chunks` aligned chunks, with `row_threads` threads for each.
template <class Row, int chunks, int row_threads>
TILE_DEVICE void merge_chunks(const Parameters<tile::Divisor>& p) {
  constexpr int chunk_size = chunk_bytes / sizeof(typename Row::Element);
  constexpr int count = tile::ceil_div(chunks, row_threads);
  using Chunk = tile::Vector<typename Row::Element, chunk_size>;

  const int thread = threadIdx.x % row_threads;
  const tile::u32 index = blockIdx.x * (block_threads / row_threads) + threadIdx.x / row_threads;
  const bool live = index < p.rows;
  const Row row = Row::at(p, live ? index : 0);
  const auto column = [&](int c) { return (c * row_threads + thread) * chunk_size; };
  const auto holds = [&](int c) {
    return live && ((c + 1) * row_threads <= chunks || c * row_threads + thread < chunks);
  };

  // Spend the wait for the previous kernel on the trip from DRAM to L2.
#pragma unroll
  for (int c = 0; c < count; ++c) {
    if (!holds(c)) continue;
    tile::prefetch_to_l2(row.out_a + column(c));
    tile::prefetch_to_l2(row.out_b + column(c));
  }
  tile::wait_for_predecessor();
  tile::release_successor();

  // An empty side is loaded too: asking first would take a second trip to memory.
  Chunk a[count] = {};
  Chunk b[count] = {};
#pragma unroll
  for (int c = 0; c < count; ++c) {
    if (!holds(c)) continue;
    a[c] = tile::load_vector<chunk_size>(row.out_a + column(c));
    b[c] = tile::load_vector<chunk_size>(row.out_b + column(c));
  }
  const auto shares = live ? row.read_shares() : Shares<float>{};
#pragma unroll
  for (int c = 0; c < count; ++c) {
    if (!holds(c)) continue;
    tile::store_vector(row.output + column(c),
                       Chunk::generate([&](int i) { return shares.mix(a[c][i], b[c][i]); }));
  }
  __syncwarp();
  if (live && thread == 0) *row.lse = shares.lse;
}

}  // namespace opkiln::attention_merge

// The tuned norm: a row is read once, in 16-byte chunks, and stays in registers. Narrow rows share
// a warp, and a row of several segments spreads over a cluster.
#pragma once

#include "ops/norm/formula.cuh"
#include "ops/norm/parameters.cuh"
#include "tile/fp8_codes.cuh"
#include "tile/grid.cuh"
#include "tile/tree_sum.cuh"

namespace opkiln::norm {

/// One thread's chunks of a weight or a bias.
template <class T, int count, int chunk_size>
struct ColumnValues {
  tile::Vector<T, chunk_size> chunks[count];

  TILE_DEVICE void prefetch(const void* values, int column) const {
    tile::prefetch_to_l2(static_cast<const T*>(values) + column);
  }
  TILE_DEVICE void load(int chunk, const void* values, int column) {
    chunks[chunk] = tile::load_vector<chunk_size>(static_cast<const T*>(values) + column);
  }
  TILE_DEVICE float at(int chunk, int i) const { return chunks[chunk][i]; }
};

template <int count, int chunk_size>
struct ColumnValues<void, count, chunk_size> {
  TILE_DEVICE void prefetch(const void*, int) const {}
  TILE_DEVICE void load(int, const void*, int) {}
  TILE_DEVICE float at(int, int) const { return 0; }
};

template <class F, int width, int row_threads, int block_rows>
TILE_DEVICE void normalize_rows(const auto& p) {
  using T = typename F::Element;
  constexpr int chunk_size = chunk_bytes / sizeof(T);
  constexpr RowCut cut = RowCut::of(width, sizeof(T));
  constexpr int segments = cut.segments;
  constexpr int count = tile::ceil_div(cut.segment_chunks, row_threads);
  using Chunk = tile::Vector<T, chunk_size>;

  if (p.releases_at_once) tile::release_successor();
  if constexpr (segments > 1) tile::cluster_arrive_relaxed();

  // Find this thread's chunks. A thread past the last row loads nothing but joins the sums.
  const int thread = threadIdx.x % row_threads;
  const int group = threadIdx.x / row_threads;
  const int segment = blockIdx.x % segments;
  tile::u32 row = blockIdx.x / segments * block_rows + group;
  const bool live = block_rows == 1 || row < p.rows;
  const int first_column = (segment * cut.segment_chunks + thread) * chunk_size;
  const auto column = [&](int c) { return first_column + c * row_threads * chunk_size; };
  const auto holds = [&](int c) {
    const bool in_segment = (c + 1) * row_threads <= cut.segment_chunks ||
                            c * row_threads + thread < cut.segment_chunks;
    return live && in_segment && (cut.chunks % segments == 0 || column(c) < width);
  };
  [[maybe_unused]] float* scales = nullptr;
  if constexpr (F::quantizes) scales = p.scales.at(row, 0);
  PerTensor start{};
#pragma unroll 1
  for (int axis = 0; axis < p.inner_axis_count; ++axis) {
    const tile::u32 outer = p.inner_axes[axis].extent.quotient(row);
    start.advance(row - outer * p.inner_axes[axis].extent.value, p.inner_axes[axis].strides);
    row = outer;
  }
  start.advance(row, p.outer_strides);
  const Operands& operands = p.operands;
  const T* x = static_cast<const T*>(operands.x) + start.x;
  const T* residual = static_cast<const T*>(operands.residual) + start.residual;
  T* y = static_cast<T*>(operands.y) + start.y;
  T* sum = static_cast<T*>(operands.sum) + start.sum;
  ColumnValues<typename F::Weight, count, chunk_size> weight;
  ColumnValues<typename F::Bias, count, chunk_size> bias;

  // Spend the wait for the previous kernel on the trip from DRAM to L2.
#pragma unroll
  for (int c = 0; c < count; ++c) {
    if (!holds(c)) continue;
    tile::prefetch_to_l2(x + column(c));
    if constexpr (F::adds) tile::prefetch_to_l2(residual + column(c));
    if (blockIdx.x >= segments) continue;
    weight.prefetch(operands.weight, column(c));
    bias.prefetch(operands.bias, column(c));
  }
  tile::wait_for_predecessor();
  tile::release_successor();

  // Put every load in flight before the first use.
  Chunk values[count] = {};
  Chunk residuals[count] = {};
#pragma unroll
  for (int c = 0; c < count; ++c) {
    if (!holds(c)) continue;
    values[c] = tile::load_vector<chunk_size>(x + column(c));
    if constexpr (F::adds) residuals[c] = tile::load_vector<chunk_size>(residual + column(c));
  }
#pragma unroll
  for (int c = 0; c < count; ++c) {
    if (!holds(c)) continue;
    weight.load(c, operands.weight, column(c));
    bias.load(c, operands.bias, column(c));
  }
  if constexpr (F::adds) {
#pragma unroll
    for (int c = 0; c < count; ++c) {
      values[c] = Chunk::generate([&](int i) { return values[c][i] + residuals[c][i]; });
    }
  }

  // Sum `step` over the row. Each pass has its own shared memory, which saves a barrier.
  constexpr int passes = F::centered ? 2 : 1;
  __shared__ tile::GroupSum<row_threads> group_sums[passes][block_rows];
  __shared__ float segment_sums[passes][segments];
  const auto row_sum = [&](int pass, auto step) {
    float terms[count];
#pragma unroll
    for (int c = 0; c < count; ++c) {
      terms[c] = 0;
#pragma unroll
      for (int i = 0; i < chunk_size; ++i) terms[c] = step(terms[c], values[c][i]);
      if (F::centered && !holds(c)) terms[c] = 0;
    }
    float total = group_sums[pass][group](tile::tree_sum(terms), thread);
    if constexpr (segments > 1) {
      if (pass == 0) tile::cluster_wait();  // Now every block has started.
      if (thread < segments) tile::store_in_block(&segment_sums[pass][segment], thread, total);
      tile::cluster_sync();
      total = 0;
#pragma unroll
      for (int s = 0; s < segments; ++s) total += segment_sums[pass][s];
    }
    return total;
  };
  float mean = 0;
  if constexpr (F::centered) mean = row_sum(0, [](float s, float v) { return s + v; }) / width;
  const float squares =
      row_sum(passes - 1, [&](float s, float v) { return F::add_square(s, v, mean); });
  const float scale = F::scale(squares, 1.0F / width, operands.eps);

  const auto store_sum = [&](int c) {
    if constexpr (F::adds) tile::store_vector(sum + column(c), values[c]);
  };
  const auto results = [&](int c) {
    return Chunk::generate([&](int i) {
      return F::result(values[c][i], mean, scale, weight.at(c, i) + operands.weight_offset,
                       bias.at(c, i));
    });
  };
  if constexpr (!F::quantizes) {
#pragma unroll
    for (int c = 0; c < count; ++c) {
      if (!holds(c)) continue;
      store_sum(c);
      tile::store_vector(y + column(c), results(c));
    }
  } else {
    // Neighbouring threads hold a block's chunks, or all the row's threads a whole row's.
    constexpr bool is_whole = F::scale_columns == quantize::whole_axis;
    constexpr int block_chunks = quantize::block_side / chunk_size;
    float peaks[count];
    float row_peak = 0;
#pragma unroll
    for (int c = 0; c < count; ++c) {
      if (!holds(c)) continue;
      store_sum(c);
      values[c] = results(c);
    }
#pragma unroll
    for (int c = 0; c < count; ++c) {
      peaks[c] = tile::fp8::fold_peak(0, values[c]);
      row_peak = fmaxf(row_peak, peaks[c]);
    }
    if constexpr (is_whole) {
      __shared__ tile::fp8::GroupPeak<row_threads> group_peaks[block_rows];
      row_peak = group_peaks[group](row_peak, thread);
    } else {
#pragma unroll
      for (int c = 0; c < count; ++c) peaks[c] = tile::fp8::peak_among<block_chunks>(peaks[c]);
    }
    auto* codes = static_cast<tile::float8_e4m3fn*>(operands.y) + start.y;
#pragma unroll
    for (int c = 0; c < count; ++c) {
      const tile::fp8::BlockScale block(is_whole ? row_peak : peaks[c]);
      if (!holds(c)) continue;
      tile::store_vector(codes + column(c), block.encode(values[c]));
      if (is_whole ? c == 0 && thread == 0 : thread % block_chunks == 0) {
        scales[column(c) / quantize::block_side * p.scales.column_stride] = block.value;
      }
    }
  }
}

}  // namespace opkiln::norm

// The tuned RMSNorm that ends in fp8. A row is read once, in 16-byte chunks, and stays in
// registers. An expression cannot say it, since a scale may cover only part of a row.
#pragma once

#include "ops/norm/arithmetic.cuh"
#include "ops/norm/parameters.cuh"
#include "tile/fp8_codes.cuh"

namespace opkiln::norm {

/// Weight is void if the call has none. `scale_columns` is the side of a block along a row.
template <class T, class Weight, bool adds, int scale_columns, int width, int row_threads,
          int block_rows>
TILE_DEVICE void normalize_rows(const Parameters& p) {
  constexpr bool has_weight = !tile::is_same<Weight, void>;
  using W = tile::Conditional<has_weight, Weight, float>;
  constexpr int chunk_size = chunk_bytes / sizeof(T);
  constexpr int chunks = width / chunk_size;
  constexpr int count = tile::ceil_div(chunks, row_threads);
  using Chunk = tile::Vector<T, chunk_size>;

  if (p.releases_early) tile::release_successor();

  // Find this thread's chunks. A thread past the last row loads nothing but joins the sums.
  const int thread = threadIdx.x % row_threads;
  const int group = threadIdx.x / row_threads;
  const tile::u32 row = blockIdx.x * block_rows + group;
  const bool live = block_rows == 1 || row < p.rows;
  const auto column = [&](int c) { return thread * chunk_size + c * row_threads * chunk_size; };
  const auto holds = [&](int c) {
    return live && ((c + 1) * row_threads <= chunks || c * row_threads + thread < chunks);
  };
  // A separate locate(): with one for all five tensors, ptxas delays the weight's loads.
  float* scales = p.scales + p.axes.locate(row)[of_scales];
  const auto start = p.axes.locate(row);
  const T* x = static_cast<const T*>(p.x) + start[of_x];
  const T* residual = static_cast<const T*>(p.residual) + start[of_residual];
  const W* weight = static_cast<const W*>(p.weight);
  T* sum = static_cast<T*>(p.sum) + start[of_sum];

  // Prefetch to L2 before the PDL wait, which then hides the DRAM latency.
#pragma unroll
  for (int c = 0; c < count; ++c) {
    if (!holds(c)) continue;
    tile::prefetch_to_l2(x + column(c));
    if constexpr (adds) tile::prefetch_to_l2(residual + column(c));
    if (has_weight && blockIdx.x == 0) tile::prefetch_to_l2(weight + column(c));
  }
  tile::wait_for_predecessor();

  // ptxas holds the weights back until x has arrived, but moves no load across the release. A long
  // row gains from having them in flight, and a short one from x going first.
  constexpr bool weights_lead = count > 4;
  tile::Vector<W, chunk_size> weights[count];
  const auto load_weights = [&] {
#pragma unroll
    for (int c = 0; c < count; ++c) {
      if (has_weight && holds(c)) weights[c] = tile::load_vector<chunk_size>(weight + column(c));
    }
  };
  if constexpr (weights_lead) load_weights();
  tile::release_successor();
  Chunk values[count] = {};
  Chunk residuals[count] = {};
#pragma unroll
  for (int c = 0; c < count; ++c) {
    if (!holds(c)) continue;
    values[c] = tile::load_vector<chunk_size>(x + column(c));
    if constexpr (adds) residuals[c] = tile::load_vector<chunk_size>(residual + column(c));
  }
  if constexpr (!weights_lead) load_weights();
  __syncwarp();  // Or ptxas may hold a load back until an earlier one has freed its registers.
  if constexpr (adds) {
#pragma unroll
    for (int c = 0; c < count; ++c) {
      values[c] = Chunk::generate([&](int i) { return values[c][i] + residuals[c][i]; });
    }
  }

  __shared__ tile::GroupSum<row_threads> group_sums[block_rows];
  float squares[count];
#pragma unroll
  for (int c = 0; c < count; ++c) {
    squares[c] = 0;
#pragma unroll
    for (int i = 0; i < chunk_size; ++i) squares[c] = fmaf(values[c][i], values[c][i], squares[c]);
  }
  const float scale =
      inverse_rms(group_sums[group](tile::tree_sum(squares), thread), 1.0F / width, p.eps);

  // A scale covers the whole row, or 128 elements that neighbouring lanes hold.
  constexpr bool is_whole = scale_columns == tile::fp8::whole_axis;
  constexpr int block_chunks = tile::fp8::block_side / chunk_size;
  float peaks[count];
  float row_peak = 0;
#pragma unroll
  for (int c = 0; c < count; ++c) {
    if (!holds(c)) continue;
    if constexpr (adds) tile::store_vector(sum + column(c), values[c]);
    values[c] = Chunk::generate([&](int i) {
      const float normal = values[c][i] * scale;
      return has_weight ? normal * (weights[c][i] + p.weight_offset) : normal;
    });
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
  auto* codes = static_cast<tile::float8_e4m3fn*>(p.codes) + start[of_y];
#pragma unroll
  for (int c = 0; c < count; ++c) {
    const tile::fp8::BlockScale block(is_whole ? row_peak : peaks[c]);
    if (!holds(c)) continue;
    tile::store_vector(codes + column(c), block.encode(values[c]));
    if (is_whole ? c == 0 && thread == 0 : thread % block_chunks == 0) {
      scales[column(c) / tile::fp8::block_side * p.scale_stride] = block.value;
    }
  }
}

}  // namespace opkiln::norm

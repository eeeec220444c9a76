// The tuned norm: a row is read once, in 16-byte chunks, and stays in registers. Narrow rows share
// a warp, and a row of several segments spreads over a cluster.
#pragma once

#include "ops/norm/arithmetic.cuh"
#include "ops/norm/parameters.cuh"
#include "tile/fp8_codes.cuh"

namespace opkiln::norm {

/// One thread's chunks of a weight or a bias. T is void if the call has none.
template <class T, int count, int chunk_size>
struct Coefficients {
  static constexpr bool given = !tile::is_same<T, void>;

  TILE_DEVICE void prefetch(const void* values, int column) const {
    if constexpr (given) tile::prefetch_to_l2(static_cast<const T*>(values) + column);
  }
  TILE_DEVICE void load(int c, const void* values, int column) {
    if constexpr (given) {
      chunks[c] = tile::load_vector<chunk_size>(static_cast<const T*>(values) + column);
    }
  }
  TILE_DEVICE float at(int c, int i) const { return given ? chunks[c][i] : 0; }

  tile::Vector<tile::Conditional<given, T, float>, chunk_size> chunks[count];
};

/// `scale_columns` is the side of a block along a row if the results are fp8 codes, and else 0.
template <class T, class Weight, class Bias, bool centered, bool adds, int scale_columns, int width,
          int row_threads, int block_rows>
TILE_DEVICE void normalize_rows(const Parameters<scale_columns != 0>& p) {
  constexpr int chunk_size = chunk_bytes / sizeof(T);
  constexpr RowSplit split = RowSplit::of(width, sizeof(T));
  constexpr int segments = split.segments;
  constexpr int count = tile::ceil_div(split.segment_chunks, row_threads);
  using Chunk = tile::Vector<T, chunk_size>;

  if (p.releases_early) tile::release_successor();
  if constexpr (segments > 1) tile::cluster_arrive_relaxed();

  // Find this thread's chunks. A thread past the last row loads nothing but joins the sums.
  const int thread = threadIdx.x % row_threads;
  const int group = threadIdx.x / row_threads;
  const int segment = blockIdx.x % segments;
  const tile::u32 row = blockIdx.x / segments * block_rows + group;
  const bool live = block_rows == 1 || row < p.rows;
  const int first_column = (segment * split.segment_chunks + thread) * chunk_size;
  const auto column = [&](int c) { return first_column + c * row_threads * chunk_size; };
  const auto holds = [&](int c) {
    const bool in_segment = (c + 1) * row_threads <= split.segment_chunks ||
                            c * row_threads + thread < split.segment_chunks;
    return live && in_segment && (split.chunks % segments == 0 || column(c) < width);
  };
  // A separate locate(): with one for all five tensors, ptxas delays the weight's loads.
  [[maybe_unused]] float* scales = nullptr;
  if constexpr (scale_columns != 0) scales = p.scales + p.axes.locate(row)[of_scales];
  const auto start = p.axes.locate(row);
  const T* x = static_cast<const T*>(p.x) + start[of_x];
  const T* residual = static_cast<const T*>(p.residual) + start[of_residual];
  T* y = static_cast<T*>(p.y) + start[of_y];
  T* sum = static_cast<T*>(p.sum) + start[of_sum];
  Coefficients<Weight, count, chunk_size> weight;
  Coefficients<Bias, count, chunk_size> bias;

  // Prefetch to L2 before the PDL wait, which then hides the DRAM latency.
#pragma unroll
  for (int c = 0; c < count; ++c) {
    if (!holds(c)) continue;
    tile::prefetch_to_l2(x + column(c));
    if constexpr (adds) tile::prefetch_to_l2(residual + column(c));
    if (blockIdx.x >= segments) continue;
    weight.prefetch(p.weight, column(c));
    bias.prefetch(p.bias, column(c));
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
    if constexpr (adds) residuals[c] = tile::load_vector<chunk_size>(residual + column(c));
  }
#pragma unroll
  for (int c = 0; c < count; ++c) {
    if (!holds(c)) continue;
    weight.load(c, p.weight, column(c));
    bias.load(c, p.bias, column(c));
  }
  if constexpr (adds) {
#pragma unroll
    for (int c = 0; c < count; ++c) {
      values[c] = Chunk::generate([&](int i) { return values[c][i] + residuals[c][i]; });
    }
  }

  // Sum `step` over the row. Each pass has its own shared memory, which saves a barrier.
  constexpr int passes = centered ? 2 : 1;
  __shared__ tile::GroupSum<row_threads> group_sums[passes][block_rows];
  __shared__ float segment_sums[passes][segments];
  const auto row_sum = [&](int pass, auto step) {
    float terms[count];
#pragma unroll
    for (int c = 0; c < count; ++c) {
      terms[c] = 0;
#pragma unroll
      for (int i = 0; i < chunk_size; ++i) terms[c] = step(terms[c], values[c][i]);
      if (centered && !holds(c)) terms[c] = 0;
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
  if constexpr (centered) mean = row_sum(0, [](float s, float v) { return s + v; }) / width;
  const float squares =
      row_sum(passes - 1, [&](float s, float v) { return fmaf(v - mean, v - mean, s); });
  const float scale = inverse_rms(squares, 1.0F / width, p.eps);

  const auto store_sum = [&](int c) {
    if constexpr (adds) tile::store_vector(sum + column(c), values[c]);
  };
  const auto results = [&](int c) {
    return Chunk::generate([&](int i) {
      return affine((values[c][i] - mean) * scale, weight.at(c, i) + p.weight_offset, bias.at(c, i),
                    weight.given, bias.given);
    });
  };
  if constexpr (scale_columns == 0) {
#pragma unroll
    for (int c = 0; c < count; ++c) {
      if (!holds(c)) continue;
      store_sum(c);
      tile::store_vector(y + column(c), results(c));
    }
  } else {
    // A scale covers the whole row, or 128 elements that neighbouring lanes hold.
    constexpr bool is_whole = scale_columns == tile::fp8::whole_axis;
    constexpr int block_chunks = tile::fp8::block_side / chunk_size;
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
    auto* codes = static_cast<tile::float8_e4m3fn*>(p.y) + start[of_y];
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
}

}  // namespace opkiln::norm

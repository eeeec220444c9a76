// The norm for any strides, alignment and size. It reads a row once for each pass.
#pragma once

#include "ops/norm/formula.cuh"
#include "ops/norm/parameters.cuh"
#include "tile/fp8_codes.cuh"
#include "tile/grid.cuh"
#include "tile/tree_sum.cuh"

namespace opkiln::norm {

template <class T>
TILE_DEVICE float element_at(const void* values, tile::i64 index) {
  if constexpr (tile::is_same<T, void>) {
    return 0;
  } else {
    return tile::to_float(static_cast<const T*>(values)[index]);
  }
}

/// Fewer `row_threads` than a block's are for rows with at most that many chunks.
template <class F, int row_threads>
TILE_DEVICE void normalize_any(const auto& p) {
  using T = typename F::Element;
  using tile::i64;
  constexpr int chunk_size = chunk_bytes / sizeof(T);
  constexpr int block_rows = general_block_threads / row_threads;
  constexpr int count = block_rows == 1 ? max_segment_chunks / row_threads : 1;
  __shared__ tile::GroupSum<row_threads> group_sums[block_rows];
  const int thread = threadIdx.x % row_threads;
  const int group = threadIdx.x / row_threads;
  const Operands& operands = p.operands;

  tile::release_successor();
  tile::wait_for_predecessor();

  for (i64 first = i64{blockIdx.x} * block_rows; first < p.rows;
       first += i64{gridDim.x} * block_rows) {
    i64 row = first + group;
    const i64 width = row < p.rows ? p.width : 0;
    PerTensor start{};
#pragma unroll 1
    for (int axis = 0; axis < p.inner_axis_count; ++axis) {
      start.advance(row % p.inner_axes[axis].extent, p.inner_axes[axis].strides);
      row /= p.inner_axes[axis].extent;
    }
    start.advance(row, p.outer_strides);

    const auto value_at = [&](i64 column) {
      const float x = element_at<T>(operands.x, start.x + column * p.column_strides.x);
      if constexpr (!F::adds) return x;
      const float residual =
          element_at<T>(operands.residual, start.residual + column * p.column_strides.residual);
      return tile::to_float(tile::from_float<T>(x + residual));
    };
    const auto row_sum = [&](auto step) {
      float total = 0;
      for (i64 segment = 0; segment < p.cut.segments; ++segment) {
        float terms[count] = {};
#pragma unroll
        for (int c = 0; c < count; ++c) {
          const int chunk = c * row_threads + thread;
          const i64 begin = (segment * p.cut.segment_chunks + chunk) * chunk_size;
          const i64 end = chunk < p.cut.segment_chunks ? tile::min(begin + chunk_size, width) : 0;
#pragma unroll 1
          for (i64 column = begin; column < end; ++column) {
            terms[c] = step(terms[c], value_at(column));
          }
        }
        total += group_sums[group](tile::tree_sum(terms), thread);
        __syncthreads();
      }
      return total;
    };
    const auto size = static_cast<float>(p.width);
    float mean = 0;
    if constexpr (F::centered) mean = row_sum([](float s, float v) { return s + v; }) / size;
    const float squares = row_sum([&](float s, float v) { return F::add_square(s, v, mean); });
    const float scale = F::scale(squares, 1.0F / size, operands.eps);

    const auto result_for = [&](float value, i64 column) {
      const float weight =
          element_at<typename F::Weight>(operands.weight, column * p.weight_stride);
      const float bias = element_at<typename F::Bias>(operands.bias, column * p.bias_stride);
      return tile::from_float<T>(
          F::result(value, mean, scale, weight + operands.weight_offset, bias));
    };
    // Writes the sum, and `convert(result)` to y.
    const auto write = [&](i64 begin, i64 end, auto convert) {
#pragma unroll 1
      for (i64 column = begin + thread; column < end; column += row_threads) {
        const float value = value_at(column);
        auto result = convert(result_for(value, column));
        if constexpr (F::adds) {
          static_cast<T*>(operands.sum)[start.sum + column * p.column_strides.sum] =
              tile::from_float<T>(value);
        }
        static_cast<decltype(result)*>(operands.y)[start.y + column * p.column_strides.y] = result;
      }
    };
    if constexpr (!F::quantizes) {
      write(0, width, [](T result) { return result; });
    } else {
      __shared__ tile::fp8::GroupPeak<row_threads> group_peaks[block_rows];
      const i64 side = F::scale_columns == quantize::whole_axis ? p.width : F::scale_columns;
#pragma unroll 1
      for (i64 block = 0; block * side < p.width; ++block) {
        const i64 end = tile::min((block + 1) * side, width);
        float peak = 0;
#pragma unroll 1
        for (i64 column = block * side + thread; column < end; column += row_threads) {
          peak = tile::fp8::fold_peak(peak, tile::to_float(result_for(value_at(column), column)));
        }
        const tile::fp8::BlockScale found(group_peaks[group](peak, thread));
        __syncthreads();
        write(block * side, end, [&](T result) { return found.encode(tile::to_float(result)); });
        if (thread == 0 && width > 0) *p.scales.at(first + group, block) = found.value;
      }
    }
  }
}

}  // namespace opkiln::norm

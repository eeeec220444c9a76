// The softmax for any strides, alignment and size. It reads a row three times.
#pragma once

#include "ops/softmax/formula.cuh"
#include "ops/softmax/parameters.cuh"

namespace opkiln::softmax {

/// `size` and `threads` are the row's Deal. A group of `group_threads` plays those threads in turn.
template <class T, bool log, int size, int threads, int group_threads, int block_rows>
TILE_DEVICE void softmax_any(const GeneralParameters& p) {
  using tile::i64;
  constexpr int lanes = tile::min(threads, tile::warp_size);
  constexpr int warps = threads / lanes;
  constexpr int round = threads * size;
  // Elements that a thread loads together.
  constexpr int batch = 8;
  __shared__ Part group_parts[block_rows][warps];
  const int group = threadIdx.x / group_threads;
  const int member = threadIdx.x % group_threads;
  Part(&parts)[warps] = group_parts[group];

  tile::wait_for_predecessor();
  tile::release_successor();

  for (i64 first_row = i64{blockIdx.x} * block_rows; first_row < p.rows;
       first_row += i64{gridDim.x} * block_rows) {
    const i64 width = first_row + group < p.rows ? p.width : 0;
    const tile::RowOffsets offsets = p.axes.locate(first_row + group);
    const T* x = static_cast<const T*>(p.x) + offsets.input;
    T* y = static_cast<T*>(p.y) + offsets.output;
    const auto value_at = [&](i64 column) {
      return column < width ? tile::to_float(x[column * p.x_column_stride])
                            : __uint_as_float(0xff800000U);
    };

#pragma unroll 1
    for (int thread = member; thread < threads; thread += group_threads) {
      // Visits this thread's elements in order, from the chunk at `begin`.
      const auto for_each_value = [&](i64 begin, i64 end, auto visit) {
#pragma unroll 1
        for (; begin < end; begin += batch / size * round) {
          float values[batch];
#pragma unroll
          for (int i = 0; i < batch; ++i) values[i] = value_at(begin + i / size * round + i % size);
#pragma unroll
          for (int i = 0; i < batch; ++i) visit(values[i]);
        }
      };
      float peak = least_peak;
      for_each_value(thread * size, width, [&](float value) { peak = fmaxf(peak, value); });
      peak = peak_of_lanes<lanes>(peak);
      // float64 across spans keeps the error of a very long row from growing.
      constexpr int span = Deal::max_elements * threads;
      double sum = 0;
      for (i64 begin = thread * size; begin < width; begin += span) {
        float span_sum = 0;
        for_each_value(begin, tile::min(begin + span, width),
                       [&](float value) { span_sum += exponential(value, peak); });
        sum += span_sum;
      }
      const Part part{peak, sum_of_lanes<lanes>(static_cast<float>(sum))};
      if (thread % lanes == 0) parts[thread / lanes] = part;
    }
    __syncthreads();
    Part total = parts[0];
    if constexpr (warps > 1) total = total_of(parts);

    const float log_sum = log_of_sum(total);
#pragma unroll 1
    for (i64 first = member; first < width; first += batch * group_threads) {
      float values[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) values[i] = value_at(first + i * group_threads);
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const i64 column = first + i * group_threads;
        if (column >= width) continue;
        const float peak = parts[static_cast<tile::u64>(column) / (size * lanes) % warps].peak;
        y[column * p.y_column_stride] =
            tile::from_float<T>(log ? values[i] - total.peak - log_sum
                                    : exponential(values[i], peak) * scale_for(peak, total));
      }
    }
    __syncthreads();
  }
}

}  // namespace opkiln::softmax

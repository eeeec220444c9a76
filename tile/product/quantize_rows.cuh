// Quantises the rows of a float8 product in blocks of 1 x 128, in a launch before it.
#pragma once

#include "tile/fp8_codes.cuh"
#include "tile/product/parameters.cuh"

namespace tile::gemm {

/// The row that this warp writes.
TILE_DEVICE int quantized_row() {
  return blockIdx.x * (QuantizedRows::threads / warp_size) + warp_index();
}

/// By a warp, whose every 16 lanes take a block. Rows that are float8 already are copied, with
/// their scales of type S.
template <class T, class S>
TILE_DEVICE void quantize_row(const QuantizedRows& p, int source, int row) {
  constexpr int width = QuantizedRows::vector_width;
  constexpr int passes = QuantizedRows::passes;
  constexpr int pass = warp_size * width;
  const T* from = p.from.at<const T>(source, 0);
  const int first = blockIdx.y * passes * pass + lane_index() * width;
  Vector<T, width> values[passes];
#pragma unroll
  for (int i = 0; i < passes; ++i) {
    values[i] = load_vector<width>(from + min(first + i * pass, p.k - width));
  }
#pragma unroll
  for (int i = 0; i < passes; ++i) {
    const int column = first + i * pass;
    const auto store = [&](const Vector<float8_e4m3fn, width>& codes, float scale) {
      if (column >= p.k) return;
      store_vector(p.codes.at<float8_e4m3fn>(row, column), codes);
      if (column % scale_block == 0) *p.scales.at<float>(row, column / scale_block) = scale;
    };
    if constexpr (is_half<T>) {
      // Lanes past the end hold the row's last values, which belong to the last block anyway.
      const fp8::BlockScale scale(
          fp8::peak_among<scale_block / width>(fp8::fold_peak(0, values[i])));
      store(scale.encode(values[i]), scale.value);
    } else {
      const Scales& given = p.from_scales;
      store(values[i],
            to_float(*given.view.at<const S>(given.rows.divisor.quotient(source),
                                             given.k.divisor.quotient(min(column, p.k - 1)))));
    }
  }
}

template <class T>
TILE_DEVICE void quantize_rows(const QuantizedRows& p) {
  release_successor();
  wait_for_predecessor();
  if (quantized_row() < p.m) quantize_row<T, float>(p, quantized_row(), quantized_row());
}

}  // namespace tile::gemm

// Moves a warp's accumulators to and from global memory by rows. In the layout of mma and wgmma,
// lane l holds a quarter of rows l / 4 and l / 4 + 8, which are its rows h = 0 and h = 1.
#pragma once

#include "tile/mma.cuh"

namespace tile {

/// Multiplies each of a lane's two rows by its own factor.
template <int count>
TILE_DEVICE void scale_rows(float (&values)[count], const float (&factors)[2]) {
#pragma unroll
  for (int i = 0; i < count; ++i) values[i] *= factors[i / 2 % 2];
}

/// Which columns a lane holds: two adjacent ones in each 8 (the usual mma layout), or four in each
/// 16 (after a product whose right operand was widened from fp8 in registers).
enum class ColumnOrder { pairs, fours };

/// The i-th of this lane's adjacent sums in row h, within the 8 or 16 columns from `column` on.
template <ColumnOrder order, class Float, int count>
TILE_DEVICE Float& sum_at(Float (&sums)[count], int h, int column, int i) {
  return sums[column / 2 + 2 * h + (order == ColumnOrder::pairs ? i : i % 2 * 4 + i / 2)];
}

/// By a whole warp: stores `width` columns of each lane's row h, times `factor`, from `out` on.
template <int width, ColumnOrder order = ColumnOrder::pairs, class T, int count>
TILE_DEVICE void store_row(T* out, bool stores, float factor, const float (&sums)[count], int h) {
  const int quad_lane = lane_index() % 4;
  const auto result = [&](int column, int i) { return sum_at<order>(sums, h, column, i) * factor; };
  if constexpr (order == ColumnOrder::fours) {
    if (!stores) return;
#pragma unroll
    for (int column = 0; column < width; column += 16) {
      store_vector(out + column + 4 * quad_lane,
                   Vector<T, 4>::generate([&](int i) { return result(column, i); }));
    }
  } else {
    out += 8 * quad_lane;
#pragma unroll
    for (int column = 0; column < width; column += 32) {
      Vector<T, 8> vector{};
#pragma unroll
      for (int j = 0; j < 4 && column + 8 * j < width; ++j) {
        vector.words[j] = pack_pair<T>(result(column + 8 * j, 0), result(column + 8 * j, 1));
      }
      transpose_in_quad(vector.words);
      store_vector_if(stores && (column + 32 <= width || column + 8 * quad_lane < width),
                      out + column, vector);
    }
  }
}

/// Stores `width` columns of this lane's row h as they are, in float32.
template <int width, ColumnOrder order = ColumnOrder::pairs, int count>
TILE_DEVICE void save_row(float* to, const float (&sums)[count], int h) {
  constexpr int run = order == ColumnOrder::pairs ? 2 : 4;
  to += lane_index() % 4 * run;
  asm("" : "+l"(to));  // Without this, each store computes an address of its own.
#pragma unroll
  for (int column = 0; column < width; column += 4 * run) {
    store_vector(to + column, Vector<float, run>::generate(
                                  [&](int i) { return sum_at<order>(sums, h, column, i); }));
  }
}

/// Adds what save_row() stored, times `factor`.
template <int width, ColumnOrder order, int count>
TILE_DEVICE void add_saved_row(float (&sums)[count], int h, const float* from, float factor) {
  constexpr int run = order == ColumnOrder::pairs ? 2 : 4;
  from += fresh_lane_index() % 4 * run;
  asm("" : "+l"(from));
#pragma unroll
  for (int column = 0; column < width; column += 4 * run) {
    const auto saved = load_vector<run>(from + column);
#pragma unroll
    for (int i = 0; i < run; ++i) {
      float& sum = sum_at<order>(sums, h, column, i);
      sum = fmaf(saved[i], factor, sum);
    }
  }
}

}  // namespace tile

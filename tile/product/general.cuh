// The product for any format, strides and size, in plain float32 multiply-adds.
//
// Each input comes through a reader, which is made for the rows from `first_row` of one matrix. Its
// `fetch(row, k)` only loads an element's bits, and `decode` later turns them into a float, so the
// loads overlap the arithmetic. Bits of zero decode to 0.
#pragma once

#include "tile/product/epilogue.cuh"
#include "tile/product/int4_layout.cuh"

namespace tile::gemm {

template <class T>
class DenseReader {
 public:
  using Bits = T;

  template <int axes>
  TILE_DEVICE DenseReader(const StridedInput& in, const i64 (&batch)[axes], i64 first_row)
      : view_{in.values.row_at<T>(batch, first_row), in.values.row_stride,
              in.values.column_stride} {}

  TILE_DEVICE T fetch(i64 row, i64 k) const { return *view_.at<T>(row, k); }
  static TILE_DEVICE float decode(T bits) { return to_float(bits); }

 private:
  MatrixView view_;
};

/// S is the element of the scales.
template <class S>
class Fp8Reader {
 public:
  struct Bits {
    float8_e4m3fn code;
    S scale;
  };

  template <int axes>
  TILE_DEVICE Fp8Reader(const StridedInput& in, const i64 (&batch)[axes], i64 first_row)
      : codes_(in, batch, first_row),
        scales_(in.scales),
        first_scale_(in.scales.view.row_at<S>(batch, 0)),
        first_row_(first_row) {}

  TILE_DEVICE Bits fetch(i64 row, i64 k) const {
    return {codes_.fetch(row, k),
            first_scale_[scales_.rows.holding(first_row_ + row) * scales_.view.row_stride +
                         scales_.k.holding(k) * scales_.view.column_stride]};
  }
  static TILE_DEVICE float decode(Bits bits) { return to_float(bits.code) * to_float(bits.scale); }

 private:
  DenseReader<float8_e4m3fn> codes_;
  const Scales& scales_;
  const S* first_scale_;
  i64 first_row_;
};

/// S and Z are the elements of the scales and the zeros. Codes with NoZeros are e2m1.
template <class S, class Z>
class PackedReader {
 public:
  struct Bits {
    int code;
    S scale;
    Z zero;
  };

  template <int axes>
  TILE_DEVICE PackedReader(const StridedInput& in, const i64 (&batch)[axes], i64 first_row)
      : in_(in),
        codes_{in.values.row_at<u8>(batch, 0), in.values.row_stride, in.values.column_stride,
               in.byte_stride},
        scales_(in.scales.view.row_at<S>(batch, first_row)),
        zeros_(in.zeros.row_at<Z>(batch, first_row)),
        first_row_(first_row) {}

  TILE_DEVICE Bits fetch(i64 row, i64 k) const {
    const i64 group = in_.scales.k.holding(k);
    Bits bits{codes_.code(first_row_ + row, k),
              scales_[row * in_.scales.view.row_stride + group * in_.scales.view.column_stride]};
    if constexpr (!is_same<Z, int4::NoZeros>) {
      bits.zero = zeros_[row * in_.zeros.row_stride + group * in_.zeros.column_stride];
    }
    return bits;
  }
  static TILE_DEVICE float decode(Bits bits) {
    if constexpr (is_same<Z, int4::NoZeros>) {
      return int4::e2m1_value(bits.code) * to_float(bits.scale);
    } else {
      return (bits.code - to_float(bits.zero)) * to_float(bits.scale);
    }
  }

 private:
  const StridedInput& in_;
  int4::Bricks<const u8> codes_;
  const S* scales_;
  const Z* zeros_;
  i64 first_row_;
};

inline constexpr int general_depth = 16;
/// Partial sums cover this much of k before joining the total, so rounding error grows slowly.
inline constexpr int general_span = 256;

using GeneralSlice = float[general_depth][general_tile + 4];

/// One thread's share of moving an input's slices, through registers, to shared memory.
template <class Reader>
class SliceLoader {
 public:
  /// `rows` is how many the input has, counted from the reader's first row.
  TILE_DEVICE SliceLoader(const Reader& reader, const StridedInput& in, i64 rows)
      : reader_(reader),
        along_k_(in.values.column_stride == 1 || in.byte_stride != 0),
        rows_(rows) {}

  TILE_DEVICE void fetch(i64 first_k, i64 depth) {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const i64 k = first_k + k_of(i);
      held_[i] = row_of(i) < rows_ && k < depth ? reader_.fetch(row_of(i), k) : Bits{};
    }
  }
  TILE_DEVICE void store(GeneralSlice& slice) const {
#pragma unroll
    for (int i = 0; i < count; ++i) slice[k_of(i)][row_of(i)] = Reader::decode(held_[i]);
  }

 private:
  using Bits = typename Reader::Bits;
  static constexpr int count = general_tile * general_depth / general_threads;

  /// Neighbouring threads take neighbours along k if that axis is contiguous or packed, and
  /// otherwise along the rows.
  TILE_DEVICE int row_of(int i) const {
    const int item = i * general_threads + threadIdx.x;
    return along_k_ ? item / general_depth : item % general_tile;
  }
  TILE_DEVICE int k_of(int i) const {
    const int item = i * general_threads + threadIdx.x;
    return along_k_ ? item % general_depth : item / general_tile;
  }

  Reader reader_;
  bool along_k_;
  i64 rows_;
  Bits held_[count];
};

/// By a whole block: computes one tile of `matrix`. `a_reader` starts at the tile's first row.
template <class BReader, class E, class AReader, int axes>
TILE_DEVICE void multiply_general_tile(const GeneralParameters<E::view_count>& p,
                                       const AReader& a_reader,
                                       const ResultMatrix<i64, axes>& matrix, i64 first_row,
                                       i64 first_column) {
  constexpr int parts = E::accumulators;
  __shared__ __align__(16) GeneralSlice a_slice;
  __shared__ __align__(16) GeneralSlice b_slices[parts];
  // Each thread makes 4 x 4 results.
  const int own_row = threadIdx.x / (general_tile / 4) * 4;
  const int own_column = threadIdx.x % (general_tile / 4) * 4;
  const auto b_loader = [&](int part) {
    return SliceLoader<BReader>(BReader(p.b, matrix.batch, part * p.n + first_column), p.b,
                                p.n - first_column);
  };
  SliceLoader<AReader> a(a_reader, p.a, matrix.m - first_row);
  SliceLoader<BReader> b[] = {b_loader(0), b_loader(parts - 1)};

  // The next slice travels to registers while this one is multiplied.
  const auto fetch = [&](i64 first_k) {
    a.fetch(first_k, p.k);
#pragma unroll
    for (int part = 0; part < parts; ++part) b[part].fetch(first_k, p.k);
  };
  fetch(0);
  float sums[parts][16] = {};
#pragma unroll 1
  for (i64 span = 0; span < p.k; span += general_span) {
    float span_sums[parts][16] = {};
#pragma unroll 1
    for (i64 first_k = span; first_k < min(span + general_span, p.k); first_k += general_depth) {
      __syncthreads();
      a.store(a_slice);
#pragma unroll
      for (int part = 0; part < parts; ++part) b[part].store(b_slices[part]);
      __syncthreads();
      fetch(first_k + general_depth);
#pragma unroll
      for (int k = 0; k < general_depth; ++k) {
#pragma unroll
        for (int i = 0; i < parts * 16; ++i) {
          float& sum = span_sums[i / 16][i % 16];
          sum = fmaf(a_slice[k][own_row + i / 4 % 4], b_slices[i / 16][k][own_column + i % 4], sum);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < parts * 16; ++i) sums[i / 16][i % 16] += span_sums[i / 16][i % 16];
  }

#pragma unroll
  for (int r = 0; r < 4; ++r) {
    typename E::template Columns<4> run;
    run.load(p.views, matrix, first_row + own_row + r, first_column + own_column);
#pragma unroll
    for (int i = 0; i < parts * 4; ++i) run.inputs[i / 4][i % 4].real = sums[i / 4][4 * r + i % 4];
    run.apply();
    run.store(p.views, matrix, first_row + own_row + r, first_column + own_column);
  }
}

template <class AReader, class BReader, class E>
TILE_DEVICE void multiply_general(const GeneralParameters<E::view_count>& p) {
  const i64 tiles_m = ceil_div<i64>(p.m, general_tile);
  const i64 tiles_n = ceil_div<i64>(p.n, general_tile);
  wait_for_predecessor();
  release_successor();
#pragma unroll 1
  for (i64 index = blockIdx.x; index < p.tile_count; index += gridDim.x) {
    const i64 first_row = index % tiles_m * general_tile;
    const i64 first_column = index / tiles_m % tiles_n * general_tile;
    ResultMatrix<i64, max_batch_axes> matrix{{}, p.m, p.n};
    i64 batch = index / tiles_m / tiles_n;
#pragma unroll
    for (int axis = 0; axis < max_batch_axes; ++axis) {
      if (batch == 0) continue;
      matrix.batch[axis] = batch % p.batch[axis];
      batch /= p.batch[axis];
    }
    multiply_general_tile<BReader, E>(p, AReader(p.a, matrix.batch, first_row), matrix, first_row,
                                      first_column);
  }
}

}  // namespace tile::gemm

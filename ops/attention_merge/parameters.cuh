// What the host and the merge kernels agree on.
#pragma once

#include "tile/portable.cuh"

namespace opkiln::attention_merge {

inline constexpr int chunk_bytes = 16;
inline constexpr int block_threads = 256;

/// One figure, in elements, for each tensor.
struct PerTensor {
  tile::i64 out_a;
  tile::i64 lse_a;
  tile::i64 out_b;
  tile::i64 lse_b;
  tile::i64 output;
  tile::i64 lse;

  TILE_PORTABLE void advance(tile::i64 steps, const PerTensor& strides) {
    out_a += steps * strides.out_a;
    lse_a += steps * strides.lse_a;
    out_b += steps * strides.out_b;
    lse_b += steps * strides.lse_b;
    output += steps * strides.output;
    lse += steps * strides.lse;
  }
};

/// tile::Divisor's counterpart for any size.
struct WideDivisor {
  tile::i64 value;

  static TILE_PORTABLE constexpr WideDivisor of(tile::i64 divisor) { return {divisor}; }
  [[nodiscard]] TILE_PORTABLE constexpr tile::i64 quotient(tile::i64 dividend) const {
    return dividend / value;
  }
};

template <class Divisor>
struct Parameters {
  /// A leading axis other than the outermost. They are listed innermost first.
  struct InnerAxis {
    Divisor extent;
    PerTensor strides;
  };

  const void* out_a;
  const void* lse_a;
  const void* out_b;
  const void* lse_b;
  void* output;
  float* lse;
  decltype(Divisor::value) rows;
  int inner_axis_count;
  PerTensor outer_strides;
  InnerAxis inner_axes[6];
  tile::i64 width;
  PerTensor column_strides;
};

}  // namespace opkiln::attention_merge

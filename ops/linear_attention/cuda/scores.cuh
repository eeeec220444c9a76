// A chunk's products of queries and keys with its keys, by one warp.
#pragma once

#include "ops/linear_attention/cuda/stage.cuh"

/// The lower triangle of a chunk's 32 x 32 matrix, as three of mma's 16 x 16 accumulators.
struct Triangle {
  /// Calls `visit(block, element, row, column)`. The last two count this lane's 4 rows and 8
  /// columns. It leaves out the 8 x 8 blocks above the diagonal.
  template <class Visit>
  static TILE_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < 24; ++i) {
      const int row = (i >= 8 ? 2 : 0) + i / 2 % 2;
      const int column = (i >= 16 ? 4 : 0) + i % 8 / 4 * 2 + i % 2;
      if (column / 2 <= row) visit(i / 8, i % 8, row, column);
    }
  }
  static TILE_DEVICE int row_token(int row) { return 8 * row + lane_index() / 4; }
  static TILE_DEVICE int column_token(int column) {
    return column / 2 * 8 + lane_index() % 4 * 2 + column % 2;
  }

  /// Adds the products of the first and last 16 tokens of two operands.
  TILE_DEVICE void add(const Fragment (&left)[2], const Fragment (&right)[2]) {
    add(blocks[0], left[0], right[0]);
    add(blocks[1], left[1], right[0]);
    add(blocks[2], left[1], right[1]);
  }
  /// Both are loaded as left operands. `halves` of 8 columns are worked out.
  template <int halves = 2>
  static TILE_DEVICE void add(float (&block)[8], const Fragment& left, const Fragment& right) {
#pragma unroll
    for (int half = 0; half < halves; ++half) {
      mma_eight_columns<Element>(block + 4 * half, left, right.blocks[half],
                                 right.blocks[half + 2]);
    }
  }

  /// The element on the diagonal for this lane's token.
  TILE_DEVICE float diagonal() const {
    const int row = lane_index() % 8;
    float found = 0;
#pragma unroll
    for (int eighth = 0; eighth < 4; ++eighth) {
      const float* pair = blocks[eighth / 2 * 2] + eighth % 2 * 6;
      const float held = lane_index() / 4 % 2 == 0 ? pair[0] : pair[1];
      const float sent = __shfl_sync(all_lanes, held, 4 * row + row / 2);
      found = lane_index() / 8 == eighth ? sent : found;
    }
    return found;
  }

  float blocks[3][8] = {};
};

struct Scores {
  Triangle qk;
  Triangle kk;
  /// The sums of squares of this lane's token.
  float q_squares;
  float k_squares;
};

/// For a decay that is the same for all features, and so can be applied afterwards.
TILE_DEVICE Scores plain_scores(Stage& stage) {
  Scores scores;
  Triangle qq;
#pragma unroll
  for (int feature = 0; feature < d; feature += 16) {
    Fragment q[2];
    Fragment k[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      q[half] = stage.q.fragment(Side::left, 16 * half, feature);
      k[half] = stage.k().fragment(Side::left, 16 * half, feature);
    }
    // The compiler drops the products whose sums the call has no use for.
    scores.qk.add(q, k);
    scores.kk.add(k, k);
    qq.add(q, q);
  }
  if constexpr (normalize) {
    scores.q_squares = qq.diagonal();
    scores.k_squares = scores.kk.diagonal();
  }
  return scores;
}

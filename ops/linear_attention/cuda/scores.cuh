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
    mma<Element>(blocks[0], left[0], right[0]);
    mma<Element>(blocks[1], left[1], right[0]);
    mma<Element>(blocks[2], left[1], right[1]);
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
    // The two sides of an mma order their registers differently. A second load beats moving them.
    const auto operand = [&](const Features& tile, Side side) {
      return Several<Fragment, 2>{tile.fragment(side, 0, feature), tile.fragment(side, 16, feature)};
    };
    const auto q = operand(stage.q, Side::left);
    const auto k = operand(stage.k(), Side::right);
    scores.qk.add(q.of, k.of);
    // The compiler drops the products whose sums the call has no use for.
    if constexpr (delta || normalize) scores.kk.add(operand(stage.k(), Side::left).of, k.of);
    if constexpr (normalize) qq.add(q.of, operand(stage.q, Side::right).of);
  }
  if constexpr (normalize) {
    scores.q_squares = qq.diagonal();
    scores.k_squares = scores.kk.diagonal();
  }
  return scores;
}

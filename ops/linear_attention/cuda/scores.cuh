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

  float blocks[3][8] = {};
};

struct Scores {
  Triangle qk;
  Triangle kk;
  /// The sums of squares of this lane's token.
  float q_squares = 0;
  float k_squares = 0;
};

/// For a decay that is the same for all features, and so can be applied afterwards.
TILE_DEVICE Scores plain_scores(Stage& stage) {
  Scores scores;
  // The products wait for the tensor cores, so the other units have time for the norms of q.
  float q_squares[4] = {};
  // Rolling the loop also keeps ptxas from waiting for the gates before it.
#pragma unroll 4
  for (int feature = 0; feature < d; feature += 16) {
    // The two sides of an mma order their registers differently. A second load beats moving them.
    const auto operand = [&](Features& tile, Side side) {
      const Fragments rows(tile, side);
      return Several<Fragment, 2>{rows.get(0, feature), rows.get(16, feature)};
    };
    const auto q = operand(stage.q, Side::left);
    const auto k = operand(stage.k(), Side::right);
    scores.qk.add(q.of, k.of);
    // The compiler drops the products whose sums the call has no use for.
    if constexpr (delta || normalize) scores.kk.add(operand(stage.k(), Side::left).of, k.of);
#pragma unroll
    for (int i = 0; normalize && i < 16; ++i) {
      const float x = bit_cast<Vector<Element, 8>>(q.of[i / 8])[i % 8];
      float& sum = q_squares[i / 8 * 2 + i / 2 % 2];
      sum = fmaf(x, x, sum);
    }
  }
  if constexpr (normalize) {
    const int own = lane_index() % 8;
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      for (int step = 1; step < 4; step *= 2) {
        q_squares[row] += __shfl_xor_sync(all_lanes, q_squares[row], step);
      }
      // Both are read first: a choice of address would put the scores in local memory.
      const float even = scores.kk.blocks[row / 2 * 2][row % 2 * 6];
      const float odd = scores.kk.blocks[row / 2 * 2][row % 2 * 6 + 1];
      const float diagonal = fn::where(lane_index() / 4 % 2 == 0, even, odd);
      const float of_q = __shfl_sync(all_lanes, q_squares[row], 4 * own);
      const float of_k = __shfl_sync(all_lanes, diagonal, 4 * own + own / 2);
      if (lane_index() / 8 != row) continue;
      scores.q_squares = of_q;
      scores.k_squares = of_k;
    }
  }
  return scores;
}

// Between the two rounds of a call that is cut: finds the state at each cut from the one before, in
// float32, and puts it in the place of that piece's addition. See queue.cuh.
#pragma once

#include "ops/linear_attention/cuda/queue.cuh"

/// A block takes `carry_rows` columns of one head's state through every cut.
TILE_DEVICE void carry(const Arguments& p) {
  constexpr int each = ceil_div(d, block_threads);
  constexpr int transition_row = value_tiles * job_columns;
  __shared__ SharedVector<carry_rows> before[d];
  const int head = blockIdx.y;
  const int first_row = blockIdx.x * carry_rows;
  Queue& queue = queue_of(p);
  const int pieces = queue.first_round;
  if (blockIdx.x + blockIdx.y + threadIdx.x == 0) queue.start_round(pieces, queue.all);

  float state[each][carry_rows];
  for (int index = 0; index < pieces; ++index) {
    const Piece piece = queue.pieces[index];
    if (piece.from < unknown) continue;
    const bool continues = piece.from == unknown;
    const auto cut = carried_state(p, piece.to, head);
    if (delta && continues) {
      sync_block();
#pragma unroll
      for (int i = 0; i < each; ++i) {
        const int feature = i * block_threads + threadIdx.x;
        if (feature < d) before[feature] = bit_cast<SharedVector<carry_rows>>(state[i]);
      }
      sync_block();
    }
#pragma unroll
    for (int i = 0; i < each; ++i) {
      const int feature = i * block_threads + threadIdx.x;
      if (feature >= d) continue;
      float* const column = cut.data + feature;
      float sums[carry_rows];
#pragma unroll
      for (int r = 0; r < carry_rows; ++r) sums[r] = column[(first_row + r) * d];
      if (continues) {
#pragma unroll 32
        for (int from = 0; from < (delta ? d : 1); ++from) {
          const float factor = column[(transition_row + from) * d];
#pragma unroll
          for (int r = 0; r < carry_rows; ++r) {
            sums[r] = fmaf(delta ? before[from][r] : state[i][r], factor, sums[r]);
          }
        }
      }
#pragma unroll
      for (int r = 0; r < carry_rows; ++r) column[(first_row + r) * d] = state[i][r] = sums[r];
    }
  }
}

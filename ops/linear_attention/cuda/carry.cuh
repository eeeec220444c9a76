// Between the two rounds of a call that is cut: finds the state at each cut from the one before, in
// float32, and puts it in the place of that piece's addition. See queue.cuh.
#pragma once

#include "ops/linear_attention/cuda/queue.cuh"

/// A block takes `carry_rows` columns of one head's state through every cut, a feature to a thread.
TILE_DEVICE void carry(const Arguments& p) {
  constexpr int transition_row = value_tiles * job_columns;
  using Columns = SharedVector<carry_rows>;
  __shared__ Columns before[d];
  const int feature = threadIdx.x;
  const int head = blockIdx.y;
  const int first_row = blockIdx.x * carry_rows;
  Queue& queue = queue_of(p);
  const int pieces = queue.first_round;
  if (blockIdx.x + blockIdx.y + threadIdx.x == 0) queue.start_round(pieces, queue.all);

  Columns state{};
  for (int index = 0; index < pieces; ++index) {
    const Piece piece = queue.pieces[index];
    if (piece.from < unknown) continue;
    const bool continues = piece.from == unknown;
    if (delta && continues) {
      sync_block();
      if (feature < d) before[feature] = state;
      sync_block();
    }
    if (feature >= d) continue;
    float* const column = carried_state(p, piece.to, head).data + feature;
    Columns sums;
#pragma unroll
    for (int r = 0; r < carry_rows; ++r) sums[r] = column[(first_row + r) * d];
    if (continues) {
#pragma unroll 32
      for (int from = 0; from < (delta ? d : 1); ++from) {
        const float factor = column[(transition_row + from) * d];
        const Columns source = delta ? before[from] : state;
#pragma unroll
        for (int r = 0; r < carry_rows; ++r) sums[r] = fmaf(source[r], factor, sums[r]);
      }
    }
    state = sums;
#pragma unroll
    for (int r = 0; r < carry_rows; ++r) column[(first_row + r) * d] = state[r];
  }
}

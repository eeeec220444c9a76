// All of a chunk's work that does not depend on the state, by one warp. Several warps prepare
// chunks side by side, which leaves only four products in turn on the state's own path.
#pragma once

#include "ops/linear_attention/cuda/feature_decay.cuh"
#include "ops/linear_attention/cuda/solve.cuh"

/// float16 has too little range to leave a key's norm to the other operand. So this moves a power
/// of two of `factor` into this lane's key, and returns the rest.
TILE_DEVICE float scale_key(Features& keys, float factor) {
  const float power = __uint_as_float(__float_as_uint(factor) & 0x7f800000U);
  const u32 pair = pack_pair<Element>(power, power);
#pragma unroll 4
  for (int feature = 0; feature < d; feature += 8) {
    auto& [a, b, c, e] = reinterpret_cast<uint4&>(keys.at(lane_index(), feature));
    reinterpret_cast<uint4&>(a) = {
        multiply_pairs<Element>(a, pair), multiply_pairs<Element>(b, pair),
        multiply_pairs<Element>(c, pair), multiply_pairs<Element>(e, pair)};
  }
  return __uint_as_float((__float_as_uint(factor) & 0x007fffffU) | 0x3f800000U);
}

/// TMA brings whole boxes. No NaN of the tokens that follow the chunk may reach its products.
template <class Tile>
TILE_DEVICE void clear_own_row(Tile& tile) {
#pragma unroll 1
  for (int column = 0; column < Tile::columns; column += 8) {
    reinterpret_cast<uint4&>(tile.at(lane_index(), column)) = {};
  }
}

TILE_DEVICE void prepare(const Arguments& p, Stage& stage) {
  const int lane = lane_index();
  const bool is_live = lane < stage.chunk.count;
  const Gates gates(p, stage.chunk.token + (is_live ? lane : 0), stage.chunk.job.head);
  if (uses_tma && stage.chunk.count < chunk_tokens) {
    if (!is_live) {
      clear_own_row(stage.k());
      clear_own_row(stage.v);
    }
    __syncwarp();
  }
  Scores scores;
  if constexpr (decays_per_feature) {
    scores = feature_decay::scores_of(p, stage);
  } else {
    scores = plain_scores(stage);
  }

  // The floor makes a decay of -inf finite, so that differences of these sums are never NaN. Its
  // exponential is still zero.
  constexpr bool decays_per_head = has_decay && !decays_per_feature;
  float elapsed = 0;
  float whole = 0;
  if constexpr (decays_per_head) {
    elapsed = scan_lanes(is_live ? fn::maximum(gates.log2_decay(), -128) : 0, fn::add);
    whole = __shfl_sync(all_lanes, elapsed, warp_size - 1);
    if (lane == 0) stage.decay[0] = fn::quick_exp2(whole);
  }
  const auto decay_over = [](float logarithm) {
    return decays_per_head ? fn::quick_exp2(logarithm) : 1;
  };
  const float beta = is_live ? gates.beta() : 0;
  const float q_factor = query_scale(p) * inverse_norm(scores.q_squares);
  const float k_factor = inverse_norm(scores.k_squares);
  float written_factor = k_factor;
  if constexpr (normalize && is_same<Element, float16>) {
    __syncwarp();
    written_factor = scale_key(stage.k(), k_factor);
  }
  const float write = beta * written_factor * decay_over(whole - elapsed);
  const float recall = (has_reading_keys ? k_factor : written_factor) * decay_over(elapsed);
  stage.read[lane] = q_factor * decay_over(elapsed);
  stage.recall_or_write[lane] = delta ? recall : write;

  float row_elapsed[4], row_q[4], row_k[4], column_elapsed[8], column_k[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const auto of = [](float own, int token) { return __shfl_sync(all_lanes, own, token); };
    column_elapsed[i] = decays_per_head ? of(elapsed, Triangle::column_token(i)) : 0;
    column_k[i] = of(beta * k_factor, Triangle::column_token(i));
    if (i >= 4) continue;
    row_elapsed[i] = decays_per_head ? of(elapsed, Triangle::row_token(i)) : 0;
    row_q[i] = normalize ? of(q_factor, Triangle::row_token(i)) : q_factor;
    row_k[i] = normalize && delta ? of(k_factor, Triangle::row_token(i)) : k_factor;
  }
  Triangle weights;
  Triangle system;
  Triangle::for_each([&](int block, int element, int row, int column) {
    const float factor = decay_over(row_elapsed[row] - column_elapsed[column]) * column_k[column];
    const bool is_seen =
        column / 2 < row || Triangle::column_token(column) <= Triangle::row_token(row);
    weights.blocks[block][element] =
        is_seen ? scores.qk.blocks[block][element] * row_q[row] * factor : 0;
    // Substitution reads nothing on or above the diagonal.
    system.blocks[block][element] = scores.kk.blocks[block][element] * row_k[row] * factor;
  });

  const Fragments mixers(stage.mixers, Side::left);
  if constexpr (delta) {
    solve(stage, system, weights, write);
  } else {
#pragma unroll
    for (int block = 0; block < 3; ++block) {
      mixers.set(rounded_fragment<Element>(weights.blocks[block]), block > 0 ? 16 : 0,
                 chunk_tokens + block / 2 * 16);
    }
  }
  mixers.set({}, 0, chunk_tokens + 16);
}

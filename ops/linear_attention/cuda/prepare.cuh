// All of a chunk's work that does not depend on the state, by one warp. Several warps prepare
// chunks side by side, which leaves only four products in turn on the state's own path.
#pragma once

#include "ops/linear_attention/cuda/feature_decay.cuh"

namespace detail_of_prepare {

/// Inverts the two unit triangles on the diagonal by substitution, a row to a lane. Unlike a series
/// of powers, that stays exact for repeated keys. It stores the inverses, and as the first mixer
/// the same with each row times `write`.
TILE_DEVICE void invert_diagonal(Stage& stage, const Triangle& system, float write) {
  auto& scratch = stage.scratch.solving;
  Triangle::for_each([&](int block, int element, int row, int column) {
    if (block == 1 || element % 2 == 1) return;
    const float* pair = system.blocks[block] + element;
    float& to = scratch.system[Triangle::row_token(row)][Triangle::column_token(column) % 16];
    reinterpret_cast<float2&>(to) = {pair[0], pair[1]};
  });
  __syncwarp();
  const int lane = lane_index();
  const int first = lane / 16 * 16;
  float x[16];
#pragma unroll
  for (int j = 0; j < 16; ++j) x[j] = j == lane % 16 ? 1 : 0;
#pragma unroll
  for (int i = 15; i > 0; --i) {
#pragma unroll
    for (int j = (i - 1) / 4 * 4; j >= 0; j -= 4) {
      const auto row = reinterpret_cast<const float4&>(scratch.system[first + i][j]);
      const float terms[] = {row.x, row.y, row.z, row.w};
#pragma unroll
      for (int c = min(3, i - 1 - j); c >= 0; --c) x[j + c] = fmaf(-x[i], terms[c], x[j + c]);
    }
  }
  const auto put = [](Element& to, auto value) {
    reinterpret_cast<uint4&>(to) = bit_cast<uint4>(Vector<Element, 8>::generate(value));
  };
#pragma unroll
  for (int j = 0; j < 16; j += 8) {
    put(scratch.inverse[lane][j], [&](int c) { return x[j + c]; });
    put(stage.mixers.at(lane, first + j), [&](int c) { return x[j + c] * write; });
  }
  __syncwarp();
}

/// Sets both mixers: diag(write) · T and weights · T, where T is the inverse of I + `system`.
TILE_DEVICE void solve(Stage& stage, const Triangle& system, const Triangle& weights, float write) {
  invert_diagonal(stage, system, write);
  const auto inverse_from = [&](int first) {
    const Element* row = stage.scratch.solving.inverse[first + lane_index() % 16];
    return load_fragment<true>(shared_address(row + lane_index() / 16 * 8));
  };
  const Fragment early = inverse_from(0);
  const Fragment late = inverse_from(16);
  Fragment coupling = rounded_fragment<Element>(system.blocks[1]);
#pragma unroll
  for (u32& block : coupling.blocks) block = transpose_block(block) ^ 0x80008000U;

  const auto plus_product = [](const float (&start)[8], const Fragment& a, const Fragment& b) {
    float sums[8];
    memcpy(sums, start, sizeof sums);
    mma<Element>(sums, a, b);
    return rounded_fragment<Element>(sums);
  };
  const float none[8] = {};
  // For X = Y · T, the block below the diagonal is (Y10 - X11 · system10) · T00.
  const auto below = [&](const float (&y)[8], const Fragment& x) {
    return plus_product(none, plus_product(y, x, coupling), early);
  };
  const Fragment first = plus_product(none, rounded_fragment<Element>(weights.blocks[0]), early);
  const Fragment last = plus_product(none, rounded_fragment<Element>(weights.blocks[2]), late);
  stage.mixers.set_fragment(Side::left, 16, 0, below(none, stage.mixers.fragment(Side::left, 16, 16)));
  stage.mixers.set_fragment(Side::left, 0, chunk_tokens, first);
  stage.mixers.set_fragment(Side::left, 16, chunk_tokens, below(weights.blocks[1], last));
  stage.mixers.set_fragment(Side::left, 16, chunk_tokens + 16, last);
  stage.mixers.set_fragment(Side::left, 0, 16, {});
}

/// float16 has too little range to leave a key's norm to the other operand. So this moves a power
/// of two of `factor` into this lane's key, and returns the rest.
TILE_DEVICE float scale_key(Features& keys, float factor) {
  const float power = __uint_as_float(__float_as_uint(factor) & 0x7f800000U);
  const u32 pair = pack_pair<Element>(power, power);
#pragma unroll 4
  for (int feature = 0; feature < d; feature += 8) {
    auto& [a, b, c, e] = reinterpret_cast<uint4&>(keys.at(lane_index(), feature));
    reinterpret_cast<uint4&>(a) = {multiply_pairs<Element>(a, pair), multiply_pairs<Element>(b, pair),
                                   multiply_pairs<Element>(c, pair), multiply_pairs<Element>(e, pair)};
  }
  return __uint_as_float((__float_as_uint(factor) & 0x007fffffU) | 0x3f800000U);
}

}  // namespace detail_of_prepare

TILE_DEVICE void prepare(const Arguments& p, Stage& stage) {
  using namespace detail_of_prepare;
  const int lane = lane_index();
  const bool is_live = lane < stage.chunk.count;
  const Gates gates(p, stage.chunk.token + (is_live ? lane : 0), stage.chunk.job.head);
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

  if constexpr (delta) {
    solve(stage, system, weights, write);
  } else {
#pragma unroll
    for (int block = 0; block < 3; ++block) {
      stage.mixers.set_fragment(Side::left, block > 0 ? 16 : 0, chunk_tokens + block / 2 * 16,
                                rounded_fragment<Element>(weights.blocks[block]));
    }
  }
  stage.mixers.set_fragment(Side::left, 0, chunk_tokens + 16, {});
}

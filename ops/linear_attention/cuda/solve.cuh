// The delta rule's triangular system for one chunk, by one warp. A token's update depends on those
// before it in the chunk, and the inverse T resolves that ahead of the state.
#pragma once

#include "ops/linear_attention/cuda/scores.cuh"

/// Inverts the two unit triangles on the diagonal by substitution, a row to a lane. Unlike a series
/// of powers, that stays exact for repeated keys. It stores the inverses, and as the first mixer
/// the same with each row times `write`.
TILE_DEVICE void invert_diagonal(Stage& stage, const Triangle& system, float write) {
  auto& scratch = stage.scratch;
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
  __syncwarp();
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
    const Element* row = stage.scratch.inverse[first + lane_index() % 16];
    return load_fragment<true>(shared_address(row + lane_index() / 16 * 8));
  };
  const Fragment early = inverse_from(0);
  const Fragment late = inverse_from(16);
  Fragment coupling = rounded_fragment<Element>(system.blocks[1]);
#pragma unroll
  for (u32& block : coupling.blocks) block = transpose_block(block) ^ 0x80008000U;

  const auto plus_product = [](const float(&start)[8], const Fragment& a, const Fragment& b) {
    float sums[8];
    memcpy(sums, start, sizeof sums);
    mma<Element>(sums, a, b);
    return rounded_fragment<Element>(sums);
  };
  const Fragments mixers(stage.mixers, Side::left);
  const float none[8] = {};
  // For X = Y · T, the block below the diagonal is (Y10 - X11 · system10) · T00.
  const auto below = [&](const float(&y)[8], const Fragment& x) {
    return plus_product(none, plus_product(y, x, coupling), early);
  };
  const Fragment first = plus_product(none, rounded_fragment<Element>(weights.blocks[0]), early);
  const Fragment last = plus_product(none, rounded_fragment<Element>(weights.blocks[2]), late);
  mixers.set(below(none, mixers.get(16, 16)), 16, 0);
  mixers.set(first, 0, chunk_tokens);
  mixers.set(below(weights.blocks[1], last), 16, chunk_tokens);
  mixers.set(last, 16, chunk_tokens + 16);
  mixers.set({}, 0, 16);
}

// A chunk's scores under a decay for each feature, which has to be applied inside the products.
//
// The usual ratio of two running products overflows when decays are strong. So every factor here is
// a product of decays, and at most 1. Pairs within a group of 8 tokens are summed in float32. For
// the others, the later token decays from the start of its group, and the earlier one to the end of
// its own, which leaves only whole groups between them.
#pragma once

#include "ops/linear_attention/cuda/scores.cuh"

namespace feature_decay {

constexpr int group_tokens = 8;
constexpr int passes = d / 16;

/// For each token of a group: [i][j] is q_i · k_j for j <= i, and k_j · k_i for j > i. The sums of
/// squares of q and k follow.
using NearSums = float[group_tokens][group_tokens + 2];

/// A lane takes one group, and two features in each pass. The groups start at different features,
/// which keeps them in different banks.
TILE_DEVICE int feature_in(int pass) {
  return (pass + lane_index() / group_tokens) % passes * 16 + lane_index() % 8 * 2;
}

struct alignas(2 * sizeof(decay_type)) GivenPair {
  decay_type of[2];
};

/// Leaves q and the reading keys decayed from the start of their group, k decayed to its end, and
/// each group's whole decay in `factors`.
TILE_DEVICE void sum_within_groups(const Arguments& p, Stage& stage, NearSums& sums) {
  const Chunk& chunk = stage.chunk;
  const int head = chunk.job.head;
  const int group = lane_index() / group_tokens;
  const int live = chunk.count - group * group_tokens;
  const DecayRule rule(p, head);
  const decay_type* const rows = p.decay.data() + head * p.decay.stride(1) +
                                 (i64{chunk.token} + group * group_tokens) * p.decay.stride(0);
  GivenPair given[group_tokens] = {};
  float bias[2];
  const auto fetch = [&](int pass) {
    const decay_type* from = rows + feature_in(pass);
#pragma unroll
    for (int i = 0; i < group_tokens; ++i, from += p.decay.stride(0)) {
      if (i < live) given[i] = *reinterpret_cast<const GivenPair*>(from);
    }
    for (int f = 0; f < 2; ++f) bias[f] = p.dt_bias.get(head, feature_in(pass) + f);
  };
  fetch(0);
#pragma unroll 1
  for (int pass = 0; pass < passes; ++pass) {
    float decay[group_tokens][2];
#pragma unroll
    for (int i = 0; i < 2 * group_tokens; ++i) {
      const float logarithm = rule.logarithm(to_float(given[i / 2].of[i % 2]), bias[i % 2]);
      decay[i / 2][i % 2] = fn::quick_exp2(!has_a_log || i / 2 < live ? logarithm : 0);
    }
    if (pass + 1 < passes) fetch(pass + 1);

    const int feature = feature_in(pass);
    const auto pair_in = [&](Features& tile, int i) -> Vector<Element, 2>& {
      return reinterpret_cast<Vector<Element, 2>&>(tile.at(group * group_tokens + i, feature));
    };
    float keys[group_tokens][2];
    float so_far[2] = {1, 1};
#pragma unroll
    for (int i = 0; i < group_tokens; ++i) {
      const auto q = pair_in(stage.q, i);
      const auto k = pair_in(stage.k(), i);
#pragma unroll
      for (int f = 0; f < 2; ++f) {
#pragma unroll
        for (int j = 0; j < i; ++j) {
          keys[j][f] *= decay[i][f];
          sums[i][j] = fmaf(q[f], keys[j][f], sums[i][j]);
          if (delta) sums[j][i] = fmaf(k[f], keys[j][f], sums[j][i]);
        }
        keys[i][f] = k[f];
        sums[i][i] = fmaf(q[f], k[f], sums[i][i]);
        if (normalize) sums[i][8] = fmaf(q[f], q[f], sums[i][8]);
        if (normalize) sums[i][9] = fmaf(k[f], k[f], sums[i][9]);
        so_far[f] *= decay[i][f];
      }
      pair_in(stage.q, i) = {pack_pair<Element>(q[0] * so_far[0], q[1] * so_far[1])};
      if (!delta) continue;
      pair_in(stage.reading_keys(), i) = {pack_pair<Element>(k[0] * so_far[0], k[1] * so_far[1])};
    }
#pragma unroll
    for (int j = 0; j < group_tokens; ++j) {
      pair_in(stage.k(), j) = {pack_pair<Element>(keys[j][0], keys[j][1])};
    }
    reinterpret_cast<float2*>(stage.scratch.decaying.factors[feature / 2].values)[group] = {so_far[0],
                                                                                     so_far[1]};
  }
}

/// Adds up the sums of a group's lanes. Each is left with its own token's in `sums[0]`.
TILE_DEVICE void add_across_lanes(NearSums& sums) {
#pragma unroll
  for (int half = group_tokens / 2; half > 0; half /= 2) {
    const bool is_upper = (lane_index() & half) != 0;
#pragma unroll
    for (int i = 0; i < half; ++i) {
#pragma unroll
      for (int j = 0; j < (normalize ? group_tokens + 2 : group_tokens); ++j) {
        const float sent = is_upper ? sums[i][j] : sums[i + half][j];
        const float kept = is_upper ? sums[i + half][j] : sums[i][j];
        sums[i][j] = kept + __shfl_xor_sync(all_lanes, sent, half);
      }
    }
  }
}

/// For two features, the decay over runs of whole groups, in 16 bits.
struct alignas(16) Factors {
  u32 before[3];  ///< Groups 1, 2 and 3.
  u32 after[3];   ///< Groups 0, 1 and 2.
  u32 of_second;
  u32 of_third;
};

/// Replaces each group's decay by the Factors, and sets the whole chunk's.
TILE_DEVICE void combine_groups(Stage& stage) {
  for (int pair = lane_index(); pair < d / 2; pair += warp_size) {
    auto& entry = stage.scratch.decaying.factors[pair];
    const auto of = entry;
    const auto over = [&](int first, int end, int f) {
      float product = 1;
      for (int group = first; group < end; ++group) product *= of[2 * group + f];
      return product;
    };
    const auto packed = [&](int first, int end) {
      return pack_pair<Element>(over(first, end, 0), over(first, end, 1));
    };
    const Factors factors{{packed(0, 1), packed(0, 2), packed(0, 3)},
                          {packed(1, 4), packed(2, 4), packed(3, 4)},
                          packed(1, 2),
                          packed(2, 3)};
    entry = bit_cast<SharedVector<8>>(factors);
    for (int f = 0; f < 2; ++f) stage.decay[2 * pair + f] = over(0, 4, f);
  }
}

/// Sums the pairs of different groups, and extends the tiles' decays to the ends of the chunk.
TILE_DEVICE void sum_between_groups(Stage& stage, Scores& scores) {
#pragma unroll 2
  for (int feature = 0; feature < d; feature += 16) {
    Factors factors[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto entry = stage.scratch.decaying.factors[feature / 2 + 4 * i + lane_index() % 4];
      factors[i] = bit_cast<Factors>(entry);
    }
    // A fragment holds two groups.
    const auto scaled = [&](Fragment fragment, int group, auto factor_of) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        u32& block = fragment.blocks[2 * i + group % 2];
        block = multiply_pairs<Element>(block, factor_of(factors[i]));
      }
      return fragment;
    };
    const auto before = [&](const Fragment& fragment, int group) {
      return scaled(fragment, group, [=](const Factors& of) { return of.before[group - 1]; });
    };
    const auto after = [&](const Fragment& fragment, int group) {
      return scaled(fragment, group, [=](const Factors& of) { return of.after[group]; });
    };
    const Fragment k[] = {stage.k().fragment(Side::left, 0, feature),
                          stage.k().fragment(Side::left, 16, feature)};
    const Fragment k_at_middle = scaled(k[0], 0, [](const Factors& of) { return of.of_second; });
    const auto multiply = [&](Triangle& sums, Features& tile) {
      const Fragment early = tile.fragment(Side::left, 0, feature);
      const Fragment late = tile.fragment(Side::left, 16, feature);
      Triangle::add<1>(sums.blocks[0], early, k[0]);
      Triangle::add(sums.blocks[1], scaled(late, 3, [](const Factors& of) { return of.of_third; }),
                    k_at_middle);
      Triangle::add<1>(sums.blocks[2], late, k[1]);
      tile.set_fragment(0, feature, before(early, 1));
      tile.set_fragment(16, feature, before(before(late, 2), 3));
    };
    multiply(scores.qk, stage.q);
    if constexpr (delta) multiply(scores.kk, stage.reading_keys());
    stage.k().set_fragment(0, feature, after(after(k[0], 0), 1));
    stage.k().set_fragment(16, feature, after(k[1], 2));
  }
}

TILE_DEVICE Scores scores_of(const Arguments& p, Stage& stage) {
  NearSums sums = {};
  sum_within_groups(p, stage, sums);
  add_across_lanes(sums);
  auto& near = stage.scratch.decaying.near;
  SharedVector<8> own;
  memcpy(own.values, sums[0], sizeof own);
  near[lane_index()] = own;
  __syncwarp();
  combine_groups(stage);
  __syncwarp();

  Scores scores{.q_squares = sums[0][8], .k_squares = sums[0][9]};
  sum_between_groups(stage, scores);
  Triangle::for_each([&](int block, int element, int row, int column) {
    if (column / 2 != row) return;
    const int i = Triangle::row_token(row);
    const int j = Triangle::column_token(column);
    scores.qk.blocks[block][element] = near[i][j % 8];
    scores.kk.blocks[block][element] = near[j][i % 8];
  });
  __syncwarp();
  return scores;
}

}  // namespace feature_decay

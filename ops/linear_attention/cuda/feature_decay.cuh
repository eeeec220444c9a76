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

/// As DecayRule::logarithm(), with a softplus whose error is small only absolutely: about 2^-22.
/// Rounding to 16 bits hides that, and the exact one would double a chunk's time.
TILE_DEVICE float quick_logarithm(const DecayRule& rule, float raw) {
  float tail = 1 + fn::quick_exp2(-fn::log2_e * fabsf(raw));
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(tail));
  return rule.logarithm_of(rule.bounded(fmaf(tail, fn::ln_2, fmaxf(raw, 0))));
}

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
  const int stride = opaque(static_cast<int>(p.decay.stride(0) * sizeof(decay_type)));
  using Pair = detail::Neighbours<u32, sizeof(decay_type) / 2>;
  Pair given[group_tokens] = {};
  dt_bias_type bias[2] = {};
  const auto fetch = [&](int pass) {
    const auto* from = reinterpret_cast<const u8*>(rows + feature_in(pass));
    // Without this, each row's address is worked out from the tensor's start.
    asm volatile("" : "+l"(from));
    __builtin_assume(__isGlobal(from));
#pragma unroll
    for (int i = 0; i < group_tokens; ++i) {
      if (i < live) given[i] = *reinterpret_cast<const Pair*>(from + i64{i} * stride);
    }
    for (int f = 0; f < 2; ++f) bias[f] = element_of(p.dt_bias, head, feature_in(pass) + f);
  };
  fetch(0);

#pragma unroll 1
  for (int pass = 0; pass < passes; ++pass) {
    // All loads are used up before the next start, as a wait for one is a wait for all.
    float taken[group_tokens][2];
#pragma unroll
    for (int i = 0; i < 2 * group_tokens; ++i) {
      const float element = bit_cast<Vector<decay_type, 2>>(given[i / 2])[i % 2];
      taken[i / 2][i % 2] = has_a_log ? element + to_float(bias[i % 2]) : element * fn::log2_e;
      asm volatile("" : "+f"(taken[i / 2][i % 2]));
    }
    if (pass + 1 < passes) fetch(pass + 1);

    const int feature = feature_in(pass);
    // A group starts a swizzle pattern, so one offset gives those of all its rows.
    const int first = &stage.q.at(group * group_tokens, feature) - &stage.q.at(0, 0);
    const u32 bytes = opaque(first * int{sizeof(Element)});
    const auto pair_in = [&](Features& tile, int i) -> Vector<Element, 2>& {
      u8* const address = reinterpret_cast<u8*>(&tile) + (bytes ^ 16 * i) + i * line_bytes;
      return *reinterpret_cast<Vector<Element, 2>*>(address);
    };
    float keys[group_tokens][2];
    float so_far[2] = {1, 1};
    auto next_q = pair_in(stage.q, 0);
    auto next_k = pair_in(stage.k(), 0);
#pragma unroll
    for (int i = 0; i < group_tokens; ++i) {
      // The next token's loads go before this one's stores, which the compiler cannot see past.
      const auto q = next_q;
      const auto k = next_k;
      if (i + 1 < group_tokens) {
        next_q = pair_in(stage.q, i + 1);
        next_k = pair_in(stage.k(), i + 1);
      }
#pragma unroll
      for (int f = 0; f < 2; ++f) {
        const float logarithm = has_a_log ? quick_logarithm(rule, taken[i][f]) : taken[i][f];
        const float decay = fn::quick_exp2(!has_a_log || i < live ? logarithm : 0);
#pragma unroll
        for (int j = 0; j < i; ++j) {
          keys[j][f] *= decay;
          sums[i][j] = fmaf(q[f], keys[j][f], sums[i][j]);
          if (delta) sums[j][i] = fmaf(k[f], keys[j][f], sums[j][i]);
        }
        keys[i][f] = k[f];
        sums[i][i] = fmaf(q[f], k[f], sums[i][i]);
        if (normalize) sums[i][8] = fmaf(q[f], q[f], sums[i][8]);
        if (normalize) sums[i][9] = fmaf(k[f], k[f], sums[i][9]);
        so_far[f] *= decay;
      }
      pair_in(stage.q, i) = {pack_pair<Element>(q[0] * so_far[0], q[1] * so_far[1])};
      if (!delta) continue;
      pair_in(stage.reading_keys(), i) = {pack_pair<Element>(k[0] * so_far[0], k[1] * so_far[1])};
    }
#pragma unroll
    for (int j = 0; j < group_tokens; ++j) {
      pair_in(stage.k(), j) = {pack_pair<Element>(keys[j][0], keys[j][1])};
    }
    reinterpret_cast<float2*>(stage.scratch.decaying.factors[feature / 2].values)[group] = {
        so_far[0], so_far[1]};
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

/// Where `factors` has the decays over runs of whole groups: all before groups 1, 2 and 3, all
/// after groups 0, 1 and 2, and two single ones.
enum Factor { before = 0, after = 3, second_group = 6, third_group = 7 };

/// Replaces each group's decay by the Factors, as pairs in 16 bits, and sets the whole chunk's.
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
      return __uint_as_float(pack_pair<Element>(over(first, end, 0), over(first, end, 1)));
    };
    entry = {packed(0, 1), packed(0, 2), packed(0, 3), packed(1, 4),
             packed(2, 4), packed(3, 4), packed(1, 2), packed(2, 3)};
    for (int f = 0; f < 2; ++f) stage.decay[2 * pair + f] = over(0, 4, f);
  }
}

/// Sums the pairs of different groups, and extends the tiles' decays to the ends of the chunk.
TILE_DEVICE void sum_between_groups(Stage& stage, Scores& scores) {
  const Fragments keys(stage.k(), Side::right);
  const Fragments queries(stage.q, Side::left);
  const Fragments reading_keys(stage.reading_keys(), Side::left);
#pragma unroll 4
  for (int feature = 0; feature < d; feature += 16) {
    const auto* table = stage.scratch.decaying.factors + feature / 2 + lane_index() % 4;
    const SharedVector<8> factors[] = {table[0], table[4]};
    // A fragment holds two groups. The keys are right operands, whose registers have another order.
    const auto scaled = [&](Fragment fragment, Side side, int group, int factor) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        u32& block = fragment.blocks[side == Side::left ? 2 * i + group % 2 : 2 * (group % 2) + i];
        block = multiply_pairs<Element>(block, __float_as_uint(factors[i][factor]));
      }
      return fragment;
    };
    const auto from_start = [&](const Fragment& fragment, int group) {
      return scaled(fragment, Side::left, group, before + group - 1);
    };
    const auto to_end = [&](const Fragment& fragment, int group) {
      return scaled(fragment, Side::right, group, after + group);
    };
    const Fragment k[] = {keys.get(0, feature), keys.get(16, feature)};
    const Fragment q[] = {queries.get(0, feature), queries.get(16, feature)};
    Fragment reading[2];
    for (int i = 0; delta && i < 2; ++i) reading[i] = reading_keys.get(16 * i, feature);
    const Fragment k_at_middle = scaled(k[0], Side::right, 0, second_group);
    const auto multiply = [&](Triangle& sums, const Fragment(&left)[2], const auto& home) {
      mma_eight_columns<Element>(sums.blocks[0], left[0], k[0].blocks[0], k[0].blocks[1]);
      mma<Element>(sums.blocks[1], scaled(left[1], Side::left, 3, third_group), k_at_middle);
      mma_eight_columns<Element>(sums.blocks[2], left[1], k[1].blocks[0], k[1].blocks[1]);
      home.set(from_start(left[0], 1), 0, feature);
      home.set(from_start(from_start(left[1], 2), 3), 16, feature);
    };
    multiply(scores.qk, q, queries);
    if constexpr (delta) multiply(scores.kk, reading, reading_keys);
    keys.set(to_end(to_end(k[0], 0), 1), 0, feature);
    keys.set(to_end(k[1], 2), 16, feature);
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

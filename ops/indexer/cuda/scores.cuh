// The indexer on tensor cores. Keys are the rows of a product and heads its columns, so the sum
// over heads stays within a quad. Each warpgroup holds its own queries, and all share the keys.
#pragma once

#include "ops/indexer/cuda/product.cuh"
#include "tile/sequence_scan.cuh"

using namespace opkiln::indexer;

struct Shared {
  static constexpr int producer_warps = 1;
  static constexpr int others_bytes = shared_limit - shared_limit / resident;
  static constexpr int stages =
      tile::max(stages_that_fit<Stage>(
                    8, others_bytes + warpgroups * (sizeof(QueryTile) + 4 * columns) + 1280),
                2);

  TILE_DEVICE Shared() { ring.barriers.initialize(1, block_warps); }

  QueryTile queries[warpgroups];
  alignas(8) float weights[warpgroups][columns];
  Ring<stages> ring;
};

/// The weights of a lane's columns: two of every eight heads.
struct Weights {
  TILE_DEVICE void load(const float (&staged)[columns]) {
#pragma unroll
    for (int i = 0; i < columns / 4; ++i)
      values[i] = staged[i / 2 * 8 + lane_index() % 4 * 2 + i % 2];
  }

  /// One query's weighted sum over a pair of lanes: for the upper key in the even lane, and for the
  /// lower one in the odd lane.
  TILE_DEVICE float sum_in_pair(const float (&sums)[columns / 2], int query) const {
    float rows[2] = {};
#pragma unroll
    for (int own = 0; own < heads / 2; ++own) {
      const int i = query * heads / 2 + own;
      rows[i / 2 % 2] = fmaf(values[i / 4 * 2 + i % 2], fn::relu(sums[i]), rows[i / 2 % 2]);
    }
    return add_across(1, rows[0], rows[1]);
  }

  /// Sums over two lanes that are `bit` apart. The first gets the sum of `a`, and the other of `b`.
  static TILE_DEVICE float add_across(int bit, float a, float b) {
    const bool is_second = (lane_index() & bit) != 0;
    return (is_second ? b : a) + __shfl_xor_sync(all_lanes, is_second ? a : b, bit);
  }

  float values[columns / 4];
};

/// A warpgroup takes on the queries from `first` to `last`.
TILE_DEVICE void switch_queries(const Arguments& p, Shared& shared, int warpgroup, int first,
                                int last) {
  const u32 column = threadIdx.x % warpgroup_size % columns;
  const int token = min<int>(first + column / heads, last);
  const float weight = p.weights.get(token, column % heads) *
                       (has_q_scales ? p.q_scales.get(token, column % heads) : 1);
  // The other warps may still be reading the last ones.
  named_barrier_sync<warpgroup_size>(2 + warpgroup);
  store_queries(shared.queries[warpgroup], p, first, last);
  if (threadIdx.x % warpgroup_size < columns) shared.weights[warpgroup][column] = weight;
  named_barrier_sync<warpgroup_size>(2 + warpgroup);
}

/// Each warp takes a token at a time, while the first keys are on their way.
TILE_DEVICE void describe_queries(const Arguments& p) {
  for (int token = warp_index() * gridDim.x + blockIdx.x; token < p.tokens;
       token += block_warps * gridDim.x) {
    const Query query = find_query(p, token, causal, WarpTeam{});
    if (lane_index() > 0) continue;
    p.lengths.set(query.length, token);
    p.sequences.set(query.sequence, token);
  }
}

TILE_DEVICE void prefetch(const Arguments& p) {
  if constexpr (is_hopper) {
    if (warp_index() == 0) prefetch_keys(p);
  }
}

TILE_DEVICE void produce(const Arguments& p, Shared& shared) {
  Loader loader(p, shared.ring);
  for_each_job(p, [&](const Job& job) { loader.load(job); });
  loader.finish();
}

TILE_DEVICE void kernel(const Arguments& p, Shared& shared) {
  describe_queries(p);
  const int warpgroup = warp_index() / 4;
  const int first_query = warpgroup * warpgroup_queries;
  const u32 row = warp_index() % 4 * 16 + lane_index() / 4;
  const u32 stored_row = row + lane_index() % 2 * 8;

  Weights weights{};
  int held_token = -1;
  for (PipelineState<Shared::stages> at;; at.advance()) {
    shared.ring.barriers.wait(at);
    const Stage& stage = shared.ring.stage[at.stage];
    const Step step = stage.step;
    if (step.queries == 0) return;
    const auto release = [&] {
      __syncwarp();
      shared.ring.barriers.release(at.stage);
    };
    if (first_query >= step.queries) {
      release();
      continue;
    }
    if (step.token != held_token) {
      held_token = step.token;
      switch_queries(p, shared, warpgroup, step.token + first_query, step.token + step.queries - 1);
      weights.load(shared.weights[warpgroup]);
    }
    KeyFragments keys;
    load_keys(keys, stage, row);
    const float scale = has_k_scales ? stage.scales[stored_row] : 1;
    release();

    float sums[columns / 2];
    multiply(sums, keys, shared.queries[warpgroup]);
    // A quad ends with two keys of two queries, one score in each lane.
#pragma unroll
    for (int pair = 0; pair < warpgroup_queries; pair += 2) {
      const float first = weights.sum_in_pair(sums, pair);
      const float second = pair + 1 < warpgroup_queries ? weights.sum_in_pair(sums, pair + 1) : 0;
      const float score = Weights::add_across(2, first, second) * scale;
      const int own = pair + lane_index() / 2 % 2;
      const int later_queries = step.queries - 1 - first_query - own;
      const int key = step.key + stored_row;
      if (own < warpgroup_queries && later_queries >= 0 &&
          key < step.length - (causal ? later_queries : 0)) {
        const int token = step.token + first_query + own;
        p.scores.data()[token * p.scores.stride(0) + key * p.scores.stride(1)] = score;
      }
    }
  }
}

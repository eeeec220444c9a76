// From a step's products to its scores. A quad holds two keys, and each lane a quarter of the
// heads.
#pragma once

#include "ops/indexer/cuda/product.cuh"
#include "tile/functions.cuh"

namespace opkiln::indexer {

/// Sums over two lanes that are `bit` apart. The first gets the sum of `a`, and the other of `b`.
TILE_DEVICE float add_across(int bit, float a, float b) {
  const bool is_second = (lane_index() & bit) != 0;
  return (is_second ? b : a) + __shfl_xor_sync(all_lanes, is_second ? a : b, bit);
}

/// Stores a job's scores, step by step. Of two queries and two keys, each lane of a quad gets one.
class Epilogue {
 public:
  /// The key of a step whose scores this lane stores.
  static TILE_DEVICE u32 row() { return quad_row() + lane_index() % 2 * 8; }

  TILE_DEVICE Epilogue(const Arguments& p, const Job& job, int first_query,
                       const float (&weights)[columns])
      : p_(p) {
#pragma unroll
    for (int i = 0; i < columns / 4; ++i)
      weights_[i] = weights[i / 2 * 8 + lane_index() % 4 * 2 + i % 2];
    const int own = lane_index() / 2 % 2;
    const int key = job.begin + row();
    next_ = p.scores.data() + (job.token + first_query + own) * p.scores.stride(0) +
            key * p.scores.stride(1);
#pragma unroll
    for (int pair = 0; pair < pairs; ++pair) {
      const int later_queries = job.queries - 1 - (first_query + 2 * pair + own);
      const bool exists = 2 * pair + own < warpgroup_queries && later_queries >= 0;
      keys_left_[pair] = exists ? job.length - (causal ? later_queries : 0) - key : 0;
    }
  }

  TILE_DEVICE void store(const float (&products)[columns / 2], float key_scale) {
    float sums[warpgroup_queries][2] = {};
#pragma unroll
    for (int i = 0; i < columns / 2; ++i) {
      float& sum = sums[2 * i / heads][i / 2 % 2];
      sum = fmaf(weights_[i / 4 * 2 + i % 2], fn::relu(products[i]), sum);
    }
    const auto in_pair = [&](int query) {
      return query < warpgroup_queries ? add_across(1, sums[query][0], sums[query][1]) : 0;
    };
#pragma unroll
    for (int pair = 0; pair < pairs; ++pair) {
      const float score = add_across(2, in_pair(2 * pair), in_pair(2 * pair + 1)) * key_scale;
      if (keys_left_[pair] > 0) next_[2 * pair * p_.scores.stride(0)] = score;
      keys_left_[pair] -= step_keys;
    }
    next_ += step_keys * p_.scores.stride(1);
  }

 private:
  static constexpr int pairs = ceil_div(warpgroup_queries, 2);

  const Arguments& p_;
  float weights_[columns / 4];  ///< Of this lane's columns: two of every eight heads.
  float* next_;
  int keys_left_[pairs];
};

}  // namespace opkiln::indexer

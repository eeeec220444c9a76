// moe_route with a warp for each token. Lane l keeps experts l, l + 32 and so on in its registers.
#pragma once

#include "ops/route/keys.cuh"

using namespace tile;
using namespace opkiln::route;

constexpr int count = ceil_div(experts, warp_size);
/// The key of -inf, which the experts of an excluded group get.
constexpr u32 excluded_key = 0x007fffff;
/// With more keys in a lane, scanning them all for each pick is slower than picking by rows.
constexpr int most_scanned = 16;
constexpr bool ranks_by_max = same_text(group_score, "max");

TILE_DEVICE u32 warp_max(u32 key) { return __reduce_max_sync(all_lanes, key); }

TILE_DEVICE float warp_sum(float value) {
#pragma unroll
  for (int half = warp_size / 2; half > 0; half /= 2)
    value += __shfl_xor_sync(all_lanes, value, half);
  return value;
}

/// A bit for each group that is among the best. `keys` are those of this lane's experts.
TILE_DEVICE u32 best_groups(const u32 (&keys)[count]) {
  constexpr int size = experts / groups;
  const int lane = lane_index();
  u32 sums[groups];
  u32 own = 0;
#pragma unroll
  for (int group = 0; group < groups; ++group) {
    u32 first = 0;
    u32 second = 0;
#pragma unroll
    for (int i = group * size / warp_size; i * warp_size < (group + 1) * size; ++i) {
      const u32 key = (i * warp_size + lane) / size == group ? keys[i] : 0;
      second = max(second, min(first, key));
      first = max(first, key);
    }
    const u32 best = warp_max(first);
    if constexpr (ranks_by_max) {
      sums[group] = best;
    } else {
      const bool is_tied = __popc(__ballot_sync(all_lanes, first == best)) > 1;
      const u32 next = warp_max(first == best && !is_tied ? second : first);
      sums[group] = key_of(value_of(best) + value_of(next));
    }
    if (lane == group) own = sums[group];
  }
  // Lane g counts the groups that rank before group g.
  int ahead = 0;
#pragma unroll
  for (int group = 0; group < groups; ++group) {
    ahead += sums[group] > own || (sums[group] == own && group < lane);
  }
  return __ballot_sync(all_lanes, ahead < top_groups);
}

/// Lane j gets the expert of pick j. An expert that has been picked gets the key 0.
TILE_DEVICE int pick_by_scans(u32 (&keys)[count]) {
  const int lane = lane_index();
  int id = 0;
#pragma unroll
  for (int pick = 0; pick < top_k; ++pick) {
    u32 key = keys[0];
    int own = lane;
#pragma unroll
    for (int i = 1; i < count; ++i) {
      if (keys[i] > key) own = i * warp_size + lane;
      key = max(key, keys[i]);
    }
    const int best = __reduce_min_sync(all_lanes, key == warp_max(key) ? own : experts);
#pragma unroll
    for (int i = 0; i < count; ++i) keys[i] = i * warp_size + lane == best ? 0 : keys[i];
    if (lane == pick) id = best;
  }
  return id;
}

/// The same, at a cost for each pick that does not grow with the experts. A row is 32 neighbouring
/// experts, and lane i keeps the best key of row i, so a pick looks into only one row.
TILE_DEVICE int pick_by_rows(const u32 (&keys)[count]) {
  // Registers cannot be indexed by a row. Each thread reads only what it wrote.
  __shared__ u32 rows[count][block_warps * warp_size];
  const int lane = lane_index();
  const auto first_lane = [&](bool is_so) {
    return __reduce_min_sync(all_lanes, is_so ? lane : warp_size);
  };
  u32 row_best = 0;
#pragma unroll
  for (int i = 0; i < count; ++i) {
    rows[i][threadIdx.x] = keys[i];
    const u32 best = warp_max(keys[i]);
    if (lane == i) row_best = best;
  }
  int id = 0;
#pragma unroll
  for (int pick = 0; pick < top_k; ++pick) {
    const u32 best = warp_max(row_best);
    const int row = first_lane(row_best == best);
    u32& key = rows[row][threadIdx.x];
    const int column = first_lane(key == best);
    if (lane == column) key = 0;
    const u32 next = warp_max(key);
    if (lane == row) row_best = next;
    if (lane == pick) id = row * warp_size + column;
  }
  return id;
}

TILE_DEVICE float sqrt_softplus(float x) {
  return fn::where(x < softplus_tail, fn::exp(0.5F * x), fn::sqrt(fn::softplus(x)));
}

TILE_DEVICE void kernel(const Arguments& p, Predecessor& predecessor) {
  constexpr bool is_softmax = same_text(score, "softmax");
  constexpr bool is_root = same_text(score, "sqrtsoftplus");
  const int lane = lane_index();
  const i64 token = i64{blockIdx.x} * block_warps + warp_index();
  const auto address = [&](int e) {
    return p.logits.data() + token * p.logits.stride(0) + e * p.logits.stride(1);
  };
  const auto expert = [&](int i) { return i * warp_size + lane; };
  const auto for_each_held = [&](auto body) {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if ((i + 1) * warp_size <= experts || expert(i) < experts) body(i);
    }
  };
  release_successor();
  // The asm keeps the compiler from sinking this address arithmetic below the PDL wait.
  float* weight_out = p.weights.data() + token * p.weights.stride(0) + lane * p.weights.stride(1);
  i32* id_out = p.ids.data() + token * p.ids.stride(0) + lane * p.ids.stride(1);
  asm volatile("" : "+l"(weight_out), "+l"(id_out));
  if (token < p.tokens) for_each_held([&](int i) { prefetch_to_l2(address(expert(i))); });
  predecessor.wait();

  float logits[count] = {};
  float biases[count] = {};
  const auto load = [&](int i) {
    logits[i] = to_float(*address(expert(i)));
    biases[i] = p.bias.get(expert(i));
  };
  if constexpr (count > most_scanned) {
    // The barrier keeps so many loads together. To save registers, ptxas would move each down to
    // its use, and wait for them in turn.
    if (token < p.tokens) for_each_held(load);
    __syncthreads();
  }
  if (token >= p.tokens) return;
  if constexpr (count <= most_scanned) for_each_held(load);

  float peak = 0;
  float inverse_sum = 0;
  if constexpr (is_softmax) {
    u32 key = 0;
    for_each_held([&](int i) { key = max(key, key_of(logits[i])); });
    peak = value_of(warp_max(key));
    float sum = 0;
    for_each_held([&](int i) { sum += fn::exp(logits[i] - peak); });
    inverse_sum = fn::quick_reciprocal(warp_sum(sum));
  }
  const auto score_of = [&](float x) {
    return is_softmax ? fn::exp(x - peak) * inverse_sum
           : is_root  ? sqrt_softplus(x)
                      : fn::sigmoid(x);
  };
  const auto biased_key = [&](int i) { return key_of(score_of(logits[i]) + biases[i]); };
  const auto unbiased_key = [&](int i) {
    // The softmax is all NaN exactly if peak - peak is, so this need not wait for the sum.
    const bool is_nan = key_of(is_softmax ? peak - peak : logits[i]) == ~0U;
    return max(is_nan ? ~0U : key_of(logits[i]), excluded_key + 1);
  };

  u32 keys[count] = {};
  u32 kept_groups = ~0U;
  if constexpr (groups > 1) {
    for_each_held(
        [&](int i) { keys[i] = ranks_by_max && !has_bias ? unbiased_key(i) : biased_key(i); });
    kept_groups = best_groups(keys);
  }
  for_each_held([&](int i) {
    const bool is_kept = groups == 1 || (kept_groups >> (expert(i) / (experts / groups) % 32) & 1);
    keys[i] = !is_kept ? excluded_key : has_bias ? biased_key(i) : unbiased_key(i);
  });

  const int id = count <= most_scanned ? pick_by_scans(keys) : pick_by_rows(keys);
  const bool has_pick = lane < top_k;
  const float logit = has_pick ? to_float(*address(id)) : 0;
  float share = has_pick ? score_of(logit) : 0;
  float total = warp_sum(share);
  if (renormalize && total < least_total) {
    const float picked_peak = value_of(warp_max(has_pick ? key_of(logit) : 0));
    share = has_pick ? fn::exp((logit - picked_peak) * (is_root ? 0.5F : 1)) : 0;
    total = warp_sum(share);
  }
  if (!has_pick) return;
  const float weight = p.scale * (renormalize ? fn::divide(share, total) : share);
  store_vector(weight_out, Vector<float, 1>{__float_as_uint(weight)});
  store_vector(id_out, Vector<i32, 1>{static_cast<u32>(id)});
}

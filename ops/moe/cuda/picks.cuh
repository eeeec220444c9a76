// The kernels around moe's two products: sorting the picks, quantising their rows, and summing each
// token's results.
//
// The first kernel that uses the routing (after any sort) releases its successor only after its PDL
// wait. So later kernels may read the routing, and what the caller wrote, before their own wait.
#pragma once

#include "ops/moe/cuda/parameters.cuh"
#include "tile/product/quantize_rows.cuh"

namespace opkiln::moe {

/// A stable counting sort with no atomics. Each block places one expert's picks, and each of its
/// warps reads one stretch of the ids: once to count, and again to place. One more block than there
/// are experts marks the picks that belong to none.
template <int together, class IdOf>
TILE_DEVICE void sort_ids(const SortParameters& p, int2* counts, IdOf id_of) {
  const int lane = tile::lane_index();
  const int warp = tile::warp_index();
  const int expert = blockIdx.x;
  const bool is_expert = expert < p.picks.experts;
  const int end = tile::min(p.picks.count, (warp + 1) * p.warp_picks);
  // Calls visit(pick, its expert) with the warp converged. Lanes past the end get an expert index
  // that no block has.
  const auto for_each_pick = [&](auto visit) {
#pragma unroll 1
    for (int first = warp * p.warp_picks; first < end; first += together * tile::warp_size) {
      decltype(id_of(0)) ids[together];
#pragma unroll
      for (int i = 0; i < together; ++i) {
        ids[i] = id_of(tile::min(first + i * tile::warp_size + lane, end - 1));
      }
#pragma unroll
      for (int i = 0; i < together; ++i) {
        const int pick = first + i * tile::warp_size + lane;
        visit(pick, pick < end ? p.picks.expert_of(ids[i]) : static_cast<int>(gridDim.x));
      }
    }
  };
  const auto total = [](int value) { return __reduce_add_sync(tile::all_lanes, value); };

  int lower = 0;
  int own = 0;
  for_each_pick([&](int, int other) {
    lower += other < expert;
    own += other == expert;
  });
  lower = total(lower);
  own = total(own);
  if (lane == 0) counts[warp] = {lower, own};
  __syncthreads();
  const int2 count = lane < blockDim.x / tile::warp_size ? counts[lane] : int2{0, 0};
  const int start = total(count.x);
  int row = start + total(lane < warp ? count.y : 0);
  if (threadIdx.x == 0) p.offsets[expert] = start;
  if (own == 0) return;

  for_each_pick([&](int pick, int other) {
    const u32 owners = __ballot_sync(tile::all_lanes, other == expert);
    if (owners == 0) return;
    const int place = row + __popc(owners & ((1U << lane) - 1));
    if (other == expert) {
      p.rows[pick] = is_expert ? place : -1;
      if (is_expert) p.sources[place] = p.picks.token_of(pick);
    }
    row += __popc(owners);
  });
}

template <class Id>
TILE_DEVICE void sort_picks(const SortParameters& p) {
  __shared__ int2 counts[max_sort_threads / tile::warp_size];
  const Id* ids = static_cast<const Id*>(p.picks.ids.values.data);
  tile::release_successor();
  tile::wait_for_predecessor();
  if (p.is_dense && p.warp_picks > 4 * tile::warp_size) {
    // Sixteen at a time would spill on sm_120.
    sort_ids<tile::is_hopper ? 16 : 8>(p, counts, [&](int pick) { return ids[pick]; });
  } else {
    sort_ids<1>(p, counts, [&](int pick) { return p.picks.id_of(pick); });
  }
}

template <class T, class S>
TILE_DEVICE void quantize_picks(const QuantizeParameters& p) {
  const int row = quantized_row();
  tile::wait_for_predecessor();
  tile::release_successor();
  if (row >= (p.live_rows != nullptr ? *p.live_rows : p.picks.count)) return;
  const int source =
      p.sources != nullptr ? p.sources[row] : (p.by_token ? p.picks.token_of(row) : row);
  quantize_row<T, S>(p.rows, source, row);
}

/// Each thread sums `width` columns of one token, over its picks in their order.
template <class T, class Weight, int width, bool is_sorted>
TILE_DEVICE void combine_picks(const CombineParameters& p) {
  constexpr int together = 8;
  const i64 first_column = (i64{blockIdx.y} * row_threads + threadIdx.x) * width;
  tile::release_successor();
#pragma unroll 1
  for (i64 token = blockIdx.x; token < p.tokens; token += gridDim.x) {
#pragma unroll 1
    for (i64 column = first_column; column < p.width;
         column += i64{gridDim.y} * row_threads * width) {
      float sums[width] = {};
#pragma unroll 1
      for (int first = 0; first < p.top_k; first += together) {
        int rows[together];
        float weights[together];
#pragma unroll
        for (int i = 0; i < together; ++i) {
          const int pick = tile::min(first + i, p.top_k - 1);
          const int place = token * p.top_k + pick;
          if constexpr (is_sorted) {
            rows[i] = p.rows[place];
          } else {
            rows[i] = p.picks.expert_of(p.picks.ids.at(token, pick)) < p.picks.experts ? place : -1;
          }
          if (first + i >= p.top_k) rows[i] = -1;
          weights[i] = tile::to_float(*p.weights.at<const Weight>(token, pick));
        }
        tile::wait_for_predecessor();
        // A pick that adds nothing reads row 0. A branch would keep the loads from overlapping.
        const auto load = [&](int i) {
          const T* from = p.results.at<const T>(tile::max(rows[i], 0), 0) + column;
          if constexpr (width == 1) {
            return tile::Vector<float, 1>{__float_as_uint(tile::to_float(*from))};
          } else {
            return tile::load_vector<width>(from);
          }
        };
        decltype(load(0)) results[together];
#pragma unroll
        for (int i = 0; i < together; ++i) results[i] = load(i);
#pragma unroll
        for (int i = 0; i < together * width; ++i) {
          float& sum = sums[i % width];
          if (rows[i / width] >= 0)
            sum = fmaf(weights[i / width], results[i / width][i % width], sum);
        }
      }
      tile::wait_for_predecessor();
      T* to = p.out.at<T>(token, column);
      if constexpr (width == 1) {
        *to = tile::from_float<T>(sums[0]);
      } else {
        tile::store_vector(to, tile::Vector<T, width>::generate([&](int i) { return sums[i]; }));
      }
    }
  }
  tile::wait_for_predecessor();
}

}  // namespace opkiln::moe

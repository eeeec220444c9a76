// Scheduling on the device, with no planning kernel. A tile is a few queries of one sequence. The
// keys that the tiles see lie end to end, and each block takes an equal share of them.
#pragma once

#include "ops/indexer/queries.cuh"
#include "tile/grid.cuh"

namespace opkiln::indexer {

using namespace tile;

inline constexpr int step_keys = wgmma_rows;

/// A block's part of one tile: the steps from key `begin` on that start before `end`.
struct Job {
  int sequence;
  int token;
  int queries;
  int length;  ///< The keys that the last query sees.
  int begin;
  int end;
  bool is_only_tile;  ///< Of its sequence, so that no other job reads these keys.
};

struct Sequence {
  /// What it takes to load a tile's queries, in keys.
  static constexpr int start_cost = 3 * step_keys;

  TILE_DEVICE int tiles() const { return keys > 0 ? ceil_div(queries, tile_queries) : 0; }
  /// Under a causal mask, each tile sees `tile_queries` more keys than the one before it.
  TILE_DEVICE i64 work_before(i64 tile) const {
    if (!causal) return tile * (start_cost + keys);
    return tile * (start_cost + max(keys - queries, 0)) + tile * (tile + 1) / 2 * tile_queries;
  }
  TILE_DEVICE i64 work() const { return work_before(tiles()); }
  TILE_DEVICE Sequence in_lane(int lane) const {
    const auto from = [&](int value) { return __shfl_sync(all_lanes, value, lane); };
    return {from(index), from(token), from(queries), from(keys)};
  }

  /// Visits the jobs from position `from` of its work up to `to`.
  TILE_DEVICE void for_each_job(i64 from, i64 to, auto visit) const {
    int tile = 0;
    for (int above = tiles(); above - tile > 1;) {
      const int middle = (tile + above) / 2;
      (work_before(middle) <= from ? tile : above) = middle;
    }
    for (; tile < tiles() && work_before(tile) < to; ++tile) {
      const int left = queries - tile * tile_queries;
      const int count = min(left, tile_queries);
      const int length = max(keys - (causal ? left - count : 0), 0);
      const auto key_at = [&](i64 position) -> int {
        return clamp<i64>(position - work_before(tile) - start_cost, 0, length);
      };
      const int begin = ceil_div(key_at(from), step_keys) * step_keys;
      if (begin >= key_at(to)) continue;
      visit(Job{index, token + queries - left, count, length, begin, key_at(to), tiles() == 1});
    }
  }

  int index;
  int token;
  int queries;
  int keys;
};

/// Visits 32 sequences at a time, one to a lane, for as long as `visit` returns true. Lanes past
/// the last get empty ones.
template <int unrolling>
TILE_DEVICE void for_each_32_sequences(const Arguments& p, auto visit) {
  int reached = query_offset(p, 0);
#pragma unroll unrolling
  for (int first = 0; first < p.batch; first += warp_size) {
    const int index = first + lane_index();
    const int keys = key_count(p, index);
    int begin = query_offset(p, index);
    int end = query_offset(p, index + 1);
    if constexpr (has_q_offsets) {
      begin = scan_lanes(max(begin, reached), max<int>);
      end = max(begin, end);
      reached = __shfl_sync(all_lanes, end, warp_size - 1);
    }
    if (!visit(Sequence{index, begin, end - begin, keys})) return;
  }
}

/// A whole warp visits the jobs of its block.
TILE_DEVICE void for_each_job(const Arguments& p, auto visit) {
  const auto add = [](i64 a, i64 b) { return a + b; };
  const auto in_last_lane = [](i64 value) { return __shfl_sync(all_lanes, value, warp_size - 1); };
  i64 work = 0;
  for_each_32_sequences<4>(p, [&](const Sequence& own) {
    work += own.work();
    return true;
  });
  const i64 share = in_last_lane(scan_lanes(work, add)) / gridDim.x + 1;
  // Positions count from the start of the block's share.
  i64 passed = -share * blockIdx.x;
  for_each_32_sequences<1>(p, [&](const Sequence& own) {
    const i64 end = passed + scan_lanes(own.work(), add);
    const i64 begin = end - own.work();
    passed = in_last_lane(end);
    u32 lanes = __ballot_sync(all_lanes, max<i64>(begin, 0) < min(end, share));
    for (; lanes != 0; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      const i64 from = -__shfl_sync(all_lanes, begin, lane);
      own.in_lane(lane).for_each_job(from, from + share, visit);
    }
    return passed < share;
  });
}

}  // namespace opkiln::indexer

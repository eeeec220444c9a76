// The work of the wide kernel's blocks: stream-k segments, or whole tiles.
#pragma once

#include "ops/attention/cuda/stream_k.cuh"
#include "ops/attention/cuda/tile_scheduler.cuh"

namespace opkiln::attention {

/// Lives in shared memory, where one warp fills it in ahead of the others.
template <Config config, WidePlan plan>
class WideSchedule {
 public:
  static constexpr Tiling tiling = wide_tiling(config);
  /// The scheduler runs this many segments ahead of the score warpgroup. A segment takes at least
  /// two stages, so the loader never overtakes the scheduler.
  static constexpr int lead = tile::ceil_div(tiling.stages, 2);

  struct Work {
    TILE_DEVICE bool is_split() const { return plan.splits_keys && segment.steps.is_split(); }
    template <class T>
    TILE_DEVICE KvLocator<T, config> source(const Batch& batch) const {
      return {batch, segment.sequence, segment.kv_head, segment.keys};
    }

    Segment<config, tiling> segment;
    Range<int> unmasked;  ///< Keys that every row sees as they are.
    int first_key;
    int blocks;  ///< Blocks of keys. 0 marks the end of the work.
  };

  TILE_DEVICE const Work& operator[](u32 index) const { return works_[index % slots]; }

  /// By one warp: publishes the first `lead` segments.
  TILE_DEVICE void start(const SplitParameters& p) {
    ScanState scan_state;
    if constexpr (plan.splits_keys) {
      const u32 share = share_of(p, SequenceWork<config, tiling>::scan(p, scan_state).total());
      positions_[tile::fresh_lane_index()] = (blockIdx.x >> p.team_shift) * share;
      if (tile::fresh_lane_index() == 0) share_ = share;
      __syncwarp();
    }
    scan_states_[tile::fresh_lane_index()] = scan_state;
#pragma unroll 1
    for (u32 index = 0; index < lead; ++index) publish(p, index);
  }

  /// By one warp: finds the block's next segment.
  TILE_DEVICE void publish(const SplitParameters& p, u32 index) {
    ScanState& kept = scan_states_[tile::fresh_lane_index()];
    Work work{};
    if constexpr (plan.splits_keys) {
      ScanState scan_state = kept;
      scan_state.first = tile::uniform(scan_state.first);
      find_share(p, scan_state, work);
      kept = scan_state;
    } else {
      find_whole_tile(p, index, kept, work);
    }
    if (tile::fresh_lane_index() == 0) works_[index % slots] = work;
    __syncwarp();
  }

 private:
  static constexpr int slots = 8;  ///< Room for the lead, and for P V to lag as far behind.

  /// A worker's share of `total` steps. Partial results are large here, so the share is rounded up
  /// a little if that splits fewer tiles, assuming sequences of equal length.
  static TILE_DEVICE u32 share_of(const SplitParameters& p, u32 total) {
    const u32 even = tile::max(p.workers.quotient(total + p.workers.value - 1), 1U);
    const u32 per_sequence =
        tile::max(total / tile::max(static_cast<u32>(p.batch.sequences), 1U), 1U);
    const u32 aligned = even > per_sequence ? tile::ceil_div(even, per_sequence) * per_sequence
                                            : tile::ceil_div(per_sequence, per_sequence / even);
    return aligned - even <= tile::min(even / 16, 4U) ? aligned : even;
  }

  TILE_DEVICE void find_share(const SplitParameters& p, ScanState& scan_state, Work& work) {
    auto& segment = work.segment;
    u32 at = tile::uniform(positions_[tile::fresh_lane_index()]);
    const u32 share = tile::uniform(share_);
    const u32 worker = blockIdx.x >> p.team_shift;
    const u32 member = blockIdx.x - (worker << p.team_shift);
    auto scan = SequenceWork<config, tiling>::scan(p, scan_state);
    bool is_found = false;
    u32 offset;
    while (__all_sync(tile::all_lanes, !is_found && at < (worker + 1) * share) &&
           scan.seek(at, segment.sequence, offset)) {
      is_found = SequenceWork<config, tiling>(p, segment.sequence)
                     .take(p, at, offset, share, worker, member, segment);
    }
    positions_[tile::fresh_lane_index()] = at;
    work.first_key = segment.first_key();
    work.blocks = is_found ? segment.steps.own_end() - segment.steps.own_begin() : 0;
    work.unmasked =
        unmasked(p.batch, segment.sequence,
                 seen_keys<config>(p.batch, segment.sequence, 0, segment.sequence.q_len - 1));
  }

  /// The blocks of a cluster take the halves of one tile, and so the same keys.
  static TILE_DEVICE void find_whole_tile(const SplitParameters& p, u32 round, ScanState& scan,
                                          Work& work) {
    constexpr int rows = plan.cluster_size * tiling.rows;
    const auto tiles_of = [](const Sequence<int>& each) {
      return tile::ceil_div<u32>(each.q_len * config.group, rows);
    };
    const auto describe = [&](const Sequence<int>& sequence, u32 kv_head, u32 tile_index) {
      auto& segment = work.segment;
      segment.sequence = sequence;
      segment.kv_head = kv_head;
      const u32 first_row = tile_index * rows;
      const int last_token =
          tile::min<int>((first_row + rows - 1) / config.group, sequence.q_len - 1);
      const SeenKeys seen =
          seen_keys<config>(p.batch, sequence, first_row / config.group, last_token);
      const Range<int> blocks = blocks_of<tiling.keys>(seen.by_any);
      segment.first_row = first_row + blockIdx.x % plan.cluster_size * tiling.rows;
      segment.keys = seen.by_any;
      work.first_key = blocks.begin * tiling.keys;
      work.blocks = blocks.size();
      work.unmasked = unmasked(p.batch, sequence, seen);
    };
    find_tile<config, config.group>(p.batch, p.max_queries, round, blockIdx.x / plan.cluster_size,
                                    gridDim.x / plan.cluster_size, scan, tiles_of, describe);
  }

  static TILE_DEVICE Range<int> unmasked(const Batch& batch, const Sequence<int>& sequence,
                                         const SeenKeys& seen) {
    return seen.by_all.within({0, first_masked_key<config>(batch, sequence)});
  }

  Work works_[slots];
  ScanState scan_states_[tile::warp_size];
  /// The step at which stream-k's next segment starts. With one copy, ptxas would keep the caller's
  /// pipeline state out of uniform registers.
  u32 positions_[tile::warp_size];
  u32 share_;  ///< The steps of a worker.
};

}  // namespace opkiln::attention

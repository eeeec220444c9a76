// Stream-k scheduling, for the decode kernels.
//
// The query heads of a KV head, over all of a sequence's queries, are the rows of one product. A
// step multiplies a tile of those rows by one block of keys. The steps of all sequences lie end to
// end and each worker takes an equal share, however the lengths differ. A worker is a team of warps
// or blocks, whose members take neighbouring tiles. Where workers split a tile's keys, each leaves
// a partial result for combine.cuh.
#pragma once

#include "ops/attention/cuda/masks.cuh"
#include "ops/attention/cuda/work_scan.cuh"

namespace opkiln::attention {

/// A tile's steps [begin, end), and the part of them that lies in one worker's share.
struct StepRange {
  TILE_DEVICE u32 own_begin() const { return tile::max(worker * share, begin); }
  TILE_DEVICE u32 own_end() const { return tile::min((worker + 1) * share, end); }
  TILE_DEVICE bool is_split() const { return own_begin() > begin || own_end() < end; }
  /// Which of a member's two partial results a split tile goes to.
  TILE_DEVICE int partial() const { return own_begin() == begin; }

  u32 begin;
  u32 end;
  u32 share;
  u32 worker;
};

/// A segment: one tile of rows, and the range of its keys that one worker takes.
template <Config config, Tiling tiling>
struct Segment {
  TILE_DEVICE int first_key() const {
    return (first_step + steps.own_begin() - steps.begin) * tiling.keys;
  }
  TILE_DEVICE int end_key() const {
    return (first_step + steps.own_end() - steps.begin) * tiling.keys;
  }
  TILE_DEVICE RowMap<config.group> rows(int from = 0) const {
    return {0, sequence.q_len, kv_head * config.group, first_row + from};
  }
  TILE_DEVICE int live_rows() const {
    return tile::min(sequence.q_len * config.group - first_row, tiling.rows);
  }

  /// Describes this segment to the combine kernel. `stores` is true in one of the calling threads.
  TILE_DEVICE void describe_partial(Partial& partial, bool stores) const {
    const u32 first_worker = steps.begin / steps.share;
    const u32 workers = (steps.end - 1) / steps.share - first_worker + 1;
    const u32 vectors = live_rows() * config.dv / 4;
    if (!stores) return;
    partial = {.workers = workers,
               .rank = steps.worker - first_worker,
               .vectors = vectors,
               .run = 2 * tile::ceil_div(vectors, 2 * workers * combine_warps_per_partial(config)),
               .sequence = sequence.index,
               .q_begin = sequence.q_begin,
               .first_head = kv_head * config.group,
               .first_row = first_row};
  }

  Sequence<int> sequence;
  int kv_head;
  int first_row;
  StepRange steps;
  u32 first_step;   ///< The tile's first block of keys. Above 0 only with a window or spans.
  Range<int> keys;  ///< Those that any query sees.
};

/// A sequence's steps. In each pass over its keys, a worker's members take one tile of rows each.
template <Config config, Tiling tiling>
class SequenceWork {
 public:
  TILE_DEVICE SequenceWork(const SplitParameters& p, const Sequence<int>& sequence) {
    if constexpr (config.masking.has_spans) {
      // Each lane may have a sequence of its own.
      const int queries = sequence.q_len > p.max_queries ? 0 : sequence.q_len;
#pragma unroll 2
      for (int query = 0; query < queries; ++query) {
        keys_ = keys_.hull(p.batch.keys_of(sequence, query, config.masking));
      }
    } else {
      keys_ = p.batch.visible_keys(sequence, 0, sequence.q_len - 1, config.masking);
    }
    first_step_ = static_cast<u32>(keys_.begin) / tiling.keys;
    steps_ = tile::max<int>(tile::ceil_div<u32>(keys_.end, tiling.keys) - first_step_, 1);
    row_tiles_ = tile::ceil_div<u32>(sequence.q_len * config.group, tiling.rows);
    passes_ =
        (static_cast<u32>(p.batch.kv_heads) * row_tiles_ + (1 << p.team_shift) - 1) >> p.team_shift;
  }

  /// A scan over the steps of all sequences.
  static TILE_DEVICE auto scan(const SplitParameters& p, ScanState& scan_state) {
    constexpr bool is_even = config.indexing.is_uniform() && !config.masking.has_spans;
    return WorkScan(p.batch, config.indexing, is_even, scan_state,
                    [&p](const Sequence<int>& sequence) -> u32 {
                      const SequenceWork work(p, sequence);
                      return sequence.q_len > p.max_queries ? 0 : work.passes_ * work.cost();
                    });
  }

  /// Moves `at`, which is `offset` steps into the sequence, to the end of its pass. Returns whether
  /// the pass has rows for this member and steps for this worker, and if so fills in `segment`.
  TILE_DEVICE bool take(const SplitParameters& p, u32& at, u32 offset, u32 share, u32 worker,
                        u32 member, Segment<config, tiling>& segment) const {
    const u32 pass = offset / cost();
    const u32 steps_begin = at - (offset - pass * cost()) + start_cost(config);
    const u32 begin = tile::max(at, steps_begin);
    at = steps_begin + steps_;
    const u32 item = (pass << p.team_shift) + member;
    if (begin >= (worker + 1) * share || item >= static_cast<u32>(p.batch.kv_heads) * row_tiles_) {
      return false;
    }
    segment.kv_head = row_tiles_ == 1 ? item : item / row_tiles_;
    segment.first_row = (item - segment.kv_head * row_tiles_) * tiling.rows;
    segment.steps = {steps_begin, at, share, worker};
    segment.first_step = first_step_;
    segment.keys = keys_;
    return true;
  }

 private:
  TILE_DEVICE u32 cost() const { return start_cost(config) + steps_; }

  Range<int> keys_{};
  u32 first_step_;
  u32 steps_;
  u32 row_tiles_;
  u32 passes_;
};

/// Whether a schedule that is made before the PDL wait holds after it. If not, it is only a hint.
template <Config config>
TILE_DEVICE bool has_constant_schedule(const SplitParameters& p) {
  return !config.masking.has_spans && (config.indexing.is_uniform() || p.constant_indices);
}

template <Config config>
TILE_DEVICE float* partial_row(const SplitParameters& p, int partial, int row) {
  return p.sums + (partial * p.partial_rows + row) * partial_row_floats(config);
}

}  // namespace opkiln::attention

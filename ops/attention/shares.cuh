// How the kernels for few queries share out keys.
//
// All the query heads of a KV head, over all a sequence's queries, are the rows of one product. The
// steps of all sequences lie end to end, and each worker takes an equal run of them, however the
// lengths differ. A worker is a team, of warps or of blocks, whose members take neighbouring tiles
// of rows. Rows whose keys several workers shared are finished by combine.cuh.
#pragma once

#include "ops/attention/softmax.cuh"
#include "ops/attention/walk.cuh"

namespace opkiln::attention {

/// The steps of one turn, and a worker's share of them.
struct Steps {
  TILE_DEVICE u32 own_begin() const { return tile::max(worker * share, begin); }
  TILE_DEVICE u32 own_end() const { return tile::min((worker + 1) * share, end); }
  TILE_DEVICE bool are_shared() const { return own_begin() > begin || own_end() < end; }
  /// Which of a member's two parts they leave, if they are shared.
  TILE_DEVICE int part() const { return own_begin() == begin; }

  u32 begin;
  u32 end;
  u32 share;
  u32 worker;
};

/// One tile of rows over one run of keys.
template <Shape shape, Design design>
struct Stint {
  TILE_DEVICE int first_key() const {
    return (first_step + steps.own_begin() - steps.begin) * design.keys;
  }
  TILE_DEVICE int end_key() const {
    return (first_step + steps.own_end() - steps.begin) * design.keys;
  }
  TILE_DEVICE RowMap<shape.group> rows(int from = 0) const {
    return {0, sequence.q_len, kv_head * shape.group, first_row + from};
  }
  TILE_DEVICE int live_rows() const {
    return tile::min(sequence.q_len * shape.group - first_row, design.rows);
  }

  /// Of the threads that call it, one `stores`.
  TILE_DEVICE void declare_part(Part& part, bool stores) const {
    const u32 first_worker = steps.begin / steps.share;
    const u32 workers = (steps.end - 1) / steps.share - first_worker + 1;
    const u32 quads = live_rows() * shape.dv / 4;
    if (!stores) return;
    part = {.workers = workers,
            .rank = steps.worker - first_worker,
            .quads = quads,
            .run = 2 * tile::ceil_div(quads, 2 * workers * combine_warps_per_part(shape)),
            .sequence = sequence.index,
            .q_begin = sequence.q_begin,
            .first_head = kv_head * shape.group,
            .first_row = first_row};
  }

  Sequence<int> sequence;
  int kv_head;
  int first_row;
  Steps steps;
  u32 first_step;
};

/// A sequence's work. In each turn over its keys, a team's members take one tile of rows each.
template <Shape shape, Design design>
class Turns {
 public:
  TILE_DEVICE Turns(const SplitParameters& p, const Sequence<int>& sequence) {
    const Keys<int> keys = p.view.seen_by(sequence, 0, sequence.q_len - 1);
    first_step_ = static_cast<u32>(keys.begin) / design.keys;
    steps_ = tile::max<int>(tile::ceil_div<u32>(keys.end, design.keys) - first_step_, 1);
    row_tiles_ = tile::ceil_div<u32>(sequence.q_len * shape.group, design.rows);
    count_ =
        (static_cast<u32>(p.view.kv_heads) * row_tiles_ + (1 << p.team_shift) - 1) >> p.team_shift;
  }

  /// Over the steps of all sequences.
  static TILE_DEVICE auto walk(const SplitParameters& p, Window<int, u32>& window) {
    return Walk(p.view, shape.form, window, [&p](const Sequence<int>& sequence) -> u32 {
      const Turns turns(p, sequence);
      return sequence.q_len > p.most_queries ? 0 : turns.count_ * turns.cost();
    });
  }

  /// Moves `at`, which is `offset` into the sequence, past its turn. Completes `stint` if the turn
  /// has rows for this member and steps for this worker.
  TILE_DEVICE bool take(const SplitParameters& p, u32& at, u32 offset, u32 share, u32 worker,
                        u32 member, Stint<shape, design>& stint) const {
    const u32 turn = offset / cost();
    const u32 steps_begin = at - (offset - turn * cost()) + start_cost(shape);
    const u32 begin = tile::max(at, steps_begin);
    at = steps_begin + steps_;
    const u32 item = (turn << p.team_shift) + member;
    if (begin >= (worker + 1) * share || item >= static_cast<u32>(p.view.kv_heads) * row_tiles_) {
      return false;
    }
    stint.kv_head = row_tiles_ == 1 ? item : item / row_tiles_;
    stint.first_row = (item - stint.kv_head * row_tiles_) * design.rows;
    stint.steps = {steps_begin, at, share, worker};
    stint.first_step = first_step_;
    return true;
  }

 private:
  TILE_DEVICE u32 cost() const { return start_cost(shape) + steps_; }

  u32 first_step_;
  u32 steps_;
  u32 row_tiles_;
  u32 count_;
};

template <Shape shape>
TILE_DEVICE float* part_row(const SplitParameters& p, int part, int row) {
  return p.sums + (part * p.part_rows + row) * part_row_floats(shape);
}

/// Leaves `width` columns of this lane's row h in a part.
template <int width, ColumnOrder order = ColumnOrder::pairs, int count>
TILE_DEVICE void leave_row(float* to, const float (&sums)[count], int h) {
  constexpr int run = order == ColumnOrder::pairs ? 2 : 4;
  to += tile::lane_index() % 4 * run;
  asm("" : "+l"(to));  // Or each store works out an address of its own.
#pragma unroll
  for (int column = 0; column < width; column += 4 * run) {
    tile::store_vector(to + column, tile::Vector<float, run>::generate(
                                        [&](int i) { return sum_at<order>(sums, h, column, i); }));
  }
}

/// Adds what leave_row() left, times `factor`.
template <int width, ColumnOrder order, int count>
TILE_DEVICE void add_row(float (&sums)[count], int h, const float* from, float factor) {
  constexpr int run = order == ColumnOrder::pairs ? 2 : 4;
  from += tile::fresh_lane_index() % 4 * run;
  asm("" : "+l"(from));
#pragma unroll
  for (int column = 0; column < width; column += 4 * run) {
    const auto left = tile::load_vector<run>(from + column);
#pragma unroll
    for (int i = 0; i < run; ++i) {
      float& sum = sum_at<order>(sums, h, column, i);
      sum = fmaf(left[i], factor, sum);
    }
  }
}

}  // namespace opkiln::attention

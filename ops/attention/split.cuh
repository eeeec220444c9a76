// The kernel for few queries, where the time goes into reading the keys and values once.
//
// All the query heads of a KV head, over all a sequence's queries, are the rows of one product. The
// steps of all sequences lie end to end, and each worker takes an equal run of them, however the
// lengths differ. A worker is a team of warps with neighbouring KV heads, so that together they
// read long runs of memory. Each warp has a ring of its own and never waits for another. Rows
// whose keys several workers shared are finished by combine.cuh.
#pragma once

#include "ops/attention/walk.cuh"
#include "ops/attention/warp_attention.cuh"

namespace opkiln::attention {

template <class T, Shape shape, int slabs>
class SplitWarp {
 public:
  TILE_DEVICE explicit SplitWarp(const SplitParameters& p)
      : p_(p), view_(p.view), warp_(blockIdx.x * split_warps + tile::warp_index()) {}

  TILE_DEVICE void run() {
    const auto weigh = [&](const Sequence<int>& sequence) -> u32 {
      const Plan plan(p_, sequence);
      return sequence.q_len > p_.most_queries ? 0 : plan.turns * plan.cost();
    };
    Window<int, u32> window;
    Walk walk(view_, shape.form, window, weigh);
    const u32 worker = warp_ >> p_.team_shift;
    const u32 member = warp_ - (worker << p_.team_shift);

    if (!p_.constant_indices) wait();

    const u32 share = p_.workers.quotient(walk.total() + p_.workers.value - 1);
    const u32 end = (worker + 1) * share;

    Sequence<int> sequence;
    u32 offset;
    for (u32 at = worker * share; at < end && walk.seek(at, sequence, offset);) {
      // In each turn over a sequence's keys, the team's warps take one tile of rows each.
      const Plan plan(p_, sequence);
      const u32 turn = offset / plan.cost();
      const u32 steps_begin = at - (offset - turn * plan.cost()) + start_cost;
      const u32 steps_end = steps_begin + plan.steps;
      const u32 begin = tile::max(at, steps_begin);
      at = steps_end;
      const u32 item = (turn << p_.team_shift) + member;
      if (begin >= end || item >= static_cast<u32>(view_.kv_heads) * plan.row_tiles) continue;

      const u32 kv_head = plan.row_tiles == 1 ? item : item / plan.row_tiles;
      const int first_row = (item - kv_head * plan.row_tiles) * tile_rows;
      attend(sequence, {0, sequence.q_len, static_cast<int>(kv_head) * shape.group, first_row},
             kv_head, {steps_begin, steps_end, share, worker}, plan.first_step);
    }
    if (!has_waited_) wait();
    // The parts that this warp did not leave.
    const int lane = tile::lane_index();
    if (lane < 2 && (left_ >> lane & 1) == 0) p_.parts[2 * warp_ + lane] = {};
  }

 private:
  static constexpr int tile_rows = 16 * slabs;
  static constexpr Design design = split_design(shape, slabs);
  static constexpr int step_keys = design.keys;
  static constexpr int early_steps = 4;  ///< Over the whole GPU, a third of L2.
  static constexpr int stages = design.stages;
  using Attention = WarpAttention<T, shape, shape.group, slabs, step_keys>;

  struct Stage {
    tile::WideTile<T, step_keys, shape.d> k;
    tile::WideTile<T, step_keys, shape.dv> v;
  };
  struct Own {
    tile::WideTile<T, tile_rows, shape.d> q;
    Stage ring[stages];
  };
  static_assert(sizeof(Own) * split_warps == split_bytes(shape, slabs));

  /// The steps of one turn, and a worker's share of them.
  struct Steps {
    TILE_DEVICE u32 own_begin() const { return tile::max(worker * share, begin); }
    TILE_DEVICE u32 own_end() const { return tile::min((worker + 1) * share, end); }

    u32 begin;
    u32 end;
    u32 share;
    u32 worker;
  };

  struct Plan {
    TILE_DEVICE Plan(const SplitParameters& p, const Sequence<int>& sequence) {
      const Keys<int> keys = p.view.seen_by(sequence, 0, sequence.q_len - 1);
      first_step = static_cast<u32>(keys.begin) / step_keys;
      steps = tile::max<int>(tile::ceil_div<u32>(keys.end, step_keys) - first_step, 1);
      row_tiles = tile::ceil_div<u32>(sequence.q_len * shape.group, tile_rows);
      turns =
          (static_cast<u32>(p.view.kv_heads) * row_tiles + (1 << p.team_shift) - 1) >> p.team_shift;
    }
    TILE_DEVICE u32 cost() const { return start_cost + steps; }

    u32 first_step;
    u32 steps;
    u32 row_tiles;
    u32 turns;
  };

  TILE_DEVICE Own& own() const {
    return tile::shared_memory<Own[split_warps]>()[warp_ % split_warps];
  }

  TILE_DEVICE void attend(const Sequence<int>& sequence, const RowMap<shape.group>& rows,
                          int kv_head, const Steps& steps, u32 first_step) {
    const int first_key = (first_step + steps.own_begin() - steps.begin) * step_keys;
    const int end_key = (first_step + steps.own_end() - steps.begin) * step_keys;
    const KeySource<T, shape> source(view_, sequence, kv_head);
    int entry = source.entry_of(first_key + tile::lane_index() % step_keys);
    if (!has_waited_) {
      prefetch(source, first_key, tile::min(first_key + early_steps * step_keys, end_key));
      wait();
    }
    Attention::copy_queries(own().q, 0, view_, sequence, rows);
#pragma unroll 1
    for (int i = 0; i < stages; ++i) load(source, i, first_key + i * step_keys, end_key, entry);

    // While the first keys are on their way.
    const Scaling<shape.capped> scaling(view_);
    if (scaling.negates_q) Attention::negate_queries(own().q, 0);
    const int live_rows = tile::min(sequence.q_len * shape.group - rows.first_row, tile_rows);
    const bool is_shared = steps.own_begin() > steps.begin || steps.own_end() < steps.end;
    const int which = steps.own_begin() == steps.begin;
    if (is_shared) {
      const u32 first_worker = steps.begin / steps.share;
      const u32 workers = (steps.end - 1) / steps.share - first_worker + 1;
      const u32 quads = live_rows * shape.dv / 4;
      if (tile::lane_index() == 0) {
        p_.parts[2 * warp_ + which] = {
            .workers = workers,
            .rank = steps.worker - first_worker,
            .quads = quads,
            .run = 2 * tile::ceil_div(quads, 2 * workers * combine_warps_per_part),
            .sequence = sequence.index,
            .q_begin = sequence.q_begin,
            .first_head = rows.first_head,
            .first_row = rows.first_row};
      }
      left_ |= 1 << which;
    }

    Attention attention(view_, sequence, rows, tile::ceil_div(live_rows, 16));
    int stage = 0;
#pragma unroll 1
    for (int key = first_key; key < end_key; key += step_keys) {
      tile::wait_for_copies<stages - 1>();

      __syncwarp();
      attention.weigh(own().q, 0, own().ring[stage].k, scaling, key);
      attention.add_values(own().ring[stage].v);
      __syncwarp();
      load(source, stage, key + stages * step_keys, end_key, entry);
      stage = stage + 1 == stages ? 0 : stage + 1;
    }
    if (is_shared) {
      leave(attention, 2 * warp_ + which, live_rows);
    } else {
      attention.store(view_, sequence, rows, scaling.v_scale);
    }
  }

  TILE_DEVICE void wait() {
    tile::wait_for_predecessor();
    has_waited_ = true;
  }

  /// The cache may still be changing, so it can come only as far as L2.
  TILE_DEVICE void prefetch(const KeySource<T, shape>& source, int first_key, int end_key) const {
#pragma unroll 1
    for (int key = first_key + tile::lane_index(); key < end_key; key += tile::warp_size) {
      if (!source.are_live(key)) continue;
      const int entry = source.entry_of(key);
      const auto prefetch_row = [&](const Heads& cache, int width) {
        const T* row = source.locate(cache, key, entry);
#pragma unroll
        for (int column = 0; column < width; column += tile::tile_depth)
          tile::prefetch_to_l2(row + column);
      };
      prefetch_row(view_.k, shape.d);
      prefetch_row(view_.v, shape.dv);
    }
    __syncwarp();
  }

  /// Starts loading the step at `key`, if it is before the end. `entry` is the page table's for
  /// this lane's key of the step, and moves on to the next one.
  TILE_DEVICE void load(const KeySource<T, shape>& source, int stage, int key, int end_key,
                        int& entry) const {
    if (key < end_key) {
      Stage& to = own().ring[stage];
      const int own_key = key + tile::lane_index() % step_keys;
      const T* k = source.locate(view_.k, own_key, entry);
      const T* v = source.locate(view_.v, own_key, entry);
      entry = source.entry_of(own_key + step_keys);
#pragma unroll
      for (int row = 0; row < step_keys; row += copied_rows) {
        copy_rows<true>(to.k, row, k, row);
        copy_rows<true>(to.v, row, v, row);
      }
    }
    tile::commit_copies();
  }

  TILE_DEVICE void leave(const Attention& attention, int slot, int live_rows) const {
    const int lane = tile::lane_index();
#pragma unroll
    for (int half = 0; half < 2 * slabs; ++half) {
      if (8 * half >= live_rows) break;
      const Mass mass = attention.softmax[half / 2].mass(half % 2);
      const int row = 8 * half + lane / 4;
      if (row >= live_rows) continue;
      float* sums = p_.sums + (slot * p_.part_rows + row) * part_row_floats(shape);
      if (lane % 4 == 0) *reinterpret_cast<Mass*>(sums + shape.dv) = mass;
#pragma unroll
      for (int j = 0; j < shape.dv / 8; ++j) {
        const float* pair = attention.sums[half / 2] + 4 * j + half % 2 * 2;
        tile::store_vector(sums + 8 * j + lane % 4 * 2,
                           tile::Vector<float, 2>::generate([&](int e) { return pair[e]; }));
      }
    }
  }

  const SplitParameters& p_;
  const View& view_;
  int warp_;
  bool has_waited_ = false;

  u32 left_ = 0;  ///< A bit for each of the warp's two parts.
};

template <class T, Shape shape, int slabs>
TILE_DEVICE void attend_split(const SplitParameters& p) {
  tile::release_successor();
  SplitWarp<T, shape, slabs>(p).run();
}

}  // namespace opkiln::attention

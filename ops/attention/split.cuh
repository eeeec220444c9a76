// The kernel for few queries, where the time goes into reading the keys and values once.
//
// A worker of shares.cuh is a team of warps with neighbouring KV heads, so that together they read
// long runs of memory. Each warp has a ring of its own and never waits for another.
#pragma once

#include "ops/attention/shares.cuh"
#include "ops/attention/warp_attention.cuh"
#include "tile/stages.cuh"

namespace opkiln::attention {

template <class T, Shape shape, int slabs>
class SplitWarp {
 public:
  TILE_DEVICE explicit SplitWarp(const SplitParameters& p)
      : p_(p), view_(p.view), warp_(blockIdx.x * split_warps + tile::warp_index()) {}

  TILE_DEVICE void run() {
    Window<int, u32> window;
    auto walk = Turns<shape, design>::walk(p_, window);
    const u32 worker = warp_ >> p_.team_shift;
    const u32 member = warp_ - (worker << p_.team_shift);

    if (!p_.constant_indices) wait();

    const u32 share = p_.workers.quotient(walk.total() + p_.workers.value - 1);
    const u32 end = (worker + 1) * share;

    Stint<shape, design> stint;
    u32 offset;
    for (u32 at = worker * share; at < end && walk.seek(at, stint.sequence, offset);) {
      const Turns<shape, design> turns(p_, stint.sequence);
      if (turns.take(p_, at, offset, share, worker, member, stint)) attend(stint);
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
    typename Attention::KeyTile k;
    typename Attention::ValueTile v;
  };
  struct Own {
    tile::SharedTile<T, tile_rows, shape.d> q;
    Stage ring[stages];
  };
  static_assert(sizeof(Own) * split_warps == split_bytes(shape, slabs));

  TILE_DEVICE Own& own() const {
    return tile::shared_memory<Own[split_warps]>()[warp_ % split_warps];
  }

  TILE_DEVICE void attend(const Stint<shape, design>& stint) {
    const Sequence<int>& sequence = stint.sequence;
    const RowMap<shape.group> rows = stint.rows();
    const int first_key = stint.first_key();
    const int end_key = stint.end_key();
    const KeySource<T, shape> source(view_, sequence, stint.kv_head);
    int entry = source.entry_of(first_key + tile::lane_index() % step_keys);
    if (!has_waited_) {
      prefetch(source, first_key, tile::min(first_key + early_steps * step_keys, end_key));
      wait();
    }
    Attention::copy_queries(own().q, 0, view_, sequence, rows);
    if constexpr (shape.has_float8_cache) tile::commit_copies();
#pragma unroll 1
    for (int i = 0; i < stages; ++i) load(source, i, first_key + i * step_keys, end_key, entry);

    // While the first keys are on their way.
    const Scaling<shape.capped> scaling(view_);
    if (scaling.negates_q) Attention::negate_queries(own().q, 0);
    const int live_rows = stint.live_rows();
    const bool is_shared = stint.steps.are_shared();
    const int which = stint.steps.part();
    if (is_shared) {
      stint.declare_part(p_.parts[2 * warp_ + which], tile::lane_index() == 0);
      left_ |= 1 << which;
    }

    Attention attention(view_, sequence, rows, tile::ceil_div(live_rows, 16));
    attention.template match_queries<stages>(own().q, 0);
    tile::Cursor<stages> at;
    // A long sum starts again now and then. Its total waits in the second part, which only a
    // worker's last stint leaves.
#pragma unroll 1
    for (int key = first_key;;) {
      const int pause = tile::min(key + keys_per_sum<T>, end_key);
#pragma unroll 1
      for (; key < pause; key += step_keys) {
        tile::wait_for_copies<stages - 1>();
        __syncwarp();
        // Where holding the addresses of 32 rows of q would spill.
        constexpr bool is_tight =
            slabs > 1 && !shape.has_float8_cache && (shape.capped || !tile::is_hopper);
        const auto& q = is_tight ? at.anew(own().q) : own().q;
        attention.weigh(q, 0, own().ring[at.stage].k, scaling, key);
        attention.add_values(own().ring[at.stage].v);
        __syncwarp();
        load(source, at.stage, key + stages * step_keys, end_key, entry);
        at.advance();
      }
      if (key - first_key > keys_per_sum<T>) take_back(attention, 2 * warp_ + 1, live_rows);
      const bool goes_on = key < end_key;
      if (!goes_on && !is_shared) return attention.store(view_, sequence, rows);
      leave(attention, 2 * warp_ + (goes_on ? 1 : which), live_rows);
      if (!goes_on) return;
      attention.clear_sums();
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
        const auto* row = source.locate(cache, key, entry);
#pragma unroll
        for (int column = 0; column < width; column += tile::line_bytes / int{sizeof(*row)})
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
      const auto* k = source.locate(view_.k, own_key, entry);
      const auto* v = source.locate(view_.v, own_key, entry);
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
      float* sums = part_row<shape>(p_, slot, row);
      if (lane % 4 == 0) *reinterpret_cast<Mass*>(sums + shape.dv) = mass;
      leave_row<shape.dv, Attention::order>(sums, attention.sums[half / 2], half % 2);
    }
  }

  /// Adds the sums that `leave` left, when the peaks were perhaps lower.
  TILE_DEVICE void take_back(Attention& attention, int slot, int live_rows) const {
#pragma unroll
    for (int half = 0; half < 2 * slabs; ++half) {
      const int row = 8 * half + tile::fresh_lane_index() / 4;
      if (row >= live_rows) continue;
      const float* sums = part_row<shape>(p_, slot, row);
      Mass mass = *reinterpret_cast<const Mass*>(sums + shape.dv);
      add_row<shape.dv, Attention::order>(attention.sums[half / 2], half % 2, sums,
                                          raise(mass, attention.softmax[half / 2].peak(half % 2)));
    }
    __syncwarp();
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

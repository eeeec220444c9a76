// The Hopper kernel for DeepSeek's latent head, whose values are the first 512 of its keys' 576
// columns. One block stays on each SM, and takes its share of the keys for 64 rows at a time.
//
// One warpgroup holds the queries in registers, and scores and weighs each block of keys. Two more
// hold half of the sums' columns each, and add the values from the very stage that was scored.
// With the queries out of shared memory, three stages fit.
#pragma once

#include "ops/attention/latent_loads.cuh"
#include "tile/products.cuh"

namespace opkiln::attention {

template <class T, Shape shape>
class LatentScorer {
 public:
  using Shared = LatentShared<T, shape>;

  TILE_DEVICE LatentScorer(const SplitParameters& p, Shared& shared, int warp)
      : p_(p),
        view_(p.view),
        shared_(shared),
        scaling_(view_),
        has_own_values_(has_own_values(view_)),
        warp_(warp) {}

  TILE_DEVICE void run() {
    if (threadIdx.x == 0) p_.parts[2 * blockIdx.x] = p_.parts[2 * blockIdx.x + 1] = {};
    for (u32 index = 0;; ++index) {
      if (__all_sync(tile::all_lanes, shared_.work(index).blocks == 0)) return;
      if (warp_ == 0) schedule_stint(p_, shared_, index + Shared::lead);
      attend(shared_.work(index));
    }
  }

 private:
  static constexpr int keys = Shared::keys;
  /// Where the tensor cores set the pace, a block's values wait for the next block's scores to
  /// start, so that they are added during its softmax. That holds each stage for longer.
  static constexpr bool staggers = shape.group > Shared::rows;
  using Stage = typename Shared::Stage;
  using Work = typename Shared::Work;

  static TILE_DEVICE void sync() { tile::sync_threads<tile::warpgroup_size>(); }
  TILE_DEVICE int own_row(int h) const { return 16 * warp_ + tile::lane_index() / 4 + 8 * h; }

  TILE_DEVICE void attend(const Work& work) {
    const auto& stint = work.stint;
    if (stint.steps.are_shared()) {
      stint.declare_part(p_.parts[2 * blockIdx.x + stint.steps.part()], threadIdx.x == 0);
    }
    tile::Fragment q[shape.dv / tile::wgmma_depth];
    take_queries(q, stint.live_rows());
    Softmax softmax;
#pragma unroll 1
    for (int block = 0;; ++block) {
      shared_.wait_until_ready(at_);
      float scores[keys / 2] = {};
      start_scores(scores, q);
      if (staggers && block > 0) hand_over((at_.stage + latent_stages - 1) % latent_stages);
      const int key = work.first_key + block * keys;
      const bool is_plain =
          __all_sync(tile::all_lanes, key >= work.plain.begin && key + keys <= work.plain.end);
      tile::wgmma_wait<0>();
      tile::pin_registers(scores);
      if (has_own_values_) {
        pass_stage();
        shared_.wait_until_ready(at_);
      }

      scaling_.cap(scores);
      if (!is_plain) RowMask(view_, stint.sequence, stint.rows(16 * warp_)).apply(scores, key);
      tile::Fragment weights[keys / tile::wgmma_depth];
      softmax.weigh_once<T>(weights, scores, scaling_.factor, [&](const float(&corrections)[2]) {
        if (const int h = tile::lane_index() % 4; h < 2) {
          shared_.corrections[at_.stage][own_row(h)] = h == 0 ? corrections[0] : corrections[1];
        }
      });

      sync();  // Every warp has read the keys.
      Stage& stage = shared_.stages[at_.stage];
#pragma unroll
      for (int step = 0; step < keys / tile::wgmma_depth; ++step) {
        tile::store_fragment(address_of(stage.tail, step), weights[step]);
      }
      if (!is_plain) clear_dead_values(stage, {view_, stint.sequence, stint.kv_head}, key);
      tile::publish_to_copy_engine();
      if (__all_sync(tile::all_lanes, block + 1 == work.blocks)) break;
      if (!staggers) hand_over(at_.stage);
      at_.advance();
    }
    finish(work, softmax);
    pass_stage();
  }

  TILE_DEVICE void pass_stage() {
    hand_over(at_.stage);
    at_.advance();
  }

  /// wgmma cannot reach the first 24 registers, and the rest are a fragment short. So one step
  /// goes through mma.sync.
  template <int steps>
  TILE_DEVICE void start_scores(float (&scores)[keys / 2], const tile::Fragment (&q)[steps]) const {
    const tile::Cursor<latent_stages> at{tile::uniform(at_.stage)};
    const Stage& stage = shared_.stages[at.stage];
#pragma unroll
    for (int key = 0; key < keys; key += 16) {
      tile::mma<T>(scores + key / 2, q[0], stage.values.fragment(tile::Side::right, key, 0));
    }
    tile::pin_registers(scores);
    tile::wgmma_begin();
    tile::multiply_by_warpgroup(scores, at.anew(shared_.q_tail), 0, stage.tail, true);
#pragma unroll
    for (int step = 1; step < steps; ++step) {
      tile::wgmma<T, true>(scores, q[step], stage.values.descriptor(0, step * tile::wgmma_depth),
                           true);
    }
    tile::wgmma_commit();
  }

  TILE_DEVICE void hand_over(u32 stage) const { shared_.weighed[stage].arrive(); }

  /// Out of their stage. The last columns stay in shared memory, as the registers are full.
  template <int steps>
  TILE_DEVICE void take_queries(tile::Fragment (&q)[steps], int live_rows) {
    const u32 signs = scaling_.negates_q ? 0x80008000U : 0;
    const u32 kept[2] = {own_row(0) < live_rows ? ~0U : 0, own_row(1) < live_rows ? ~0U : 0};
    const auto read = [&](const auto& from, int step) {
      tile::Fragment fragment = tile::load_fragment<false>(address_of(from, step));
#pragma unroll
      for (int i = 0; i < 4; ++i) fragment.blocks[i] = (fragment.blocks[i] ^ signs) & kept[i % 2];
      return fragment;
    };
    shared_.wait_until_ready(at_);
    const Stage& stage = shared_.stages[at_.stage];
#pragma unroll 1
    for (int step = 0; step < shape.d / tile::wgmma_depth - steps; ++step) {
      tile::store_fragment(address_of(shared_.q_tail, step), read(stage.tail, step));
    }
#pragma unroll
    for (int step = 0; step < steps; ++step) q[step] = read(stage.values, step);
    tile::publish_to_copy_engine();
    pass_stage();
    sync();
  }

  /// What this lane gives for the fragment of the warp's rows at a step of 16 columns.
  template <class Tile>
  TILE_DEVICE u32 address_of(const Tile& rows, int step) const {
    const u32 first = at_.anew(rows).panels[0].fragment_address(tile::Side::left, 16 * warp_, 0);
    return (first ^ (step % 4 * 32)) + step / 4 * Tile::panel_bytes;
  }

  TILE_DEVICE void clear_dead_values(Stage& stage, const KeySource<T, shape>& source,
                                     int first_key) const {
#pragma unroll 1
    for (int row = warp_; row < keys; row += scoring_warps) {
      if (__all_sync(tile::all_lanes, source.are_live(first_key + row))) continue;
#pragma unroll
      for (int column = 0; column < shape.dv; column += 8 * tile::warp_size) {
        *reinterpret_cast<uint4*>(&stage.values.at(row, column + 8 * tile::lane_index())) = {};
      }
    }
  }

  TILE_DEVICE void finish(const Work& work, const Softmax& softmax) const {
    const auto& stint = work.stint;
    const RowMap rows = stint.rows(16 * warp_);
    const Mass masses[2] = {softmax.mass(0), softmax.mass(1)};
    const int h = tile::lane_index() % 4;
    if (h >= 2 || !rows.is_live(h)) return;
    const Mass mass = h == 0 ? masses[0] : masses[1];
    if (stint.steps.are_shared()) {
      float* row = part_row<shape>(p_, 2 * blockIdx.x + stint.steps.part(), own_row(h));
      *reinterpret_cast<Mass*>(row + shape.dv) = mass;
    } else {
      shared_.factors[at_.stage][own_row(h)] =
          read(view_.v_scale) * rows.result(stint.sequence, h).finish(view_, mass, true);
    }
  }

  const SplitParameters& p_;
  const View& view_;
  Shared& shared_;
  const Scaling<shape.capped> scaling_;
  const bool has_own_values_;
  const int warp_;
  tile::Cursor<latent_stages> at_;
};

template <class T, Shape shape, int sharers>
class LatentAdder {
 public:
  using Shared = LatentShared<T, shape>;

  TILE_DEVICE LatentAdder(const LatentParameters& p, Shared& shared, int warp)
      : p_(p.split), shared_(shared), loader_(p, shared, warp), warp_(warp) {}

  TILE_DEVICE void run() {
#pragma unroll 1
    for (int stage = 0; stage < latent_stages; ++stage) {
      loader_.look_up();
      loader_.load(stage);
    }
    tile::Cursor<latent_stages> ahead;
#pragma unroll 1
    for (int i = 1; i < latent_stages; ++i, ahead.advance()) loader_.widen(ahead);
    for (u32 index = 0;; ++index) {
      const int count = tile::uniform(shared_.work(index).blocks) << loader_.has_own_values;
      if (count == 0) return;
      add_stint(index, count, ahead);
    }
  }

 private:
  static constexpr int width = shape.dv / 2;
  static constexpr int own_barrier = 2;

  TILE_DEVICE int warpgroup() const { return warp_ / 4; }
  TILE_DEVICE int own_row(int h) const { return warp_ % 4 * 16 + tile::lane_index() / 4 + 8 * h; }

  /// The first stage holds the queries, and `count` more follow.
  TILE_DEVICE void add_stint(u32 index, int count, tile::Cursor<latent_stages>& ahead) {
    float sums[width / 2] = {};
    int i = 0;
    const auto add_stage = [&](const Total<width / 2>& total, auto then) {
      // Here it delays no product. The scorer's lead has already scheduled the stint that it reads.
      loader_.look_up();
      shared_.weighed[at_.stage].wait(at_.lap);
      if (i > 0 && (!loader_.has_own_values || i % 2 == 0)) add(sums, total);
      then();
      refill();
      loader_.widen(ahead);
      ahead.advance();
      at_.advance();
    };
    // A long stint has a loop of its own, since a total costs registers even where it stays empty.
    if (count >= keys_per_sum<T> / Shared::keys) {
      TotalMemory<width / 2> memory;
      Total total(memory);
#pragma unroll 1
      for (; i < count; ++i) {
        add_stage(total, [&] {
          if (restarts_sums<T, Shared::keys>(i * Shared::keys)) total.take(sums);
        });
      }
      total.give_back(sums);
    }
#pragma unroll 1
    for (; i <= count; ++i) {
      add_stage({}, [&] {
        if (i == count) store(shared_.work(index), sums);
      });
    }
  }

  TILE_DEVICE void add(float (&sums)[width / 2], const Total<width / 2>& total) const {
    const float corrections[2] = {shared_.corrections[at_.stage][own_row(0)],
                                  shared_.corrections[at_.stage][own_row(1)]};
    if (__any_sync(tile::all_lanes, corrections[0] != 1 || corrections[1] != 1)) {
      total.rescale(sums, corrections);
    }
    const auto& stage = shared_.stages[at_.stage];
    const auto* halves = reinterpret_cast<const tile::SharedTile<T, Shared::keys, width>*>(&stage);
    tile::pin_registers(sums);
    tile::wgmma_begin();
    tile::multiply_by_warpgroup(sums, stage.tail, 0, transposed(halves[warpgroup()]), true);
    tile::wgmma_commit();
    tile::wgmma_wait<0>();
    tile::pin_registers(sums);
  }

  /// It waits even with nothing left to load, so that no block leaves before its sharer's signal.
  TILE_DEVICE void refill() {
    tile::wait_at<adding_warps * tile::warp_size>(own_barrier);
    if constexpr (sharers > 1) {
      shared_.ring.release(at_.stage, sharers);
    } else {
      shared_.ring.release(at_.stage);
    }
    shared_.ring.wait_until_free({at_.stage, at_.lap ^ 1});
    loader_.load(at_.stage);
  }

  TILE_DEVICE void store(const typename Shared::Work& work, const float (&sums)[width / 2]) const {
    const auto& stint = work.stint;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const RowMap rows = stint.rows(warp_ % 4 * 16);
      if (!__any_sync(tile::all_lanes, rows.is_live(h))) break;
      if (!stint.steps.are_shared()) {
        store_row<width>(
            rows.result(stint.sequence, h).template out<T>(p_.view) + warpgroup() * width,
            rows.is_live(h), shared_.factors[at_.stage][own_row(h)], sums, h);
      } else if (rows.is_live(h)) {
        float* row = part_row<shape>(p_, 2 * blockIdx.x + stint.steps.part(), own_row(h));
        leave_row<width>(row + warpgroup() * width, sums, h);
      }
    }
  }

  const SplitParameters& p_;
  Shared& shared_;
  LatentLoader<T, shape, sharers> loader_;
  const int warp_;
  tile::Cursor<latent_stages> at_;
};

template <class T, Shape shape, int sharers>
TILE_DEVICE void attend_latent(const LatentParameters& p) {
  using Shared = LatentShared<T, shape>;
  static_assert(sizeof(Shared) == latent_bytes);
  Shared& shared = tile::shared_memory<Shared>();
  const int warp = tile::warp_index();

  tile::release_successor();
  if (warp == 1 && tile::elect_lane()) {
    tile::prefetch_descriptor(p.q);
    tile::prefetch_descriptor(p.k);
    shared.initialize(sharers);
  }
  __syncwarp();
  if constexpr (sharers > 1) tile::cluster_arrive_relaxed();
  if (warp == 0) {
    if (!p.split.constant_indices) tile::wait_for_predecessor();
    start_schedule(p.split, shared);
#pragma unroll 1
    for (u32 index = 0; index < Shared::lead; ++index) schedule_stint(p.split, shared, index);
  }
  __syncthreads();
  if constexpr (sharers > 1) tile::cluster_wait();
  tile::wait_for_predecessor();

  if (warp < scoring_warps) {
    tile::grow_registers_to<184>();
    LatentScorer<T, shape>(p.split, shared, warp).run();
  } else {
    tile::shrink_registers_to<160>();
    LatentAdder<T, shape, sharers>(p, shared, warp - scoring_warps).run();
  }
}

}  // namespace opkiln::attention

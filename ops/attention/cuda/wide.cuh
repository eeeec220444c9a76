// The Hopper kernel for heads wider than 256: Gemma 4's 512, and latent heads, whose values are the
// first 512 or 256 of their keys' columns. It is persistent, and serves decode and prefill.
//
// One warpgroup holds 64 rows of q in registers, and computes Q K^T and the softmax. Two more hold
// half of the output's columns each, and compute P V from the same stage of shared memory. With the
// queries out of shared memory, at least three stages fit.
#pragma once

#include "ops/attention/cuda/combine.cuh"
#include "ops/attention/cuda/wide_loader.cuh"
#include "tile/products.cuh"

namespace opkiln::attention {

template <class T, Config config, WidePlan plan>
class ScoreWarpgroup {
 public:
  using Shared = WideShared<T, config, plan>;

  TILE_DEVICE ScoreWarpgroup(const SplitParameters& p, Shared& shared, int warp)
      : p_(p),
        batch_(p.batch),
        shared_(shared),
        scaling_(batch_),
        has_own_values_(has_own_values<config>(batch_)),
        warp_(warp) {}

  TILE_DEVICE void run() {
    if (plan.splits_keys && threadIdx.x == 0)
      p_.partials[2 * blockIdx.x] = p_.partials[2 * blockIdx.x + 1] = {};
    for (u32 index = 0;; ++index) {
      if (__all_sync(tile::all_lanes, shared_.schedule[index].blocks == 0)) return;
      if (warp_ == 0) shared_.schedule.publish(p_, index + shared_.schedule.lead);
      attend(shared_.schedule[index]);
    }
  }

 private:
  static constexpr int keys = Shared::keys;
  /// When the tensor cores are the bottleneck, a block's P V is delayed until the next block's Q
  /// K^T has been issued, so that it overlaps that block's softmax. The price is that each stage is
  /// held longer, which values with stages of their own cannot afford.
  static constexpr bool delays_pv =
      config.is_latent() && (config.group > Shared::rows || !plan.splits_keys);
  /// The columns of q that are held in registers, in steps. The last 64 are in `q_tail`.
  static constexpr int held_steps = (config.d - tile::tile_depth) / tile::wgmma_depth;
  static constexpr int stages = Shared::tiling.stages;
  using Stage = typename Shared::Stage;
  using Work = typename Shared::Work;

  static TILE_DEVICE void sync() { tile::sync_threads<tile::warpgroup_size>(); }
  TILE_DEVICE int own_row(int h) const { return 16 * warp_ + tile::lane_index() / 4 + 8 * h; }

  TILE_DEVICE void attend(const Work& work) {
    const auto& segment = work.segment;
    if (work.is_split()) {
      segment.describe_partial(p_.partials[2 * blockIdx.x + segment.steps.partial()],
                               threadIdx.x == 0);
    }
    if constexpr (config.has_head_scales) scaling_ = ScoreScale<config>(batch_, segment.kv_head);
    tile::Fragment q[held_steps];
    take_queries(q, segment.live_rows());
    tile::OnlineSoftmax softmax;
#pragma unroll 1
    for (int block = 0;; ++block) {
      shared_.wait_until_ready(at_);
      float scores[keys / 2] = {};
      start_scores(scores, q);
      if (delays_pv && block > 0) signal_weights((at_.stage + stages - 1) % stages);
      const int key = work.first_key + block * keys;
      const bool is_unmasked = sees_all(work, key);
      tile::wgmma_wait<0>();
      tile::pin_registers(scores);
      if (has_own_values_) {
        pass_stage();
        shared_.wait_until_ready(at_);
      }

      scaling_.cap(scores);
      if (!is_unmasked) {
        RowMask<config, config.group>(batch_, segment.sequence, segment.rows(16 * warp_))
            .apply(scores, key, scaling_);
      }
      tile::Fragment weights[keys / tile::wgmma_depth];
      softmax.step_without_retry<T>(
          weights, scores, scaling_.factor, [&](const float(&corrections)[2]) {
            const u32 lane = tile::fresh_lane_index();
            if (const u32 h = lane % 4; h < 2) {
              shared_.corrections[at_.stage][16 * warp_ + lane / 4 + 8 * h] =
                  h == 0 ? corrections[0] : corrections[1];
            }
          });

      // The weights overwrite the keys' tail, so every warp must have read it.
      if constexpr (config.is_latent()) sync();
      Stage& stage = shared_.stages[at_.stage];
#pragma unroll
      for (int step = 0; step < keys / tile::wgmma_depth; ++step) {
        tile::store_fragment(address_of(stage.tail, step), weights[step]);
      }
      if (!Shared::gathers && !is_unmasked) {
        const auto source = work.template source<T>(batch_);
        if (__any_sync(tile::all_lanes, source.brings_dead(key, keys)))
          source.clear_dead(stage.values, key, {16 * warp_, 16 * warp_ + 16});
      }
      tile::fence_async_proxy();
      if (__all_sync(tile::all_lanes, block + 1 == work.blocks)) break;
      if (!delays_pv) signal_weights(at_.stage);
      at_.advance();
    }
    finish(work, softmax);
    pass_stage();
  }

  TILE_DEVICE bool sees_all(const Work& work, int key) const {
    bool sees = key >= work.unmasked.begin && key + keys <= work.unmasked.end;
    if constexpr (config.indexing.is_sparse) {
      const auto source = work.template source<T>(batch_);
#pragma unroll
      for (int row = 0; row < keys; row += tile::warp_size) {
        const int own_key = key + row + tile::lane_index();
        sees &= source.is_live(own_key, source.entry_of(own_key));
      }
    }
    return __all_sync(tile::all_lanes, sees);
  }

  TILE_DEVICE void pass_stage() {
    signal_weights(at_.stage);
    at_.advance();
  }

  /// wgmma cannot use the first 24 registers, and the rest hold 31 fragments of q. So with 32, the
  /// first step uses mma.sync, which can use any register.
  TILE_DEVICE void start_scores(float (&scores)[keys / 2],
                                const tile::Fragment (&q)[held_steps]) const {
    constexpr int warp_steps = held_steps / 32;
    const typename Shared::At at{static_cast<u32>(tile::uniform(at_.stage))};
    const auto& k = shared_.stages[at.stage].whole();
    if constexpr (warp_steps > 0) {
#pragma unroll
      for (int key = 0; key < keys; key += 16) {
        tile::mma<T>(scores + key / 2, q[0], k.fragment(tile::Side::right, key, 0));
      }
      tile::pin_registers(scores);
    }
    tile::wgmma_begin();
    tile::multiply_by_warpgroup(scores, at.rematerialize(shared_.q_tail), 0,
                                k.panels[k.panel_count - 1], warp_steps > 0);
#pragma unroll
    for (int step = warp_steps; step < held_steps; ++step) {
      tile::wgmma<T, true>(scores, q[step], k.descriptor(0, step * tile::wgmma_depth), true);
    }
    tile::wgmma_commit();
  }

  TILE_DEVICE void signal_weights(u32 stage) const { shared_.weights_ready[stage].arrive(); }

  /// Moves the queries from their stage to registers, and the columns that do not fit to q_tail.
  TILE_DEVICE void take_queries(tile::Fragment (&q)[held_steps], int live_rows) {
    const u32 signs = scaling_.negates_q ? 0x80008000U : 0;
    const u32 kept[2] = {own_row(0) < live_rows ? ~0U : 0, own_row(1) < live_rows ? ~0U : 0};
    const auto read = [&](const auto& from, int step) {
      tile::Fragment fragment = tile::load_fragment<false>(address_of(from, step));
#pragma unroll
      for (int i = 0; i < 4; ++i) fragment.blocks[i] = (fragment.blocks[i] ^ signs) & kept[i % 2];
      return fragment;
    };
    shared_.wait_until_ready(at_);
    const auto& rows = shared_.stages[at_.stage].whole();
#pragma unroll 1
    for (int step = 0; step < tile::tile_depth / tile::wgmma_depth; ++step) {
      tile::store_fragment(address_of(shared_.q_tail, step), read(rows, held_steps + step));
    }
#pragma unroll
    for (int step = 0; step < held_steps; ++step) q[step] = read(rows, step);
    tile::fence_async_proxy();
    pass_stage();
    sync();
  }

  /// This lane's ldmatrix or stmatrix address for the warp's rows, at a step of 16 columns.
  template <class Tile>
  TILE_DEVICE u32 address_of(const Tile& rows, int step) const {
    const u32 first =
        at_.rematerialize(rows).panels[0].fragment_address(tile::Side::left, 16 * warp_, 0);
    return (first ^ (step % 4 * 32)) + step / 4 * Tile::panel_bytes;
  }

  TILE_DEVICE void finish(const Work& work, const tile::OnlineSoftmax& softmax) const {
    const auto& segment = work.segment;
    const RowMap rows = segment.rows(16 * warp_);
    const tile::SoftmaxState states[2] = {softmax.state(0), softmax.state(1)};
    const int h = tile::fresh_lane_index() % 4;
    if (h >= 2 || !rows.is_live(h)) return;
    const tile::SoftmaxState state = h == 0 ? states[0] : states[1];
    if (work.is_split()) {
      float* row = partial_row<config>(p_, 2 * blockIdx.x + segment.steps.partial(), own_row(h));
      *reinterpret_cast<tile::SoftmaxState*>(row + config.dv) = state;
    } else {
      shared_.factors[at_.stage][own_row(h)] =
          read(batch_.v_scale, segment.kv_head) *
          rows.result(segment.sequence, h).finish(batch_, state, true);
    }
  }

  const SplitParameters& p_;
  const Batch& batch_;
  Shared& shared_;
  ScoreScale<config> scaling_;
  const bool has_own_values_;
  const int warp_;
  typename Shared::At at_;
};

template <class T, Config config, WidePlan plan>
class ValueWarpgroup {
 public:
  using Shared = WideShared<T, config, plan>;

  TILE_DEVICE ValueWarpgroup(const WideParameters& p, Shared& shared, int warp)
      : p_(p.split), shared_(shared), loader_(p, shared, warp), warp_(warp) {}

  TILE_DEVICE void run() {
#pragma unroll 1
    for (int stage = 0; stage < Shared::tiling.stages; ++stage) loader_.load(stage);
    typename Shared::At ahead;
#pragma unroll 1
    for (int i = 1; i < Shared::tiling.stages; ++i, ahead.advance()) loader_.widen(ahead);
    for (u32 index = 0;; ++index) {
      const int count = tile::uniform(shared_.schedule[index].blocks) << loader_.has_own_values;
      if (count == 0) return;
      add_segment(index, count, ahead);
    }
  }

 private:
  static constexpr int width = config.dv / 2;
  static constexpr int own_barrier = 2;

  TILE_DEVICE int warpgroup() const { return warp_ / 4; }
  TILE_DEVICE int own_row(int h) const { return warp_ % 4 * 16 + tile::lane_index() / 4 + 8 * h; }

  /// A segment's first stage holds its queries, and `count` stages of keys or values follow.
  TILE_DEVICE void add_segment(u32 index, int count, typename Shared::At& ahead) {
    float sums[width / 2] = {};
    int i = 0;
    const auto key_of = [&](int stage) -> u32 {
      return shared_.schedule[index].first_key +
             (tile::max(stage - 1, 0) >> loader_.has_own_values) * Shared::keys;
    };
    const auto adds = [&] { return i > 0 && (!loader_.has_own_values || i % 2 == 0); };
    const auto next_stage = [&] {
      refill();
      loader_.widen(ahead);
      ahead.advance();
      at_.advance();
    };
    // A long segment has its own loop, since the promotion code costs registers even where it never
    // runs. Promotions follow from the key alone, which keeps a row's bits the same in any tile.
    constexpr u32 interval = tile::promotion_interval<T>;
    const bool is_long =
        __any_sync(tile::all_lanes, key_of(0) / interval != key_of(count) / interval);
    if (is_long) {
      tile::PromotedMemory<width / 2> memory;
      tile::PromotedSums promoted(memory);
#pragma unroll 1
      for (;; ++i, next_stage()) {
        shared_.weights_ready[at_.stage].wait(at_.phase);
        if (!adds()) continue;
        add(sums, promoted);
        if (i == count) break;
        if (__any_sync(tile::all_lanes, tile::promotes_at<T, Shared::keys>(key_of(i))))
          promoted.promote(sums);
      }
      promoted.restore(sums);
    }
#pragma unroll 1
    for (; i <= count; ++i, next_stage()) {
      shared_.weights_ready[at_.stage].wait(at_.phase);
      if (adds() && !is_long) add(sums, {});
      if (i == count) store(shared_.schedule[index], sums);
    }
  }

  TILE_DEVICE void add(float (&sums)[width / 2],
                       const tile::PromotedSums<width / 2>& promoted) const {
    const float corrections[2] = {shared_.corrections[at_.stage][own_row(0)],
                                  shared_.corrections[at_.stage][own_row(1)]};
    if (__any_sync(tile::all_lanes, corrections[0] != 1 || corrections[1] != 1)) {
      promoted.rescale(sums, corrections);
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

  /// Frees the stage and starts its next load. It waits even with nothing left to load, so that no
  /// block exits before the other block of its cluster has signalled its barrier.
  TILE_DEVICE void refill() {
    tile::named_barrier_sync<value_warps * tile::warp_size>(own_barrier);
    if constexpr (plan.cluster_size > 1) {
      shared_.ring.release(at_.stage, plan.cluster_size);
    } else {
      shared_.ring.release(at_.stage);
    }
    shared_.ring.wait_until_free({at_.stage, at_.phase ^ 1});
    loader_.load(at_.stage);
  }

  TILE_DEVICE void store(const typename Shared::Work& work, const float (&sums)[width / 2]) const {
    const auto& segment = work.segment;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const RowMap rows = segment.rows(warp_ % 4 * 16);
      if (!__any_sync(tile::all_lanes, rows.is_live(h))) break;
      if (!work.is_split()) {
        tile::store_row<width>(
            rows.result(segment.sequence, h).template out<T>(p_.batch) + warpgroup() * width,
            rows.is_live(h), shared_.factors[at_.stage][own_row(h)], sums, h);
      } else if (rows.is_live(h)) {
        float* row = partial_row<config>(p_, 2 * blockIdx.x + segment.steps.partial(), own_row(h));
        tile::save_row<width>(row + warpgroup() * width, sums, h);
      }
    }
  }

  const SplitParameters& p_;
  Shared& shared_;
  WideLoader<T, config, plan> loader_;
  const int warp_;
  typename Shared::At at_;
};

template <class T, Config config, WidePlan plan>
TILE_DEVICE void attend_wide(const WideParameters& p) {
  using Shared = WideShared<T, config, plan>;
  static_assert(sizeof(Shared) <= tile::hopper_shared_bytes);
  Shared& shared = tile::shared_memory<Shared>();
  const int warp = tile::warp_index();

  tile::release_successor();
  if (warp == 1 && tile::elect_lane()) {
    if constexpr (!Shared::gathers) {
      tile::prefetch_descriptor(p.q);
      tile::prefetch_descriptor(p.k);
    }
    shared.initialize();
  }
  __syncwarp();
  if constexpr (plan.cluster_size > 1) tile::cluster_arrive_relaxed();
  if (warp == 2) {
    if (!has_constant_schedule<config>(p.split)) tile::wait_for_predecessor();
    shared.schedule.start(p.split);
  }
  __syncthreads();
  if constexpr (plan.cluster_size > 1) tile::cluster_wait();
  tile::wait_for_predecessor();

  if (warp < score_warps) {
    tile::grow_registers_to<184>();
    ScoreWarpgroup<T, config, plan>(p.split, shared, warp).run();
  } else {
    tile::shrink_registers_to<160>();
    ValueWarpgroup<T, config, plan>(p, shared, warp - score_warps).run();
  }
}

}  // namespace opkiln::attention

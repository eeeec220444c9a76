// The Hopper kernel for DeepSeek's multi-head latent attention, whose values are the first 512 of
// its keys' 576 columns. It is persistent, and each block is a member of a stream-k worker.
//
// One warpgroup holds 64 rows of q in registers, and computes Q K^T and the softmax. Two more hold
// half of the output's columns each, and compute P V from the same stage of shared memory. With the
// queries out of shared memory, three stages fit.
#pragma once

#include "ops/attention/cuda/combine.cuh"
#include "ops/attention/cuda/latent_loader.cuh"
#include "tile/products.cuh"

namespace opkiln::attention {

template <class T, Config config>
class ScoreWarpgroup {
 public:
  using Shared = LatentShared<T, config>;

  TILE_DEVICE ScoreWarpgroup(const SplitParameters& p, Shared& shared, int warp)
      : p_(p),
        batch_(p.batch),
        shared_(shared),
        scaling_(batch_),
        has_own_values_(has_own_values(batch_)),
        warp_(warp) {}

  TILE_DEVICE void run() {
    if (threadIdx.x == 0) p_.partials[2 * blockIdx.x] = p_.partials[2 * blockIdx.x + 1] = {};
    for (u32 index = 0;; ++index) {
      if (__all_sync(tile::all_lanes, shared_.work(index).blocks == 0)) return;
      if (warp_ == 0) schedule_segment(p_, shared_, index + Shared::lead);
      attend(shared_.work(index));
    }
  }

 private:
  static constexpr int keys = Shared::keys;
  /// When the tensor cores are the bottleneck, a block's P V is delayed until the next block's Q
  /// K^T has been issued, so that it overlaps that block's softmax. The price is that each stage is
  /// held longer.
  static constexpr bool delays_pv = config.group > Shared::rows;
  using Stage = typename Shared::Stage;
  using Work = typename Shared::Work;

  static TILE_DEVICE void sync() { tile::sync_threads<tile::warpgroup_size>(); }
  TILE_DEVICE int own_row(int h) const { return 16 * warp_ + tile::lane_index() / 4 + 8 * h; }

  TILE_DEVICE void attend(const Work& work) {
    const auto& segment = work.segment;
    if (segment.steps.is_split()) {
      segment.describe_partial(p_.partials[2 * blockIdx.x + segment.steps.partial()],
                               threadIdx.x == 0);
    }
    tile::Fragment q[config.dv / tile::wgmma_depth];
    take_queries(q, segment.live_rows());
    tile::OnlineSoftmax softmax;
#pragma unroll 1
    for (int block = 0;; ++block) {
      shared_.wait_until_ready(at_);
      float scores[keys / 2] = {};
      start_scores(scores, q);
      if (delays_pv && block > 0) signal_weights((at_.stage + latent_stages - 1) % latent_stages);
      const int key = work.first_key + block * keys;
      const bool is_unmasked = __all_sync(
          tile::all_lanes, key >= work.unmasked.begin && key + keys <= work.unmasked.end);
      tile::wgmma_wait<0>();
      tile::pin_registers(scores);
      if (has_own_values_) {
        pass_stage();
        shared_.wait_until_ready(at_);
      }

      scaling_.cap(scores);
      if (!is_unmasked)
        RowMask(batch_, segment.sequence, segment.rows(16 * warp_)).apply(scores, key);
      tile::Fragment weights[keys / tile::wgmma_depth];
      softmax.step_without_retry<T>(
          weights, scores, scaling_.factor, [&](const float(&corrections)[2]) {
            if (const int h = tile::lane_index() % 4; h < 2) {
              shared_.corrections[at_.stage][own_row(h)] = h == 0 ? corrections[0] : corrections[1];
            }
          });

      sync();  // The weights overwrite the keys' tail, so every warp must have read it.
      Stage& stage = shared_.stages[at_.stage];
#pragma unroll
      for (int step = 0; step < keys / tile::wgmma_depth; ++step) {
        tile::store_fragment(address_of(stage.tail, step), weights[step]);
      }
      if (!is_unmasked) clear_dead_values(stage, {batch_, segment.sequence, segment.kv_head}, key);
      tile::fence_async_proxy();
      if (__all_sync(tile::all_lanes, block + 1 == work.blocks)) break;
      if (!delays_pv) signal_weights(at_.stage);
      at_.advance();
    }
    finish(work, softmax);
    pass_stage();
  }

  TILE_DEVICE void pass_stage() {
    signal_weights(at_.stage);
    at_.advance();
  }

  /// wgmma cannot use the first 24 registers, and the rest hold all of q but one fragment. So the
  /// first k step uses mma.sync, which can use any register.
  template <int steps>
  TILE_DEVICE void start_scores(float (&scores)[keys / 2], const tile::Fragment (&q)[steps]) const {
    const tile::PipelineState<latent_stages> at{tile::uniform(at_.stage)};
    const Stage& stage = shared_.stages[at.stage];
#pragma unroll
    for (int key = 0; key < keys; key += 16) {
      tile::mma<T>(scores + key / 2, q[0], stage.values.fragment(tile::Side::right, key, 0));
    }
    tile::pin_registers(scores);
    tile::wgmma_begin();
    tile::multiply_by_warpgroup(scores, at.rematerialize(shared_.q_tail), 0, stage.tail, true);
#pragma unroll
    for (int step = 1; step < steps; ++step) {
      tile::wgmma<T, true>(scores, q[step], stage.values.descriptor(0, step * tile::wgmma_depth),
                           true);
    }
    tile::wgmma_commit();
  }

  TILE_DEVICE void signal_weights(u32 stage) const { shared_.weights_ready[stage].arrive(); }

  /// Moves the queries from their stage to registers, and the columns that do not fit to q_tail.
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
    for (int step = 0; step < config.d / tile::wgmma_depth - steps; ++step) {
      tile::store_fragment(address_of(shared_.q_tail, step), read(stage.tail, step));
    }
#pragma unroll
    for (int step = 0; step < steps; ++step) q[step] = read(stage.values, step);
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

  TILE_DEVICE void clear_dead_values(Stage& stage, const KvLocator<T, config>& source,
                                     int first_key) const {
#pragma unroll 1
    for (int row = warp_; row < keys; row += score_warps) {
      if (__all_sync(tile::all_lanes, source.are_live(first_key + row))) continue;
#pragma unroll
      for (int column = 0; column < config.dv; column += 8 * tile::warp_size) {
        *reinterpret_cast<uint4*>(&stage.values.at(row, column + 8 * tile::lane_index())) = {};
      }
    }
  }

  TILE_DEVICE void finish(const Work& work, const tile::OnlineSoftmax& softmax) const {
    const auto& segment = work.segment;
    const RowMap rows = segment.rows(16 * warp_);
    const tile::SoftmaxState states[2] = {softmax.state(0), softmax.state(1)};
    const int h = tile::lane_index() % 4;
    if (h >= 2 || !rows.is_live(h)) return;
    const tile::SoftmaxState state = h == 0 ? states[0] : states[1];
    if (segment.steps.is_split()) {
      float* row = partial_row<config>(p_, 2 * blockIdx.x + segment.steps.partial(), own_row(h));
      *reinterpret_cast<tile::SoftmaxState*>(row + config.dv) = state;
    } else {
      shared_.factors[at_.stage][own_row(h)] =
          read(batch_.v_scale) * rows.result(segment.sequence, h).finish(batch_, state, true);
    }
  }

  const SplitParameters& p_;
  const Batch& batch_;
  Shared& shared_;
  const ScoreScale<config.has_softcap> scaling_;
  const bool has_own_values_;
  const int warp_;
  tile::PipelineState<latent_stages> at_;
};

template <class T, Config config, int cluster_size>
class ValueWarpgroup {
 public:
  using Shared = LatentShared<T, config>;

  TILE_DEVICE ValueWarpgroup(const LatentParameters& p, Shared& shared, int warp)
      : p_(p.split), shared_(shared), loader_(p, shared, warp), warp_(warp) {}

  TILE_DEVICE void run() {
#pragma unroll 1
    for (int stage = 0; stage < latent_stages; ++stage) {
      loader_.look_up();
      loader_.load(stage);
    }
    tile::PipelineState<latent_stages> ahead;
#pragma unroll 1
    for (int i = 1; i < latent_stages; ++i, ahead.advance()) loader_.widen(ahead);
    for (u32 index = 0;; ++index) {
      const int count = tile::uniform(shared_.work(index).blocks) << loader_.has_own_values;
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
  TILE_DEVICE void add_segment(u32 index, int count, tile::PipelineState<latent_stages>& ahead) {
    float sums[width / 2] = {};
    int i = 0;
    const auto add_stage = [&](const tile::PromotedSums<width / 2>& promoted, auto then) {
      // Here the page table read delays no wgmma, and its segment has already been scheduled.
      loader_.look_up();
      shared_.weights_ready[at_.stage].wait(at_.phase);
      if (i > 0 && (!loader_.has_own_values || i % 2 == 0)) add(sums, promoted);
      then();
      refill();
      loader_.widen(ahead);
      ahead.advance();
      at_.advance();
    };
    // A long segment has its own loop, since the promotion code costs registers even where it never
    // runs.
    if (count >= tile::promotion_interval<T> / Shared::keys) {
      tile::PromotedMemory<width / 2> memory;
      tile::PromotedSums promoted(memory);
#pragma unroll 1
      for (; i < count; ++i) {
        add_stage(promoted, [&] {
          if (tile::promotes_at<T, Shared::keys>(i * Shared::keys)) promoted.promote(sums);
        });
      }
      promoted.restore(sums);
    }
#pragma unroll 1
    for (; i <= count; ++i) {
      add_stage({}, [&] {
        if (i == count) store(shared_.work(index), sums);
      });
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
    if constexpr (cluster_size > 1) {
      shared_.ring.release(at_.stage, cluster_size);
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
      if (!segment.steps.is_split()) {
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
  LatentLoader<T, config, cluster_size> loader_;
  const int warp_;
  tile::PipelineState<latent_stages> at_;
};

template <class T, Config config, int cluster_size>
TILE_DEVICE void attend_latent(const LatentParameters& p) {
  using Shared = LatentShared<T, config>;
  static_assert(sizeof(Shared) == latent_bytes);
  Shared& shared = tile::shared_memory<Shared>();
  const int warp = tile::warp_index();

  tile::release_successor();
  if (warp == 1 && tile::elect_lane()) {
    tile::prefetch_descriptor(p.q);
    tile::prefetch_descriptor(p.k);
    shared.initialize(cluster_size);
  }
  __syncwarp();
  if constexpr (cluster_size > 1) tile::cluster_arrive_relaxed();
  if (warp == 0) {
    if (!p.split.constant_indices) tile::wait_for_predecessor();
    start_schedule(p.split, shared);
#pragma unroll 1
    for (u32 index = 0; index < Shared::lead; ++index) schedule_segment(p.split, shared, index);
  }
  __syncthreads();
  if constexpr (cluster_size > 1) tile::cluster_wait();
  tile::wait_for_predecessor();

  if (warp < score_warps) {
    tile::grow_registers_to<184>();
    ScoreWarpgroup<T, config>(p.split, shared, warp).run();
  } else {
    tile::shrink_registers_to<160>();
    ValueWarpgroup<T, config, cluster_size>(p, shared, warp - score_warps).run();
  }
}

}  // namespace opkiln::attention

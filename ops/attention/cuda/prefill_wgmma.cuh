// The Hopper prefill kernel, after FlashAttention-3: persistent, with a producer warpgroup and one
// to three consumer warpgroups of 64 rows each.
//
// Consumers ping-pong on the tensor cores. In its turn a warpgroup issues Q K^T for a block of keys
// and P V for the block before, and then computes the softmax during the others' turns. The
// pipeline never drains between tiles: a tile's last P V and its epilogue fall in the next tile's
// first turn.
#pragma once

#include "ops/attention/cuda/masks.cuh"
#include "ops/attention/cuda/prefill_loader.cuh"
#include "tile/products.cuh"

namespace opkiln::attention {

template <class T, Config config, Tiling tiling>
class Consumer {
 public:
  using Shared = WgmmaShared<T, config, tiling>;
  static constexpr int warpgroups = tiling.rows / tile::wgmma_rows;
  /// The loads pad a head with zeros, up to whole steps of wgmma.
  static constexpr int sum_count = tile::ceil_div(config.dv, 16) * 8;

  TILE_DEVICE Consumer(const Batch& batch, Shared& shared, int warp,
                       tile::PromotedMemory<sum_count>& promoted)
      : batch_(batch), shared_(shared), scaling_(batch), warp_(warp), promoted_(promoted) {}

  TILE_DEVICE void run() {
    if (warpgroup() == warpgroups - 1) pass_turn();
    tile::define_registers(scores_);
    tile::define_registers(weights_);
    tile::define_registers(sums_);
    tile::PipelineState<work_stages> work_at;
    int unstored = -1;  // The work stage of the last tile, whose final P V is still to come.
    for (;; work_at.advance()) {
      shared_.work_ring.wait(work_at);
      const WorkTile& work = shared_.work[work_at.stage];
      int left = tile::uniform(work.blocks);
      if (left == 0) break;
      int key = work.last_key;
      const Mask mask(batch_, work.sequence, Scheduler::rows_of(work, 16 * warp_));
      if constexpr (config.has_head_scales) scaling_ = ScoreScale<config>(batch_, work.kv_head);
      load_q();

      shared_.k_ring.wait(k_at_);
      run_turn(true, unstored >= 0, --left == 0, mask, key);
      const tile::OnlineSoftmax fresh(scores_, factors_);
      // With several warpgroups this scaling overlaps P V. With one, it overlaps the exponentials.
      if constexpr (warpgroups > 1) tile::scale_rows(scores_, factors_.of);
      finish_values(unstored >= 0);
      if (unstored >= 0) store(unstored, [] {});
      softmax_ = fresh;
      if constexpr (warpgroups == 1) tile::scale_rows(scores_, factors_.of);
      softmax_.template first_step<Operand<T, config>>(weights_, scores_);
      adds_ = false;
      unstored = work_at.stage;
      if (left > 0) shared_.k_ring.wait(k_at_);
#pragma unroll 1
      while (left > 0) {
        key -= tiling.keys;
        run_turn(false, true, --left == 0, mask, key);
        softmax_.template step<Operand<T, config>, tiling.early_weights>(
            weights_, scores_, factors_, sums_, promoted_, tile::promotes_at<T, tiling.keys>(key),
            [&](u32 zero) {
              // Even a wait on a full stage has latency. Here the P V in flight hides it.
              if (left > 0) shared_.k_ring.wait({k_at_.stage, k_at_.phase + zero});
              finish_values();
            });
        adds_ = true;
      }
    }
    if (unstored < 0) return;
    wait_for_turn();
    start_values();
    pass_turn();
    store(unstored, [this] { finish_values(); });
  }

 private:
  using Scheduler = TileScheduler<config, tiling>;
  using Mask = RowMask<config, Scheduler::pack>;
  static constexpr int depth = tile::instruction_depth<typename Shared::Key>;
  static constexpr int depth_steps = tile::ceil_div(config.d, depth);
  static constexpr bool converts_q = !tile::is_same<typename Shared::Query, typename Shared::Key>;
  /// The rows' scales fold into the softmax's factors, unless a cap or a bias needs true products.
  static constexpr bool scales_scores =
      converts_q && (config.has_softcap || config.masking.mask > MaskKind::boolean);
  // Named barriers: one for each warpgroup's ping-pong turn, then a private one for each.
  static constexpr int first_turn_barrier = 2;
  static constexpr int first_own_barrier = first_turn_barrier + warpgroups;

  TILE_DEVICE int warpgroup() const { return warp_ / 4; }
  TILE_DEVICE auto& queries() const { return shared_.q[tiling.q_stages > 1 ? q_at_.stage : 0]; }
  TILE_DEVICE void wait_for_turn() const {
    if constexpr (tiling.takes_turns) {
      tile::named_barrier_sync<2 * tile::warpgroup_size>(first_turn_barrier + warpgroup());
    }
  }
  TILE_DEVICE void pass_turn() const {
    if constexpr (tiling.takes_turns) {
      tile::named_barrier_arrive<2 * tile::warpgroup_size>(first_turn_barrier +
                                                           (warpgroup() + 1) % warpgroups);
    }
  }

  TILE_DEVICE void load_q() {
    shared_.q_ring.wait(q_at_);
    constexpr bool converts_in_place = converts_q && !tiling.q_in_registers;
    if (scaling_.negates_q || converts_in_place) {
      if (scaling_.negates_q) negate_rows(queries(), 16 * warp_);
      if constexpr (converts_in_place) {
#pragma unroll
        for (int h = 0; h < 2; ++h)
          row_scales_[h] = convert_q_for_float8<false>(queries(), 16 * warp_ + 8 * h);
        __syncwarp();
      }
      tile::fence_async_proxy();
      tile::named_barrier_sync<tile::warpgroup_size>(first_own_barrier + warpgroup());
    }
    if constexpr (tiling.q_in_registers) {
      // Only with a single consumer warpgroup are there registers to keep q's addresses live.
      const auto& q = warpgroups > 1 ? k_at_.rematerialize(queries()) : queries();
#pragma unroll
      for (int step = 0; step < depth_steps; ++step) {
        q_[step] = q.fragment(tile::Side::left, 16 * warp_, step * depth);
      }
      if constexpr (converts_q) convert_q_for_float8<T>(q_, row_scales_);
    }
    factors_ = scaling_.factor;
    if constexpr (converts_q && !scales_scores) {
      // A factor of zero would turn a masked score into NaN.
      factors_ = {fmaxf(row_scales_[0] * scaling_.factor, 0x1P-120F),
                  fmaxf(row_scales_[1] * scaling_.factor, 0x1P-120F)};
    }
  }

  /// Call it once the keys have arrived. It returns with this block's scores masked and ready, and
  /// the previous block's P V in flight.
  TILE_DEVICE void run_turn(bool is_first, bool has_values, bool is_last, const Mask& mask,
                            int key) {
    wait_for_turn();
    start_scores();

    if (has_values) {
      start_values();
    } else {
      tile::wgmma_commit();
    }
    pass_turn();

    tile::wgmma_wait<1>();
    tile::pin_registers(scores_);
    shared_.k_ring.release(k_at_.stage);
    k_at_.advance();
    if (tiling.q_in_registers ? is_first : is_last) {
      shared_.q_ring.release(q_at_.stage);
      q_at_.advance();
    }
    if constexpr (scales_scores) tile::scale_rows(scores_, row_scales_);
    scaling_.cap(scores_);
    mask.apply(scores_, key, scaling_);
  }

  TILE_DEVICE void start_scores() {
    const auto& k = shared_.k[k_at_.stage];
    const int q_row = warpgroup() * tile::wgmma_rows;
    tile::wgmma_begin();
    if constexpr (tiling.q_in_registers) {
      tile::multiply_by_warpgroup(scores_, q_, k, false);
    } else {
      tile::multiply_by_warpgroup(scores_, k_at_.rematerialize(queries()), q_row, k, false);
    }
    tile::wgmma_commit();
  }

  TILE_DEVICE void start_values() {
    shared_.v_ring.wait(v_at_);
    tile::wgmma_begin();
    tile::multiply_by_warpgroup(sums_, weights_, transposed(shared_.v[v_at_.stage]), adds_);
    tile::wgmma_commit();
  }

  TILE_DEVICE void finish_values(bool were_started = true) {
    tile::wgmma_wait<0>();
    tile::pin_registers(sums_);
    if (!were_started) return;
    shared_.v_ring.release(v_at_.stage);
    v_at_.advance();
  }

  template <class Wait>
  TILE_DEVICE void store(u32 work_stage, Wait wait_for_sums) {
    const WorkTile& work = shared_.work[work_stage];
    store_results<T, config, config.dv>(batch_, work.sequence, Scheduler::rows_of(work, 16 * warp_),
                                        softmax_, sums_, promoted_, wait_for_sums);
    __syncwarp();
    shared_.work_ring.release(tile::PerThreadRelease{work_stage});
  }

  const Batch& batch_;
  Shared& shared_;
  ScoreScale<config> scaling_;
  const int warp_;
  tile::PipelineState<tiling.q_stages> q_at_;
  tile::PipelineState<tiling.stages> k_at_;
  tile::PipelineState<tiling.stages> v_at_;
  bool adds_ = false;  ///< Whether the next P V adds to the sums. A tile's first replaces them.
  tile::OnlineSoftmax softmax_;
  float row_scales_[2];  ///< What undoes convert_q_for_float8() in the scores.
  tile::RowFactors factors_ = 1;
  tile::Fragment q_[depth_steps];
  float scores_[tiling.keys / 2];
  tile::Fragment weights_[tiling.keys / tile::wgmma_depth];
  float sums_[sum_count];
  tile::PromotedSums<sum_count> promoted_;
};

template <class T, Config config, Tiling tiling>
TILE_DEVICE void prefill_wgmma(const WgmmaParameters& p) {
  using Shared = WgmmaShared<T, config, tiling>;
  constexpr int warpgroups = tiling.rows / tile::wgmma_rows;
  static_assert(sizeof(Shared) == tiling.wgmma_bytes(config) + bookkeeping_bytes);
  static_assert(tiling.stages < 4, "the last warpgroup has a warp for each stage, and one more");
  Shared& shared = tile::shared_memory<Shared>();
  const int warp = tile::warp_index();

  tile::release_successor();
  if (warp == Shared::consumer_warps && tile::elect_lane()) {
    tile::prefetch_descriptor(p.q);
    if constexpr (tiling.box_keys(config) > 0) {
      tile::prefetch_descriptor(p.k);
      tile::prefetch_descriptor(p.v);
    }
    shared.initialize();
  }
  clear_spare_queries(shared);
  __syncthreads();

  if (warp >= Shared::consumer_warps) {
    if constexpr (warpgroups > 1) tile::shrink_registers_to<warpgroups == 2 ? 56 : 32>();
    const int stage = warp - Shared::consumer_warps - 1;
    if (stage < 0) {
      schedule_tiles(p, shared);
    } else if (stage < tiling.stages) {
      StageLoader<T, config, tiling>(p, shared, stage).run();
    }
  } else {
    if constexpr (warpgroups > 1) tile::grow_registers_to<warpgroups == 2 ? 224 : 160>();
    tile::wait_for_predecessor();
    tile::PromotedMemory<Consumer<T, config, tiling>::sum_count> promoted;
    Consumer<T, config, tiling>(p.prefill.batch, shared, warp, promoted).run();
  }
}

}  // namespace opkiln::attention

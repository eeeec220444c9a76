// The Hopper prefill kernel. One block stays on each SM and works through tiles of queries.
//
// Each warpgroup has 64 rows. In one turn it starts the scores of a block of keys and the product
// of the block before with its values, and then makes its softmax while the next warpgroup has the
// tensor cores. The turns run on from one tile into the next, so a tile is stored during the first
// turn of its successor, and nothing drains in between.
#pragma once

#include "ops/attention/hopper_loads.cuh"
#include "ops/attention/softmax.cuh"
#include "tile/products.cuh"

namespace opkiln::attention {

template <class T, Shape shape, Design design>
class Consumer {
 public:
  using Shared = HopperShared<T, shape, design>;
  static constexpr int warpgroups = design.rows / tile::wgmma_rows;

  TILE_DEVICE Consumer(const View& view, Shared& shared, int warp, TotalMemory<shape.dv / 2>& total)
      : view_(view), shared_(shared), scaling_(view), warp_(warp), total_(total) {}

  TILE_DEVICE void run() {
    if (warpgroup() == warpgroups - 1) pass_turn();
    tile::define_registers(scores_);
    tile::define_registers(weights_);
    tile::define_registers(sums_);
    tile::Cursor<work_stages> work_at;
    int unstored = -1;  // The stage of the tile whose last weights are waiting for their values.
    for (;; work_at.advance()) {
      shared_.work_ring.wait(work_at);
      const QueryTile& work = shared_.work[work_at.stage];
      int left = tile::uniform(work.blocks);
      if (left == 0) break;
      int key = work.last_key;
      const RowMask mask(view_, work.sequence, Tiles::rows_of(work, 16 * warp_));
      take_q();

      shared_.k_ring.wait(k_at_);
      take_turn(true, unstored >= 0, --left == 0, mask, key);
      const Softmax fresh(scores_, scaling_.factor);
      // Where a tile follows another closely, this is hidden by the wait for its values. Otherwise
      // it is hidden by the exponentials.
      if constexpr (warpgroups > 1) scale_rows(scores_, {scaling_.factor, scaling_.factor});
      finish_values(unstored >= 0);
      if (unstored >= 0) store(unstored, [] {});
      softmax_ = fresh;
      if constexpr (warpgroups == 1) scale_rows(scores_, {scaling_.factor, scaling_.factor});
      softmax_.template weigh<Operand<T, shape>>(weights_, scores_);
      adds_ = false;
      unstored = work_at.stage;
      if (left > 0) shared_.k_ring.wait(k_at_);
#pragma unroll 1
      while (left > 0) {
        key -= design.keys;
        take_turn(false, true, --left == 0, mask, key);
        // Even a wait that is over takes time. Here the product with the values hides it.
        if (left > 0) shared_.k_ring.wait(k_at_);
        finish_values();
        softmax_.template weigh<Operand<T, shape>>(weights_, scores_, scaling_.factor, sums_,
                                                   total_, restarts_sums<T, design.keys>(key));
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
  using Tiles = Schedule<shape, design>;
  static constexpr int depth_steps = shape.d / tile::wgmma_depth;
  static constexpr bool converts_q = !tile::is_same<Operand<T, shape>, T>;
  static constexpr int first_turn_barrier = 2;
  static constexpr int first_own_barrier = first_turn_barrier + warpgroups;

  TILE_DEVICE int warpgroup() const { return warp_ / 4; }
  TILE_DEVICE void wait_for_turn() const {
    if constexpr (warpgroups > 1) {
      tile::wait_at<2 * tile::warpgroup_size>(first_turn_barrier + warpgroup());
    }
  }
  TILE_DEVICE void pass_turn() const {
    if constexpr (warpgroups > 1) {
      tile::signal_at<2 * tile::warpgroup_size>(first_turn_barrier +
                                                (warpgroup() + 1) % warpgroups);
    }
  }

  TILE_DEVICE void take_q() {
    shared_.q_ring.wait(q_at_);
    q_at_.advance();
    if (scaling_.negates_q || converts_q) {
      if (scaling_.negates_q) negate_rows(shared_.q, 16 * warp_);
      if constexpr (converts_q) {
#pragma unroll
        for (int h = 0; h < 2; ++h)
          row_scales_[h] = match_float8_keys<false>(shared_.q, 16 * warp_ + 8 * h);
        __syncwarp();
      }
      tile::publish_to_copy_engine();
      tile::wait_at<tile::warpgroup_size>(first_own_barrier + warpgroup());
    }
    if constexpr (design.holds_q) {
      // A lone warpgroup has registers to spare.
      const auto& q = warpgroups > 1 ? k_at_.anew(shared_.q) : shared_.q;
#pragma unroll
      for (int step = 0; step < depth_steps; ++step) {
        q_[step] = q.fragment(tile::Side::left, 16 * warp_, step * tile::wgmma_depth);
      }
    }
  }

  /// Once this block's keys have come: leaves its scores ready, and the last block's values being
  /// added.
  TILE_DEVICE void take_turn(bool is_first, bool has_values, bool is_last,
                             const RowMask<Tiles::pack>& mask, int key) {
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
    if (design.holds_q ? is_first : is_last) shared_.q_ring.release(0);
    if constexpr (converts_q) scale_rows(scores_, row_scales_);
    scaling_.cap(scores_);
    mask.apply(scores_, key);
  }

  TILE_DEVICE void start_scores() {
    const auto& k = shared_.k[k_at_.stage];
    const int q_row = warpgroup() * tile::wgmma_rows;
    tile::wgmma_begin();
    if constexpr (design.holds_q) {
      tile::multiply_by_warpgroup(scores_, q_, k, false);
    } else {
      tile::multiply_by_warpgroup(scores_, k_at_.anew(shared_.q), q_row, k, false);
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
  TILE_DEVICE void store(int work_stage, Wait wait_for_sums) {
    const QueryTile& work = shared_.work[work_stage];
    store_rows<T, shape.dv>(view_, work.sequence, Tiles::rows_of(work, 16 * warp_), softmax_, sums_,
                            total_, wait_for_sums);
    __syncwarp();
    shared_.work_ring.release(work_stage);
  }

  const View& view_;
  Shared& shared_;
  const Scaling<shape.capped> scaling_;
  const int warp_;
  tile::Cursor<1> q_at_;
  tile::Cursor<design.stages> k_at_;
  tile::Cursor<design.stages> v_at_;
  bool adds_ = false;  ///< Whether the waiting weights come after their tile's first.
  Softmax softmax_;
  float row_scales_[2];  ///< Of converted queries.
  tile::Fragment q_[depth_steps];
  float scores_[design.keys / 2];
  tile::Fragment weights_[design.keys / tile::wgmma_depth];
  float sums_[shape.dv / 2];
  Total<shape.dv / 2> total_;
};

template <class T, Shape shape, Design design>
TILE_DEVICE void prefill_on_hopper(const HopperParameters& p) {
  using Shared = HopperShared<T, shape, design>;
  constexpr int warpgroups = design.rows / tile::wgmma_rows;
  static_assert(sizeof(Shared) == design.shared_bytes(shape.widened()));
  static_assert(design.stages < 4, "the last warpgroup has a warp for each stage, and one more");
  Shared& shared = tile::shared_memory<Shared>();
  const int warp = tile::warp_index();

  tile::release_successor();
  if (warp == Shared::consumer_warps && tile::elect_lane()) {
    tile::prefetch_descriptor(p.q);
    if constexpr (design.box_keys(shape) > 0) {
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
      announce_tiles(p, shared);
    } else if (stage < design.stages) {
      load_blocks(p, shared, stage);
    }
  } else {
    if constexpr (warpgroups > 1) tile::grow_registers_to<warpgroups == 2 ? 224 : 160>();
    tile::wait_for_predecessor();
    TotalMemory<shape.dv / 2> total;
    Consumer<T, shape, design>(p.prefill.view, shared, warp, total).run();
  }
}

}  // namespace opkiln::attention

// The prefill kernel for sm_80 and later, after FlashAttention-2. Four warps share each block of
// keys: V loads during Q K^T, and the next K during P V.
#pragma once

#include "ops/attention/cuda/tile_scheduler.cuh"
#include "ops/attention/cuda/warp_attention.cuh"

namespace opkiln::attention {

template <class T, Config config, Tiling tiling>
TILE_DEVICE void prefill_mma(const PrefillParameters& p) {
  using Scheduler = TileScheduler<config, tiling>;
  constexpr int warp_rows = tiling.rows / mma_warps;
  using Attention = WarpAttention<T, config, Scheduler::pack, warp_rows / 16, tiling.keys>;
  static_assert(tiling.keys <= mma_warps * copied_rows, "a warp copies its keys in one go");
  // The scheduler's state is kept here too, since the main loop needs every register.
  struct Shared {
    tile::SharedTile<T, tiling.rows, config.d> q;
    typename Attention::KeyTile k;
    typename Attention::ValueTile v;
    WorkTile work;
    ScanState scan_states[tile::warp_size];
  };
  static_assert(sizeof(Shared) == tiling.shared_bytes(config));
  Shared& shared = tile::shared_memory<Shared>();
  const Batch& batch = p.batch;
  const WorkTile& work = shared.work;
  const int warp = tile::warp_index();
  const int first_row = warp * warp_rows;

  if (warp == 0) shared.scan_states[threadIdx.x] = {};
  tile::wait_for_predecessor();
  tile::release_successor();
  for (u32 round = 0;; ++round, __syncthreads()) {
    if (warp == 0) {
      const WorkTile next = Scheduler::at(p, round, shared.scan_states[threadIdx.x]);
      if (threadIdx.x == 0) shared.work = next;
    }
    __syncthreads();
    if (work.blocks == 0) return;

    const RowMap<Scheduler::pack> rows = Scheduler::rows_of(work, first_row);
    Attention::copy_queries(shared.q, first_row, batch, work.sequence, rows);
    const auto copy = [&](auto& to, const HeadTensor& cache, int block_key) {
      if (warp * copied_rows < tiling.keys) {
        const KvLocator<T, config> source(batch, work.sequence, work.kv_head);
        const int key = block_key + warp * copied_rows + tile::lane_index() % copied_rows;
        copy_rows(to, warp * copied_rows, source.locate(cache, key, source.entry_of(key)), 0);
      }
      tile::commit_copies();
    };
    copy(shared.k, batch.k, work.last_key);
    const ScoreScale<config.has_softcap> scaling(batch);
    if (scaling.negates_q) Attention::negate_queries(shared.q, first_row);

    typename Attention::Promoted memory;
    Attention attention(batch, work.sequence, rows);
    attention.promote_to(memory);
    attention.template convert_queries<0>(shared.q, first_row);
#pragma unroll 1
    for (int left = work.blocks, key = work.last_key; left > 0; --left, key -= tiling.keys) {
      tile::wait_for_copies<0>();
      __syncthreads();
      copy(shared.v, batch.v, key);
      attention.score(shared.q, first_row, shared.k, scaling, key,
                      tile::promotes_at<T, tiling.keys>(key));
      tile::wait_for_copies<0>();
      __syncthreads();
      if (left > 1) copy(shared.k, batch.k, key - tiling.keys);
      attention.add_values(shared.v);
    }
    attention.store(batch, work.sequence, Scheduler::rows_of(work, first_row));
  }
}

}  // namespace opkiln::attention

// The prefill kernel for sm_80 and later, after FlashAttention-2. Four warps share each block of
// keys: V loads during Q K^T, and the next K during P V.
#pragma once

#include "ops/attention/cuda/tile_scheduler.cuh"
#include "ops/attention/cuda/warp_attention.cuh"

namespace opkiln::attention {

template <class T, Config config, Tiling tiling>
TILE_DEVICE void prefill_mma(const PrefillParameters& p) {
  using Scheduler = TileScheduler<config, tiling>;
  constexpr int warp_rows = tiling.rows * tiling.slices / mma_warps;
  constexpr int warp_keys = tiling.slices > 1 ? tiling.keys / mma_warps : copied_rows;
  using Attention =
      WarpAttention<T, config, Scheduler::pack, warp_rows / 16, tiling.keys, tiling.slices>;
  static_assert(tiling.keys <= mma_warps * warp_keys, "a warp copies its keys in one go");
  static_assert(tiling.slices == 1 || tiling.slices == mma_warps, "there is one exchange");
  // The scheduler's state is kept here too, since the main loop needs every register.
  struct Shared {
    tile::SharedTile<T, tiling.rows, config.d> q;
    typename Attention::KeyTile k;
    typename Attention::ValueTile v;
    typename Attention::Exchange exchange;
    WorkTile work;
    ScanState scan_states[tile::warp_size];
  };
  static_assert(sizeof(Shared) == tiling.mma_bytes(config) + bookkeeping_bytes);
  Shared& shared = tile::shared_memory<Shared>();
  const Batch& batch = p.batch;
  const WorkTile& work = shared.work;
  const int warp = tile::warp_index();
  const int first_row = warp / tiling.slices * warp_rows;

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
    const auto copy = [&](bool is_values, int block_key) {
      if (const int row = warp * warp_keys; row < tiling.keys) {
        const KvLocator<T, config> source(batch, work.sequence, work.kv_head, work.keys);
        const int key = block_key + row + tile::lane_index() % warp_keys;
        const int entry = source.entry_of(key);
        if (is_values) {
          copy_rows(shared.v, row, source.locate(batch.v, key, entry), 0, warp_keys);
        } else {
          source.copy_keys(shared.k, row, key, entry, 0, warp_keys);
        }
      }
      tile::commit_copies();
    };
    copy(false, work.last_key);

    typename Attention::Promoted memory;
    Attention attention(batch, work.sequence, rows, shared.exchange);
    attention.promote_to(memory);
    attention.template prepare_queries<0>(shared.q, first_row);
#pragma unroll 1
    for (int left = work.blocks, key = work.last_key; left > 0; --left, key -= tiling.keys) {
      tile::wait_for_copies<0>();
      __syncthreads();
      copy(true, key);
      attention.score(shared.q, first_row, shared.k, key, tile::promotes_at<T, tiling.keys>(key));
      tile::wait_for_copies<0>();
      __syncthreads();
      if (left > 1) copy(false, key - tiling.keys);
      attention.add_values(shared.v);
    }
    attention.store(batch, work.sequence, Scheduler::rows_of(work, first_row));
  }
}

}  // namespace opkiln::attention

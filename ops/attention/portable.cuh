// The prefill kernel for sm_80 and later, and for any head size. Four warps share each block of
// keys: the values load while the scores are made, and the next keys while the values are added.
#pragma once

#include "ops/attention/schedule.cuh"
#include "ops/attention/warp_attention.cuh"

namespace opkiln::attention {

template <class T, Shape shape, Design design>
TILE_DEVICE void prefill_portably(const PrefillParameters& p) {
  using Tiles = Schedule<shape, design>;
  constexpr int warp_rows = design.rows / portable_warps;
  using Attention = WarpAttention<T, shape, Tiles::pack, warp_rows / 16, design.keys>;
  static_assert(design.keys <= portable_warps * copied_rows, "a warp copies its keys in one go");
  // The schedule is kept here too, since the main loop needs every register.
  struct Shared {
    tile::SharedTile<T, design.rows, shape.d> q;
    typename Attention::KeyTile k;
    typename Attention::ValueTile v;
    QueryTile work;
    Window<int, u32> windows[tile::warp_size];
  };
  static_assert(sizeof(Shared) == design.shared_bytes(shape));
  Shared& shared = tile::shared_memory<Shared>();
  const View& view = p.view;
  const QueryTile& work = shared.work;
  const int warp = tile::warp_index();
  const int first_row = warp * warp_rows;

  if (warp == 0) shared.windows[threadIdx.x] = {};
  tile::wait_for_predecessor();
  tile::release_successor();
  for (u32 round = 0;; ++round, __syncthreads()) {
    if (warp == 0) {
      const QueryTile next = Tiles::at(p, round, shared.windows[threadIdx.x]);
      if (threadIdx.x == 0) shared.work = next;
    }
    __syncthreads();
    if (work.blocks == 0) return;

    const RowMap<Tiles::pack> rows = Tiles::rows_of(work, first_row);
    Attention::copy_queries(shared.q, first_row, view, work.sequence, rows);
    const auto copy = [&](auto& to, const Heads& cache, int block_key) {
      if (warp * copied_rows < design.keys) {
        const KeySource<T, shape> source(view, work.sequence, work.kv_head);
        const int key = block_key + warp * copied_rows + tile::lane_index() % copied_rows;
        copy_rows(to, warp * copied_rows, source.locate(cache, key, source.entry_of(key)), 0);
      }
      tile::commit_copies();
    };
    copy(shared.k, view.k, work.last_key);
    const Scaling<shape.capped> scaling(view);
    if (scaling.negates_q) Attention::negate_queries(shared.q, first_row);

    typename Attention::Totals totals;
    Attention attention(view, work.sequence, rows);
    attention.keep_totals_in(totals);
    attention.template match_queries<0>(shared.q, first_row);
#pragma unroll 1
    for (int left = work.blocks, key = work.last_key; left > 0; --left, key -= design.keys) {
      tile::wait_for_copies<0>();
      __syncthreads();
      copy(shared.v, view.v, key);
      attention.weigh(shared.q, first_row, shared.k, scaling, key,
                      restarts_sums<T, design.keys>(key));
      tile::wait_for_copies<0>();
      __syncthreads();
      if (left > 1) copy(shared.k, view.k, key - design.keys);
      attention.add_values(shared.v);
    }
    attention.store(view, work.sequence, Tiles::rows_of(work, first_row));
  }
}

}  // namespace opkiln::attention

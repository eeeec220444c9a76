// Attention by one warp with mma.sync, for the portable prefill kernel and the split kernel.
#pragma once

#include "ops/attention/gather.cuh"
#include "ops/attention/softmax.cuh"
#include "tile/products.cuh"

namespace opkiln::attention {

/// `slabs` times 16 rows, taking `keys` keys at a time. Only the first `live_slabs` are worked on.
template <class T, Shape shape, int pack, int slabs, int keys>
class WarpAttention {
 public:
  static constexpr int value_steps = tile::ceil_div(shape.dv, 16);
  static constexpr bool is_float8 = shape.has_float8_cache;
  static constexpr ColumnOrder order = is_float8 ? ColumnOrder::fours : ColumnOrder::pairs;
  using KeyTile = typename Cache<T, is_float8>::template Tile<keys, shape.d>;
  using ValueTile = typename Cache<T, is_float8>::template Tile<keys, shape.dv>;
  using Totals = TotalMemory<8 * value_steps>[slabs];

  /// Starts copying the warp's queries to the rows of `q` from `q_row` on.
  template <class Tile>
  static TILE_DEVICE void copy_queries(Tile& q, int q_row, const View& view,
                                       const Sequence<int>& sequence, const RowMap<pack>& rows) {
    const u32 row = rows.first_row + tile::lane_index();
    const int token = rows.first_token + row / pack;
    const i64 offset =
        view.q.offset(sequence.index, sequence.q_begin + token, rows.first_head + row % pack);
    const T* own = token < rows.end_token ? static_cast<const T*>(view.q.data) + offset : nullptr;
#pragma unroll
    for (int s = 0; s < slabs; ++s) copy_rows(q, q_row + 16 * s, own, 16 * s);
  }
  /// After the copies have been committed.
  template <class Tile>
  static TILE_DEVICE void negate_queries(Tile& q, int q_row) {
    tile::wait_for_copies<0>();
    __syncwarp();
    for (int s = 0; s < slabs; ++s) negate_rows(q, q_row + 16 * s);
  }

  TILE_DEVICE WarpAttention(const View& view, const Sequence<int>& sequence,
                            const RowMap<pack>& rows, int live_slabs = slabs)
      : mask_(view, sequence, rows), live_slabs_(live_slabs) {}

  /// Before any block that `restarts`.
  TILE_DEVICE void keep_totals_in(Totals& totals) {
#pragma unroll
    for (int s = 0; s < slabs; ++s) totals_[s] = Total(totals[s]);
  }

  /// Before the first block. `pending` groups of copies were committed after that of the queries.
  template <int pending, class Tile>
  TILE_DEVICE void match_queries(Tile& q, int q_row) {
    if constexpr (is_float8) {
      tile::wait_for_copies<pending>();
      __syncwarp();
#pragma unroll
      for (int half = 0; half < 2 * slabs; ++half) {
        if (is_live(half / 2)) row_scales_[half] = match_float8_keys<true>(q, q_row + 8 * half);
      }
    }
  }

  template <class QTile>
  TILE_DEVICE void weigh(const QTile& q, int q_row, const KeyTile& k,
                         const Scaling<shape.capped>& scaling, int first_key,
                         bool restarts = false) {
    float scores[slabs][keys / 2] = {};
    tile::multiply_by_warp(
        scores,
        [&](int s, int column) { return q.fragment(tile::Side::left, q_row + 16 * s, column); }, k,
        [&](int s) { return is_live(s); });
#pragma unroll
    for (int s = 0; s < slabs; ++s) {
      if (!is_live(s)) continue;
      if constexpr (is_float8 && tile::is_same<T, tile::bfloat16>) {
        scale_rows(scores[s], {row_scales_[2 * s], row_scales_[2 * s + 1]});
      }
      scaling.cap(scores[s]);
    }
    // One branch for both edges of all the slabs, as each that is jumped over costs time.
    if (mask_.hides_any(16 * slabs, first_key, keys)) {
#pragma unroll
      for (int s = 0; s < slabs; ++s) mask_.apply(scores[s], first_key, s);
    }
#pragma unroll
    for (int s = 0; s < slabs; ++s) {
      if (!is_live(s)) continue;
      softmax[s].template weigh<Operand<T, shape>>(weights_[s], scores[s], scaling.factor, sums[s],
                                                   totals_[s], restarts);
    }
  }

  TILE_DEVICE void add_values(const ValueTile& v) {
    tile::multiply_by_warp(
        sums, [&](int s, int key) { return weights_[s][key / 16]; }, transposed(v),
        [&](int s) { return is_live(s); });
  }

  TILE_DEVICE void clear_sums() {
#pragma unroll
    for (int i = 0; i < slabs * 8 * value_steps; ++i) sums[i % slabs][i / slabs] = 0;
  }

  TILE_DEVICE void store(const View& view, const Sequence<int>& sequence, RowMap<pack> rows) {
#pragma unroll
    for (int s = 0; s < slabs; ++s, rows.first_row += 16) {
      if (is_live(s))
        store_rows<T, shape.dv, order>(view, sequence, rows, softmax[s], sums[s], totals_[s],
                                       [] {});
    }
  }

  Softmax softmax[slabs];
  float sums[slabs][8 * value_steps] = {};

 private:
  TILE_DEVICE bool is_live(int slab) const { return slab == 0 || slab < live_slabs_; }

  RowMask<pack> mask_;
  Total<8 * value_steps> totals_[slabs];
  tile::Fragment weights_[slabs][keys / 16];
  int live_slabs_;
  float row_scales_[2 * slabs];  ///< Of this lane's rows, with an fp8 cache.
};

}  // namespace opkiln::attention

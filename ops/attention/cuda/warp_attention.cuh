// The main loop's steps for one warp on mma.sync, which prefill_mma.cuh and split_keys.cuh share.
#pragma once

#include "ops/attention/cuda/kv_loads.cuh"
#include "ops/attention/cuda/scores.cuh"
#include "tile/products.cuh"

namespace opkiln::attention {

/// `m_tiles` tiles of 16 rows, by `keys` keys at a time. Tiles past `live_m_tiles` are skipped.
template <class T, Config config, int pack, int m_tiles, int keys>
class WarpAttention {
 public:
  static constexpr int value_steps = tile::ceil_div(config.dv, 16);
  static constexpr bool is_float8 = config.has_float8_cache;
  static constexpr tile::ColumnOrder order =
      is_float8 ? tile::ColumnOrder::fours : tile::ColumnOrder::pairs;
  using KeyTile = typename Cache<T, is_float8>::template Tile<keys, config.d>;
  using ValueTile = typename Cache<T, is_float8>::template Tile<keys, config.dv>;
  using Promoted = tile::PromotedMemory<8 * value_steps>[m_tiles];

  /// Starts copying the warp's queries to the rows of `q` from `q_row` on.
  template <class Tile>
  static TILE_DEVICE void copy_queries(Tile& q, int q_row, const Batch& batch,
                                       const Sequence<int>& sequence, const RowMap<pack>& rows) {
    const u32 row = rows.first_row + tile::lane_index();
    const int token = rows.first_token + row / pack;
    const i64 offset =
        batch.q.offset(sequence.index, sequence.q_begin + token, rows.first_head + row % pack);
    const T* own = token < rows.end_token ? static_cast<const T*>(batch.q.data) + offset : nullptr;
#pragma unroll
    for (int s = 0; s < m_tiles; ++s) copy_rows(q, q_row + 16 * s, own, 16 * s);
  }
  /// For a negative scale. Call it after committing the copies of the queries.
  template <class Tile>
  static TILE_DEVICE void negate_queries(Tile& q, int q_row) {
    tile::wait_for_copies<0>();
    __syncwarp();
    for (int s = 0; s < m_tiles; ++s) negate_rows(q, q_row + 16 * s);
  }

  TILE_DEVICE WarpAttention(const Batch& batch, const Sequence<int>& sequence,
                            const RowMap<pack>& rows, int live_m_tiles = m_tiles)
      : mask_(batch, sequence, rows), live_m_tiles_(live_m_tiles) {}

  /// Gives the promoted sums their memory. Call it before any score() with `promotes`.
  TILE_DEVICE void promote_to(Promoted& memory) {
#pragma unroll
    for (int s = 0; s < m_tiles; ++s) promoted_[s] = tile::PromotedSums(memory[s]);
  }

  /// Converts q to float16 for an fp8 cache. `pending` cp.async groups were committed after q's.
  template <int pending, class Tile>
  TILE_DEVICE void convert_queries(Tile& q, int q_row) {
    if constexpr (is_float8) {
      tile::wait_for_copies<pending>();
      __syncwarp();
#pragma unroll
      for (int half = 0; half < 2 * m_tiles; ++half) {
        if (is_live(half / 2)) row_scales_[half] = convert_q_for_float8<true>(q, q_row + 8 * half);
      }
    }
  }

  /// Computes Q K^T for a block of keys, and its softmax weights P.
  template <class QTile>
  TILE_DEVICE void score(const QTile& q, int q_row, const KeyTile& k,
                         const ScoreScale<config.has_softcap>& scaling, int first_key,
                         bool promotes = false) {
    float scores[m_tiles][keys / 2] = {};
    tile::multiply_by_warp(
        scores,
        [&](int s, int column) { return q.fragment(tile::Side::left, q_row + 16 * s, column); }, k,
        [&](int s) { return is_live(s); });
#pragma unroll
    for (int s = 0; s < m_tiles; ++s) {
      if (!is_live(s)) continue;
      if constexpr (is_float8 && tile::is_same<T, tile::bfloat16>) {
        tile::scale_rows(scores[s], {row_scales_[2 * s], row_scales_[2 * s + 1]});
      }
      scaling.cap(scores[s]);
    }
    // Most blocks need no mask, and skip one branch here instead of two for each m tile.
    if (mask_.hides_any(16 * m_tiles, first_key, keys)) {
#pragma unroll
      for (int s = 0; s < m_tiles; ++s) mask_.apply(scores[s], first_key, s);
    }
#pragma unroll
    for (int s = 0; s < m_tiles; ++s) {
      if (!is_live(s)) continue;
      softmax[s].template step<Operand<T, config>>(weights_[s], scores[s], scaling.factor, sums[s],
                                                   promoted_[s], promotes);
    }
  }

  /// Adds P V to the sums.
  TILE_DEVICE void add_values(const ValueTile& v) {
    tile::multiply_by_warp(
        sums, [&](int s, int key) { return weights_[s][key / 16]; }, transposed(v),
        [&](int s) { return is_live(s); });
  }

  TILE_DEVICE void clear_sums() {
#pragma unroll
    for (int i = 0; i < m_tiles * 8 * value_steps; ++i) sums[i % m_tiles][i / m_tiles] = 0;
  }

  TILE_DEVICE void store(const Batch& batch, const Sequence<int>& sequence, RowMap<pack> rows) {
#pragma unroll
    for (int s = 0; s < m_tiles; ++s, rows.first_row += 16) {
      if (is_live(s))
        store_results<T, config.dv, order>(batch, sequence, rows, softmax[s], sums[s], promoted_[s],
                                           [] {});
    }
  }

  tile::OnlineSoftmax softmax[m_tiles];
  float sums[m_tiles][8 * value_steps] = {};

 private:
  TILE_DEVICE bool is_live(int m_tile) const { return m_tile == 0 || m_tile < live_m_tiles_; }

  RowMask<pack> mask_;
  tile::PromotedSums<8 * value_steps> promoted_[m_tiles];
  tile::Fragment weights_[m_tiles][keys / 16];
  int live_m_tiles_;
  float row_scales_[2 * m_tiles];  ///< What undoes convert_queries() in this lane's rows of scores.
};

}  // namespace opkiln::attention

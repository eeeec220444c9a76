// The main loop's steps for one warp on mma.sync, which prefill_mma.cuh and split_keys.cuh share.
//
// Where a head is too wide for one warp, several take a slice of its columns each. They add up
// their partial scores through shared memory, and each then repeats the same softmax.
#pragma once

#include "ops/attention/cuda/masks.cuh"
#include "tile/products.cuh"

namespace opkiln::attention {

/// A warp's part of the right operand of a product: the rows from `first_row` on, and every
/// `stride`-th step of 16 columns from `first_column` on.
template <class Tile, int stride>
struct OperandSlice {
  using Element = typename Tile::Element;
  static constexpr int columns = tile::ceil_div(Tile::columns, 16 * stride) * 16;

  TILE_DEVICE int column_of(int k) const { return k * stride + first_column; }
  TILE_DEVICE tile::Fragment fragment(tile::Side side, int row, int k) const {
    return whole.fragment(side, first_row + row, column_of(k));
  }

  const Tile& whole;
  int first_row;
  int first_column;
};

/// The shared memory in which slices exchange `count` floats of each lane.
template <int slices, int count>
struct SliceExchange {
  float4 quads[slices][count / 4][tile::warp_size];
};
template <int count>
struct SliceExchange<1, count> {};

/// `m_tiles` tiles of 16 rows, by `keys` keys at a time. Tiles past `live_m_tiles` are skipped.
template <class T, Config config, int pack, int m_tiles, int keys, int slices>
class WarpAttention {
 public:
  static constexpr int width = config.dv / slices;  ///< This warp's columns of the output.
  static constexpr int value_steps = tile::ceil_div(width, 16);
  static constexpr bool is_float8 = config.has_float8_cache;
  static constexpr tile::ColumnOrder order =
      is_float8 ? tile::ColumnOrder::fours : tile::ColumnOrder::pairs;
  using KeyTile = typename Cache<T, is_float8>::template Tile<keys, config.d>;
  using ValueTile = typename Cache<T, is_float8>::template Tile<keys, config.dv>;
  using Exchange = SliceExchange<slices, m_tiles * keys / 2>;
  using Promoted = tile::PromotedMemory<8 * value_steps>[m_tiles];

  static TILE_DEVICE u32 slice() { return threadIdx.x / tile::warp_size % slices; }
  /// Synchronises the warps that share these rows.
  static TILE_DEVICE void sync() {
    constexpr int threads = slices * tile::warp_size;
    if constexpr (slices > 1) {
      tile::named_barrier_sync<threads>(2 + threadIdx.x / threads);
    } else {
      __syncwarp();
    }
  }

  /// Starts copying the queries to the rows of `q` from `q_row` on.
  template <class Tile>
  static TILE_DEVICE void copy_queries(Tile& q, int q_row, const Batch& batch,
                                       const Sequence<int>& sequence, const RowMap<pack>& rows) {
    if (slice() > 0) return;
    const auto* own = query_at<T, config>(batch, sequence, rows, tile::lane_index());
    auto& landing = landing_in<typename Cache<T, config.has_float8_queries>::Element>(q);
#pragma unroll
    for (int s = 0; s < m_tiles; ++s) copy_rows(landing, q_row + 16 * s, own, 16 * s);
  }

  TILE_DEVICE WarpAttention(const Batch& batch, const Sequence<int>& sequence,
                            const RowMap<pack>& rows, Exchange& exchange,
                            int live_m_tiles = m_tiles)
      : scaling_(batch, rows.first_head / config.group),
        mask_(batch, sequence, rows),
        exchange_(exchange),
        live_m_tiles_(live_m_tiles) {}

  /// Gives the promoted sums their memory. Call it before any score() with `promotes`.
  TILE_DEVICE void promote_to(Promoted& memory) {
#pragma unroll
    for (int s = 0; s < m_tiles; ++s) promoted_[s] = tile::PromotedSums(memory[s]);
  }

  /// Negates q for a negative scale, and converts it to float16 for an fp8 cache. Then `pending`
  /// cp.async groups were committed after q's.
  template <int pending, class Tile>
  TILE_DEVICE void prepare_queries(Tile& q, int q_row) {
    if (slice() == 0 && (is_float8 || scaling_.negates_q)) {
      tile::wait_for_copies<is_float8 ? pending : 0>();
      __syncwarp();
      if constexpr (config.has_float8_queries) {
        widen_in_place(q, q_row, 16 * m_tiles);
        __syncwarp();
      }
      for (int s = 0; s < m_tiles && scaling_.negates_q; ++s) negate_rows(q, q_row + 16 * s);
#pragma unroll
      for (int half = 0; half < 2 * m_tiles; ++half) {
        if constexpr (is_float8) {
          if (is_live(half / 2))
            row_scales_[half] = convert_q_for_float8<true>(q, q_row + 8 * half);
        }
      }
    }
    if constexpr (slices > 1 && scales_rows) {
      float4& shared = exchange_.quads[0][0][tile::lane_index()];
      if (slice() == 0) memcpy(&shared, row_scales_, sizeof row_scales_);
      sync();
      memcpy(row_scales_, &shared, sizeof row_scales_);
    }
  }

  /// Computes Q K^T for a block of keys, and its softmax weights P. Slices sync() between calls.
  template <class QTile>
  TILE_DEVICE void score(const QTile& q, int q_row, const KeyTile& k, int first_key,
                         bool promotes = false) {
    float scores[m_tiles][keys / 2] = {};
    const OperandSlice<KeyTile, slices> own{k, 0, static_cast<int>(16 * slice())};
    tile::multiply_by_warp(
        scores,
        [&](int s, int k) {
          return q.fragment(tile::Side::left, q_row + 16 * s, own.column_of(k));
        },
        own, [&](int s) { return is_live(s); });
    if constexpr (slices > 1) add_slices(scores);
#pragma unroll
    for (int s = 0; s < m_tiles; ++s) {
      if (!is_live(s)) continue;
      if constexpr (scales_rows) {
        tile::scale_rows(scores[s], {row_scales_[2 * s], row_scales_[2 * s + 1]});
      }
      scaling_.cap(scores[s]);
    }
    // Most blocks need no mask, and skip one branch here instead of two for each m tile.
    if (mask_.touches(first_key, keys)) {
#pragma unroll
      for (int s = 0; s < m_tiles; ++s) mask_.apply(scores[s], first_key, scaling_, s);
    }
#pragma unroll
    for (int s = 0; s < m_tiles; ++s) {
      if (!is_live(s)) continue;
      softmax[s].template step<Operand<T, config>>(weights_[s], scores[s], scaling_.factor, sums[s],
                                                   promoted_[s], promotes);
    }
  }

  /// Adds P V to the sums.
  TILE_DEVICE void add_values(const ValueTile& v) {
    const auto values = transposed(v);
    tile::multiply_by_warp(
        sums, [&](int s, int key) { return weights_[s][key / 16]; },
        OperandSlice<decltype(values), 1>{values, first_column(), 0},
        [&](int s) { return is_live(s); });
  }

  TILE_DEVICE void clear_sums() {
#pragma unroll
    for (int i = 0; i < m_tiles * 8 * value_steps; ++i) sums[i % m_tiles][i / m_tiles] = 0;
  }

  static TILE_DEVICE int first_column() { return slice() * width; }

  TILE_DEVICE void store(const Batch& batch, const Sequence<int>& sequence, RowMap<pack> rows) {
#pragma unroll
    for (int s = 0; s < m_tiles; ++s, rows.first_row += 16) {
      if (!is_live(s)) continue;
      store_results<T, config, width, order>(
          batch, sequence, rows, softmax[s], sums[s], promoted_[s], [] {}, first_column());
    }
  }

  tile::OnlineSoftmax softmax[m_tiles];
  float sums[m_tiles][8 * value_steps] = {};

 private:
  static constexpr bool scales_rows = is_float8 && tile::is_same<T, tile::bfloat16>;

  TILE_DEVICE bool is_live(int m_tile) const { return m_tile == 0 || m_tile < live_m_tiles_; }

  /// Every slice adds in the same order, so that all have the same bits.
  TILE_DEVICE void add_slices(float (&scores)[m_tiles][keys / 2]) {
    constexpr int quads = keys / 8;
    const int lane = tile::lane_index();
#pragma unroll
    for (int i = 0; i < m_tiles * quads; ++i) {
      const float* own = scores[i / quads] + i % quads * 4;
      exchange_.quads[slice()][i][lane] = {own[0], own[1], own[2], own[3]};
    }
    sync();
#pragma unroll
    for (int i = 0; i < m_tiles * quads * slices; ++i) {
      const int quad = i / slices;
      const float4 part = exchange_.quads[i % slices][quad][lane];
      const float parts[4] = {part.x, part.y, part.z, part.w};
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        float& score = scores[quad / quads][quad % quads * 4 + e];
        score = i % slices == 0 ? parts[e] : score + parts[e];
      }
    }
  }

  const ScoreScale<config> scaling_;
  const RowMask<config, pack, m_tiles> mask_;
  Exchange& exchange_;
  tile::PromotedSums<8 * value_steps> promoted_[m_tiles];
  tile::Fragment weights_[m_tiles][keys / 16];
  int live_m_tiles_;
  float row_scales_[2 * m_tiles];  ///< What undoes prepare_queries() in this lane's rows of scores.
};

}  // namespace opkiln::attention

// Attention by one warp with mma.sync, for the portable prefill kernel and the split kernel.
#pragma once

#include "ops/attention/gather.cuh"
#include "ops/attention/softmax.cuh"

namespace opkiln::attention {

/// `slabs` times 16 rows, taking `keys` keys at a time. Only the first `live_slabs` are worked on.
template <class T, Shape shape, int pack, int slabs, int keys>
class WarpAttention {
 public:
  static constexpr int depth_steps = tile::ceil_div(shape.d, 16);
  static constexpr int value_steps = tile::ceil_div(shape.dv, 16);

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

  template <class QTile, class KTile>
  TILE_DEVICE void weigh(const QTile& q, int q_row, const KTile& k,
                         const Scaling<shape.capped>& scaling, int first_key) {
    float scores[slabs][keys / 2] = {};
#pragma unroll
    for (int step = 0; step < depth_steps; ++step) {
      tile::Fragment left[slabs];
#pragma unroll
      for (int s = 0; s < slabs; ++s) {
        if (is_live(s)) left[s] = q.fragment(tile::Side::left, q_row + 16 * s, 16 * step);
      }
#pragma unroll
      for (int key = 0; key < keys; key += 16) {
        const tile::Fragment right = k.fragment(tile::Side::right, key, 16 * step);
#pragma unroll
        for (int s = 0; s < slabs; ++s) {
          if (is_live(s)) tile::mma<T>(scores[s] + key / 2, left[s], right);
        }
      }
    }
#pragma unroll
    for (int s = 0; s < slabs; ++s) {
      if (!is_live(s)) continue;
      scaling.cap(scores[s]);
      mask_.apply(scores[s], first_key, s);
      softmax[s].template weigh<T>(weights_[s], scores[s], scaling.factor, sums[s]);
    }
  }

  template <class Tile>
  TILE_DEVICE void add_values(const Tile& v) {
#pragma unroll
    for (int key = 0; key < keys; key += 16) {
#pragma unroll
      for (int step = 0; step < value_steps; ++step) {
        const tile::Fragment right = v.transposed_fragment(key, 16 * step);
#pragma unroll
        for (int s = 0; s < slabs; ++s) {
          if (is_live(s)) tile::mma<T>(sums[s] + 8 * step, weights_[s][key / 16], right);
        }
      }
    }
  }

  TILE_DEVICE void store(const View& view, const Sequence<int>& sequence, RowMap<pack> rows,
                         float v_scale) const {
#pragma unroll
    for (int s = 0; s < slabs; ++s, rows.first_row += 16) {
      if (is_live(s)) store_rows<T, shape.dv>(view, sequence, rows, softmax[s], v_scale, sums[s]);
    }
  }

  Softmax softmax[slabs];
  float sums[slabs][8 * value_steps] = {};

 private:
  TILE_DEVICE bool is_live(int slab) const { return slab == 0 || slab < live_slabs_; }

  RowMask<pack> mask_;
  tile::Fragment weights_[slabs][keys / 16];
  int live_slabs_;
};

}  // namespace opkiln::attention

// From products of q and k to scores: the scale, the softcap, and the causal and window masks.
#pragma once

#include "ops/attention/cuda/epilogue.cuh"

namespace opkiln::attention {

/// A score is `factor * cap(product)`, as an exponent of 2. The factor is positive, so that it
/// keeps the order of scores and a masked one stays -inf. A negative scale negates q instead.
template <bool has_softcap>
struct ScoreScale {
  TILE_DEVICE explicit ScoreScale(const Batch& batch) {
    const float scale = batch.scale * read(batch.k_scale);
    negates_q = scale < 0;
    factor = tile::fn::maximum(fabsf(scale), 0x1P-100F);
    if constexpr (has_softcap) {
      slope = batch.caps_scores()
                  ? fminf(tile::fn::divide(factor, batch.softcap), tile::fn::largest)
                  : 0;
      if (slope != 0) factor = batch.softcap;
    }
    factor *= tile::fn::log2_e;
  }

  template <int count>
  TILE_DEVICE void cap(float (&products)[count]) const {
    if constexpr (has_softcap) {
      if (slope == 0) return;
#pragma unroll
      for (float& product : products) product = tile::fn::tanh(product * slope);
    }
  }

  float factor;
  float slope;  ///< 0 if the cap changes no score.
  bool negates_q;
};

/// Hides the keys that a warp's rows must not see: past the end, the diagonal or the window.
template <int pack>
class RowMask {
 public:
  TILE_DEVICE RowMask(const Batch& batch, const Sequence<int>& sequence, const RowMap<pack>& rows)
      : batch_(batch),
        first_end_(batch.visible_keys(sequence, rows.first_token, rows.first_token).end),
        first_row_(rows.first_row) {}

  /// Whether the mask hides any of the `keys` keys from `first_key` on, in the first `rows` rows.
  TILE_DEVICE bool hides_any(int rows, int first_key, int keys) const {
    return end_of(0, first_key) < keys || end_of(rows - 1, first_key) > window();
  }

  /// Masks the 16 rows from 16 * m_tile on. Most blocks reach neither edge, and skip both loops.
  template <int count>
  TILE_DEVICE void apply(float (&scores)[count], int first_key, int m_tile = 0) const {
    const auto row_end = [&](u32 row) { return end_of(16 * m_tile + row, first_key); };
    const int lane = tile::lane_index();
    const auto own_end = [&](int h) { return row_end(lane / 4 + 8 * h) - lane % 4 * 2; };
    if (row_end(0) < 2 * count) {
      const int ends[2] = {own_end(0), own_end(1)};
#pragma unroll
      for (int i = 0; i < count; ++i) {
        if (i / 4 * 8 + i % 2 >= ends[i / 2 % 2]) scores[i] = -tile::infinity;
      }
    }
    if (row_end(15) > window()) {
      const int begins[2] = {own_end(0) - window(), own_end(1) - window()};
#pragma unroll
      for (int i = 0; i < count; ++i) {
        if (i / 4 * 8 + i % 2 < begins[i / 2 % 2]) scores[i] = -tile::infinity;
      }
    }
  }

 private:
  TILE_DEVICE int window() const { return static_cast<int>(batch_.window); }
  /// Where the keys that a row sees end, counted from `first_key`.
  TILE_DEVICE int end_of(u32 row, int first_key) const {
    return first_end_ - first_key + static_cast<int>(batch_.causal ? (first_row_ + row) / pack : 0);
  }

  const Batch& batch_;
  int first_end_;
  int first_row_;
};

}  // namespace opkiln::attention

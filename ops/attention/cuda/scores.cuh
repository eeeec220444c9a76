// From products of q and k to scores: the scale, the softcap and a mask's bias.
#pragma once

#include "ops/attention/cuda/epilogue.cuh"

namespace opkiln::attention {

/// A score is `factor * cap(product)`, as an exponent of 2. The factor is positive, so that it
/// keeps the order of scores and a masked one stays -inf. A negative scale negates q instead.
template <Config config>
struct ScoreScale {
  TILE_DEVICE explicit ScoreScale(const Batch& batch, int kv_head = 0) {
    const int index = config.has_head_scales ? kv_head : 0;
    const float scale = batch.scale * read(batch.q_scale, index) * read(batch.k_scale, index);
    negates_q = scale < 0;
    factor = tile::fn::maximum(fabsf(scale), 0x1P-100F);
    if constexpr (config.has_softcap) {
      slope = batch.caps_scores()
                  ? fminf(tile::fn::divide(factor, batch.softcap), tile::fn::largest)
                  : 0;
      if (slope != 0) factor = batch.softcap;
    }
    factor *= tile::fn::log2_e;
  }

  template <int count>
  TILE_DEVICE void cap(float (&products)[count]) const {
    if constexpr (config.has_softcap) {
      if (slope == 0) return;
#pragma unroll
      for (float& product : products) product = tile::fn::tanh(product * slope);
    }
  }

  /// A capped product whose score has gained `bias`. Masks hold the lowest finite number, which has
  /// to stay finite: so these round toward zero, and saturate with room for the factor.
  TILE_DEVICE float with_bias(float product, float bias) const {
    return __fmaf_rz(__fmul_rz(bias, 4 * tile::fn::log2_e), tile::fn::divide(0.25F, factor),
                     product);
  }

  float factor;
  float slope;  ///< 0 if the cap changes no score.
  bool negates_q;
};

}  // namespace opkiln::attention

// A product of moe for very few picks and 4-bit weights: each pick is a row of its own, whose
// expert's weight is spread evenly over a share of the SMs.
#pragma once

#include "ops/moe/cuda/parameters.cuh"
#include "tile/product/few_rows.cuh"

namespace opkiln::moe {

/// With `gathers`, a has a row for each token.
template <class FewRows, bool gathers, int view_count>
TILE_DEVICE void multiply_pick(const PickParameters<view_count>& p) {
  if (!p.product.constant_weight) tile::wait_for_predecessor();
  tile::release_successor();
  const int pick = blockIdx.y;
  const int expert = p.picks.expert_of(p.picks.id_of(pick));
  if (expert == p.picks.experts) return tile::wait_for_predecessor();
  FewRows::run_on(p.product,
                  {expert, gathers ? static_cast<int>(p.picks.token_of(pick)) : pick, pick});
}

}  // namespace opkiln::moe

// How the weights and the states lie, for the tuned CUDA kernel's TapOrder.
#include "ops/causal_conv/declared.hpp"

namespace opkiln::causal_conv {
namespace {

std::int64_t tap_order(const Tensor& taps) {
  const auto is_aligned = [&](int axis) {
    return taps.size(axis) <= 1 || taps.stride(axis) * size_of(taps.dtype) % max_alignment == 0;
  };
  if (taps.alignment() < max_alignment || (taps.rank() == 3 && !is_aligned(0))) return 0;
  if (taps.stride(-2) == 1 && is_aligned(-1)) return 2;
  return taps.stride(-1) == 1 && taps.stride(-2) == taps.size(-1) ? 1 : 0;
}

}  // namespace

Constants judge_layouts(const Problem& problem, const Target& /*target*/) {
  const CallView call(problem);
  return {tap_order(*call.weight), tap_order(*call.state)};
}

}  // namespace opkiln::causal_conv

// The layouts that the tuned CUDA kernels take, where a kernel's `aligned` cannot say them.
#include <utility>

#include "ops/linear_attention/declared.hpp"

namespace opkiln::linear_attention {
namespace {

bool has_aligned_rows(const Tensor& tensor, int bytes) {
  return tensor.stride(-1) == 1 && tensor.row_alignment() >= bytes;
}

}  // namespace

Constants judge_layouts(const Problem& problem, const Target& /*target*/) {
  const CallView call(problem);
  Tensor state = *call.state;
  const bool values_first = state.stride(-1) != 1;
  if (values_first) {
    std::swap(state.shape[2], state.shape[3]);
    std::swap(state.strides[2], state.strides[3]);
  }
  bool suits_chunks = call.q->dtype != DType::float32 && call.d % 16 == 0;
  if (call.decay && call.features > 1) {
    suits_chunks &= has_aligned_rows(*call.decay, 2 * size_of(call.decay->dtype)) &&
                    std::in_range<int>(call.decay->stride(0) * size_of(call.decay->dtype));
  }
  return {values_first, has_aligned_rows(state, max_alignment), suits_chunks};
}

}  // namespace opkiln::linear_attention

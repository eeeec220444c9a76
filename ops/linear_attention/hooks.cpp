// What linear_attention.op cannot say: the rules of its gates, its tolerance, and its examples.
#include <cmath>

#include "core/fail.hpp"
#include "core/reading.hpp"
#include "ops/linear_attention/declared.hpp"

namespace opkiln::linear_attention {

void check_gates(Inference& inference) {
  const CallView call(inference);
  const Op& op = *inference.call.op;
  if (call.decay && call.decay->rank() > 3) {
    op.refuse(fmt::format("decay has shape {}, expected [tokens, heads] or [tokens, heads, d]",
                          to_string(call.decay->shape)));
  }
  if (call.beta_from == "sigmoid" && !call.beta) op.refuse("beta_from=\"sigmoid\" needs beta");
  if (call.beta_from == "dt" && (call.beta || !call.a_log || call.features != 1)) {
    op.refuse("beta_from=\"dt\" needs a_log, one decay for each head, and no beta");
  }
}

/// The chunked kernels round what they multiply to the dtype of q.
Tolerance tolerance(const Problem& problem) {
  const CallView call(problem);
  if (!call.offsets || call.q->dtype == DType::float32) return {};
  const bool is_coarse = call.q->dtype == DType::bfloat16 || call.state->dtype == DType::bfloat16;
  return {.noise = is_coarse ? 0x1p-8 : 0x1p-11, .noise_spread = 8};
}

void complete_gates(const Workload& /*workload*/, Call& example) {
  const CallView call(example);
  for (const TensorArgument& gate : {call.decay, call.dt_bias}) {
    if (!gate || gate->size(-1) != 1) continue;
    Extents shape = gate->shape;
    shape.pop_back();
    example.inputs[gate.slot] = Tensor::fake(shape, gate->dtype);
  }
}

/// The delta rule is stable only for keys of about unit length.
void fill_keys(const Call& host, std::uint64_t /*seed*/) {
  const CallView call(host);
  if (!call.delta || call.normalize) return;
  const std::int64_t d = call.k->size(2);
  for (std::int64_t row = 0; row * d < call.k->numel(); ++row) {
    const std::vector<double> key = read_row(*call.k, row);
    double squares = 1e-6;
    for (const double x : key) squares += x * x;
    for (std::int64_t i = 0; i < d; ++i) {
      write_element(*call.k, (row * d) + i, key[static_cast<std::size_t>(i)] / std::sqrt(squares));
    }
  }
}

}  // namespace opkiln::linear_attention

// The gates and the states of a call, as all the tuned kernels read them.
#pragma once

#include "tile/sequence_scan.cuh"

using namespace tile;

constexpr bool decays_per_feature = has_decay && features > 1;
constexpr float norm_epsilon = 1e-6F;

TILE_DEVICE int key_head_of(int head) { return head / (heads / key_heads); }
TILE_DEVICE float query_scale(const Arguments& p) { return has_scale ? p.scale : 1 / sqrtf(d); }
TILE_DEVICE float inverse_norm(float squares) {
  return normalize ? fn::rsqrt(squares + norm_epsilon) : 1;
}

/// The first element at these indices, or zero if the tensor is absent. Unlike get(), it checks no
/// bounds and does not convert, so nothing waits for the load.
template <class Tensor>
TILE_DEVICE auto element_of(const Tensor& tensor, int first, int second = 0) {
  if constexpr (!Tensor::is_present) return typename Tensor::Element{};
  return tensor.data()[first * tensor.stride(0) + second * tensor.stride(Tensor::rank > 1)];
}

/// Turns a head's elements of `decay` into base-2 logarithms.
class DecayRule {
 public:
  DecayRule() = default;
  TILE_DEVICE DecayRule(const Arguments& p, int head)
      : least_(p.dt_min), most_(p.dt_max), a_log_(element_of(p.a_log, head)) {}

  TILE_DEVICE float bounded(float dt) const {
    const float floored = has_dt_min ? fn::maximum(dt, least_) : dt;
    return has_dt_max ? fn::minimum(floored, most_) : floored;
  }
  TILE_DEVICE float dt(float given, float bias) const {
    return bounded(fn::softplus(given + bias));
  }
  TILE_DEVICE float logarithm_of(float dt) const {
    return dt * (-fn::log2_e * fn::exp(to_float(a_log_)));
  }
  TILE_DEVICE float logarithm(float given, float bias) const {
    return has_a_log ? logarithm_of(dt(given, bias)) : fn::log2_e * given;
  }

 private:
  float least_;
  float most_;
  a_log_type a_log_;
};

/// What a token has once for each head. Making it starts the loads, and asking it waits for them.
class Gates {
 public:
  Gates() = default;
  TILE_DEVICE Gates(const Arguments& p, int token, int head)
      : rule_(p, head),
        decay_(element_of(p.decay, token, head)),
        bias_(element_of(p.dt_bias, head)),
        beta_(element_of(p.beta, token, head)) {}

  TILE_DEVICE const DecayRule& rule() const { return rule_; }
  TILE_DEVICE float log2_decay() const {
    return rule_.logarithm(to_float(decay_), to_float(bias_));
  }
  TILE_DEVICE float beta() const {
    if constexpr (same_text(beta_from, "dt")) return rule_.dt(to_float(decay_), to_float(bias_));
    if constexpr (same_text(beta_from, "sigmoid")) return fn::sigmoid(to_float(beta_));
    return has_beta ? to_float(beta_) : 1;
  }

  static TILE_DEVICE void prefetch(const Arguments& p, int token, int head) {
    const auto row_of = [&](const auto& gate) {
      return gate.data() + token * gate.stride(0) + head * gate.stride(1);
    };
    if (has_beta) prefetch_to_l2(row_of(p.beta));
#pragma unroll
    for (int i = 0; has_decay && i < features; i += 64 / sizeof(decay_type)) {
      prefetch_to_l2(row_of(p.decay) + i * p.decay.stride(2));
    }
  }

 private:
  DecayRule rule_;
  decay_type decay_;
  dt_bias_type bias_;
  beta_type beta_;
};

constexpr Access dense{.aligned = true, .whole_chunks = true, .alignment = 16};

/// One head's state as it is stored: [dv, d] if `values_first`, and else [d, dv]. With an opaque
/// stride, no loop keeps the offsets of its rows in registers.
TILE_DEVICE auto stored_state(const Arguments& p, int row, int head) {
  return Matrix<state_type, dense>{
      p.state.data() + row * p.state.stride(0) + head * p.state.stride(1), values_first ? dv : d,
      values_first ? d : dv, opaque(p.state.stride(values_first ? 3 : 2)), 1};
}

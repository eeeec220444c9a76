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

/// Turns a head's elements of `decay` into base-2 logarithms.
class DecayRule {
 public:
  TILE_DEVICE DecayRule(const Arguments& p, int head)
      : p_(p), rate_(has_a_log ? -fn::log2_e * fn::exp(p.a_log.get(head)) : fn::log2_e) {}

  TILE_DEVICE float dt(float given, float bias) const {
    const float dt = fn::softplus(given + bias);
    const float floored = has_dt_min ? fn::maximum(dt, p_.dt_min) : dt;
    return has_dt_max ? fn::minimum(floored, p_.dt_max) : floored;
  }
  TILE_DEVICE float logarithm(float given, float bias) const {
    return rate_ * (has_a_log ? dt(given, bias) : given);
  }

 private:
  const Arguments& p_;
  float rate_;
};

/// What a token has once for each head. Making it starts the loads, and asking it waits for them.
class Gates {
 public:
  TILE_DEVICE Gates(const Arguments& p, int token, int head)
      : rule_(p, head),
        decay_(p.decay.get(token, head, 0)),
        bias_(p.dt_bias.get(head, 0)),
        beta_(has_beta ? p.beta.get(token, head) : 1) {}

  TILE_DEVICE float log2_decay() const { return rule_.logarithm(decay_, bias_); }
  TILE_DEVICE float beta() const {
    if constexpr (same_text(beta_from, "dt")) return rule_.dt(decay_, bias_);
    return same_text(beta_from, "sigmoid") ? fn::sigmoid(beta_) : beta_;
  }

 private:
  DecayRule rule_;
  float decay_;
  float bias_;
  float beta_;
};

/// One head's state as it is stored: [dv, d] if `values_first`, and else [d, dv].
TILE_DEVICE auto stored_state(const Arguments& p, int row, int head) {
  constexpr Access dense{.aligned = true, .whole_chunks = true, .alignment = 16};
  return Matrix<state_type, dense>{
      p.state.data() + row * p.state.stride(0) + head * p.state.stride(1), values_first ? dv : d,
      values_first ? d : dv, p.state.stride(values_first ? 3 : 2), 1};
}

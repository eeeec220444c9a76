// Turns a block of one head's tokens into the floats that its steps read. kernel.cpp includes this
// once for each SIMD target, so it has no include guard.
#include "cpu/matrix-inl.hpp"
#include "expression/simd-inl.hpp"
#include "ops/linear_attention/cpu/scratch.hpp"
#include "ops/linear_attention/declared.hpp"
#include "tile/formula/sequences.cuh"

HWY_BEFORE_NAMESPACE();
namespace opkiln::linear_attention::HWY_NAMESPACE {

using namespace cpu::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)
namespace fn = expression::HWY_NAMESPACE::fn;
using fn::all;

struct Block {
  /// Its part of a tensor of [tokens, heads, width].
  [[nodiscard]] Matrix of(const auto& tensor, i64 tensor_head) const {
    return Matrix::in(tensor, {first, tensor_head}, 0, count, 2, tensor.size(2));
  }

  i64 head;
  i64 key_head;
  i64 first;
  i64 count;
};

/// Leaves the decay's factors in `factors` if each token has one, and otherwise in the scratch.
HWY_INLINE void prepare_gates(const Arguments& p, const Block& block, Scratch& s, float* factors) {
  const auto read_tokens = [&](const auto& tensor, float* to) HWY_ATTR {
    widen(Matrix::in(tensor, {block.first, block.head}, 1, 1, 0, block.count), to, 0);
  };
  const Floats rate = all(p.has_a_log ? -std::exp(p.a_log.get(block.head)) : 0);
  // Replaces a logarithm or a raw decay by its factor, and returns dt.
  const auto exponentiate = [&](float* decay, Floats bias) HWY_ATTR {
    Floats dt = load(decay);
    if (p.has_a_log) dt = fn::maximum(fn::softplus(hn::Add(dt, bias)), all(p.dt_min));
    if (p.has_dt_max) dt = fn::minimum(dt, all(p.dt_max));
    store(fn::exp(p.has_a_log ? hn::Mul(rate, dt) : dt), decay);
    return dt;
  };

  float* const betas = s.betas.data();
  p.has_beta ? read_tokens(p.beta, betas) : s.betas.fill(1);
  for (i64 t = 0; p.beta_from == "sigmoid" && t < block.count; t += lanes) {
    store(fn::sigmoid(load(betas + t)), betas + t);
  }
  if (!p.has_decay) {
    std::fill_n(factors, block.count, 1);
  } else if (p.features > 1) {
    float* const biases = s.recall_keys;  // They are written only later.
    if (p.has_dt_bias) widen(Matrix::in(p.dt_bias, {block.head}, 0, 1, 1, p.d), biases, 0);
    widen(block.of(p.decay, block.head), s.decays, s.key_pitch);
    for (i64 t = 0; t < block.count; ++t) {
      for (i64 i = 0; i < p.d; i += lanes) {
        exponentiate(s.decays + (t * s.key_pitch) + i, p.has_dt_bias ? load(biases + i) : all(0));
      }
    }
  } else if (p.features == 1) {
    read_tokens(p.decay, factors);
    for (i64 t = 0; t < block.count; t += lanes) {
      const Floats dt = exponentiate(factors + t, all(p.dt_bias.get(block.head, 0)));
      if (p.beta_from == "dt") store(dt, betas + t);
    }
  }
}

template <class T>
HWY_INLINE float dot(const float* a, const T* b, i64 size) {
  Floats sum = all(0);
  for (i64 i = 0; i < size; i += lanes) sum = hn::MulAdd(load(a + i), load(b + i), sum);
  return sum_of_lanes(sum);
}

HWY_INLINE float inverse_length(const float* row, i64 size) {
  return 1 / std::sqrt(dot(row, row, size) + 1e-6F);
}

/// A token defers its decay while the product of the deferred factors stays above this. Its query
/// is multiplied by the product and its key divided, which spares each element of the state a
/// multiplication. That costs a float none of its digits, and only this much of its range.
inline constexpr float least_deferred_decay = 0x1p-20F;

HWY_NOINLINE inline void prepare(const Arguments& p, const Block& block, i64 slot, Scratch& s) {
  float factors[block_tokens] = {};
  prepare_gates(p, block, s, factors);
  widen(block.of(p.q, block.key_head), s.queries, s.key_pitch);
  widen(block.of(p.k, block.key_head), s.keys, s.key_pitch);
  widen(block.of(p.v, block.head), s.values, s.value_pitch);

  const i64 d = p.d;
  const bool by_feature = p.has_decay && p.features > 1;
  const bool delta = p.delta;
  const float scale = p.has_scale ? p.scale : 1 / std::sqrt(static_cast<float>(d));
  for (i64 t = 0; t < block.count; ++t) {
    float* const query = s.queries + (t * s.key_pitch);
    float* const key = s.keys + (t * s.key_pitch);
    float* const recall_key = s.recall_keys + (t * s.key_pitch);
    float* const decay = s.decays + (t * s.key_pitch);
    const float* const deferred = t > 0 && s.defers_decay[t - 1] ? decay - s.key_pitch : nullptr;
    const Floats factor = all(factors[t]);
    Floats least = all(1);
    for (i64 i = 0; i < d; i += lanes) {
      Floats product = by_feature ? load(decay + i) : factor;
      if (deferred != nullptr) product = hn::Mul(product, load(deferred + i));
      store(product, decay + i);
      least = hn::Min(least, product);
    }
    // A state that is saved, or that the next block takes, has to be the true one.
    s.snapshot_rows[t] = tile::snapshot_row(p, block.first + t, slot);
    const bool defers = t + 1 < block.count && s.snapshot_rows[t] < 0 &&
                        hn::AllTrue(f32, hn::Gt(least, all(least_deferred_decay)));
    s.defers_decay[t] = defers;

    const Floats query_scale = all(p.normalize ? scale * inverse_length(query, d) : scale);
    const Floats key_scale = all(p.normalize ? inverse_length(key, d) : 1);
    Floats inverse = all(1);
    for (i64 i = 0; i < d; i += lanes) {
      const Floats product = load(decay + i);
      const Floats q = hn::Mul(load(query + i), query_scale);
      const Floats k = hn::Mul(load(key + i), key_scale);
      if (defers && (by_feature || i == 0)) inverse = hn::Div(all(1), product);
      if (delta) store(hn::Mul(k, product), recall_key + i);
      store(defers ? hn::Mul(q, product) : q, query + i);
      store(hn::Mul(k, inverse), key + i);
    }
    for (i64 back = 1; delta && back < pass_tokens && back <= t; ++back) {
      s.overlaps[t][back - 1] = dot(recall_key, key - (back * s.key_pitch), d);
    }
  }
}

}  // namespace opkiln::linear_attention::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

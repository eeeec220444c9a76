// The recurrence on a strip of a state's columns, which stays in the first cache for a block of
// tokens. kernel.cpp includes this once for each SIMD target, so it has no include guard.
#include "cpu/simd-inl.hpp"
#include "ops/linear_attention/cpu/scratch.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::linear_attention::HWY_NAMESPACE {

using namespace cpu::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

/// A step keeps three registers for each of them.
inline constexpr int strip_vectors = vector_registers / 8;
inline constexpr i64 strip_columns = strip_vectors * lanes;
static_assert(widest_strip % strip_columns == 0);

/// Memory to ask for a little at a time, so that it arrives during the arithmetic.
struct Lookahead {
  HWY_INLINE void advance() {
    if (next == end) return;
    for (i64 i = 0; i < step; i += 64) prefetch_far(next + i);
    next += step;
  }

  static constexpr i64 step = HWY_MAX(strip_columns * 2, 64);
  const std::byte* next = nullptr;
  const std::byte* end = nullptr;  ///< A whole number of steps after `next`.
};

struct Strip {
  /// Starts the delta rule at a block's first token. Each step then recalls for the next.
  HWY_INLINE void recall(const Scratch& s) {
    for (Floats& sum : recalled) sum = hn::Zero(f32);
    for (i64 i = 0; i < d; ++i) {
      ahead.advance();
      const Floats key = hn::Set(f32, s.recall_keys[i]);
      for (int j = 0; j < strip_vectors; ++j) {
        recalled[j] = hn::MulAdd(key, load(state + (i * strip_columns) + (j * lanes)), recalled[j]);
      }
    }
  }

  /// Updates the state, and reads it with this token's query and the next one's key, in one pass.
  template <bool Decays, bool Recalls>
  HWY_INLINE void step(const Scratch& s, i64 t) {
    const float* const query = s.queries + (t * s.key_pitch);
    const float* const key = s.keys + (t * s.key_pitch);
    const float* const decay = s.decays + (t * s.key_pitch);
    const float* const next_key = s.recall_keys + ((t + 1) * s.key_pitch);
    float* const value = s.values + (t * s.value_pitch) + column;
    Floats update[strip_vectors];
    Floats result[strip_vectors];
    for (int j = 0; j < strip_vectors; ++j) {
      update[j] =
          hn::Mul(hn::Set(f32, s.betas[t]), hn::Sub(load(value + (j * lanes)), recalled[j]));
      result[j] = recalled[j] = hn::Zero(f32);
    }
    for (i64 i = 0; i < d; ++i) {
      ahead.advance();
      float* const row = state + (i * strip_columns);
      const Floats q = hn::Set(f32, query[i]);
      const Floats k = hn::Set(f32, key[i]);
      const Floats factor = hn::Set(f32, Decays ? decay[i] : 1);
      const Floats next_k = hn::Set(f32, Recalls ? next_key[i] : 0);
      for (int j = 0; j < strip_vectors; ++j) {
        Floats element = load(row + (j * lanes));
        if constexpr (Decays) element = hn::Mul(element, factor);
        element = hn::MulAdd(k, update[j], element);
        store(element, row + (j * lanes));
        result[j] = hn::MulAdd(q, element, result[j]);
        if constexpr (Recalls) recalled[j] = hn::MulAdd(next_k, element, recalled[j]);
      }
    }
    for (int j = 0; j < strip_vectors; ++j) {
      if (skip != 0)
        result[j] = hn::MulAdd(hn::Set(f32, skip), load(value + (j * lanes)), result[j]);
      store(result[j], value + (j * lanes));
    }
  }

  HWY_INLINE void step(const Scratch& s, i64 t, bool recalls) {
    if (s.defers_decay[t]) {
      recalls ? step<false, true>(s, t) : step<false, false>(s, t);
    } else {
      recalls ? step<true, true>(s, t) : step<true, false>(s, t);
    }
  }

  float* state;  ///< [d, strip_columns]
  i64 d;
  i64 column;
  float skip;
  Lookahead ahead;
  Floats recalled[strip_vectors] = {};
};

}  // namespace opkiln::linear_attention::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

// The recurrence on a strip of a state's columns, which stays in the first cache for a block of
// tokens. kernel.cpp includes this once for each SIMD target, so it has no include guard.
#include "cpu/matrix-inl.hpp"
#include "ops/linear_attention/cpu/scratch.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::linear_attention::HWY_NAMESPACE {

using namespace cpu::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

/// A pass keeps two registers for each of them and each of its tokens.
inline constexpr int strip_vectors = vector_registers / 8;
inline constexpr i64 strip_columns = strip_vectors * lanes;
static_assert(widest_strip % strip_columns == 0);

/// The bytes that a loop asks for at each row, so that a decode's two loops cover a float32 state.
inline constexpr i64 prefetched_per_row = strip_columns * 2;

/// Otherwise GCC loads the vector again for each product, and the loads set the pace.
HWY_INLINE Floats in_register(Floats vector) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  asm("" : "+v"(vector.raw));
#endif
  return vector;
}

template <class T>
struct Strip {
  /// Runs one pass of the tokens from `first` on, and returns the next token.
  HWY_INLINE i64 advance(const Scratch& s, i64 first) {
    static_assert(pass_tokens == 3);
    // A block's last token never defers, so this stays inside it.
    int deferring = 0;
    while (deferring < pass_tokens && s.defers_decay[first + deferring]) ++deferring;
    if (deferring == pass_tokens) return run<pass_tokens, false>(s, first);
    if (deferring == pass_tokens - 1) return run<pass_tokens, true>(s, first);
    return deferring > 0 ? run<2, true>(s, first) : run<1, true>(s, first);
  }

  /// What each token adds to the state, before the product with its key.
  template <int Tokens>
  HWY_INLINE void find_updates(const Scratch& s, i64 first,
                               Floats (&updates)[Tokens][strip_vectors]) {
    Floats recalled[Tokens][strip_vectors] = {};
    const float* const keys = s.recall_keys + (first * s.key_pitch);
    for (i64 i = 0; delta && i < d; ++i) {
      if constexpr (Tokens == 1) ahead.advance(prefetched_per_row);
      for (int j = 0; j < strip_vectors; ++j) {
        const Floats element = in_register(load(state_at(i, j)));
        for (int t = 0; t < Tokens; ++t) {
          recalled[t][j] =
              hn::MulAdd(hn::Set(f32, keys[(t * s.key_pitch) + i]), element, recalled[t][j]);
        }
      }
    }
    // Unless these loops are unrolled early, GCC keeps the sums above in memory.
#pragma GCC unroll 3
    for (int t = 0; t < Tokens; ++t) {
#pragma GCC unroll 4
      for (int j = 0; j < strip_vectors; ++j) {
        // The state does not yet hold the updates of this pass's earlier tokens.
        for (int back = 1; back <= t; ++back) {
          if (!delta) continue;
          const Floats overlap = hn::Set(f32, s.overlaps[first + t][back - 1]);
          recalled[t][j] = hn::MulAdd(overlap, updates[t - back][j], recalled[t][j]);
        }
        const Floats error = hn::Sub(load(value_at(s, first + t, j)), recalled[t][j]);
        updates[t][j] = hn::Mul(hn::Set(f32, s.betas[first + t]), error);
      }
    }
  }

  /// Updates and reads the state for tokens of which only the last may decay it.
  template <int Tokens, bool Decays>
  HWY_INLINE i64 run(const Scratch& s, i64 first) {
    Floats updates[Tokens][strip_vectors];
    find_updates(s, first, updates);
    const float* const queries = s.queries + (first * s.key_pitch);
    const float* const keys = s.keys + (first * s.key_pitch);
    const float* const decay = s.decays + ((first + Tokens - 1) * s.key_pitch);
    Floats results[Tokens][strip_vectors] = {};
    for (i64 i = 0; i < d; ++i) {
      ahead.advance(prefetched_per_row);
      Floats row[strip_vectors];
      for (int j = 0; j < strip_vectors; ++j) row[j] = load(state_at(i, j));
      for (int t = 0; t < Tokens; ++t) {
        const Floats q = hn::Set(f32, queries[(t * s.key_pitch) + i]);
        const Floats k = hn::Set(f32, keys[(t * s.key_pitch) + i]);
        for (int j = 0; j < strip_vectors; ++j) {
          if (Decays && t == Tokens - 1) row[j] = hn::Mul(row[j], hn::Set(f32, decay[i]));
          row[j] = hn::MulAdd(k, updates[t][j], row[j]);
          results[t][j] = hn::MulAdd(q, row[j], results[t][j]);
        }
      }
      for (int j = 0; j < strip_vectors; ++j) store(row[j], state_at(i, j));
    }
#pragma GCC unroll 3
    for (int t = 0; t < Tokens; ++t) {
#pragma GCC unroll 4
      for (int j = 0; j < strip_vectors; ++j) {
        float* const value = value_at(s, first + t, j);
        store(
            skip == 0 ? results[t][j] : hn::MulAdd(hn::Set(f32, skip), load(value), results[t][j]),
            value);
      }
    }
    return first + Tokens;
  }

  [[nodiscard]] T* state_at(i64 feature, i64 vector) const {
    return state + (feature * pitch) + (vector * lanes);
  }
  [[nodiscard]] float* value_at(const Scratch& s, i64 token, i64 vector) const {
    return s.values + (token * s.value_pitch) + column + (vector * lanes);
  }

  T* state;  ///< [d, strip_columns]
  i64 pitch;
  i64 d;
  i64 column;
  bool delta;
  float skip;
  Lookahead ahead;
};

}  // namespace opkiln::linear_attention::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

// One token's step on a state where it lies in the pool, which spares a decode two copies of it.
// kernel.cpp includes this last, once for each SIMD target, so it has no include guard.
#include "cpu/matrix-inl.hpp"
#include "ops/linear_attention/cpu/scratch.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::linear_attention::HWY_NAMESPACE {

/// The step on one column, whose `d` elements are contiguous. Returns its product with the query.
template <class T>
HWY_INLINE float step_column(T* column, i64 d, float value, bool delta, const Scratch& s) {
  const Floats update =
      hn::Set(f32, s.betas[0] * (delta ? value - dot(s.recall_keys, column, d) : value));
  const float* const query = s.queries;
  const float* const key = s.keys;
  const float* const decay = s.decays;
  Floats result = hn::Zero(f32);
  for (i64 i = 0; i < d; i += lanes) {
    const Floats element =
        hn::MulAdd(load(key + i), update, hn::Mul(load(column + i), load(decay + i)));
    store(element, column + i);
    result = hn::MulAdd(load(query + i), element, result);
  }
  return sum_of_lanes(result);
}

inline bool steps_in_place(const Matrix& state) {
  if (state.columns.stride == 1) return state.columns.size % strip_columns == 0;
  return state.rows.stride == 1 && state.rows.size % lanes == 0;
}

HWY_NOINLINE HWY_FLATTEN inline void step_in_place(const Matrix state, bool delta, float skip,
                                                   const Scratch& s, Lookahead ahead) {
  const i64 d = state.rows.size;
  with_element_type(state.dtype, [&]<class T>(std::type_identity<T>) HWY_ATTR {
    T* const first = static_cast<T*>(state.data);
    if (state.columns.stride == 1) {
      Strip<T> strip{
          .pitch = state.rows.stride, .d = d, .delta = delta, .skip = skip, .ahead = ahead};
      for (; strip.column < state.columns.size; strip.column += strip_columns) {
        strip.state = first + strip.column;
        strip.template run<1, true>(s, 0);
      }
      return;
    }
    for (i64 column = 0; column < state.columns.size; ++column) {
      ahead.advance(d * i64{sizeof(T)});
      float& value = s.values[column];
      const float result = step_column(first + (column * state.columns.stride), d, value, delta, s);
      value = skip == 0 ? result : result + (skip * value);
    }
  });
}

}  // namespace opkiln::linear_attention::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

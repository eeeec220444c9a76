// The steps that both ways of attending on the CPU take.
//
// Highway compiles this once for each target, as it does "cpu/simd-inl.hpp".
#if defined(OPKILN_ATTENTION_CPU_STEPS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef OPKILN_ATTENTION_CPU_STEPS_INL
#undef OPKILN_ATTENTION_CPU_STEPS_INL
#else
#define OPKILN_ATTENTION_CPU_STEPS_INL
#endif

#include "cpu/float8-inl.hpp"
#include "expression/simd-inl.hpp"
#include "ops/attention/cpu_task.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::attention::HWY_NAMESPACE {

using namespace cpu::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)
namespace fn = expression::HWY_NAMESPACE::fn;
using fn::all;

inline constexpr float hidden_score = -fn::infinity;

/// exp(x) for x <= 0, in half the steps of the general one. Exact at 0, and NaN stays NaN.
HWY_INLINE Floats weight_of(Floats x) {
  // 2^f on [-0.5, 0.5], with a relative error of 1e-7.
  static constexpr float exp2[] = {0.00132647273F, 0.00967151299F, 0.0555073358F,
                                   0.240222424F,   0.693147004F,   1};
  const Floats log2e = all(std::numbers::log2e_v<float>);
  // Adding this leaves a whole number in the lowest bits, with float32's exponent bias.
  const Floats rounder = all(0x1.8p23F + 127);
  const Floats biased = hn::MulAdd(x, log2e, rounder);
  const Floats fraction = hn::MulSub(x, log2e, hn::Sub(biased, rounder));
  const Floats power =
      hn::BitCast(f32, hn::ShiftLeft<23>(hn::BitCast(hn::DFromV<Words>(), biased)));
  // Zero stands in for subnormal weights, which are slow.
  return hn::IfThenZeroElse(hn::Lt(x, all(-87)), hn::Mul(fn::polynomial(exp2, fraction), power));
}

/// What is taken from scores before weight_of(). A row that has seen no key has no peak yet.
HWY_INLINE Floats base_of(Floats peak) {
  return hn::IfThenZeroElse(hn::Eq(peak, all(hidden_score)), peak);
}

/// Works on whole vectors.
HWY_INLINE void cap_scores(float* scores, i64 count, const View& view) {
  if (!view.caps_scores()) return;
  const Floats cap = all(view.softcap);
  for (i64 i = 0; i < count; i += lanes) {
    store(hn::Mul(cap, fn::tanh(hn::Div(load(scores + i), cap))), scores + i);
  }
}

/// What multiplies a query, so that its products with keys are scores.
inline float score_scale(const View& view) { return view.scale * number_at(view.k_scale); }

/// A row of q times `scale`, to a whole vector. Zeros fill the rest of that.
inline void read_query(const Task& task, DType dtype, i64 kv_head, i64 row, float scale,
                       float* to) {
  const Heads& q = task.view.q;
  with_element_type(dtype, [&]<class T>(std::type_identity<T>) HWY_ATTR {
    const T* from = static_cast<const T*>(q.data) + task.offset_in(q, kv_head, row);
    for_each_vector(task.view.d, [&](i64 i, i64 count) HWY_ATTR {
      const Floats values = load(from + (i * q.column), count, q.column);
      store(keep_first(hn::Mul(values, all(scale)), count), to + i);
    });
  });
}

/// Of the keys and values, beside queries of `dtype`.
inline DType cached_dtype(const View& view, DType dtype) {
  return view.has_float8_cache ? DType::float8_e4m3fn : dtype;
}

/// Where each of some keys starts in `cache`, for the task's first KV head.
template <class T>
void locate(const Task& task, const Heads& cache, Range keys, const T** starts) {
  const View& view = task.view;
  const bool paged = view.form.is_paged;
  for (i64 key = keys.begin; key < keys.end;) {
    const T* first = static_cast<const T*>(cache.data) +
                     view.key_offset(cache, task.sequence, key, task.kv_heads.begin);
    const i64 left = keys.end - key;
    const i64 run = paged ? std::min(left, view.page_size - (key % view.page_size)) : left;
    for (i64 i = 0; i < run; ++i) *starts++ = first + (i * cache.row);
    key += run;
  }
}

/// Asks for the next block of keys or values a little at a time, so that it arrives during the
/// arithmetic. It goes in the order of memory, whatever order that block is then read in.
template <class T>
class Prefetcher {
 public:
  Prefetcher(const Heads& cache, i64 heads, i64 width)
      : heads_(heads),
        head_stride_(cache.head),
        width_(cache.column == 1 ? width : 0),
        heads_are_inner_(std::abs(cache.head) < std::abs(cache.row)) {}

  /// `starts` are from locate().
  void aim_at(const T* const* starts, i64 keys) {
    starts_ = starts;
    keys_ = keys;
    key_ = head_ = 0;
  }

  /// Up to `count` more heads of keys.
  HWY_INLINE void fetch(i64 count) {
    for (; count > 0 && key_ < keys_ && head_ < heads_; --count) {
      const T* line = starts_[key_] + (head_ * head_stride_);
      for (i64 i = 0; i < width_; i += per_cache_line<T>) prefetch_far(line + i);
      if (heads_are_inner_) {
        advance(head_, heads_, key_);
      } else {
        advance(key_, keys_, head_);
      }
    }
  }

 private:
  static void advance(i64& inner, i64 inner_count, i64& outer) {
    if (++inner < inner_count) return;
    inner = 0;
    ++outer;
  }

  i64 heads_;
  i64 head_stride_;
  i64 width_;
  bool heads_are_inner_;
  const T* const* starts_ = nullptr;
  i64 keys_ = 0;
  i64 key_ = 0;
  i64 head_ = 0;
};

}  // namespace opkiln::attention::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

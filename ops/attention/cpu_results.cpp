// From a row's softmax and sums to its output and log-sum-exp, through a merge if keys were cut.
#include <algorithm>
#include <cmath>
#include <limits>

#include "cpu/simd_targets.hpp"
#include "ops/attention/cpu_task.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/attention/cpu_results.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::attention::HWY_NAMESPACE {
namespace {

using namespace cpu::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

/// What moves weights from one peak to another that is no lower. Both may be infinite.
float rescaling(float from, float to) { return from == to ? 1 : std::exp(from - to); }

float* partial_of(const Task& task, i64 kv_head, i64 row, i64 part) {
  const i64 rows = task.sequence.q_len * task.group();
  const i64 index = (((kv_head * rows) + row) * task.parts) + part;
  return task.partials + (index * partial_floats(task.view.dv));
}

/// The end of a partial, which vectors of its sums may reach into.
float* softmax_in(float* partial, i64 dv) { return partial + partial_floats(dv) - 2; }

void write_results(const Task& task, DType dtype, i64 kv_head, i64 row, Softmax softmax,
                   const float* sums) {
  const View& view = task.view;
  const float sink = number_at(view.sinks, task.head_of(kv_head, row));
  const float peak = std::max(softmax.peak, sink);
  const float kept = rescaling(softmax.peak, peak);
  const bool has_sink = sink != -std::numeric_limits<float>::infinity();
  const float total = (softmax.total * kept) + (has_sink ? std::exp(sink - peak) : 0);
  if (view.has_lse) {
    static_cast<float*>(view.lse.data)[task.offset_in(view.lse, kv_head, row)] =
        peak + std::log(total);
  }
  // A row that sees no key is zero, even beside rows whose values are NaN.
  const bool sees_keys = softmax.total != 0;
  const Floats scale = hn::Set(f32, sees_keys ? kept / total * number_at(view.v_scale) : 0);
  with_element_type(dtype, [&]<class T>(std::type_identity<T>) HWY_ATTR {
    T* to = static_cast<T*>(view.out.data) + task.offset_in(view.out, kv_head, row);
    const i64 stride = view.out.column;
    for_each_vector(view.dv, [&](i64 i, i64 count) HWY_ATTR {
      const Floats values = sees_keys ? hn::Mul(load(sums + i), scale) : hn::Zero(f32);
      store(values, to + (i * stride), count, stride);
    });
  });
}

}  // namespace

void deliver_row(const Task& task, DType dtype, i64 kv_head, i64 row, Softmax softmax,
                 const float* sums) {
  if (task.parts == 1) return write_results(task, dtype, kv_head, row, softmax, sums);
  const i64 dv = task.view.dv;
  float* partial = partial_of(task, kv_head, row, task.part);
  widen(sums, 1, dv, partial);
  softmax_in(partial, dv)[0] = softmax.peak;
  softmax_in(partial, dv)[1] = softmax.total;
}

void merge_row(const Task& task, DType dtype, i64 kv_head, i64 row) {
  const i64 dv = task.view.dv;
  float* const first = partial_of(task, kv_head, row, 0);
  const auto partial = [&](i64 part) { return first + (part * partial_floats(dv)); };
  Softmax whole{.peak = softmax_in(first, dv)[0], .total = 0};
  for (i64 part = 1; part < task.parts; ++part) {
    whole.peak = std::max(whole.peak, softmax_in(partial(part), dv)[0]);
  }
  float* const sums = task.scratch;
  std::fill_n(sums, round_up(dv, lanes), 0.0F);
  for (i64 part = 0; part < task.parts; ++part) {
    float* const from = partial(part);
    const float share = rescaling(softmax_in(from, dv)[0], whole.peak);
    whole.total += share * softmax_in(from, dv)[1];
    for (i64 i = 0; i < dv; i += lanes) {
      store(hn::MulAdd(hn::Set(f32, share), load(from + i), load(sums + i)), sums + i);
    }
  }
  write_results(task, dtype, kv_head, row, whole, sums);
}

}  // namespace opkiln::attention::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::attention {

HWY_EXPORT(deliver_row);
HWY_EXPORT(merge_row);

void deliver(const Task& task, DType dtype, i64 kv_head, i64 row, Softmax softmax,
             const float* sums) {
  HWY_DYNAMIC_DISPATCH(deliver_row)(task, dtype, kv_head, row, softmax, sums);
}

void merge_parts(const Task& task, DType dtype) {
  for (i64 kv_head = task.kv_heads.begin; kv_head < task.kv_heads.end; ++kv_head) {
    for (i64 row = task.rows.begin; row < task.rows.end; ++row) {
      HWY_DYNAMIC_DISPATCH(merge_row)(task, dtype, kv_head, row);
    }
  }
}

}  // namespace opkiln::attention
#endif

// Runs one task with the best SIMD target of this processor.
#include <algorithm>
#include <cmath>
#include <cstdint>

#include "cpu/simd_targets.hpp"
#include "ops/attention/cpu/task.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/attention/cpu/task.cpp"
#include <hwy/foreach_target.h>

#include "ops/attention/cpu/steps-inl.hpp"

#include "ops/attention/cpu/few_rows-inl.hpp"
#include "ops/attention/cpu/many_rows-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::attention::HWY_NAMESPACE {

void attend_task(const Task& task) {
  with_stored_type(task.dtypes.cache, [&]<class T>(std::type_identity<T>) HWY_ATTR {
    task.has_few_rows ? few_rows::Worker<T>(task).run() : many_rows::Worker<T>(task).run();
  });
}

void merge_row(const Task& task, i64 kv_head, i64 row) {
  const i64 dv = task.batch.dv;
  float* const first = task.partial(kv_head, row, 0);
  const auto partial = [&](i64 split) { return first + (split * partial_floats(dv)); };
  SoftmaxState whole{.max = masked_score, .sum = 0};
  for (i64 split = 0; split < task.splits; ++split) {
    whole.max = std::max(whole.max, state_in(partial(split), dv).max);
  }
  float* const sums = task.scratch;
  std::fill_n(sums, round_up(dv, lanes), 0.0F);
  for (i64 split = 0; split < task.splits; ++split) {
    const SoftmaxState state = state_in(partial(split), dv);
    const float correction = correction_for(state.max, whole.max);
    whole.sum += correction * state.sum;
    for (i64 i = 0; i < dv; i += lanes) {
      store(hn::MulAdd(all(correction), load(partial(split) + i), load(sums + i)), sums + i);
    }
  }
  write_results(task, kv_head, row, whole, sums);
}

}  // namespace opkiln::attention::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::attention {

HWY_EXPORT(attend_task);
HWY_EXPORT(merge_row);

i64 scratch_floats(const Batch& batch, bool may_have_few_rows) {
  // These layouts are the same for every target.
  using namespace HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)
  return std::max(many_rows::Scratch(batch).end,
                  may_have_few_rows ? few_rows::Scratch(batch).end : 0);
}

void attend(const Task& task) { HWY_DYNAMIC_DISPATCH(attend_task)(task); }

void merge_splits(const Task& task) {
  for (i64 kv_head = task.kv_heads.begin; kv_head < task.kv_heads.end; ++kv_head) {
    for (i64 row = task.rows.begin; row < task.rows.end; ++row) {
      HWY_DYNAMIC_DISPATCH(merge_row)(task, kv_head, row);
    }
  }
}

}  // namespace opkiln::attention
#endif

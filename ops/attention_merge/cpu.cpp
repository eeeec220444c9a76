// merge_attention on the CPU. One thread takes a whole row.
#include <cstdint>
#include <memory>

#include "core/arithmetic.hpp"
#include "core/collapse.hpp"
#include "cpu/simd_targets.hpp"
#include "cpu/thread_pool.hpp"
#include "ops/attention_merge/merge.hpp"
#include "ops/attention_merge/shares.cuh"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/attention_merge/cpu.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::attention_merge::HWY_NAMESPACE {
namespace {

using namespace cpu::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

template <class T>
HWY_INLINE Floats part_of(Side side, const T* values, std::int64_t count, std::int64_t stride) {
  return hn::Mul(hn::Set(f32, side.share),
                 side.is_empty ? hn::Zero(f32) : load(values, count, stride));
}

template <class T>
void merge_typed(const Problem& problem, const Bindings& bindings, const Rows& rows,
                 std::int64_t begin, std::int64_t end) {
  const std::int64_t a_step = problem.tensor(out_a).stride(-1);
  const std::int64_t b_step = problem.tensor(out_b).stride(-1);
  const std::int64_t to_step = problem.tensor(slots[output]).stride(-1);
  for (std::int64_t row = begin; row < end; ++row) {
    const auto start = [&](Role role) -> void* {
      return static_cast<std::byte*>(bindings.pointer(slots[role])) +
             (offset_at(rows.shape, rows.strides[role], row) *
              size_of(problem.tensor(slots[role]).dtype));
    };
    const auto lse_of = [&](Role side) {
      return static_cast<float>(load_element(start(side), problem.tensor(side).dtype));
    };
    const Shares shares = Shares::of(lse_of(lse_a), lse_of(lse_b));
    *static_cast<float*>(start(lse)) = shares.lse;
    if (rows.width == 0) continue;
    const T* a = static_cast<const T*>(start(out_a));
    const T* b = static_cast<const T*>(start(out_b));
    T* to = static_cast<T*>(start(output));
    for_each_vector(rows.width, [&](std::int64_t i, std::int64_t count) HWY_ATTR {
      store(hn::Add(part_of(shares.a, a + (i * a_step), count, a_step),
                    part_of(shares.b, b + (i * b_step), count, b_step)),
            to + (i * to_step), count, to_step);
    });
  }
}

}  // namespace

void merge_rows(const Problem& problem, const Bindings& bindings, const Rows& rows,
                std::int64_t begin, std::int64_t end) {
  with_element_type(problem.tensor(out_a).dtype, [&]<class T>(std::type_identity<T>) HWY_ATTR {
    merge_typed<T>(problem, bindings, rows, begin, end);
  });
}

}  // namespace opkiln::attention_merge::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::attention_merge {
namespace {

HWY_EXPORT(merge_rows);

/// The least work that pays for handing it to another thread.
constexpr std::int64_t elements_per_task = 16384;
/// A row's shares take about as long as this many of its elements.
constexpr std::int64_t row_overhead = 64;

class CpuMerge final : public CpuKernel {
 public:
  explicit CpuMerge(const Op& op)
      : CpuKernel({.name = "cpu_general", .op = op.name, .batch_invariant = true}) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& /*target*/) const override {
    return roofline(problem).bytes / 1e4;
  }

  void run(const Problem& problem, const Bindings& bindings) const override {
    const Rows rows(problem);
    cpu::parallel_for(rows.count, ceil_div(elements_per_task, rows.width + row_overhead),
                      [&](std::int64_t begin, std::int64_t end, int /*worker*/) {
                        HWY_DYNAMIC_DISPATCH(merge_rows)(problem, bindings, rows, begin, end);
                      });
  }
};

}  // namespace

void provide_cpu_kernels(const Op& op, const Target& target, KernelList& kernels) {
  if (target.backend == Backend::cpu) kernels.push_back(std::make_unique<CpuMerge>(op));
}

}  // namespace opkiln::attention_merge
#endif

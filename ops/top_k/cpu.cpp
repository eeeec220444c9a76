// top_k on the CPU. A row streams past a bound, and what beats it joins the candidates. Whenever
// they fill their room, the best k stay and raise the bound.
#include <algorithm>
#include <array>

#include "core/arithmetic.hpp"
#include "cpu/general.hpp"
#include "cpu/simd_targets.hpp"
#include "cpu/thread_pool.hpp"
#include "ops/top_k/declared.hpp"
#include "ops/top_k/keys.cuh"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/top_k/cpu.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::top_k::HWY_NAMESPACE {

using namespace cpu::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

void select_rows(const CallView& call, const Bindings& bindings, std::int64_t begin,
                 std::int64_t end) {
  constexpr std::int64_t least_room = 32;
  std::array<i64, (2 * max_k) + least_room + lanes> keys;
  i64* const kth = &keys[call.k - 1];
  with_element_type(call.x->dtype, [&]<class T>(std::type_identity<T>) HWY_ATTR {
    const std::int64_t stride = call.x->stride(-1);
    for (std::int64_t row = begin; row < end; ++row) {
      const T* x = static_cast<const T*>(bindings.pointer(call.x.slot)) + call.x->row_offset(row);
      i64* next = keys.data();
      bool has_bound = false;
      Floats bound = hn::Zero(f32);
      for_each_vector(call.n, [&](std::int64_t first, std::int64_t count) HWY_ATTR {
        // A later element loses a tie, so it has to be above the bound.
        const Floats vector = load(x + (first * stride), count, stride);
        if (has_bound && hn::AllFalse(f32, hn::Gt(vector, bound))) return;
        float values[lanes];
        store(vector, values);
        for (std::int64_t i = 0; i < count; ++i) {
          *next = key_of(values[i], static_cast<u32>(first + i));
          next += !has_bound || *next > *kth ? 1 : 0;
        }
        if (next - keys.data() < (2 * call.k) + least_room) return;
        std::nth_element(keys.data(), kth, next, std::greater());
        next = kth + 1;
        has_bound = true;
        bound = hn::Set(f32, tile::from_ordinal(ordinal_in(*kth)));
      });
      std::nth_element(keys.data(), kth, next, std::greater());
      std::sort(keys.data(), kth, std::greater());

      T* values =
          static_cast<T*>(bindings.pointer(call.values.slot)) + call.values->row_offset(row);
      auto* ids =
          static_cast<std::int32_t*>(bindings.pointer(call.ids.slot)) + call.ids->row_offset(row);
      for (std::int64_t rank = 0; rank < call.k; ++rank) {
        const std::int64_t id = id_in(keys[rank]);
        copy_strided(x + (id * stride), 1, values + (rank * call.values->stride(-1)), 1, 1);
        ids[rank * call.ids->stride(-1)] = static_cast<std::int32_t>(id);
      }
    }
  });
}

}  // namespace opkiln::top_k::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::top_k {
namespace {

HWY_EXPORT(select_rows);

class GeneralKernel final : public cpu::GeneralKernel {
 public:
  using cpu::GeneralKernel::GeneralKernel;

  void run(const Problem& problem, const Bindings& bindings) const override {
    const CallView call(problem);
    cpu::parallel_for(call.rows, ceil_div(cpu::task_size, call.n),
                      [&](std::int64_t begin, std::int64_t end, int /*worker*/) {
                        HWY_DYNAMIC_DISPATCH(select_rows)(call, bindings, begin, end);
                      });
  }
};

}  // namespace

void provide_cpu_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  kernels.push_back(std::make_unique<GeneralKernel>(op));
}

}  // namespace opkiln::top_k
#endif

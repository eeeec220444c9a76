// append_kv on the CPU. One thread takes a whole token.
#include <cstdint>
#include <cstring>
#include <memory>
#include <type_traits>

#include "core/arithmetic.hpp"
#include "cpu/simd_targets.hpp"
#include "cpu/thread_pool.hpp"
#include "ops/kv_cache/kv_cache.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/kv_cache/cpu.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::kv_cache::HWY_NAMESPACE {
namespace {

using namespace cpu::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

template <class T, class Stored>
HWY_INLINE void store_row(const T* from, std::int64_t from_step, Stored* to, std::int64_t to_step,
                          std::int64_t width, float scale) {
  if constexpr (std::is_same_v<T, Stored>) {
    if (scale == 1 && from_step == 1 && to_step == 1) {
      std::memcpy(static_cast<void*>(to), from, static_cast<std::size_t>(width) * sizeof(T));
      return;
    }
    if (scale == 1) return copy_strided(from, from_step, to, to_step, width);
  }
  const Floats divisor = hn::Set(f32, scale);
  for_each_vector(width, [&](std::int64_t i, std::int64_t count) HWY_ATTR {
    store(hn::Div(load(from + (i * from_step), count, from_step), divisor), to + (i * to_step),
          count, to_step);
  });
}

template <class T, class Stored>
void append_typed(const Problem& problem, const Bindings& bindings, const Half& half,
                  std::int64_t begin, std::int64_t end) {
  const Tensor& rows = problem.tensor(half.rows);
  const Tensor& cache = problem.tensor(half.cache);
  const Tensor* given = problem.call().find_tensor(half.scale);
  const float scale =
      given != nullptr
          ? static_cast<float>(load_element(bindings.pointer(half.scale), given->dtype))
          : bindings.number(half.scale);
  for (std::int64_t token = begin; token < end; ++token) {
    const std::int64_t place = place_of(problem, bindings.pointer(places_slot), token);
    if (place < 0) continue;
    const T* from = static_cast<const T*>(bindings.pointer(half.rows)) + (token * rows.stride(0));
    Stored* to = static_cast<Stored*>(bindings.pointer(half.cache)) +
                 (place / cache.size(1) * cache.stride(0)) +
                 (place % cache.size(1) * cache.stride(1));
    for (std::int64_t head = 0; head < rows.size(1); ++head) {
      store_row(from + (head * rows.stride(1)), rows.stride(2), to + (head * cache.stride(2)),
                cache.stride(3), rows.size(2), scale);
    }
  }
}

template <class T>
void append_from(const Problem& problem, const Bindings& bindings, const Half& half,
                 std::int64_t begin, std::int64_t end) {
  with_element_type(problem.tensor(half.cache).dtype,
                    [&]<class Stored>(std::type_identity<Stored>)
                        HWY_ATTR { append_typed<T, Stored>(problem, bindings, half, begin, end); });
}

}  // namespace

void append_tokens(const Problem& problem, const Bindings& bindings, std::int64_t begin,
                   std::int64_t end) {
  for (const Half& half : halves) {
    const Tensor& rows = problem.tensor(half.rows);
    if (rows.numel() == 0) continue;
    with_element_type(rows.dtype, [&]<class T>(std::type_identity<T>) HWY_ATTR {
      append_from<T>(problem, bindings, half, begin, end);
    });
  }
}

}  // namespace opkiln::kv_cache::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::kv_cache {
namespace {

HWY_EXPORT(append_tokens);

/// The least work that pays for handing it to another thread.
constexpr std::int64_t elements_per_task = 32768;

class CpuAppend final : public CpuKernel {
 public:
  explicit CpuAppend(const Op& op)
      : CpuKernel({.name = "cpu_general", .op = op.name, .batch_invariant = true}) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& /*target*/) const override {
    return roofline(problem).bytes / 1e4;
  }

  void run(const Problem& problem, const Bindings& bindings) const override {
    const Tensor& k = problem.tensor(keys.rows);
    const std::int64_t per_token = k.size(1) * (k.size(2) + problem.tensor(values.rows).size(2));
    cpu::parallel_for(k.size(0), ceil_div(elements_per_task, per_token),
                      [&](std::int64_t begin, std::int64_t end, int /*worker*/) {
                        HWY_DYNAMIC_DISPATCH(append_tokens)(problem, bindings, begin, end);
                      });
  }
};

}  // namespace

void provide_cpu_kernels(const Op& op, const Target& target, KernelList& kernels) {
  if (target.backend == Backend::cpu) kernels.push_back(std::make_unique<CpuAppend>(op));
}

}  // namespace opkiln::kv_cache
#endif

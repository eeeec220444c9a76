#include <atomic>
#include <cstddef>
#include <cstdint>

#include "cpu/simd_targets.hpp"
#include "harness/memory.hpp"
#include "harness/probes.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "harness/cpu_probes.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace opkiln::harness::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

/// Reads four streams at once, which keeps more misses in flight than one does.
float sum_floats(const float* data, std::size_t count) {
  const hn::ScalableTag<float> tag;
  const std::size_t quarter = count / 4;
  auto even = hn::Zero(tag);
  auto odd = hn::Zero(tag);
  for (const float* at = data; at < data + quarter; at += hn::Lanes(tag)) {
    even = hn::Add(even, hn::Add(hn::Load(tag, at), hn::Load(tag, at + (2 * quarter))));
    odd = hn::Add(odd, hn::Add(hn::Load(tag, at + quarter), hn::Load(tag, at + (3 * quarter))));
  }
  return hn::GetLane(hn::SumOfLanes(tag, hn::Add(even, odd)));
}

/// Takes `chains` by value, since some targets have no arrays of vectors.
template <class Vector, class... Chains>
HWY_INLINE Vector run_chains(std::size_t steps, Vector factor, Chains... chains) {
  for (std::size_t step = 0; step < steps; ++step) {
    ((chains = hn::MulAdd(chains, factor, factor)), ...);
  }
  ((factor = hn::Add(factor, chains)), ...);
  return factor;
}

/// Does `count` multiply-adds, in twelve chains to cover the latency of every FMA unit.
float multiply_add(float factor, std::size_t count) {
  const hn::ScalableTag<float> tag;
  const auto from = [&](float start) HWY_ATTR { return hn::Set(tag, start); };
  const auto total =
      run_chains(count / (12 * hn::Lanes(tag)), from(factor), from(2), from(3), from(4), from(5),
                 from(6), from(7), from(8), from(9), from(10), from(11), from(12), from(13));
  return hn::GetLane(hn::SumOfLanes(tag, total));
}

}  // namespace opkiln::harness::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::harness {
namespace {

HWY_EXPORT(sum_floats);
HWY_EXPORT(multiply_add);

constexpr std::int64_t read_tasks = 512;
constexpr std::int64_t floats_per_read = 1 << 18;
constexpr std::int64_t multiply_tasks_per_thread = 16;
constexpr std::int64_t multiply_adds_per_task = 12 << 21;

/// Tasks a second, on every thread.
template <class Task>
double task_rate(std::int64_t tasks, const Task& task) {
  std::atomic<float> sink;  // Keeps the work from being optimised away.
  return best_rate(Stream(Device::cpu()), static_cast<double>(tasks), [&] {
    cpu::parallel_for(tasks, 1, [&](std::int64_t begin, std::int64_t end, int /*worker*/) {
      for (std::int64_t i = begin; i < end; ++i) sink = task(i);
    });
  });
}

}  // namespace

DeviceLimits probe_cpu() {
  constexpr std::int64_t bytes_per_read = floats_per_read * sizeof(float);
  const Buffer memory(Device::cpu(), read_tasks * bytes_per_read);
  fill_host(memory.data(), std::byte{0x3C}, read_tasks * bytes_per_read);
  const auto* data = reinterpret_cast<const float*>(memory.data());
  const double reads = task_rate(read_tasks, [&](std::int64_t i) {
    return HWY_DYNAMIC_DISPATCH(sum_floats)(data + (i * floats_per_read), floats_per_read);
  });
  const double multiplies =
      task_rate(multiply_tasks_per_thread * cpu::thread_count(), [&](std::int64_t /*task*/) {
        return HWY_DYNAMIC_DISPATCH(multiply_add)(*data, multiply_adds_per_task);
      });
  const double tflops = multiplies * 2 * multiply_adds_per_task / 1e12;
  return {.gigabytes_per_second = reads * bytes_per_read / 1e9,
          .vector_tflops = tflops,
          .matrix_tflops = tflops};
}

}  // namespace opkiln::harness
#endif

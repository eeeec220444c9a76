// Small programs that find what a device can do at best.
#pragma once

#include <algorithm>
#include <functional>

#include "opkiln/cuda_kernel.hpp"
#include "opkiln/harness.hpp"

namespace opkiln::harness {

DeviceLimits probe_cpu();
DeviceLimits probe_gpu(Device device);
KernelSource gpu_probe_source(const Target& target);

/// Units a second, where `work` does `amount` of them. The best of a few tries, as noise only
/// slows.
inline double best_rate(const Stream& stream, double amount, const std::function<void()>& work) {
  constexpr int tries = 6;
  double microseconds = stream.time(work);
  for (int i = 1; i < tries; ++i) microseconds = std::min(microseconds, stream.time(work));
  return amount / microseconds * 1e6;
}

}  // namespace opkiln::harness

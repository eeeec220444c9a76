#pragma once

#include "opkiln/kernel.hpp"

namespace opkiln::cpu {

/// An op's `cpu_general`, for one that is batch-invariant and bound by memory.
class GeneralKernel : public CpuKernel {
 public:
  explicit GeneralKernel(const Op& op)
      : CpuKernel({.name = "cpu_general", .op = op.name, .batch_invariant = true}) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& /*target*/) const override {
    return roofline(problem).bytes / 1e4;
  }
};

/// The least work that pays for handing it to another thread, in elements.
inline constexpr std::int64_t task_size = 16384;

}  // namespace opkiln::cpu

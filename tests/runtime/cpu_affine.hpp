#pragma once

#include <algorithm>
#include <atomic>
#include <limits>
#include <vector>

#include "tests/support/affine.hpp"

namespace opkiln::test {

struct CpuAffineSettings {
  double cost = 1;
  std::int64_t most_rows = std::numeric_limits<std::int64_t>::max();
  std::size_t workspace_per_row = 0;
  std::size_t zeroed_bytes = 0;
};

/// An outside provider's kernel, which counts its runs.
class CpuAffine : public CpuKernel {
 public:
  explicit CpuAffine(KernelMetadata metadata, CpuAffineSettings settings = {})
      : CpuKernel(std::move(metadata)), settings_(settings) {}

  [[nodiscard]] double estimate(const Problem& /*problem*/,
                                const Target& /*target*/) const override {
    return settings_.cost;
  }
  [[nodiscard]] WorkspaceNeed workspace(const Problem& problem,
                                        const Target& /*target*/) const override {
    return {settings_.workspace_per_row * rows(problem), settings_.zeroed_bytes};
  }
  void run(const Problem& problem, const Bindings& bindings) const override {
    ++runs;
    use_workspace(static_cast<char*>(bindings.workspace), workspace(problem, {}));
    const auto* x = static_cast<const float*>(bindings.pointer(affine::x));
    const auto* bias = static_cast<const float*>(bindings.pointer(affine::bias));
    auto* y = static_cast<float*>(bindings.pointer(affine::y));
    const std::int64_t width = problem.axis(affine::n);
    for (std::int64_t i = 0; i < rows(problem) * width; ++i) {
      y[i] = (x[i] * bindings.number(affine::factor)) + (bias != nullptr ? bias[i % width] : 0);
    }
  }

  mutable std::atomic<int> runs = 0;
  mutable std::atomic<int> runs_on_dirty_counters = 0;

 private:
  static std::int64_t rows(const Problem& problem) { return problem.axis(affine::rows); }
  void use_workspace(char* bytes, WorkspaceNeed need) const {
    char* scratch = bytes + need.zeroed_bytes;
    if (std::any_of(bytes, scratch, std::identity())) ++runs_on_dirty_counters;
    std::fill(scratch, bytes + need.bytes, 'x');
  }
  Status accepts(const Problem& problem, const Target& /*target*/) const override {
    return rows(problem) <= settings_.most_rows ? Status() : Status::refused("too many rows");
  }

  CpuAffineSettings settings_;
};

inline void provide_cpu(const Op& op, KernelMetadata metadata, CpuAffineSettings settings = {}) {
  affine::provide<CpuAffine>(op, std::move(metadata), settings);
}

}  // namespace opkiln::test

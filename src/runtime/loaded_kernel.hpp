#pragma once

#include "cuda/gpu.hpp"
#include "opkiln/cuda_kernel.hpp"
#include "opkiln/plan.hpp"

namespace opkiln {

/// A kernel that can run: on a GPU, with its code compiled and loaded.
class LoadedKernel {
 public:
  LoadedKernel(const Kernel& kernel, const Problem& problem, const Target& target,
               const PlanOptions& options);

  [[nodiscard]] const Kernel& kernel() const noexcept { return *kernel_; }
  /// Appends the launches for a problem, checked against the device. The CPU has none.
  void describe(const Problem& problem, const Target& target, LaunchList& launches) const;
  void run(const Problem& problem, std::span<const Launch> launches, const Bindings& bindings,
           StreamHandle stream) const;

 private:
  const Kernel* kernel_;
  const CpuKernel* on_cpu_;
  const CudaKernel* on_gpu_;
  const cuda::Module* module_ = nullptr;
  bool pdl_;
};

}  // namespace opkiln

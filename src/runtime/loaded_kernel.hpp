#pragma once

#include "cuda/block_shape.hpp"
#include "cuda/gpu.hpp"
#include "opkiln/cuda_kernel.hpp"
#include "opkiln/plan.hpp"

namespace opkiln {

/// What a kernel's code for this problem would take for granted.
Assumptions assumptions_of(const Kernel& kernel, const Problem& problem, const Target& target);

/// A kernel that can run: on a GPU, with its code compiled and loaded.
class LoadedKernel {
 public:
  LoadedKernel(const Kernel& kernel, const Problem& problem, const Target& target,
               const PlanOptions& options);

  [[nodiscard]] const Kernel& kernel() const noexcept { return *kernel_; }
  /// Whether the code that is loaded suits the layouts of another size.
  [[nodiscard]] bool suits(const Problem& sized, const Target& target) const;
  [[nodiscard]] bool pdl() const noexcept { return pdl_; }
  /// Whether the kernel, as it was compiled, takes a smaller size of the planned problem.
  Status supports(const Problem& smaller, const Target& target) const;
  /// Appends the launches for a problem, checked against the device. The CPU has none.
  void describe(const Problem& problem, const Target& target, LaunchList& launches) const;
  void run(const Problem& problem, std::span<const Launch> launches, const Bindings& bindings,
           StreamHandle stream) const;

 private:
  void load(const Artifact& artifact, const Problem& problem, const Target& target);

  const Kernel* kernel_;
  const CpuKernel* on_cpu_;
  const CudaKernel* on_gpu_;
  const cuda::Module* module_ = nullptr;
  std::vector<cuda::BlockShape> block_shapes_;
  Assumptions assumptions_;
  bool pdl_;
  std::string range_name_;
};

}  // namespace opkiln

// The kernels of rowwise that another op can have, if its problems' details are a BoundExpression.
#pragma once

#include "ops/rowwise/cuda/module.hpp"

namespace opkiln::rowwise {

/// A kernel's source, launches and workspace all follow from how it splits a call.
class RowKernel : public CudaKernel {
 public:
  using CudaKernel::CudaKernel;

  [[nodiscard]] KernelSource source(const Problem& problem, const Target& target) const override;
  void describe(const Problem& problem, const Target& target, LaunchList& launches) const override;
  [[nodiscard]] WorkspaceNeed workspace(const Problem& problem,
                                        const Target& target) const override;
  [[nodiscard]] Assumptions assumptions(const Problem& problem,
                                        const Target& target) const override;

 protected:
  [[nodiscard]] virtual SplitRows split_of(const Problem& problem, const Target& target) const = 0;
};

/// Holds a row in registers, with up to `thread_vectors` vectors' worth of it for each thread.
class HeldKernel : public RowKernel {
 public:
  HeldKernel(const Op& op, int thread_vectors, std::vector<OperandNeed> needs = {});

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override;
  [[nodiscard]] WorkspaceNeed workspace(const Problem& /*problem*/,
                                        const Target& /*target*/) const override {
    return {};
  }

 protected:
  Status accepts(const Problem& problem, const Target& target) const override;

 private:
  [[nodiscard]] SplitRows split_of(const Problem& problem, const Target& target) const override;

  int thread_vectors_;
};

}  // namespace opkiln::rowwise

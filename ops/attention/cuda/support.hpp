// What the host sides of the tensor-core kernels share.
#pragma once

#include <limits>

#include "cuda/general.hpp"
#include "cuda/instantiate.hpp"
#include "ops/attention/batch.hpp"
#include "ops/attention/cuda/parameters.cuh"

namespace opkiln::attention {

/// In a batch with offsets, sequences of up to this many queries go to the decode kernel.
inline constexpr int max_split_queries = 8;
inline constexpr int any_queries = std::numeric_limits<int>::max();

inline constexpr TargetRange hopper{Backend::cuda, 90, 90};
inline constexpr TargetRange any_gpu{Backend::cuda, oldest_architecture};

/// A call on a target, as the tensor-core kernels see it.
struct Job {
  Job(const Problem& problem, const Target& target);

  [[nodiscard]] bool has_single_queries() const {
    return !batch.indexing.is_dense() && !batch.indexing.has_q_offsets;
  }
  /// Declines what no tensor-core kernel takes.
  [[nodiscard]] Status is_within_limits() const;
  /// Declines unless the output's columns divide among this many warps.
  [[nodiscard]] Status can_slice(int slices) const;
  [[nodiscard]] Status fits(int shared_bytes) const;
  /// The name that profilers show for a kernel.
  [[nodiscard]] std::string entry_name(std::string_view kernel) const;
  /// A device function, whose template arguments are the output's type, the Config and `more`.
  [[nodiscard]] std::string function(std::string_view name, const auto&... more) const {
    return cuda::templated(name, call.output->dtype, config_source(), more...);
  }
  [[nodiscard]] std::string config_source() const;
  /// Fills `to`, which lies in the launch's parameters.
  void bind_batch(Launch& launch, Batch& to) const;
  /// Declines unless TMA can describe those of these tensors that are given.
  [[nodiscard]] Status can_map(std::initializer_list<TensorArgument> tensors) const;
  /// Describes q, k or v to TMA as [outer, rows, heads, columns], in boxes 128 bytes wide.
  void bind_map(Launch& launch, tile::TensorMap& map, const TensorArgument& tensor, int box_heads,
                int box_rows) const;

  const Problem& problem;
  const Target& target;
  CallView call;
  Batch batch;
  Config config;
};

std::string source_of(const Tiling& tiling);

/// Adds the op, and the need for contiguous and aligned rows of 16 bits or of fp8.
KernelMetadata with_needs(KernelMetadata metadata, const Op& op);

/// A kernel whose host side is a `Launcher`, which is made for each job from that and `Variant`.
template <class Launcher, class Variant = int>
class TensorCoreKernel final : public CudaKernel {
 public:
  TensorCoreKernel(const Op& op, const KernelMetadata& metadata, Variant variant)
      : CudaKernel(with_needs(metadata, op)), variant_(variant) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    return Launcher({problem, target}, variant_).estimate();
  }
  [[nodiscard]] KernelSource source(const Problem& problem, const Target& target) const override {
    return Launcher({problem, target}, variant_).source();
  }
  [[nodiscard]] WorkspaceNeed workspace(const Problem& problem,
                                        const Target& target) const override {
    return Launcher({problem, target}, variant_).workspace();
  }
  void describe(const Problem& problem, const Target& target, LaunchList& launches) const override {
    Launcher({problem, target}, variant_).describe(launches);
  }

 private:
  Status accepts(const Problem& problem, const Target& target) const override {
    const Job job(problem, target);
    const Status status = job.is_within_limits();
    return status ? Launcher(job, variant_).accepts() : status;
  }

  Variant variant_;
};

}  // namespace opkiln::attention

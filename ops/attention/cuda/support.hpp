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
    return batch.indexing.is_paged && !batch.indexing.has_q_offsets;
  }
  /// Declines what no tensor-core kernel takes.
  [[nodiscard]] Status is_within_limits(int widest_head) const;
  /// The name that profilers show for a kernel.
  [[nodiscard]] std::string entry_name(std::string_view kernel) const;
  /// A device function, whose template arguments are q's element type, the Config and `more`.
  [[nodiscard]] std::string function(std::string_view name, const auto&... more) const {
    return cuda::templated(name, call.q->dtype, config_source(), more...);
  }
  [[nodiscard]] std::string config_source() const;
  /// Fills `to`, which lies in the launch's parameters.
  void bind_batch(Launch& launch, Batch& to) const;
  /// Declines unless TMA can describe these tensors.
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

/// Adds the op, and the need for contiguous and aligned rows of 16 bits or of an fp8 cache.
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
    const Status status = job.is_within_limits(Launcher::widest_head);
    return status ? Launcher(job, variant_).accepts() : status;
  }

  Variant variant_;
};

/// The host side of stream_k.cuh and combine.cuh. It takes sequences of up to `max_queries`.
class StreamK {
 public:
  /// The descriptions of the partial results, then their sums.
  [[nodiscard]] WorkspaceNeed workspace() const;

 protected:
  /// `members` warps or blocks make up the workers, in teams of a power of two up to
  /// `largest_team`.
  StreamK(const Job& job, int max_queries, const Tiling& tiling, int members, int largest_team);

  /// Declines unless the steps number less than 2^31, whatever the offsets and lengths hold.
  [[nodiscard]] Status can_count_steps() const;
  /// Fills `p`, which lies in the launch's parameters.
  void bind(Launch& launch, SplitParameters& p) const;
  /// The combine kernel is the second entry and the second launch.
  [[nodiscard]] cuda::Entry combine_entry() const;
  void describe_combine(LaunchList& launches) const;

  const Job& job_;
  Tiling tiling_;
  int members_;
  int max_queries_;

 private:
  [[nodiscard]] i64 row_tiles(i64 queries) const;

  int team_shift_;
  int partial_rows_;
};

/// The decode kernel: alone, or ahead of a prefill kernel to take a batch's short sequences.
class SplitKeys : public StreamK {
 public:
  static constexpr int widest_head = 256;

  SplitKeys(const Job& job, int max_queries);

  [[nodiscard]] Status accepts() const;
  /// The time that DRAM needs for the keys and values.
  [[nodiscard]] double reading_microseconds() const;
  [[nodiscard]] double estimate() const;
  [[nodiscard]] KernelSource source() const;
  void describe(LaunchList& launches) const;
};

}  // namespace opkiln::attention

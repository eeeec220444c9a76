// What the host sides of the attention kernels share.
#pragma once

#include "opkiln/cuda_kernel.hpp"
#include "ops/attention/attention.hpp"
#include "ops/attention/parameters.cuh"

namespace opkiln::attention {

/// In a batch with offsets, sequences of up to this many queries go to the split kernel.
inline constexpr int most_split_queries = 8;

inline constexpr TargetRange hopper{Backend::cuda, 90, 90};

/// A call as the tensor-core kernels see it.
struct Job {
  Job(const Problem& problem, const Roles& roles);

  [[nodiscard]] bool has_single_queries() const {
    return view.form.is_paged && !view.form.has_q_offsets;
  }
  /// The queries of a sequence, were the rows shared evenly.
  [[nodiscard]] double usual_q_len() const;
  /// Adds an entry to `source` that calls `function`, a template of the element type and the shape
  /// with `more` arguments after those. `kernel` is for the entry's name.
  void add_entry(KernelSource& source, std::string_view kernel, std::string_view header,
                 std::string_view function, std::string_view more, std::string_view parameters,
                 std::string_view launch_bounds) const;
  /// Fills `to`, which lies in the launch's parameters.
  void bind_view(Launch& launch, View& to) const;
  /// Declines unless the copy engine takes these tensors.
  [[nodiscard]] Status can_map(std::initializer_list<Slot> slots) const;
  /// Of q, k or v as [outer, rows, heads, columns], in boxes that are one line wide.
  void bind_map(Launch& launch, tile::TensorMap& map, Slot slot, int box_heads, int box_rows) const;

  const Problem& problem;
  const Roles& roles;
  View view;
  Shape shape;
};

/// Takes 16-bit rows, or an fp8 cache, where they are contiguous and aligned.
class TensorCoreKernel : public CudaKernel {
 public:
  /// Completes `metadata` with the op and the needs.
  TensorCoreKernel(KernelMetadata metadata, const Op& op, int widest_head = 256);

 protected:
  [[nodiscard]] Job job_of(const Problem& problem) const { return {problem, roles_}; }
  virtual Status accepts_job(const Job& job, const Target& target) const = 0;

 private:
  Status accepts(const Problem& problem, const Target& target) const final;

  Roles roles_;
  int widest_head_;
};

/// The host side of shares.cuh and combine.cuh.
class Sharing {
 public:
  /// Each of `members` works by `design`, in teams of a power of two up to `largest_team`.
  Sharing(const Job& job, const Design& design, int members, int largest_team);

  static void add_combine_entry(KernelSource& source, const Job& job);

  [[nodiscard]] int members() const { return members_; }
  /// Declines unless the steps number less than 2^31, whatever the offsets and lengths hold.
  [[nodiscard]] Status can_count(int most_queries) const;
  /// Parts, then their sums.
  [[nodiscard]] WorkspaceNeed workspace() const;
  /// Fills `p`, which lies in the launch's parameters.
  void bind(Launch& launch, SplitParameters& p, int most_queries) const;
  /// Its entry is the second.
  void describe_combine(LaunchList& launches) const;

 private:
  [[nodiscard]] std::int64_t row_tiles(std::int64_t queries) const;
  [[nodiscard]] std::int64_t parts() const { return std::int64_t{2} * members_; }

  const Job& job_;
  Design design_;
  int members_;
  int team_shift_;
  int part_rows_;
};

/// The two launches of the split kernel, alone or as the part of a prefill that takes a batch's
/// short sequences.
namespace split {

Status accepts(const Job& job, const Target& target, int most_queries);
void add_entries(KernelSource& source, const Job& job, const Target& target);
WorkspaceNeed workspace(const Job& job, const Target& target);
/// Its entries are the first two.
void describe(const Job& job, const Target& target, int most_queries, LaunchList& launches);
/// Of the keys and values alone.
double reading_microseconds(const Job& job, const Target& target);
double microseconds(const Job& job, const Target& target);

}  // namespace split

void provide_split_kernel(const Op& op, KernelList& kernels);
void provide_latent_kernel(const Op& op, KernelList& kernels);
void provide_prefill_kernels(const Op& op, const Target& target, KernelList& kernels);

}  // namespace opkiln::attention

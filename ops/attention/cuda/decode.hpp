// The host side of the stream-k kernels, which also take the short sequences of a mixed batch.
#pragma once

#include "ops/attention/cuda/support.hpp"
#include "ops/attention/cuda/wide.hpp"

namespace opkiln::attention {

/// The host side of stream_k.cuh and combine.cuh. It takes sequences of up to `max_queries`.
class StreamK {
 public:
  /// The descriptions of the partial results, then their sums.
  [[nodiscard]] WorkspaceNeed workspace() const;
  /// The time that DRAM needs for the keys and values.
  [[nodiscard]] double reading_microseconds() const;

 protected:
  /// `members` warps or blocks make up the workers, in teams of a power of two up to
  /// `largest_team`.
  StreamK(const Job& job, int max_queries, const Tiling& tiling, int members, int largest_team);

  /// Declines unless the steps number less than 2^31, whatever the offsets and lengths hold.
  [[nodiscard]] Status can_count_steps() const;
  /// The factor on an estimate if the offsets may hold a sequence with many queries, which only a
  /// prefill kernel runs well.
  [[nodiscard]] double risk() const;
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

/// The decode kernel on mma.sync.
class SplitKeys : public StreamK {
 public:
  SplitKeys(const Job& job, int max_queries);

  [[nodiscard]] Status accepts() const;
  [[nodiscard]] double estimate() const;
  [[nodiscard]] KernelSource source() const;
  void describe(LaunchList& launches) const;

 private:
  SplitKeys(const Job& job, int max_queries, const Tiling& tiling);
};

/// The wide kernel, with its keys split.
class WideDecode : public StreamK {
 public:
  WideDecode(const Job& job, int max_queries);

  [[nodiscard]] Status accepts() const;
  [[nodiscard]] double estimate() const;
  [[nodiscard]] KernelSource source() const;
  void describe(LaunchList& launches) const;

 private:
  WideKernel kernel_;
};

}  // namespace opkiln::attention

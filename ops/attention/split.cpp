// The host side of sharing out keys, and of the split kernel.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "ops/attention/cuda_support.hpp"

namespace opkiln::attention {
namespace {

bool has_constant_indices(const Job& job) {
  const Call& call = job.problem.call();
  return call.has(job.roles.constant_indices) && call.get<bool>(job.roles.constant_indices);
}

}  // namespace

Sharing::Sharing(const Job& job, const Design& design, int members, int largest_team)
    : job_(job),
      design_(design),
      members_(members),
      // A team is as large as can share out one query's tiles of rows evenly.
      team_shift_(std::countr_zero(static_cast<std::uint64_t>(row_tiles(1) | largest_team))),
      part_rows_(static_cast<int>(std::min<i64>(design.rows, job.view.q_rows * job.shape.group))) {}

std::int64_t Sharing::row_tiles(std::int64_t queries) const {
  return job_.view.kv_heads * ceil_div(queries * job_.shape.group, design_.rows);
}

void Sharing::add_combine_entry(KernelSource& source, const Job& job) {
  job.add_entry(source, "combine_parts", "combine", "combine_parts", "", "SplitParameters",
                fmt::format("{}, 2", combine_threads));
}

Status Sharing::can_count(int most_queries) const {
  const View& view = job_.view;
  const std::int64_t queries =
      job_.has_single_queries() ? view.q_rows - view.batch + 1 : view.q_rows;
  const std::int64_t turns = ceil_div(row_tiles(std::min<std::int64_t>(queries, most_queries)),
                                      std::int64_t{1} << team_shift_);
  const std::int64_t keys = std::min(view.kv_rows * view.page_size, view.window + queries);
  const double steps =
      static_cast<double>(view.sequence_count()) * static_cast<double>(turns) *
      static_cast<double>(start_cost(job_.shape) + 2 + ceil_div(keys, design_.keys));
  return steps < 0x1p31 - 0x1p16 ? Status() : decline("its sequences could take 2^31 steps");
}

WorkspaceNeed Sharing::workspace() const {
  const auto floats = static_cast<std::size_t>(part_rows_) * part_row_floats(job_.shape);
  return {.bytes = static_cast<std::size_t>(parts()) * (sizeof(Part) + (floats * sizeof(float)))};
}

void Sharing::bind(Launch& launch, SplitParameters& p, int most_queries) const {
  job_.bind_view(launch, p.view);
  launch.bind_workspace(p.parts);
  launch.bind_workspace(p.sums, parts() * std::int64_t{sizeof(Part)});
  p.part_rows = part_rows_;
  p.team_shift = team_shift_;
  p.workers = tile::Divisor::of(members_ >> team_shift_);
  p.most_queries = most_queries;
  p.constant_indices = has_constant_indices(job_);
}

void Sharing::describe_combine(LaunchList& launches) const {
  Launch& launch = launches.emplace_back();
  bind(launch, launch.parameters<SplitParameters>(), 0);
  launch.entry = 1;
  launch.grid.x = static_cast<std::uint32_t>(parts() * combine_warps_per_part(job_.shape) *
                                             tile::warp_size / combine_threads);
  launch.block.x = combine_threads;
}

namespace split {
namespace {

/// A warp's rows, in sixteens. Two fit in its registers unless the heads are wide, or it has to
/// widen an fp8 cache on a GPU before Hopper.
int slabs_of(const Job& job, const Target& target) {
  const Shape& shape = job.shape;
  const bool one_is_enough = job.has_single_queries() && shape.group <= 16;
  const bool two_fit = shape.d + shape.dv <= 256 && shape.dv <= 128 &&
                       (!shape.has_float8_cache || target.architecture >= 90);
  return two_fit && !one_is_enough ? 2 : 1;
}

int shared_bytes(const Job& job, const Target& target) {
  return split_bytes(job.shape, slabs_of(job, target));
}

Design design_of(const Job& job, const Target& target) {
  return split_design(job.shape, slabs_of(job, target));
}

Sharing sharing_of(const Job& job, const Target& target) {
  return {job, design_of(job, target), target.sm_count * split_warps, split_warps};
}

}  // namespace

Status accepts(const Job& job, const Target& target, int most_queries) {
  if (shared_bytes(job, target) > target.shared_memory_per_block) {
    return decline("d is {} and dv is {}, too wide for the shared memory of {}", job.shape.d,
                   job.shape.dv, to_string(target));
  }
  return sharing_of(job, target).can_count(most_queries);
}

void add_entries(KernelSource& source, const Job& job, const Target& target) {
  job.add_entry(source, "split_keys", "split", "attend_split",
                std::to_string(slabs_of(job, target)), "SplitParameters",
                fmt::format("{}, 1", split_warps * tile::warp_size));
  Sharing::add_combine_entry(source, job);
}

WorkspaceNeed workspace(const Job& job, const Target& target) {
  return sharing_of(job, target).workspace();
}

void describe(const Job& job, const Target& target, int most_queries, LaunchList& launches) {
  const Sharing sharing = sharing_of(job, target);
  Launch& launch = launches.emplace_back();
  sharing.bind(launch, launch.parameters<SplitParameters>(), most_queries);
  launch.grid.x = static_cast<std::uint32_t>(target.sm_count);
  launch.block.x = split_warps * tile::warp_size;
  // In a model it starts as the projection before it ends, and two blocks would land on each SM
  // that comes free first. Unless the work is short, over half an SM's memory keeps them apart.
  // With several queries each, two blocks on an SM would also contend for its tensor cores.
  const bool spreads = (has_constant_indices(job) || !job.has_single_queries()) &&
                       reading_microseconds(job, target) > 8;
  launch.shared_bytes = static_cast<std::size_t>(std::max(
      shared_bytes(job, target), spreads ? (target.shared_memory_per_block / 2) + 1024 : 0));
  sharing.describe_combine(launches);
}

double reading_microseconds(const Job& job, const Target& target) {
  constexpr double sm_dram_rate = 2.35e4;  // Bytes a microsecond.
  const View& view = job.view;
  const double keys =
      std::min(usual_kv_len(view), static_cast<double>(view.window) + job.usual_q_len());
  return static_cast<double>(view.batch * view.kv_heads) *
         (keys + (start_cost(job.shape) * design_of(job, target).keys)) *
         job.shape.key_and_value_bytes() / (sm_dram_rate * target.sm_count);
}

double microseconds(const Job& job, const Target& target) {
  constexpr double launch_and_combine = 5;
  constexpr double rows_at_dram_rate = 24;
  const double rows = std::ceil(job.usual_q_len() * job.shape.group / 16) * 16;
  return launch_and_combine +
         (reading_microseconds(job, target) * std::max(1.0, rows / rows_at_dram_rate));
}

}  // namespace split

namespace {

class SplitKernel final : public TensorCoreKernel {
 public:
  explicit SplitKernel(const Op& op)
      : TensorCoreKernel({.name = "split_keys",
                          .targets = {Backend::cuda, oldest_architecture},
                          .design = {{"block_warps", split_warps}}},
                         op) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    const Job job = job_of(problem);
    // Offsets may hide a long sequence, which only a prefill kernel takes well.
    const bool may_be_mixed = job.view.form.has_q_offsets && job.view.batch > 1 &&
                              job.view.q_rows > job.view.batch + most_split_queries;
    return split::microseconds(job, target) * (may_be_mixed ? 4 : 1);
  }

  [[nodiscard]] KernelSource source(const Problem& problem, const Target& target) const override {
    KernelSource source;
    split::add_entries(source, job_of(problem), target);
    return source;
  }

  [[nodiscard]] WorkspaceNeed workspace(const Problem& problem,
                                        const Target& target) const override {
    return split::workspace(job_of(problem), target);
  }

  void describe(const Problem& problem, const Target& target, LaunchList& launches) const override {
    split::describe(job_of(problem), target, std::numeric_limits<int>::max(), launches);
  }

 private:
  Status accepts_job(const Job& job, const Target& target) const override {
    return split::accepts(job, target, std::numeric_limits<int>::max());
  }
};

}  // namespace

void provide_split_kernel(const Op& op, KernelList& kernels) {
  kernels.push_back(std::make_unique<SplitKernel>(op));
}

}  // namespace opkiln::attention

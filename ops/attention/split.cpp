// The host side of the split kernel.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "ops/attention/cuda_support.hpp"

namespace opkiln::attention {
namespace split {
namespace {

bool has_constant_indices(const Job& job) {
  const Call& call = job.problem.call();
  return call.has(job.roles.constant_indices) && call.get<bool>(job.roles.constant_indices);
}

/// A warp's rows, in sixteens. Two fit in its registers unless the heads are wide.
int slabs_of(const Job& job) {
  const bool one_is_enough = job.has_single_queries() && job.shape.group <= 16;
  return one_is_enough || job.shape.d + job.shape.dv > 256 || job.shape.dv > 128 ? 1 : 2;
}

std::int64_t row_tiles(const Job& job, std::int64_t queries) {
  return job.view.kv_heads * ceil_div(queries * job.shape.group, std::int64_t{16} * slabs_of(job));
}

/// A team is as large as can share out one query's tiles of rows evenly.
int team_shift(const Job& job) {
  return std::countr_zero(static_cast<std::uint64_t>(row_tiles(job, 1) | split_warps));
}

int shared_bytes(const Job& job) { return split_bytes(job.shape, slabs_of(job)); }
int step_keys(const Job& job) { return split_design(job.shape, slabs_of(job)).keys; }

/// The workspace: parts, then their sums.
struct Layout {
  Layout(const Job& job, const Target& target)
      : blocks(target.sm_count),
        parts(std::int64_t{blocks} * split_warps * 2),
        part_rows(static_cast<int>(std::min<std::int64_t>(std::int64_t{16} * slabs_of(job),
                                                          job.view.q_rows * job.shape.group))),
        sums(parts * std::int64_t{sizeof(Part)}),
        end(sums + (parts * part_rows * part_row_floats(job.shape) * std::int64_t{sizeof(float)})) {
  }

  int blocks;
  std::int64_t parts;
  int part_rows;

  std::int64_t sums;
  std::int64_t end;
};

/// Whether the steps number less than 2^31, whatever the offsets and lengths hold.
bool can_count(const Job& job, int most_queries) {
  const View& view = job.view;
  const std::int64_t queries =
      job.has_single_queries() ? view.q_rows - view.batch + 1 : view.q_rows;
  const std::int64_t turns = ceil_div(row_tiles(job, std::min<std::int64_t>(queries, most_queries)),
                                      std::int64_t{1} << team_shift(job));
  const std::int64_t keys = std::min(view.kv_rows * view.page_size, view.window + queries);
  return static_cast<double>(view.sequence_count()) * static_cast<double>(turns) *
             static_cast<double>(start_cost + 2 + ceil_div(keys, step_keys(job))) <
         0x1p31 - 0x1p16;
}

}  // namespace

Status accepts(const Job& job, const Target& target, int most_queries) {
  if (shared_bytes(job) > target.shared_memory_per_block) {
    return decline("d is {} and dv is {}, too wide for the shared memory of {}", job.shape.d,
                   job.shape.dv, to_string(target));
  }
  return can_count(job, most_queries) ? Status() : decline("its sequences could take 2^31 steps");
}

void add_entries(KernelSource& source, const Job& job) {
  job.add_entry(source, "split", "attend_split", std::to_string(slabs_of(job)), "SplitParameters",
                fmt::format("{}, 1", split_warps * tile::warp_size));
  job.add_entry(source, "combine", "combine_parts", "", "SplitParameters",
                fmt::format("{}, 2", combine_threads));
}

WorkspaceNeed workspace(const Job& job, const Target& target) {
  return {.bytes = static_cast<std::size_t>(Layout(job, target).end)};
}

void describe(const Job& job, const Target& target, int most_queries, LaunchList& launches) {
  const Layout layout(job, target);
  const auto add = [&](std::size_t entry, std::int64_t blocks, int threads) -> Launch& {
    Launch& launch = launches.emplace_back();
    auto& p = launch.parameters<SplitParameters>();
    job.bind_view(launch, p.view);
    launch.bind_workspace(p.parts);
    launch.bind_workspace(p.sums, layout.sums);
    p.part_rows = layout.part_rows;
    p.team_shift = team_shift(job);
    p.workers = tile::Divisor::of(layout.blocks * split_warps >> p.team_shift);
    p.most_queries = most_queries;

    p.constant_indices = has_constant_indices(job);
    launch.entry = entry;
    launch.grid.x = static_cast<std::uint32_t>(blocks);
    launch.block.x = static_cast<std::uint32_t>(threads);
    return launch;
  };
  // In a model it starts as the projection before it ends, and two blocks would land on each SM
  // that comes free first. Unless the work is short, over half an SM's memory keeps them apart.
  const bool spreads = has_constant_indices(job) && reading_microseconds(job, target) > 8;
  add(0, layout.blocks, split_warps * tile::warp_size).shared_bytes = static_cast<std::size_t>(
      std::max(shared_bytes(job), spreads ? (target.shared_memory_per_block / 2) + 1024 : 0));
  add(1, layout.parts * combine_warps_per_part * tile::warp_size / combine_threads,
      combine_threads);
}

double reading_microseconds(const Job& job, const Target& target) {
  constexpr double sm_dram_rate = 2.35e4;  // Bytes a microsecond.
  const View& view = job.view;
  const double keys =
      std::min(usual_kv_len(view), static_cast<double>(view.window) + job.usual_q_len());
  return static_cast<double>(view.batch * view.kv_heads) * (keys + (start_cost * step_keys(job))) *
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

  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    KernelSource source;
    split::add_entries(source, job_of(problem));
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

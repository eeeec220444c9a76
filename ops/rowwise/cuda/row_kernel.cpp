// From the split of a call to its entries, launches and workspace.
#include "core/fail.hpp"
#include "cuda/general.hpp"
#include "cuda/instantiate.hpp"
#include "ops/rowwise/cuda/kernels.hpp"

namespace opkiln::rowwise {
namespace {

static_assert(expression::max_folds + 2 <= max_launches);

std::size_t streamed_stages(const Problem& problem) {
  const std::span stages = expression_of(problem).stages();
  return stages.size() - (stages.back().element_nodes.empty() ? 1 : 0);
}

bool has_row_results(const Rows& rows) {
  return std::ranges::count(std::span(rows.varies).subspan(rows.input_count), false) > 0;
}

}  // namespace

KernelSource RowKernel::source(const Problem& problem, const Target& target) const {
  const SplitRows call = split_of(problem, target);
  const Split& split = call.split;
  KernelSource source = cuda::instantiate(
      split.n >= 0 ? "ops/rowwise/cuda/held.cuh" : "ops/rowwise/cuda/segments.cuh", {},
      call.source(problem));
  // Unless told that one is enough, ptxas may spill to fit more blocks on an SM. For Hopper it does
  // so only with large ones.
  const int resident_blocks = split.threads() > 512 || target.architecture < 90 ? 1 : 0;
  const auto add = [&](const std::string& suffix, const std::string& function) {
    cuda::add_entry(source,
                    {cuda::entry_name(metadata().op, metadata().name + suffix,
                                      {problem.results()[0].dtype}, {{"n", std::max(split.n, 0)}}),
                     function, call.parameters_type(), split.threads(), resident_blocks});
  };
  if (split.n >= 0) {
    const int elements = split.chunks * split.rows * split.width;
    const bool rematerializes = elements > 32 || 3 * elements > free_registers(split);
    add("", cuda::templated("run_held", "Own", rematerializes));
    return source;
  }
  for (std::size_t stage = 0; stage < streamed_stages(problem); ++stage) {
    add(fmt::format("_stage{}", stage), cuda::templated("run_segments", "Own", stage));
  }
  if (has_row_results(call.rows)) add("_finish", "finish_rows<Own>");
  return source;
}

void RowKernel::describe(const Problem& problem, const Target& target, LaunchList& launches) const {
  const SplitRows call = split_of(problem, target);
  const auto add = [&](std::int64_t segments) {
    const std::int64_t blocks = std::min(call.groups() * call.split.blocks, cuda::max_grid);
    Launch& launch = cuda::add_launch(launches, blocks, call.split.threads(), call.split.blocks);
    launch.grid.y = static_cast<std::uint32_t>(segments);
    launch.entry = launches.size() - 1;
    call.bind(launch);
  };
  if (call.split.n >= 0) return add(1);
  for (std::size_t stage = 0; stage < streamed_stages(problem); ++stage) add(call.segments);
  if (has_row_results(call.rows)) add(1);
}

WorkspaceNeed RowKernel::workspace(const Problem& problem, const Target& target) const {
  const SplitRows call = split_of(problem, target);
  if (call.split.n >= 0) return {};
  const auto totals = static_cast<std::size_t>(call.items() * call.split.rows * call.segments);
  return {.bytes = totals * expression_of(problem).fold_count() * sizeof(i64)};
}

Assumptions RowKernel::assumptions(const Problem& problem, const Target& target) const {
  return split_of(problem, target).assumptions(problem);
}

}  // namespace opkiln::rowwise

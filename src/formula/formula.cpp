#include "formula/formula.hpp"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cpu/thread_pool.hpp"
#include "cuda/entry_name.hpp"
#include "cuda/general.hpp"
#include "cuda/source.hpp"
#include "declare/rules.hpp"
#include "formula/arguments.hpp"
#include "formula/fields.hpp"
#include "tile/formula/team.cuh"

namespace opkiln::formula {
namespace {

using declare::Facts;
using declare::ParsedRule;

/// States of up to this many numbers, for a thread or a block, lie on the stack or in shared
/// memory.
constexpr std::int64_t most_local_floats = 8192;

/// How a call is cut into tasks, and what each needs.
class TaskRules {
 public:
  explicit TaskRules(const Op& op)
      : declared_(op.declaration),
        scope_(declared_->members),
        tasks_(parse(op, "tasks", declared_->formula.tasks, "1", 2)),
        team_(parse(op, "team", declared_->formula.team, "32")),
        state_(parse(op, "state", declared_->formula.state, "0")),
        microseconds_(parse(op, "task_microseconds", declared_->task_microseconds, "0")) {
    team_.require_static(scope_);
  }

  [[nodiscard]] Facts facts_of(const Problem& problem) const {
    return declare::facts_of(declared_->members, problem);
  }
  [[nodiscard]] Tasks tasks(const Facts& known) const {
    const std::int64_t rows = tasks_.whole(known, {0, most});
    if (tasks_.result_count() == 1) return {rows};
    return {rows, tasks_.whole(known, {0, most / std::max<std::int64_t>(rows, 1)}, 1)};
  }
  [[nodiscard]] int team(const Facts& known) const {
    const double asked = team_.value(known);
    for (int lanes = 1; lanes < tile::warp_size; lanes *= 2) {
      if (asked == lanes) return lanes;
    }
    return static_cast<int>(team_.whole(known, {tile::warp_size, 1024, tile::warp_size}));
  }
  [[nodiscard]] std::int64_t state(const Facts& known) const {
    return state_.whole(known, {0, std::int64_t{1} << 32});
  }
  [[nodiscard]] double microseconds(const Problem& problem) const {
    return microseconds_.value(facts_of(problem));
  }

 private:
  static constexpr std::int64_t most = std::int64_t{1} << 58;

  [[nodiscard]] ParsedRule parse(const Op& op, std::string_view field, const Rule& rule,
                                 const char* otherwise, std::size_t most_results = 1) const {
    return {fmt::format("[{}] {}", op.name, field), rule.text.empty() ? otherwise : rule.text,
            scope_, most_results};
  }

  std::shared_ptr<const declare::Declaration> declared_;
  declare::Scope scope_;
  ParsedRule tasks_;
  ParsedRule team_;
  ParsedRule state_;
  ParsedRule microseconds_;
};

class CpuFormula final : public CpuKernel {
 public:
  CpuFormula(const Op& op, Code code)
      : CpuKernel({.name = "cpu_general", .op = op.name, .batch_invariant = true}),
        rules_(op),
        code_(std::move(code)) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& /*target*/) const override {
    const Cost cost = roofline(problem);
    return std::max(cost.bytes, cost.flops) / 1e3;
  }

  [[nodiscard]] WorkspaceNeed workspace(const Problem& problem,
                                        const Target& /*target*/) const override {
    const std::int64_t state = state_floats(rules_.facts_of(problem));
    if (state <= most_local_floats) return {};
    return {static_cast<std::size_t>(state * cpu::thread_count()) * sizeof(float)};
  }

  void prepare(bool may_compile) const override { code_.host(may_compile); }

  void run(const Problem& problem, const Bindings& bindings) const override {
    const Facts known = rules_.facts_of(problem);
    const Tasks tasks = rules_.tasks(known);
    const std::int64_t count = tasks.rows * tasks.columns;
    const std::int64_t state = state_floats(known);
    const RunTasks run_tasks = code_.host(true).in_float32;
    const HostArguments arguments(problem, bindings);
    cpu::parallel_for(count, least_tasks(problem, count),
                      [&](std::int64_t begin, std::int64_t end, int worker) {
                        std::array<float, most_local_floats> local;
                        run_tasks(arguments.data(), begin, end, tasks.columns,
                                  state <= most_local_floats
                                      ? local.data()
                                      : static_cast<float*>(bindings.workspace) + (worker * state));
                      });
  }

 private:
  /// The fewest tasks that are worth handing to another thread.
  static std::int64_t least_tasks(const Problem& problem, std::int64_t count) {
    if (count == 1 || cpu::thread_count() == 1) return count;
    constexpr double least_work = 1 << 16;  // In bytes or operations.
    const Cost cost = roofline(problem);
    const double share = std::min(1.0, least_work / std::max(cost.bytes, cost.flops));
    return 1 + std::llround(share * static_cast<double>(count));
  }

  /// Whole cache lines, so that threads share none.
  [[nodiscard]] std::int64_t state_floats(const Facts& known) const {
    return round_up(rules_.state(known), 16);
  }

  TaskRules rules_;
  Code code_;
};

class CudaFormula final : public CudaKernel {
 public:
  CudaFormula(const Op& op, bool is_built_in)
      : CudaKernel({.name = "cuda_general",
                    .op = op.name,
                    .targets = {Backend::cuda, oldest_architecture},
                    .batch_invariant = true}),
        rules_(op),
        is_built_in_(is_built_in) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    const Cost cost = roofline(problem);
    return 10 + rules_.microseconds(problem) +
           (std::max(cost.bytes, cost.flops) / (2e3 * target.sm_count));
  }

  [[nodiscard]] WorkspaceNeed workspace(const Problem& problem,
                                        const Target& target) const override {
    const Grid grid = grid_of(problem, target);
    if (grid.is_shared) return {};
    return {static_cast<std::size_t>(grid.blocks * grid.block_floats) * sizeof(float)};
  }

  [[nodiscard]] KernelSource source(const Problem& problem, const Target& target) const override {
    const Call& call = problem.call();
    const declare::Declaration& declared = *problem.op().declaration;
    const auto elements_of = [&](const Member& member) {
      const Tensor* tensor = call.find_tensor(member.slot_in(call));
      return fmt::format(
          "tile::Elements<{}>",
          cuda::device_type(tensor != nullptr ? tensor->dtype : first_of(member.dtypes)));
    };
    const Grid grid = grid_of(problem, target);
    const std::string entry = cuda::entry_name(metadata().op, metadata().name,
                                               {call.tensor(call.tensor_slots()[0]).dtype});
    KernelSource source{.entries = {entry}};
    source.module = fmt::format(
        R"(#include "tile/formula/team.cuh"
using namespace tile;
{}static_assert(sizeof(Arguments) == {});
{}struct Parameters_ {{ Arguments arguments; TaskGrid grid; }};
extern "C" __global__ void __launch_bounds__({}, 1)
{}(const __grid_constant__ Parameters_ p) {{ run_tasks<{}>(p.arguments, p.grid); }}
)",
        arguments_struct(declared.members, elements_of), device_size(problem),
        formula_source(declared), grid.team * grid.block_teams, entry, grid.team);
    if (!is_built_in_) {
      source.headers.emplace_back(declared.formula.source.name, declared.formula.source.text);
    }
    return source;
  }

  void describe(const Problem& problem, const Target& target, LaunchList& launches) const override {
    const Grid grid = grid_of(problem, target);
    Launch& launch = cuda::add_launch(launches, grid.blocks, grid.team * grid.block_teams);
    ParameterWriter writer(launch, device_size(problem) + sizeof(tile::TaskGrid));
    write_for_device(problem, writer);
    for (const auto size : {grid.tasks.count, grid.tasks.columns, grid.tasks.state_size}) {
      writer.put(size);
    }
    writer.bind({.kind = Patch::Kind::workspace}, sizeof(void*), !grid.is_shared);
    if (grid.is_shared) launch.shared_bytes = grid.block_floats * sizeof(float);
  }

 protected:
  Status accepts(const Problem& problem, const Target& /*target*/) const override {
    const std::size_t size = device_size(problem) + sizeof(tile::TaskGrid);
    if (size <= Launch::max_parameter_bytes) return {};
    return decline("its arguments take {} bytes, needs at most {}", size,
                   Launch::max_parameter_bytes);
  }

 private:
  struct Grid {
    tile::TaskGrid tasks;
    int team;
    int block_teams;
    std::int64_t block_floats;  ///< The states of its teams.
    bool is_shared;             ///< Whether those lie in shared memory, and not in the workspace.
    std::int64_t blocks;
  };

  [[nodiscard]] Grid grid_of(const Problem& problem, const Target& target) const {
    const Facts known = rules_.facts_of(problem);
    const auto [rows, columns] = rules_.tasks(known);
    const std::int64_t state = rules_.state(known);
    const int team = rules_.team(known);
    const int block_teams = team > tile::warp_size ? 1 : tile::least_formula_threads / team;
    const std::int64_t block_floats = state * block_teams;
    const bool is_shared = block_floats <= most_local_floats;
    // Each block takes workspace for its states, so only as many start as keep the GPU busy and
    // fit in 256 MiB.
    const std::int64_t most = is_shared
                                  ? cuda::max_grid
                                  : std::clamp<std::int64_t>((1 << 26) / block_floats, 1,
                                                             std::int64_t{4} * target.sm_count);
    return {{rows * columns, columns, state},
            team,
            block_teams,
            block_floats,
            is_shared,
            std::clamp<std::int64_t>(ceil_div(rows * columns, block_teams), 1, most)};
  }

  TaskRules rules_;
  bool is_built_in_;
};

}  // namespace

std::string formula_source(const declare::Declaration& declared) {
  const ParsedRule tasks("tasks", declared.formula.tasks.text, declare::Scope(declared.members), 2);
  return fmt::format(R"(#include "{}"
#line 1 "opkiln"
#include "tile/formula/entry.cuh"
static_assert(takes_two_indices<Team<float, 1>> == {},
              "a formula takes one index for each result of the rule 'tasks'");
)",
                     declared.formula.source.name, tasks.result_count() == 2);
}

void give_reference(Op& op, const Code& code) {
  const auto rules = std::make_shared<const TaskRules>(op);
  op.reference.tasks = [rules](const Problem& problem) {
    return rules->tasks(rules->facts_of(problem));
  };
  if (op.declaration->formula.source.name.empty()) return;
  op.reference.run = [rules, code](const Problem& problem, const Call& host, std::int64_t row,
                                   std::span<const std::int64_t> columns, ExactValues& exact) {
    const RunTasks run_tasks = code.host(true).in_float64;
    const HostArguments arguments(problem, host, &exact);
    const Facts known = rules->facts_of(problem);
    // NaN shows a formula that reads its state before it writes it.
    std::vector<double> state(static_cast<std::size_t>(rules->state(known)), std::nan(""));
    const std::int64_t width = rules->tasks(known).columns;
    for (const std::int64_t column : columns) {
      const std::int64_t task = (row * width) + column;
      run_tasks(arguments.data(), task, task + 1, width, state.data());
    }
  };
}

KernelProvider general_kernels(const Op& op, Code code) {
  const declare::Declaration& declared = *op.declaration;
  const bool on_cpu = declared.gives_cpu_kernel && code.host;
  const bool on_gpu = declared.gives_cuda_kernel && !declared.formula.source.name.empty();
  return [=, code = std::move(code)](const Op& owner, const Target& target, KernelList& kernels) {
    if (target.backend == Backend::cpu) {
      if (on_cpu) kernels.push_back(std::make_unique<CpuFormula>(owner, code));
    } else if (on_gpu) {
      kernels.push_back(std::make_unique<CudaFormula>(owner, code.is_built_in));
    }
  };
}

}  // namespace opkiln::formula

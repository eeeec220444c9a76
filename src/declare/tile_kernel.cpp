#include "declare/tile_kernel.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <memory>

#include "core/arithmetic.hpp"
#include "core/call_key.hpp"
#include "core/fail.hpp"
#include "core/needs.hpp"
#include "core/text.hpp"
#include "cuda/entry_name.hpp"
#include "cuda/source.hpp"
#include "declare/kernel_rules.hpp"
#include "declare/signature.hpp"

namespace opkiln::declare {
namespace {

constexpr std::int64_t largest_int = std::numeric_limits<int>::max();

/// Whether a setting is the one that `spelling` names.
bool is_spelt(const Argument& argument, std::string_view spelling) {
  if (const auto* text = std::get_if<std::string_view>(&argument)) return *text == spelling;
  return !std::holds_alternative<Tensor>(argument) && to_string(argument) == spelling;
}

KernelMetadata metadata_of(const Op& op, const KernelRules& rules, const Combination& combination) {
  KernelMetadata metadata{.name = rules.name_of(combination),
                          .op = op.name,
                          .targets = {.backend = Backend::cuda, .oldest = oldest_architecture},
                          .batch_invariant = rules.definition.batch_invariant};
  for (std::size_t index = 0; index < combination.size(); ++index) {
    const std::string& text = rules.constants[index][combination[index]].text();
    if (!is_digits(text)) continue;
    metadata.design.emplace_back(rules.definition.constants[index].name, std::stoll(text));
  }
  return metadata;
}

/// Rows are padded to 16 bytes, so that each can move in vectors.
Tensor scratch_tensor(const KernelRules::ScratchRule& rule, const Facts& known) {
  Extents shape;
  for (std::size_t axis = 0; axis < rule.shape.result_count(); ++axis) {
    shape.push_back(rule.shape.whole(known, {0, largest_int}, axis));
  }
  Extents padded = shape;
  padded.back() = round_up(padded.back(), max_alignment / size_of(rule.dtype));
  if (const Status status = well_formed(Tensor::fake(padded, rule.dtype, padded)); !status) {
    fail(ErrorCode::unsupported, "scratch {} {}", rule.name, status.error());
  }
  return Tensor::fake(shape, rule.dtype, row_major_strides(padded));
}

class TileKernel final : public CudaKernel {
 public:
  TileKernel(const Op& op, std::shared_ptr<const KernelRules> rules, Combination combination)
      : CudaKernel(metadata_of(op, *rules, combination)),
        op_(&op),
        rules_(std::move(rules)),
        combination_(std::move(combination)) {}

  [[nodiscard]] bool is_built_in() const { return rules_->origin.is_built_in; }

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    if (!rules_->estimate) return rules_->origin.estimate;
    Facts known = facts(problem, target);
    const Cost cost = roofline(problem);
    known.push_back(cost.bytes);
    known.push_back(cost.flops);
    const double microseconds = rules_->estimate->value(known);
    return std::isnan(microseconds) ? std::numeric_limits<double>::infinity() : microseconds;
  }

  [[nodiscard]] WorkspaceNeed workspace(const Problem& problem,
                                        const Target& target) const override {
    const Facts known = facts(problem, target);
    std::int64_t end = counter_bytes() + unnamed_bytes(known);
    for (const KernelRules::ScratchRule& rule : rules_->scratch) place(rule, known, end);
    return {static_cast<std::size_t>(end), static_cast<std::size_t>(counter_bytes())};
  }

  [[nodiscard]] Assumptions assumptions(const Problem& problem,
                                        const Target& target) const override {
    return layout(problem, target, facts(problem, target)).assumptions();
  }

  [[nodiscard]] KernelSource source(const Problem& problem, const Target& target) const override {
    const KernelDefinition& definition = rules_->definition;
    if (rules_->origin.on_source) rules_->origin.on_source(problem);
    const Facts known = facts(problem, target);
    int shared_limit = target.shared_memory_per_block;
    if (definition.portable) {
      shared_limit =
          std::min(shared_limit, Target::cuda(oldest_architecture).shared_memory_per_block);
    }
    const std::string constants = constant_declarations(known);
    KernelSource source;
    source.module = fmt::format(
        R"(#define TILE_THREADS {}
#define TILE_CLUSTER {}
#define TILE_SHARED_LIMIT {}
{}#include "tile/language.cuh"
{}{}#include "{}"
#include "tile/entry.cuh"
)",
        threads(known), cluster(known), shared_limit,
        definition.portable ? "#define TILE_PORTABLE_FORM\n" : "", constants,
        layout(problem, target, known).declarations(), definition.source.name);
    const std::int64_t resident = rules_->resident_blocks.whole(known, {0, 32});
    for (const KernelRules::Step& step : rules_->steps) {
      const std::size_t index = source.entries.size();
      if (step.entry < index) continue;
      source.entries.push_back(entry_name(problem) + (index > 0 ? "_" + step.function : ""));
      source.module += fmt::format(
          R"(using Entry{0}_ = tile::Entry<Arguments, {1}>;
extern "C" __global__ void __launch_bounds__(Entry{0}_::threads{2})
{3}(const __grid_constant__ Arguments p) {{ Entry{0}_::run(p); }}
template __global__ void opkiln_block_shape<Entry{0}_::threads, Entry{0}_::shared_bytes, {0}>();
)",
          index, step.function,
          resident > 0 ? fmt::format(", Entry{}_::resident({})", index, resident) : "",
          source.entries.back());
    }
    if (is_built_in()) return source;
    source.headers.emplace_back(definition.source.name, definition.source.text);
    for (const auto& [name, text] : definition.headers) source.headers.emplace_back(name, text);
    return source;
  }

  /// The code completes each block: see cuda::BlockShape.
  void describe(const Problem& problem, const Target& target, LaunchList& launches) const override {
    const Facts known = facts(problem, target);
    const ArgumentLayout arguments = layout(problem, target, known);
    for (const KernelRules::Step& step : rules_->steps) {
      const ParsedRule& grid = step.grid;
      const auto blocks = [&](std::size_t axis, Range range) {
        return axis < grid.result_count()
                   ? static_cast<std::uint32_t>(grid.whole(known, range, axis))
                   : 1U;
      };
      Launch& launch = launches.emplace_back();
      launch.entry = step.entry;
      launch.cluster.x = cluster(known);
      launch.grid = {blocks(0, {1, largest_int, launch.cluster.x}), blocks(1, {1, 0xffff}),
                     blocks(2, {1, 0xffff})};
      launch.block = {.x = threads(known)};
      launch.waits_for_predecessor = true;
      launch.cooperative = rules_->definition.cooperative;
      arguments.fill(launch, target, unnamed_bytes(known) > 0);
    }
  }

 protected:
  Status accepts(const Problem& problem, const Target& target) const override {
    if (&problem.op() != op_) return decline("it is for another definition of {}", op_->name);
    if (!rules_->origin.takes_every_option) {
      if (Status status = handles_options(problem.call()); !status) return status;
    }
    const Facts known = facts(problem, target);
    for (const ParsedRequirement& requirement : rules_->requirements) {
      if (Status status = requirement.check(known, rules_->scope); !status) return status;
    }
    for (const KernelRules::TensorRule& rule : rules_->tensors) {
      if (!rule.alignment) continue;
      const int bytes = alignment(*rule.alignment, known);
      const OperandNeed need{rule.choice.member->slot_in(problem.call()), {}, true, bytes, bytes};
      if (Status status = meets(problem.call(), need); !status) return status;
    }
    if (Status status = layout(problem, target, known).fits(); !status) return status;
    if (rules_->cluster.value(known) > 1 && !target.supports_clusters()) {
      return decline("it needs clusters, which {} lacks", to_string(target));
    }
    for (const KernelRules::Step& step : rules_->steps) {
      if (!(step.grid.value(known) > largest_int)) continue;
      return decline("its grid has {} blocks, needs at most 2^31 - 1", step.grid.value(known));
    }
    return {};
  }

 private:
  [[nodiscard]] int architecture(const Target& target) const {
    return rules_->definition.portable ? oldest_architecture : target.architecture;
  }

  /// A built-in kernel has one name for many widths, so a profiler is told its dtype and width.
  [[nodiscard]] std::string entry_name(const Problem& problem) const {
    if (!is_built_in()) return cuda::entry_name(op_->name, metadata().name);
    const Tensor& first = problem.tensor(problem.call().tensor_slots()[0]);
    const auto axis = std::ranges::find(op_->axes, false, &Axis::dynamic);
    if (axis == op_->axes.end()) return cuda::entry_name(op_->name, metadata().name, {first.dtype});
    return cuda::entry_name(op_->name, metadata().name, {first.dtype},
                            {{axis->name, problem.axis(op_->axis_of(axis->name))}});
  }

  static int alignment(const ParsedRule& rule, const Facts& known) {
    return static_cast<int>(std::bit_ceil(static_cast<unsigned>(rule.whole(known, {1, 16}))));
  }

  /// Puts a scratch tensor at the `end` of the workspace, and moves that on.
  static Scratch place(const KernelRules::ScratchRule& rule, const Facts& known,
                       std::int64_t& end) {
    const Scratch scratch{rule.name, scratch_tensor(rule, known), round_up(end, max_alignment)};
    end = scratch.offset + round_up(scratch.tensor.byte_range().end, max_alignment);
    return scratch;
  }

  [[nodiscard]] ArgumentLayout layout(const Problem& problem, const Target& target,
                                      const Facts& known) const {
    ArgumentChoices choices;
    choices.has_tensor_maps = architecture(target) == 90;
    choices.any_layout = rules_->definition.any_layout;
    for (const KernelRules::TensorRule& rule : rules_->tensors) {
      choices.tensors.push_back(rule.choice);
      if (rule.alignment) choices.tensors.back().alignment = alignment(*rule.alignment, known);
    }
    std::int64_t end = rules_->scratch.empty() ? 0 : counter_bytes() + unnamed_bytes(known);
    for (const auto& rule : rules_->scratch) choices.scratch.push_back(place(rule, known, end));
    return {rules_->origin.members, problem, choices};
  }

  [[nodiscard]] const ParsedRule& constant(std::size_t index) const {
    return rules_->constants[index][combination_[index]];
  }

  [[nodiscard]] Facts facts(const Problem& problem, const Target& target) const {
    Facts known = facts_of(rules_->origin.members, problem);
    known.push_back(target.sm_count);
    known.push_back(architecture(target));
    if (rules_->origin.hook != nullptr) {
      for (const std::int64_t value : rules_->origin.hook(problem, target)) {
        known.push_back(static_cast<double>(value));
      }
    }
    known.resize(rules_->scope.names.size());
    for (const std::size_t index : rules_->constant_order) {
      known[rules_->first_constant + index] = constant(index).value(known);
    }
    return known;
  }

  [[nodiscard]] std::uint32_t threads(const Facts& known) const {
    return static_cast<std::uint32_t>(rules_->threads.whole(known, {32, 1024, 32}));
  }
  [[nodiscard]] std::uint32_t cluster(const Facts& known) const {
    return static_cast<std::uint32_t>(rules_->cluster.whole(known, {1, 8}));
  }
  [[nodiscard]] std::int64_t counter_bytes() const {
    return rules_->definition.cooperative ? grid_counter_bytes : 0;
  }
  /// Those at `p.workspace`.
  [[nodiscard]] std::int64_t unnamed_bytes(const Facts& known) const {
    return rules_->workspace.whole(known, {0, std::int64_t{1} << 48});
  }

  [[nodiscard]] std::string constant_declarations(const Facts& known) const {
    std::string text;
    const auto declare = [&](const std::string& name, std::int64_t value) {
      text += fmt::format("[[maybe_unused]] constexpr int {} = {};\n", constant_name(name), value);
    };
    std::size_t fact = rules_->first_constant - rules_->declared.hooked.names.size();
    for (const std::string& name : rules_->declared.hooked.names) {
      declare(name, static_cast<std::int64_t>(known[fact++]));
    }
    for (const std::size_t index : rules_->constant_order) {
      declare(rules_->definition.constants[index].name,
              constant(index).whole(known, {-largest_int, largest_int}));
    }
    return text;
  }

  /// An option that the call uses must be listed, and one that is listed by value must have it.
  Status handles(std::string_view name, const Argument& value, bool is_used) const {
    bool is_listed = false;
    for (const std::string_view entry : rules_->definition.handles) {
      if (entry.substr(0, entry.find('=')) != name) continue;
      if (entry == name || is_spelt(value, entry.substr(name.size() + 1))) return {};
      is_listed = true;
    }
    if (is_listed)
      return decline("{} is {}, which its handles do not list", name, to_string(value));
    return is_used ? decline("the call uses {}, which its handles do not list", name) : Status();
  }

  Status handles_options(const Call& call) const {
    for (Slot slot = 0; slot < op_->parameters.size(); ++slot) {
      const Parameter& parameter = op_->parameters[slot];
      if (Status status = handles(parameter.name, call.inputs[slot], is_option_used(call, slot));
          !status) {
        return status;
      }
    }
    for (const std::string_view operand : call.operand_names) {
      if (Status status = usable_name(operand); !status) return status;
    }
    return op_->variable_results ? handles(op_->results[0].name, {}, call.outputs.size() > 1)
                                 : Status();
  }

  [[nodiscard]] bool is_option_used(const Call& call, Slot slot) const {
    const Parameter& parameter = op_->parameters[slot];
    const Argument& value = call.inputs[slot];
    const bool has_default = !std::holds_alternative<std::monostate>(parameter.default_value);
    switch (parameter.kind) {
      case ParameterKind::tensor:
        return parameter.optional && call.has(slot);
      case ParameterKind::number:
      case ParameterKind::tensor_or_number:
        return std::holds_alternative<Tensor>(value);
      case ParameterKind::operands:
        return !call.operand_names.empty();
      case ParameterKind::integer:
      case ParameterKind::flag:
        if (!has_default && !parameter.optional) return false;
        if (asks_for_handled_result(parameter)) return false;
        break;
      case ParameterKind::text:
      case ParameterKind::dtype:
      case ParameterKind::integers:
        break;
    }
    return !same_setting(value, parameter.default_value);
  }

  [[nodiscard]] bool asks_for_handled_result(const Parameter& flag) const {
    return std::ranges::any_of(op_->results, [&](const Result& result) {
      return result.only_if == flag.name &&
             std::ranges::count(rules_->definition.handles, result.name) > 0;
    });
  }

  const Op* op_;
  std::shared_ptr<const KernelRules> rules_;
  Combination combination_;
};

}  // namespace

bool is_users_kernel(const Kernel& kernel) {
  const auto* declared = dynamic_cast<const TileKernel*>(&kernel);
  return declared != nullptr && !declared->is_built_in();
}

TileKernels tile_kernels(const Op& op, KernelDeclaration kernel, KernelOrigin origin) {
  const auto rules = std::make_shared<const KernelRules>(op, std::move(kernel), std::move(origin));
  TileKernels kernels;
  for (const Combination& each : rules->combinations()) {
    kernels.names.push_back(rules->name_of(each));
  }
  kernels.provider = [rules](const Op& owner, const Target& target, KernelList& list) {
    if (target.backend != Backend::cuda) return;
    for (Combination& each : rules->combinations()) {
      list.push_back(std::make_unique<TileKernel>(owner, rules, std::move(each)));
    }
  };
  return kernels;
}

}  // namespace opkiln::declare

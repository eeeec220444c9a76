#include "user/tile_kernel.hpp"

#include <algorithm>
#include <limits>
#include <memory>
#include <optional>

#include "core/call_key.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "cuda/entry_name.hpp"
#include "cuda/source.hpp"
#include "user/design.hpp"
#include "user/signature.hpp"

namespace opkiln::user {
namespace {

constexpr std::int64_t largest_int = std::numeric_limits<int>::max();

/// Whether a setting is the one that `spelling` names.
bool is_spelt(const Argument& argument, std::string_view spelling) {
  if (const auto* text = std::get_if<std::string_view>(&argument)) return *text == spelling;
  return !std::holds_alternative<Tensor>(argument) && to_string(argument) == spelling;
}

/// Octal escapes have a fixed length, so no text can end the literal or join the next escape.
std::string string_literal(std::string_view text) {
  std::string literal = "\"";
  for (const char c : text) literal += fmt::format("\\{:03o}", static_cast<unsigned char>(c));
  return literal + '"';
}

std::string constant_name(const std::string& name) {
  return is_device_function(name) ? name + '_' : name;
}

std::string setting_declarations(const Call& call) {
  std::string text;
  for (Slot slot = 0; slot < call.op->parameters.size(); ++slot) {
    const Parameter& parameter = call.op->parameters[slot];
    const std::string name = constant_name(parameter.name);
    const bool given = call.has(slot);
    if (parameter.optional)
      text += fmt::format("[[maybe_unused]] constexpr bool has_{} = {};\n", parameter.name, given);
    if (parameter.kind == ParameterKind::integer) {
      text += fmt::format("[[maybe_unused]] constexpr long long {} = {};\n", name,
                          given ? call.get<std::int64_t>(slot) : 0);
    } else if (parameter.kind == ParameterKind::flag) {
      text += fmt::format("[[maybe_unused]] constexpr bool {} = {};\n", name,
                          given && call.get<bool>(slot));
    } else if (parameter.kind == ParameterKind::text) {
      text += fmt::format("[[maybe_unused]] constexpr char {}[] = {};\n", name,
                          string_literal(given ? call.get<std::string_view>(slot) : ""));
    } else if (parameter.kind == ParameterKind::dtype && given) {
      text += fmt::format("using {}_type = {};\n", name, cuda::device_type(call.get<DType>(slot)));
    }
  }
  return text;
}

KernelMetadata metadata_of(const Op& op, const Design& design, const Combination& combination) {
  KernelMetadata metadata{.name = design.name_of(combination),
                          .op = op.name,
                          .targets = {.backend = Backend::cuda, .oldest = oldest_architecture},
                          .batch_invariant = design.definition.batch_invariant};
  for (std::size_t index = 0; index < combination.size(); ++index) {
    const std::string& text = design.constants[index][combination[index]].text();
    if (!is_digits(text)) continue;
    metadata.design.emplace_back(design.definition.constants[index].name, std::stoll(text));
  }
  return metadata;
}

class TileKernel final : public CudaKernel {
 public:
  TileKernel(const Op& op, std::shared_ptr<const Design> design, Combination combination)
      : CudaKernel(metadata_of(op, *design, combination)),
        op_(&op),
        design_(std::move(design)),
        combination_(std::move(combination)) {}

  [[nodiscard]] double estimate(const Problem& /*problem*/,
                                const Target& /*target*/) const override {
    return design_->standing.estimate;
  }

  [[nodiscard]] WorkspaceNeed workspace(const Problem& problem,
                                        const Target& target) const override {
    const std::size_t counters = design_->definition.cooperative ? grid_counter_bytes : 0;
    return {.bytes = counters + scratch_bytes(facts(problem, target)), .zeroed_bytes = counters};
  }

  [[nodiscard]] Assumptions assumptions(const Problem& problem,
                                        const Target& target) const override {
    return layout(problem, target).assumptions();
  }

  [[nodiscard]] KernelSource source(const Problem& problem, const Target& target) const override {
    const KernelDefinition& definition = design_->definition;
    if (design_->standing.on_source) design_->standing.on_source(problem);
    const Facts known = facts(problem, target);
    int shared_limit = target.shared_memory_per_block;
    if (definition.portable) {
      shared_limit =
          std::min(shared_limit, Target::cuda(oldest_architecture).shared_memory_per_block);
    }
    const std::string entry = cuda::entry_name(op_->name, metadata().name);
    const std::string constants = constant_declarations(problem, known);
    KernelSource source{.entries = {entry}};
    source.module = fmt::format(
        R"(#define TILE_THREADS {threads}
#define TILE_SHARED_LIMIT {shared_limit}
{form}#include "tile/language.cuh"
{constants}{settings}{arguments}#include "{file}"
#include "tile/entry.cuh"
using Entry_ = tile::Entry<Arguments, kernel>;
extern "C" __global__ void __launch_bounds__(Entry_::threads, Entry_::least_blocks)
{entry}(const __grid_constant__ Arguments p) {{ Entry_::run(p); }}
template __global__ void opkiln_block_shape<Entry_::threads, Entry_::shared_bytes>();
)",
        fmt::arg("threads", threads(known)), fmt::arg("shared_limit", shared_limit),
        fmt::arg("form", definition.portable ? "#define TILE_PORTABLE_FORM\n" : ""),
        fmt::arg("constants", constants),
        fmt::arg("settings", setting_declarations(problem.call())),
        fmt::arg("arguments", layout(problem, target).declarations()),
        fmt::arg("file", definition.source.name), fmt::arg("entry", entry));
    source.headers.emplace_back(definition.source.name, definition.source.text);
    for (const auto& [name, text] : definition.headers) source.headers.emplace_back(name, text);
    return source;
  }

  /// The code completes the block: see cuda::BlockShape.
  void describe(const Problem& problem, const Target& target, LaunchList& launches) const override {
    const Facts known = facts(problem, target);
    const auto blocks = [&](std::size_t axis, std::int64_t most) {
      if (axis >= design_->grid.result_count()) return 1U;
      return static_cast<std::uint32_t>(design_->grid.whole(known, {1, most}, axis));
    };
    Launch& launch = launches.emplace_back();
    launch.grid = {blocks(0, largest_int), blocks(1, 0xffff), blocks(2, 0xffff)};
    launch.block = {.x = threads(known)};
    launch.waits_for_predecessor = true;
    launch.cooperative = design_->definition.cooperative;
    layout(problem, target).fill(launch, target, scratch_bytes(known) > 0);
  }

 protected:
  Status accepts(const Problem& problem, const Target& target) const override {
    if (&problem.op() != op_) return decline("it is for another definition of {}", op_->name);
    if (!design_->standing.takes_every_option) {
      if (Status status = handles_options(problem.call()); !status) return status;
    }
    if (Status status = layout(problem, target).fits(); !status) return status;
    const Facts known = facts(problem, target);
    for (const ParsedRule& rule : design_->requirements) {
      if (rule.value(known) == 0) return decline("it requires {}", rule.text());
    }
    return {};
  }

 private:
  [[nodiscard]] int architecture(const Target& target) const {
    return design_->definition.portable ? oldest_architecture : target.architecture;
  }

  [[nodiscard]] ArgumentLayout layout(const Problem& problem, const Target& target) const {
    ArgumentChoices choices = design_->choices;
    choices.has_tensor_maps = architecture(target) == 90;
    return {problem, choices};
  }

  [[nodiscard]] const ParsedRule& constant(std::size_t index) const {
    return design_->constants[index][combination_[index]];
  }

  [[nodiscard]] Facts facts(const Problem& problem, const Target& target) const {
    Facts known = facts_of(problem);
    known.push_back(target.sm_count);
    known.push_back(architecture(target));
    known.resize(design_->scope.names.size());
    for (const std::size_t index : design_->constant_order) {
      known[design_->first_constant + index] = constant(index).value(known);
    }
    return known;
  }

  [[nodiscard]] std::uint32_t threads(const Facts& known) const {
    return static_cast<std::uint32_t>(design_->threads.whole(known, {32, 1024, 32}));
  }

  [[nodiscard]] std::size_t scratch_bytes(const Facts& known) const {
    return static_cast<std::size_t>(design_->workspace.whole(known, {0, std::int64_t{1} << 48}));
  }

  [[nodiscard]] std::string constant_declarations(const Problem& problem,
                                                  const Facts& known) const {
    std::string text;
    const auto declare = [&](const std::string& name, std::int64_t value) {
      text += fmt::format("[[maybe_unused]] constexpr int {} = {};\n", constant_name(name), value);
    };
    for (std::size_t axis = 0; axis < op_->axes.size(); ++axis) {
      if (!op_->axes[axis].dynamic) declare(op_->axes[axis].name, problem.axis(axis));
    }
    for (const std::size_t index : design_->constant_order) {
      declare(design_->definition.constants[index].name,
              constant(index).whole(known, {-largest_int, largest_int}));
    }
    return text;
  }

  /// An option that the call uses must be listed, and one that is listed by value must have it.
  Status handles(std::string_view name, const Argument& value, bool is_used) const {
    bool is_listed = false;
    for (const std::string_view entry : design_->definition.handles) {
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
             std::ranges::count(design_->definition.handles, result.name) > 0;
    });
  }

  const Op* op_;
  std::shared_ptr<const Design> design_;
  Combination combination_;
};

}  // namespace

bool is_tile_kernel(const Kernel& kernel) {
  return dynamic_cast<const TileKernel*>(&kernel) != nullptr;
}

TileKernels tile_kernels(const Op& op, const KernelDefinition& definition, Standing standing) {
  const auto design = std::make_shared<const Design>(op, definition, std::move(standing));
  TileKernels kernels;
  for (const Combination& each : design->combinations()) {
    kernels.names.push_back(design->name_of(each));
  }
  kernels.provider = [design](const Op& owner, const Target& target, KernelList& list) {
    if (target.backend != Backend::cuda) return;
    for (Combination& each : design->combinations()) {
      list.push_back(std::make_unique<TileKernel>(owner, design, std::move(each)));
    }
  };
  return kernels;
}

}  // namespace opkiln::user

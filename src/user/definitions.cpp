// Turning definitions into ops and kernels of the registry, and remembering them.
#include "user/definitions.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "core/digest.hpp"
#include "core/fail.hpp"
#include "core/fork.hpp"
#include "core/shape_pattern.hpp"
#include "core/text.hpp"
#include "core/warning.hpp"
#include "opkiln/registry.hpp"
#include "user/reference.hpp"
#include "user/rules.hpp"
#include "user/signature.hpp"
#include "user/tile_kernel.hpp"

namespace opkiln {
namespace user {
namespace {

// Nothing is known of a user's kernel's speed, so these only rank it.
constexpr double own_estimate = 1;
constexpr double preferred_estimate = 1e-3;
constexpr double last_estimate = 1e30;

constexpr std::size_t values_before_warning = 8;

using SharedReference = std::shared_ptr<const ExactReference>;

struct AddedKernel {
  std::string name;
  std::string json;
  std::vector<std::string> combinations;
};

struct Record {
  SharedReference reference;
  std::vector<AddedKernel> kernels;
  std::size_t additions = 0;
  std::map<std::string, std::set<double>> compiled_values;
  bool has_warned = false;
};

/// A reference may take Python's lock, so none is called or destroyed under `mutex`.
struct Records {
  Mutex mutex;
  std::map<const Op*, Record> by_op;
};

Records& records() {
  return made_once([] { return Records(); });
}

void watch_recompiles(const Problem& problem) {
  const Op& op = problem.op();
  const Scope scope(op);
  const Facts facts = facts_of(problem);
  std::unique_lock lock(records().mutex);
  Record& record = records().by_op[&op];
  for (std::size_t fact = 0; fact < facts.size() && !record.has_warned; ++fact) {
    if (scope.is_dynamic[fact]) continue;
    std::set<double>& values = record.compiled_values[scope.names[fact]];
    values.insert(facts[fact]);
    if (values.size() < values_before_warning) continue;
    record.has_warned = true;
    lock.unlock();
    const bool is_axis = fact < op.axes.size();
    return warn(fmt::format(
        "[{}] the {} {} has taken {} values, and each needs a compile. If it varies, {}", op.name,
        is_axis ? "static axis" : "integer", scope.names[fact], values_before_warning,
        is_axis ? "take it out of the static axes" : "make it a number or a tensor"));
  }
}

WholeValues run_current_reference(const Problem& problem, const Call& host) {
  std::unique_lock lock(records().mutex);
  const SharedReference reference = records().by_op[&problem.op()].reference;
  lock.unlock();
  if (!reference || !*reference) {
    fail(
        ErrorCode::unavailable,
        "[{}] its reference is not at hand, so it cannot be checked, tuned or run on the CPU here. "
        "Do that in a program that defines the op with a reference",
        problem.op().name);
  }
  return run_reference(*reference, problem, host);
}

// ---- From a definition to a declaration ----

struct DerivedAxis {
  std::size_t axis;
  ParsedRule rule;
};

bool has_axis(const Op& op, const std::string& shape, std::size_t axis) {
  return std::ranges::count(ShapePattern(op, shape).axes, axis) > 0;
}

bool is_always_given(const Op& op, std::size_t axis) {
  return std::ranges::any_of(op.parameters, [&](const Parameter& parameter) {
    return !parameter.optional && has_axis(op, parameter.shape, axis);
  });
}

/// A derived axis is static if all that it follows from is.
std::vector<DerivedAxis> derive_axes(Op& op, const OpDefinition& definition) {
  std::vector<DerivedAxis> derived;
  const auto is_known = [&](std::size_t axis) {
    return is_always_given(op, axis) || std::ranges::count(derived, axis, &DerivedAxis::axis) > 0;
  };
  for (const auto& [name, text] : definition.derived_axes) {
    const std::size_t axis = op.axis_of(name);
    const Scope scope(op);
    ParsedRule rule(fmt::format("[{}] axis {}", op.name, name), text.text, scope);
    if (!op.axes[axis].dynamic) rule.require_static(scope);
    bool varies = false;
    for (std::size_t other = 0; other < op.axes.size(); ++other) {
      if (!rule.uses(other)) continue;
      varies |= op.axes[other].dynamic;
      if (is_known(other)) continue;
      op.refuse(fmt::format("axis {} uses {}, which no required tensor or earlier rule gives", name,
                            op.axes[other].name));
    }
    op.axes[axis].dynamic = varies;
    derived.push_back({axis, std::move(rule)});
  }
  for (const Result& result : op.results) {
    for (const std::size_t axis : ShapePattern(op, result.shape).axes) {
      if (is_known(axis)) continue;
      op.refuse(fmt::format("{} has the axis {}, which no required tensor has. Derive it by a rule",
                            result.name, op.axes[axis].name));
    }
  }
  return derived;
}

double product(const Extents& extents) {
  double all = 1;
  for (const std::int64_t extent : extents) all *= static_cast<double>(extent);
  return all;
}

void apply_derived_axes(const std::vector<DerivedAxis>& derived, Inference& inference) {
  const Call& call = inference.call;
  const Op& op = *call.op;
  Facts facts;
  for (const Extents& extents : inference.axes) facts.push_back(product(extents));
  add_settings(call, facts);
  for (const auto& [axis, rule] : derived) {
    const std::int64_t size = rule.whole(facts, {0, std::int64_t{1} << 48});
    if (inference.axes[axis].empty()) inference.axes[axis] = {size};
    if (product(inference.axes[axis]) != static_cast<double>(size)) {
      op.refuse(fmt::format("{} is {}, expected {}, which is {}", op.axes[axis].name,
                            product(inference.axes[axis]), size, rule.text()));
    }
    facts[axis] = static_cast<double>(size);
  }
  inference.results.clear();
  for (const Result& result : op.results) {
    Extents shape;
    for (const std::size_t axis : ShapePattern(op, result.shape).axes) {
      for (const std::int64_t extent : inference.axes[axis]) shape.push_back(extent);
    }
    const bool is_fixed = result.dtype_of.empty();
    inference.results.push_back(Tensor::fake(
        shape, is_fixed ? result.dtype : call.tensor(op.slot_of(result.dtype_of)).dtype));
  }
}

Workload workload_of(const Op& op, const std::string& name,
                     const std::vector<std::pair<std::string, std::int64_t>>& values) {
  Workload workload{.name = name};
  for (const auto& [key, value] : values) {
    const auto setting = std::ranges::find(op.parameters, key, &Parameter::name);
    if (setting == op.parameters.end()) {
      workload.axes.emplace_back(op.axes[op.axis_of(key)].name, value);
    } else {
      workload.settings.emplace_back(
          key, setting->kind == ParameterKind::flag ? Argument(value != 0) : Argument(value));
    }
  }
  for (const Parameter& parameter : op.parameters) {
    if (parameter.kind != ParameterKind::tensor || !parameter.optional) continue;
    workload.optional_tensors.push_back(parameter.name);
  }
  const DTypeSet allowed =
      std::ranges::find(op.parameters, ParameterKind::tensor, &Parameter::kind)->dtypes;
  while (!allowed.contains(workload.dtype)) {
    workload.dtype = static_cast<DType>(static_cast<int>(workload.dtype) + 1);
  }
  static_cast<void>(Problem(example_call(op, workload)));
  return workload;
}

Op declaration_of(const OpDefinition& definition, std::string json) {
  Op op = parse_signature(definition.signature);
  op.definition = std::move(json);
  op.doc = definition.doc.empty() ? definition.signature : definition.doc;
  for (const std::string& name : definition.static_axes) op.axes[op.axis_of(name)].dynamic = false;
  if (std::vector<DerivedAxis> derived = derive_axes(op, definition); !derived.empty()) {
    op.refine = [derived = std::move(derived)](Inference& inference) {
      apply_derived_axes(derived, inference);
    };
  }
  const auto first_dynamic = std::ranges::find(op.axes, true, &Axis::dynamic);
  const auto counts_tokens = [](const Axis& axis) {
    return axis.name == "tokens" || axis.name == "rows";
  };
  if (first_dynamic != op.axes.end() && std::ranges::none_of(op.axes, counts_tokens)) {
    op.token_axis = first_dynamic->name;
  }
  if (!definition.flops.text.empty()) {
    const ParsedRule flops(fmt::format("[{}] flops", op.name), definition.flops.text, Scope(op));
    const bool multiplies_tiles = definition.kernel && !definition.kernel->tiles.empty();
    op.cost = [=](const Problem& problem) {
      return Cost{.flops = flops.value(facts_of(problem)), .matrix_units = multiplies_tiles};
    };
  }
  op.tolerance = [slack = definition.slack](const Problem&) { return Tolerance{slack}; };
  op.whole_reference = run_current_reference;
  for (const auto& [name, values] : definition.workloads) {
    op.workloads.push_back(workload_of(op, name, values));
  }
  return op;
}

/// The op that has the name now, if any. Refuses a name that a definition cannot take.
const Op* earlier_definition(const Op& op) {
  const Op* earlier = nullptr;
  for (const Op* other : registry().ops()) {
    if (other->name + "_out" == op.name || op.name + "_out" == other->name) {
      op.refuse(
          fmt::format("clashes with {}, since torch.ops has NAME_out for each op", other->name));
    }
    if (other->name == op.name) earlier = other;
  }
  if (earlier != nullptr && earlier->definition.empty()) {
    op.refuse("is a built-in op. Choose another name, or add a kernel to it");
  }
  return earlier;
}

/// Leaves the op's earlier reference in `reference`, for the caller to destroy.
const Op& install(std::string json, SharedReference& reference) {
  // Every process works from the JSON, so that all compile the same text.
  const OpDefinition definition = parse_op_definition(json);
  Op declared = declaration_of(definition, std::move(json));
  check_total_size(declared, {declared.definition});
  TileKernels own;
  if (definition.kernel) {
    own = tile_kernels(
        declared, *definition.kernel,
        {.takes_every_option = true, .estimate = own_estimate, .on_source = watch_recompiles});
  }
  const std::scoped_lock lock(records().mutex);
  const Op* op = earlier_definition(declared);
  if (op == nullptr || op->definition != declared.definition) {
    op = &registry().replace_op(std::move(declared));
    registry().add_provider(op->name, provide_reference_kernel);
    if (own.provider) registry().add_provider(op->name, std::move(own.provider));
  }
  if (reference) std::swap(records().by_op[op].reference, reference);
  return *op;
}

void require_free_names(const Op& op, const AddedKernel& added, const AddedKernel* replaced) {
  for (const Target& target : {Target::cpu(), Target::cuda(80), Target::cuda(90)}) {
    for (const Kernel* kernel : registry().kernels(op, target)) {
      const std::string& name = kernel->metadata().name;
      if (std::ranges::count(added.combinations, name) == 0) continue;
      if (replaced != nullptr && std::ranges::count(replaced->combinations, name) > 0) continue;
      op.refuse(fmt::format("has a kernel named {} already", name));
    }
  }
}

}  // namespace

const Op& restore_op(std::string_view json) {
  SharedReference none;
  return install(to_json(parse_op_definition(json)), none);
}

std::vector<std::string> added_kernels(const Op& op) {
  const std::scoped_lock lock(records().mutex);
  std::vector<std::string> definitions;
  for (const AddedKernel& added : records().by_op[&op].kernels) definitions.push_back(added.json);
  return definitions;
}

std::string definitions_digest(const Op& op) {
  const std::string all = op.definition + join(added_kernels(op));
  return all.empty() ? all : digest(all);
}

}  // namespace user

const Op& define_op(const OpDefinition& definition) {
  auto reference = std::make_shared<const ExactReference>(definition.reference);
  return user::install(user::to_json(definition), reference);
}

void add_kernel(const Op& op, const KernelDefinition& definition) {
  using user::AddedKernel;
  AddedKernel added{.name = definition.name, .json = user::to_json(definition)};
  const std::scoped_lock lock(user::records().mutex);
  user::Record& record = user::records().by_op[&op];
  const auto earlier = std::ranges::find(record.kernels, added.name, &AddedKernel::name);
  const AddedKernel* replaced = earlier != record.kernels.end() ? &*earlier : nullptr;
  if (replaced != nullptr && replaced->json == added.json) return;

  // The newest of the preferred kernels goes first.
  const double estimate = definition.preferred
                              ? user::preferred_estimate / static_cast<double>(record.additions + 1)
                              : user::last_estimate;
  user::TileKernels kernels =
      user::tile_kernels(op, parse_kernel_definition(added.json),
                         {.estimate = estimate,
                          .on_source = op.definition.empty() ? nullptr : user::watch_recompiles});
  added.combinations = std::move(kernels.names);
  user::require_free_names(op, added, replaced);
  std::vector<std::string> all{added.json};
  if (!op.definition.empty()) all.push_back(op.definition);
  for (const AddedKernel& other : record.kernels) {
    if (&other != replaced) all.push_back(other.json);
  }
  user::check_total_size(op, all);

  registry().replace_provider(op, added.name, std::move(kernels.provider));
  if (replaced != nullptr) record.kernels.erase(earlier);
  record.kernels.push_back(std::move(added));
  ++record.additions;
}

}  // namespace opkiln

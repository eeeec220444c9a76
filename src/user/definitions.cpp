// Turning definitions into ops and kernels of the registry, and remembering them.
#include "user/definitions.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "core/digest.hpp"
#include "core/fail.hpp"
#include "core/fork.hpp"
#include "core/text.hpp"
#include "core/warning.hpp"
#include "declare/op_rules.hpp"
#include "declare/rules.hpp"
#include "declare/tile_kernel.hpp"
#include "formula/formula.hpp"
#include "opkiln/registry.hpp"
#include "user/declaration.hpp"
#include "user/reference.hpp"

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
  const declare::Scope scope(op.declaration->members);
  const declare::Facts facts = declare::facts_of(op.declaration->members, problem);
  std::unique_lock lock(records().mutex);
  Record& record = records().by_op[&op];
  for (std::size_t fact = 0; fact < facts.size() && !record.has_warned; ++fact) {
    if (scope.is_dynamic[fact]) continue;
    std::set<double>& values = record.compiled_values[scope.names[fact]];
    values.insert(facts[fact]);
    if (values.size() < values_before_warning) continue;
    record.has_warned = true;
    lock.unlock();
    const bool is_axis = std::ranges::count(op.axes, scope.names[fact], &Axis::name) > 0;
    return warn(fmt::format(
        "[{}] the {} {} has taken {} values, and each needs a compile. If it varies, {}", op.name,
        is_axis ? "static axis" : "integer", scope.names[fact], values_before_warning,
        is_axis ? "take it out of the static axes" : "make it a number or a tensor"));
  }
}

SharedReference reference_of(const Op& op) {
  const std::scoped_lock lock(records().mutex);
  const SharedReference& reference = records().by_op[&op].reference;
  return reference && *reference ? reference : nullptr;
}

/// A program's own reference goes before the formula, since it shares none of its bugs.
Reference with_own_reference(const Reference& of_formula) {
  const auto tasks = [=](const Problem& problem) {
    return of_formula.run && !reference_of(problem.op()) ? of_formula.tasks(problem) : Tasks{};
  };
  const auto run = [=](const Problem& problem, const Call& host, std::int64_t row,
                       std::span<const std::int64_t> columns, ExactValues& exact) {
    if (const SharedReference reference = reference_of(problem.op())) {
      return run_reference(*reference, problem, host, exact);
    }
    if (of_formula.run) return of_formula.run(problem, host, row, columns, exact);
    fail(
        ErrorCode::unavailable,
        "[{}] its reference is not at hand, so it cannot be checked, tuned or run on the CPU here. "
        "Do that in a program that defines the op with a reference",
        problem.op().name);
  };
  return {tasks, run};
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
  declare::Declaration given = declaration_of(parse_op_definition(json));
  given.op.definition = std::move(json);
  Op declared = declare::op_from(std::move(given));
  check_total_size(declared, {declared.definition});
  for (const Workload& workload : declared.workloads) {
    static_cast<void>(Problem(example_call(declared, workload)));
  }
  const declare::Declaration& parts = *declared.declaration;
  const bool has_formula = !parts.formula.source.name.empty();
  const formula::Code code = has_formula ? formula::compiled_on_demand(parts) : formula::Code();
  formula::give_reference(declared, code);
  declared.reference = with_own_reference(declared.reference);
  std::vector<KernelProvider> providers{has_formula ? formula::general_kernels(declared, code)
                                                    : provide_reference_kernel};
  std::set<std::string> names;
  for (const declare::KernelDeclaration& kernel : parts.kernels) {
    declare::TileKernels own = declare::tile_kernels(declared, kernel,
                                                     {.members = parts.members,
                                                      .takes_every_option = true,
                                                      .estimate = own_estimate,
                                                      .on_source = watch_recompiles});
    for (const std::string& name : own.names) {
      if (!names.insert(name).second) declared.refuse("two kernels are named " + quoted(name));
    }
    providers.push_back(std::move(own.provider));
  }
  const std::scoped_lock lock(records().mutex);
  const Op* op = earlier_definition(declared);
  if (op == nullptr || op->definition != declared.definition) {
    op = &registry().replace_op(std::move(declared));
    for (KernelProvider& each : providers) registry().add_provider(op->name, std::move(each));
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
  declare::TileKernels kernels = declare::tile_kernels(
      op, {parse_kernel_definition(added.json)},
      {.members = members_of(op),
       .estimate = estimate,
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

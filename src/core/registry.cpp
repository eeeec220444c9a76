#include "opkiln/registry.hpp"

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>
#include <mutex>

#include "core/fail.hpp"
#include "core/shape_pattern.hpp"
#include "core/text.hpp"

namespace opkiln {
namespace {

void check_parameter(const Op& op, const Parameter& parameter) {
  // Every front end adds these to an op's own.
  const std::vector<std::string> reserved{"out",    "stream",   "workspace", "target",
                                          "kernel", "artifact", "where",     "up_to"};
  if (!is_identifier(parameter.name) || std::ranges::count(reserved, parameter.name) > 0 ||
      std::ranges::count(op.parameters, parameter.name, &Parameter::name) > 1) {
    op.refuse(fmt::format("a parameter is named {}, expected a unique identifier other than {}",
                          quoted(parameter.name), one_of(reserved)));
  }
  static_cast<void>(ShapePattern(op, parameter.shape));
  if (!parameter.dtype_of.empty()) static_cast<void>(op.slot_of(parameter.dtype_of));
}

void check_result(const Op& op, const Result& result) {
  static_cast<void>(ShapePattern(op, result.shape));
  for (const std::string& input : result.may_be) {
    if (input != "*") static_cast<void>(op.slot_of(input));
  }
  if (!result.dtype_of.empty()) {
    const Parameter& model = op.parameters[op.slot_of(result.dtype_of)];
    if (model.kind != ParameterKind::tensor || model.optional) {
      op.refuse(fmt::format("{} takes its dtype from {}, expected a required tensor", result.name,
                            model.name));
    }
  }
  if (!result.only_if.empty() &&
      op.parameters[op.slot_of(result.only_if)].kind != ParameterKind::flag) {
    op.refuse(fmt::format("{} depends on {}, expected a flag", result.name, result.only_if));
  }
}

void check_declaration(const Op& op) {
  if (!is_identifier(op.name)) {
    fail(ErrorCode::invalid_argument, "an op is named {}, expected an identifier", quoted(op.name));
  }
  if (op.parameters.size() > max_parameters || op.results.size() > max_results ||
      op.axes.size() > max_axes) {
    op.refuse(fmt::format("is past a limit: {} parameters, {} results, {} axes", max_parameters,
                          max_results, max_axes));
  }
  if (op.variable_results && (op.results.size() != 1 || !op.refine)) {
    op.refuse("has variable results, which need one declared result and `refine`");
  }
  for (const Parameter& parameter : op.parameters) check_parameter(op, parameter);
  for (const Result& result : op.results) check_result(op, result);
}

/// The kernels of one op for one architecture.
struct Shelf {
  KernelList kernels;
  std::size_t providers_asked = 0;
};

struct Entry {
  Op op;
  std::deque<KernelProvider> providers;
  std::map<std::pair<Backend, int>, Shelf> shelves;
};

void stock(Shelf& shelf, const Op& op, const Target& target, const KernelProvider& provider) {
  KernelList added;
  provider(op, target, added);
  std::erase_if(added, [&](const auto& kernel) {
    return kernel->metadata().targets.backend != target.backend;
  });
  std::vector<std::string_view> names;
  for (const KernelList* list : {&shelf.kernels, &added}) {
    for (const auto& kernel : *list) {
      const std::string& name = kernel->metadata().name;
      if (std::ranges::count(names, name) > 0) op.refuse("two kernels are named " + quoted(name));
      names.emplace_back(name);
    }
  }
  std::ranges::move(added, std::back_inserter(shelf.kernels));
}

}  // namespace

struct Registry::State {
  Entry& entry(std::string_view name) {
    std::vector<std::string> names;
    for (Entry& candidate : entries) {
      if (candidate.op.name == name) return candidate;
    }
    names.reserve(entries.size());
    for (const Entry& candidate : entries) names.push_back(candidate.op.name);
    fail(ErrorCode::invalid_argument, "there is no op {}, expected {}", quoted(name),
         one_of(names));
  }

  std::recursive_mutex mutex;  // A provider may look up other ops' kernels.
  std::deque<Entry> entries;
  std::atomic<std::uint64_t> revision = 0;
};

Registry::Registry() : state_(std::make_unique<State>()) {}
Registry::~Registry() = default;

const Op& Registry::add_op(Op op) {
  check_declaration(op);
  const std::scoped_lock lock(state_->mutex);
  for (const Entry& entry : state_->entries) {
    if (entry.op.name == op.name) op.refuse("is registered already");
  }
  Entry& entry = state_->entries.emplace_back();
  entry.op = std::move(op);
  return entry.op;
}

void Registry::add_provider(std::string_view op, KernelProvider provider) {
  const std::scoped_lock lock(state_->mutex);
  state_->entry(op).providers.push_back(std::move(provider));
  ++state_->revision;
}

std::vector<const Op*> Registry::ops() const {
  const std::scoped_lock lock(state_->mutex);
  std::vector<const Op*> ops;
  for (const Entry& entry : state_->entries) ops.push_back(&entry.op);
  return ops;
}

const Op& Registry::op(std::string_view name) const {
  const std::scoped_lock lock(state_->mutex);
  return state_->entry(name).op;
}

std::vector<const Kernel*> Registry::kernels(const Op& op, const Target& target) const {
  const std::scoped_lock lock(state_->mutex);
  Entry& entry = state_->entry(op.name);
  Shelf& shelf = entry.shelves[{target.backend, target.architecture}];
  // A provider that throws is reported once and not asked again, so that the op stays usable.
  while (shelf.providers_asked < entry.providers.size()) {
    stock(shelf, entry.op, target, entry.providers[shelf.providers_asked++]);
  }
  std::vector<const Kernel*> kernels;
  kernels.reserve(shelf.kernels.size());
  for (const auto& kernel : shelf.kernels) kernels.push_back(kernel.get());
  return kernels;
}

std::uint64_t Registry::revision() const noexcept { return state_->revision; }

}  // namespace opkiln

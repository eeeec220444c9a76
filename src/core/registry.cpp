#include "opkiln/registry.hpp"

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>

#include "core/fail.hpp"
#include "core/fork.hpp"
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
  if (!op.token_axis.empty()) static_cast<void>(op.axis_of(op.token_axis));
  for (const Axis& axis : op.axes) {
    if (!axis.follows.empty()) static_cast<void>(op.axis_of(axis.follows));
  }
  for (const Parameter& parameter : op.parameters) check_parameter(op, parameter);
  for (const Result& result : op.results) check_result(op, result);
}

struct Provider {
  std::string key;
  KernelProvider provide;
  bool is_withdrawn = false;
};

/// The kernels of one op for one architecture, from each provider that has been asked.
using KernelsByProvider = std::deque<KernelList>;

struct Entry {
  Op op;
  bool is_replaced = false;
  std::deque<Provider> providers;
  std::map<std::pair<Backend, int>, KernelsByProvider> kernels;

  [[nodiscard]] std::vector<const Kernel*> offered(const KernelsByProvider& lists) const {
    std::vector<const Kernel*> found;
    for (std::size_t index = 0; index < lists.size(); ++index) {
      if (providers[index].is_withdrawn) continue;
      for (const auto& kernel : lists[index]) found.push_back(kernel.get());
    }
    return found;
  }

  /// A provider that throws is not asked again, so that the op stays usable.
  void ask_next_provider(KernelsByProvider& lists, const Target& target) const {
    const Provider& provider = providers[lists.size()];
    KernelList& place = lists.emplace_back();
    if (provider.is_withdrawn) return;
    KernelList added;
    provider.provide(op, target, added);
    std::erase_if(added, [&](const auto& kernel) {
      return kernel->metadata().targets.backend != target.backend;
    });
    std::vector<std::string_view> names;
    for (const Kernel* kernel : offered(lists)) names.emplace_back(kernel->metadata().name);
    for (const auto& kernel : added) {
      const std::string& name = kernel->metadata().name;
      if (std::ranges::count(names, name) > 0) op.refuse("two kernels are named " + quoted(name));
      names.emplace_back(name);
    }
    place = std::move(added);
  }
};

}  // namespace

struct Registry::State {
  Entry& entry(std::string_view name) {
    if (Entry* found = find(name)) return *found;
    std::vector<std::string> names;
    for (const Entry& candidate : entries) {
      if (!candidate.is_replaced) names.push_back(candidate.op.name);
    }
    fail(ErrorCode::invalid_argument, "there is no op {}, expected {}", quoted(name),
         one_of(names));
  }

  /// The op's own, even if another has taken its name since.
  Entry& entry(const Op& op) {
    for (Entry& candidate : entries) {
      if (&candidate.op == &op) return candidate;
    }
    return entry(op.name);
  }

  Entry* find(std::string_view name) {
    for (Entry& candidate : entries) {
      if (!candidate.is_replaced && candidate.op.name == name) return &candidate;
    }
    return nullptr;
  }

  RecursiveMutex mutex;  // A provider may look up other ops' kernels.
  std::deque<Entry> entries;
  std::atomic<std::uint64_t> revision = 0;
};

Registry::Registry() : state_(std::make_unique<State>()) {}
Registry::~Registry() = default;

const Op& Registry::add_op(Op op) {
  const std::scoped_lock lock(state_->mutex);
  if (state_->find(op.name) != nullptr) op.refuse("is registered already");
  return replace_op(std::move(op));
}

const Op& Registry::replace_op(Op op) {
  check_declaration(op);
  const std::scoped_lock lock(state_->mutex);
  if (Entry* earlier = state_->find(op.name)) earlier->is_replaced = true;
  Entry& entry = state_->entries.emplace_back();
  entry.op = std::move(op);
  return entry.op;
}

void Registry::add_provider(std::string_view op, KernelProvider provider) {
  const std::scoped_lock lock(state_->mutex);
  state_->entry(op).providers.push_back({.provide = std::move(provider)});
  ++state_->revision;
}

void Registry::replace_provider(const Op& op, std::string_view key, KernelProvider provider) {
  const std::scoped_lock lock(state_->mutex);
  std::deque<Provider>& providers = state_->entry(op).providers;
  for (Provider& earlier : providers) earlier.is_withdrawn |= !key.empty() && earlier.key == key;
  providers.push_back({.key = std::string(key), .provide = std::move(provider)});
  ++state_->revision;
}

std::vector<const Op*> Registry::ops() const {
  const std::scoped_lock lock(state_->mutex);
  std::vector<const Op*> ops;
  for (const Entry& entry : state_->entries) {
    if (!entry.is_replaced) ops.push_back(&entry.op);
  }
  return ops;
}

const Op& Registry::op(std::string_view name) const {
  const std::scoped_lock lock(state_->mutex);
  return state_->entry(name).op;
}

std::vector<const Kernel*> Registry::kernels(const Op& op, const Target& target) const {
  const std::scoped_lock lock(state_->mutex);
  Entry& entry = state_->entry(op);
  KernelsByProvider& lists = entry.kernels[{target.backend, target.architecture}];
  while (lists.size() < entry.providers.size()) entry.ask_next_provider(lists, target);
  return entry.offered(lists);
}

const Kernel* Registry::kernel(const Op& op, const Target& target, std::string_view name) const {
  for (const Kernel* each : kernels(op, target)) {
    if (each->metadata().name == name) return each;
  }
  return nullptr;
}

std::uint64_t Registry::revision() const noexcept { return state_->revision; }

}  // namespace opkiln

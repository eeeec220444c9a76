#include "deploy/tuning_store.hpp"

#include <algorithm>
#include <atomic>
#include <map>
#include <tuple>

#include "core/arithmetic.hpp"
#include "core/call_key.hpp"
#include "core/fail.hpp"
#include "core/fork.hpp"
#include "core/options.hpp"
#include "core/shape_pattern.hpp"
#include "core/text.hpp"
#include "cpu/processor.hpp"
#include "cuda/gpu.hpp"
#include "declare/declaration.hpp"
#include "opkiln/registry.hpp"
#include "storage/cache_folder.hpp"
#include "user/definitions.hpp"

namespace opkiln {
namespace {

std::string describe_tensor(const Tensor& tensor) {
  const bool strided = tensor.rank() > 0 && tensor.size(-1) > 1 && tensor.strides.back() != 1;
  return fmt::format("{}{}{}", to_string(tensor.dtype), strided ? "/strided" : "",
                     tensor.alignment() < max_alignment ? "/unaligned" : "");
}

/// A setting at its default stays out of a class, so stored results survive an op's new parameter.
bool is_default(const Call& call, Slot slot) {
  const std::vector<Parameter>& parameters = call.op->parameters;
  return slot < parameters.size() &&
         same_setting(call.inputs[slot], parameters[slot].default_value);
}

/// Nor do the axes of a keyword tensor that the call leaves out, if it shares none of them. One
/// that shares some describes other tensors, so a hook may set the rest without it.
bool is_left_out(const Call& call, std::size_t axis) {
  const std::vector<Parameter>& parameters = call.op->parameters;
  const auto names = [&](const Parameter& parameter, std::size_t each) {
    return std::ranges::count(ShapePattern(*call.op, parameter.shape).axes, each) > 0;
  };
  const auto is_unshared = [&](std::size_t each) {
    return std::ranges::count_if(parameters, [&](const auto& p) { return names(p, each); }) == 1;
  };
  for (Slot slot = 0; const Parameter& parameter : parameters) {
    const bool is_absent =
        !call.has(slot++) && parameter.keyword_only && parameter.kind == ParameterKind::tensor;
    if (is_absent && names(parameter, axis)) {
      return std::ranges::all_of(ShapePattern(*call.op, parameter.shape).axes, is_unshared);
    }
  }
  return false;
}

/// The axes, the dtypes, rough layouts and the settings, but not the values of numbers.
std::string declared_class(const Problem& problem) {
  const Op& op = problem.op();
  const Call& call = problem.call();
  std::vector<std::string> words;
  if (!op.built_on.empty()) words.push_back(op.name);
  for (std::size_t index = 0; index < op.axes.size(); ++index) {
    if (is_left_out(call, index)) continue;
    const Axis& axis = op.axes[index];
    if (op.declaration && std::ranges::count(op.declaration->untuned_axes, axis.name) > 0) continue;
    words.push_back(axis.dynamic ? fmt::format("{}<={}", axis.name, size_class(problem.axis(index)))
                                 : fmt::format("{}={}", axis.name, problem.axis(index)));
  }
  for (Slot slot = 0; slot < slot_count; ++slot) {
    if (const Tensor* tensor = call.find_tensor(slot)) {
      words.push_back(fmt::format("{}={}", call.slot_name(slot), describe_tensor(*tensor)));
    } else if (call.has(slot) && !holds_number(call, slot) && !is_default(call, slot)) {
      // Text is spelt out, since a message would cut it short.
      const auto* text = std::get_if<std::string_view>(&call.inputs[slot]);
      words.push_back(fmt::format("{}={}", call.slot_name(slot),
                                  text ? std::string(*text) : to_string(call.inputs[slot])));
    }
  }
  return join(words, " ");
}

/// Results, by all but the device that they were found on.
class Table {
 public:
  void add(const TuningResult& result) {
    auto& peers = groups_[{result.op, result.problem_class, result.target}];
    std::erase_if(peers, [&](const auto& peer) { return identity(peer) == identity(result); });
    peers.push_back(result);
  }

  /// With no `wanted.device`, any device will do, and the nearest count of SMs is best.
  [[nodiscard]] const TuningResult* find(const TuningResult& wanted) const {
    const auto group = groups_.find({wanted.op, wanted.problem_class, wanted.target});
    if (group == groups_.end()) return nullptr;
    const auto best = std::ranges::min_element(group->second, {}, [&](const TuningResult& peer) {
      return std::tuple(peer.device != wanted.device, std::abs(peer.sm_count - wanted.sm_count),
                        identity(peer));
    });
    return wanted.device.empty() || identity(*best) == identity(wanted) ? &*best : nullptr;
  }

  [[nodiscard]] bool empty() const { return groups_.empty(); }

 private:
  std::map<std::array<std::string, 3>, std::vector<TuningResult>> groups_;
};

struct Store {
  /// Reads the disk cache once, so that another process's tuning changes nothing under this one.
  std::unique_lock<Mutex> open() {
    std::unique_lock lock(mutex);
    if (std::string now = cache_folder(); now != folder) {
      if (!own.empty() || !on_disk.empty()) ++revision;
      folder = std::move(now);
      own = on_disk = {};
      for (const TuningResult& result : stored_tuning_results()) on_disk.add(result);
      if (!on_disk.empty()) ++revision;
    }
    return lock;
  }

  /// A result with only the fields of its identity, to look one up by.
  TuningResult wanted(const Problem& problem, const Target& target) {
    TuningResult result{.target = to_string(target),
                        .sm_count = target.sm_count,
                        .op = kernel_owner(problem.op()),
                        .problem_class = problem_class(problem)};
    const bool on_cpu = target.backend == Backend::cpu;
    if (on_cpu || target.device_index >= 0) {
      std::string& name = device_names[target.device_index];
      if (name.empty()) {
        name = on_cpu ? cpu::processor_name() : cuda::device_name(target.device_index);
      }
      result.device = name;
    }
    return result;
  }

  Mutex mutex;
  std::atomic<std::uint64_t> revision = 0;
  std::map<std::string, std::string> preferred;
  std::string folder;  ///< The cache that `own` and `on_disk` belong to.
  Table own, adopted, on_disk;
  std::map<int, std::string> device_names;  ///< By index; the CPU's is -1.
};

Store& store() {
  return made_once([] { return Store(); });
}

std::string preference_key(const Problem& problem, const Target& target) {
  const Op& op = problem.op();
  // A collision of hashes could only reorder kernels that support the problem.
  return fmt::format("{} {} {} {}", kernel_owner(op), to_string(target), target.sm_count,
                     op.tuning_class ? op.tuning_class(problem) : std::to_string(problem.hash()));
}

}  // namespace

std::string problem_class(const Problem& problem) {
  const Op& op = problem.op();
  // These change which kernels compete, so a winner under one says nothing about another.
  const std::string defined = user::definitions_digest(op);
  return (op.tuning_class ? op.tuning_class(problem) : declared_class(problem)) +
         (current_options().batch_invariant ? ", batch-invariant" : "") +
         (defined.empty() ? "" : ", defined as " + defined);
}

std::string tuned_kernel(const Problem& problem, const Target& target) {
  Store& all = store();
  std::vector<TuningResult> found;
  {
    const auto lock = all.open();
    if (!all.preferred.empty()) {
      const auto entry = all.preferred.find(preference_key(problem, target));
      if (entry != all.preferred.end()) found.push_back({.kernel = entry->second});
    }
    if (!all.own.empty() || !all.adopted.empty() || !all.on_disk.empty()) {
      const TuningResult wanted = all.wanted(problem, target);
      for (const Table* table : {&all.own, &all.adopted, &all.on_disk}) {
        if (const TuningResult* result = table->find(wanted)) found.push_back(*result);
      }
    }
  }
  for (const TuningResult& result : found) {
    const Kernel* kernel = registry().kernel(problem.op(), target, result.kernel);
    if (kernel == nullptr || !eligibility(*kernel, problem, target)) continue;
    // Where the cost model was right about the size timed, it keeps the rest of the class too.
    return result.kernel == result.default_kernel ? std::string() : result.kernel;
  }
  return {};
}

std::optional<TuningResult> local_tuning_result(const Problem& problem, const Target& target) {
  Store& all = store();
  const auto lock = all.open();
  const TuningResult wanted = all.wanted(problem, target);
  const TuningResult* found = all.own.find(wanted);
  if (found == nullptr) found = all.on_disk.find(wanted);
  return found != nullptr ? std::optional(*found) : std::nullopt;
}

void set_preferred_kernel(const Problem& problem, const Target& target, const std::string& kernel) {
  const std::scoped_lock lock(store().mutex);
  store().preferred[preference_key(problem, target)] = kernel;
  ++store().revision;
}

void follow_tuning_result(const Problem& problem, const Target& target,
                          const TuningResult& result) {
  const auto lock = store().open();
  store().preferred.erase(preference_key(problem, target));
  store().own.add(result);
  ++store().revision;
}

void adopt_tuning_results(std::span<const TuningResult> results) {
  const std::scoped_lock lock(store().mutex);
  for (const TuningResult& result : results) store().adopted.add(result);
  ++store().revision;
}

std::uint64_t tuning_revision() { return store().revision; }

}  // namespace opkiln

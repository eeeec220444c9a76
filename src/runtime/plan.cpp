#include "opkiln/plan.hpp"

#include <bitset>

#include "core/arithmetic.hpp"
#include "core/call_key.hpp"
#include "core/environment.hpp"
#include "core/fail.hpp"
#include "core/overlap.hpp"
#include "core/shape_pattern.hpp"
#include "deploy/call_file.hpp"
#include "opkiln/internal/interceptor.hpp"
#include "opkiln/selection.hpp"
#include "runtime/aliasing.hpp"
#include "runtime/eligibility.hpp"
#include "runtime/loaded_kernel.hpp"
#include "runtime/size_buckets.hpp"
#include "runtime/slow_paths.hpp"

namespace opkiln {
namespace {

/// Whether a plan for sizes up to `planned` covers this tensor.
[[gnu::noinline]] bool fits_within(const Tensor& given, const Tensor& planned) {
  if (given.dtype != planned.dtype || given.rank() != planned.rank() ||
      given.strides.size() != given.rank()) {
    return false;
  }
  bool same_strides = true;
  for (std::size_t axis = 0; axis < given.rank(); ++axis) {
    if (given.shape[axis] < 0 || given.shape[axis] > planned.shape[axis]) return false;
    same_strides &= given.shape[axis] <= 1 || given.strides[axis] == planned.strides[axis];
  }
  return same_strides || (given.is_contiguous() && planned.is_contiguous());
}

std::size_t scratch_start(const WorkspaceNeed& need) {
  return static_cast<std::size_t>(
      round_up(static_cast<std::int64_t>(need.zeroed_bytes), max_alignment));
}

/// A workspace that serves both needs in turn. Their scratch starts at one place, so that neither
/// dirties the bytes before it, which the other expects to be zero.
WorkspaceNeed shared_by(const WorkspaceNeed& a, const WorkspaceNeed& b) {
  const auto scratch = [](const WorkspaceNeed& need) {
    return need.bytes - std::min(need.bytes, scratch_start(need));
  };
  const std::size_t start = std::max(scratch_start(a), scratch_start(b));
  return {.bytes = start + std::max(scratch(a), scratch(b)), .zeroed_bytes = start};
}

}  // namespace

class Plan::State {
 public:
  State(const Problem& planned, const PlanOptions& options)
      : problem(planned),
        device(device_for(planned, options.target)),
        slots(planned.call().tensor_slots()),
        target_(limited(target_of(device))),
        aliases_(planned) {
    load(choose(problem, options), problem, options);
    if (options.up_to) load_smaller_sizes(options);
    LaunchList launches;
    kernels.front().describe(problem, target_, launches);
    launches_.assign(launches.begin(), launches.end());
    for (Slot slot = 0; slot < problem.call().inputs.size(); ++slot) {
      if (holds_number(problem.call(), slot)) numbers.push_back(slot);
    }
    log_line("{} on {} runs {}", to_string(problem), to_string(device),
             kernels.front().kernel().metadata().name);
  }

  void run(const TensorsBySlot& tensors, Bindings& bindings, const RunOptions& options) const {
    if (Interceptor* recorder = Interceptor::current()) [[unlikely]] {
      record(*recorder, tensors, bindings, options);
    } else {
      perform(tensors, bindings, options);
    }
  }

  [[gnu::always_inline]] void perform(const TensorsBySlot& tensors, Bindings& bindings,
                                      const RunOptions& options) const {
    bool planned_size = true;
    for (const Slot slot : slots) {
      planned_size &= check_tensor(slot, *tensors[slot]);
      bindings.set_pointer(slot, tensors[slot]->data);
    }
    if (workspace.bytes > 0) {
      check_workspace(options);
      check_workspace_is_apart(tensors, options);
      bindings.workspace = part_for(planned_need_, options);
    }
    if (planned_size) {
      aliases_(problem, tensors);
      kernels.front().run(problem, launches_, bindings, options.stream);
    } else {
      run_smaller(tensors, bindings, options);
    }
  }

  void check_workspace(const RunOptions& options) const {
    if (workspace.bytes == 0) return;
    if (options.workspace == nullptr || options.workspace_size < workspace.bytes) {
      problem.op().refuse(fmt::format("workspace has {} bytes, expected {}",
                                      options.workspace == nullptr ? 0 : options.workspace_size,
                                      workspace.bytes));
    }
    if (reinterpret_cast<std::uintptr_t>(options.workspace) % max_alignment != 0) {
      problem.op().refuse(fmt::format("workspace is not aligned to {} bytes", max_alignment));
    }
  }

  [[noreturn]] void refuse(Slot slot, const Argument& given, const Argument& planned) const {
    problem.op().refuse(fmt::format("{} is {}, but the plan is for {}{}",
                                    problem.call().slot_name(slot), to_string(given),
                                    may_shrink_[slot] ? "up to " : "", to_string(planned)));
  }

  Problem problem;
  Device device;
  InlineVector<Slot, slot_count> slots;
  std::vector<LoadedKernel> kernels;  ///< The first is for the planned size.
  WorkspaceNeed workspace;
  std::vector<Slot> numbers;

 private:
  [[nodiscard]] const Kernel& choose(const Problem& sized, const PlanOptions& options) const {
    if (options.kernel == nullptr) return select_or_warn(sized, target_);
    if (!options.assume_supported) require_eligible(*options.kernel, sized, target_);
    return *options.kernel;
  }

  /// Makes a kernel ready for one size, and returns its place in `kernels`.
  std::size_t load(const Kernel& kernel, const Problem& sized, const PlanOptions& options) {
    const WorkspaceNeed need =
        sized.is_empty() ? WorkspaceNeed{} : kernel.workspace(sized, target_);
    if (kernels.empty()) planned_need_ = need;
    workspace = options.up_to ? shared_by(workspace, need) : need;
    for (std::size_t index = 0; index < kernels.size(); ++index) {
      if (&kernels[index].kernel() == &kernel &&
          (sized.is_empty() || kernels[index].suits(sized, target_)))
        return index;
    }
    const bool shares_code =
        assumptions_of(kernel, problem, target_).hold_for(assumptions_of(kernel, sized, target_));
    kernels.emplace_back(kernel, shares_code ? problem : sized, target_, options);
    return kernels.size() - 1;
  }

  void load_smaller_sizes(const PlanOptions& options) {
    // An open shape that binds no axis has no dynamic one.
    const Op& op = problem.op();
    for (const Slot slot : slots) {
      const ShapePattern pattern(op, slot < op.parameters.size() ? op.parameters[slot].shape : "");
      may_shrink_[slot] = !pattern.is_open || pattern.fits(problem.tensor(slot).rank());
    }
    const SizeBuckets& buckets = buckets_.emplace(problem);
    for (std::size_t bucket = 0; bucket < buckets.count(); ++bucket) {
      const Problem sized = buckets.problem_at(problem, bucket);
      kernel_at_bucket_.push_back(load(choose(sized, options), sized, options));
    }
    if (options.kernel != nullptr || overriding_kernel(problem.op(), target_) != nullptr) return;
    for (const Kernel* general : opkiln::kernels(problem, target_, &KernelMetadata::is_general)) {
      fallback_ = load(*general, problem, options);
    }
  }

  /// Returns whether the tensor has the planned size.
  [[nodiscard]] bool check_layout(Slot slot, const Tensor& given) const {
    const Tensor& planned = problem.tensor(slot);
    const bool same = same_layout(given, planned);
    if ((!same && !(may_shrink_[slot] && fits_within(given, planned))) ||
        given.alignment() < planned.alignment()) {
      refuse(slot, given, planned);
    }
    return same;
  }

  [[nodiscard]] bool check_tensor(Slot slot, const Tensor& given) const {
    const bool same = check_layout(slot, given);
    if (given.is_fake() || given.device != device || (given.data == nullptr && given.numel() > 0)) {
      refuse_memory(slot, given);
    }
    return same;
  }

  [[gnu::noinline]] void check_workspace_is_apart(const TensorsBySlot& tensors,
                                                  const RunOptions& options) const {
    const Tensor used = Tensor::view(options.workspace, DType::uint8,
                                     {static_cast<std::int64_t>(workspace.bytes)}, device);
    for (const Slot slot : slots) {
      if (overlaps(used, *tensors[slot])) {
        problem.op().refuse(fmt::format("workspace overlaps {}, expected separate memory",
                                        problem.call().slot_name(slot)));
      }
    }
  }

  [[noreturn]] void refuse_memory(Slot slot, const Tensor& given) const {
    const std::string name = problem.call().slot_name(slot);
    if (given.is_fake() || given.data == nullptr) {
      problem.op().refuse(name + (given.is_fake() ? " is a fake" : " has a null pointer") +
                          ", expected a tensor with memory");
    }
    problem.op().refuse(fmt::format("{} is on {}, but the plan is for {}", name,
                                    to_string(given.device), to_string(device)));
  }

  [[nodiscard]] void* part_for(const WorkspaceNeed& need, const RunOptions& options) const {
    return static_cast<std::byte*>(options.workspace) +
           (scratch_start(workspace) - scratch_start(need));
  }

  [[nodiscard]] const LoadedKernel& kernel_for(const Problem& sized) const {
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): only buckets let a smaller size in
    const LoadedKernel& usual = kernels[kernel_at_bucket_[buckets_->bucket_of(sized)]];
    const auto suitable = std::ranges::find_if(kernels, [&](const LoadedKernel& loaded) {
      return &loaded.kernel() == &usual.kernel() && loaded.suits(sized, target_);
    });
    const bool is_found = suitable != kernels.end();
    const Status status =
        is_found ? usual.kernel().supports(sized, target_) : usual.supports(sized, target_);
    if (status) return is_found ? *suitable : usual;
    if (fallback_) return kernels[*fallback_];
    fail(ErrorCode::unsupported, "[{}] the plan's kernel {} cannot run this call: {}",
         problem.op().name, usual.kernel().metadata().name, status.error());
  }

  [[gnu::noinline]] void record(Interceptor& recorder, const TensorsBySlot& tensors,
                                Bindings& bindings, const RunOptions& options) const {
    Call call = problem.call();
    bool planned_size = true;
    for (const Slot slot : slots) {
      planned_size &= check_layout(slot, *tensors[slot]);
      *call.find_tensor(slot) = *tensors[slot];
    }
    for (const Slot slot : numbers) {
      auto* number = std::get_if<double>(&call.inputs[slot]);
      if (number == nullptr) {
        call.inputs[slot] = bindings.integer(slot);
      } else if (static_cast<float>(*number) != bindings.number(slot)) {
        *number = bindings.number(slot);
      }
    }
    const Problem sized(call, problem);
    const LoadedKernel& loaded =
        planned_size || sized.is_empty() ? kernels.front() : kernel_for(sized);
    recorder.add(call, {&loaded.kernel(), target_, loaded.pdl()},
                 [&] { perform(tensors, bindings, options); });
  }

  [[gnu::noinline]] void run_smaller(const TensorsBySlot& tensors, Bindings& bindings,
                                     const RunOptions& options) const {
    Call call = problem.call();
    for (const Slot slot : slots) *call.find_tensor(slot) = *tensors[slot];
    const Problem sized(call, problem);
    const Op& op = problem.op();
    for (std::size_t axis = 0; axis < op.axes.size(); ++axis) {
      if (!op.axes[axis].dynamic && sized.axis(axis) != problem.axis(axis)) {
        op.refuse(fmt::format("{} is {}, but the plan is for {}, and only dynamic axes may shrink",
                              op.axes[axis].name, sized.axis(axis), problem.axis(axis)));
      }
    }
    if (sized.is_empty()) return;
    const AliasCheck aliases(sized);
    aliases(sized, tensors);
    const LoadedKernel& loaded = kernel_for(sized);
    const WorkspaceNeed need = loaded.kernel().workspace(sized, target_);
    if (shared_by(workspace, need).bytes > workspace.bytes) {
      fail(ErrorCode::internal, "[{}] kernel {} needs more workspace for a smaller call", op.name,
           loaded.kernel().metadata().name);
    }
    LaunchList launches;
    loaded.describe(sized, target_, launches);
    bindings.workspace = part_for(need, options);
    loaded.run(sized, launches, bindings, options.stream);
  }

  Target target_;
  AliasCheck aliases_;
  WorkspaceNeed planned_need_;
  std::vector<Launch> launches_;
  std::bitset<slot_count> may_shrink_;
  std::optional<SizeBuckets> buckets_;
  std::vector<std::size_t> kernel_at_bucket_;
  /// For a smaller call that its bucket's kernel declines, as when its axes no longer merge.
  std::optional<std::size_t> fallback_;
};

Plan::Plan(const Problem& problem, const PlanOptions& options)
    : state_(std::make_shared<const State>(problem, options)) {
  if (options.record) record_call(problem, options.kernel);
}

const Problem& Plan::problem() const noexcept { return state_->problem; }
const Kernel& Plan::kernel() const noexcept { return state_->kernels.front().kernel(); }
Device Plan::device() const noexcept { return state_->device; }
std::size_t Plan::workspace_size() const noexcept { return state_->workspace.bytes; }

void Plan::initialize_workspace(const RunOptions& options) const {
  state_->check_workspace(options);
  fill_bytes(device(), options.workspace, std::byte{0}, state_->workspace.zeroed_bytes,
             options.stream);
}

void Plan::run(std::span<const Tensor> inputs, std::span<const Tensor> outputs,
               const RunOptions& options) const {
  const State& state = *state_;
  const std::size_t results = state.problem.results().size();
  if (outputs.size() != results || inputs.size() + results != state.slots.size()) {
    state.problem.op().refuse(fmt::format("got {} inputs and {} outputs, but the plan is for {}",
                                          inputs.size(), outputs.size(), to_string(state.problem)));
  }
  TensorsBySlot tensors;
  for (std::size_t i = 0; i < inputs.size(); ++i) tensors[state.slots[i]] = &inputs[i];
  for (std::size_t i = 0; i < results; ++i) tensors[result_slot(i)] = &outputs[i];
  Bindings bindings;
  for (const Slot slot : state.numbers)
    bindings.set_number(slot, state.problem.call().inputs[slot]);
  state.run(tensors, bindings, options);
}

void Plan::run(const Call& call, const RunOptions& options) const {
  const State& state = *state_;
  const Call& planned = state.problem.call();
  const Op& op = *planned.op;
  if (call.op != &op || call.inputs.size() != planned.inputs.size() ||
      call.operand_names != planned.operand_names) {
    op.refuse(
        "the call has another op, other operands or another order of them than the plan for " +
        to_string(state.problem));
  }
  if (call.outputs.size() != planned.outputs.size()) {
    op.refuse(fmt::format("out has {} tensors, expected {}", call.outputs.size(),
                          planned.outputs.size()));
  }
  Bindings bindings;
  for (Slot slot = 0; slot < call.inputs.size(); ++slot) {
    const Argument& given = call.inputs[slot];
    if (!same_setting(given, planned, slot)) state.refuse(slot, given, planned.inputs[slot]);
    if (const auto number = number_in(given)) {
      check_minimum(op, slot, *number);
      bindings.set_number(slot, given);
    }
  }
  TensorsBySlot tensors;
  for (const Slot slot : state.slots) tensors[slot] = call.find_tensor(slot);
  state.run(tensors, bindings, options);
}

}  // namespace opkiln

// Turns the calls of one thread into the steps of a program.
#include <algorithm>
#include <utility>

#include "core/arithmetic.hpp"
#include "core/call_key.hpp"
#include "core/fail.hpp"
#include "core/shape_pattern.hpp"
#include "core/slots.hpp"
#include "cuda/block_shape.hpp"
#include "opkiln/cuda_kernel.hpp"
#include "opkiln/internal/recording.hpp"
#include "opkiln/recorded_call.hpp"
#include "program/trace.hpp"
#include "runtime/aliasing.hpp"
#include "runtime/eligibility.hpp"
#include "runtime/slow_paths.hpp"

namespace opkiln {

namespace {

using program::Contents;
using program::List;
using program::Place;
using program::Step;
using program::Use;

constexpr ErrorCode invalid = ErrorCode::invalid_argument;

bool same_architecture(const Target& a, const Target& b) {
  return a.backend == b.backend && a.architecture == b.architecture;
}

void check_aliases(const Call& call, const Problem& problem) {
  TensorsBySlot tensors;
  for (const Slot slot : call.tensor_slots()) tensors[slot] = call.find_tensor(slot);
  const AliasCheck check(problem);
  check(problem, tensors);
}

const Kernel& choose(const Kernel* given, const Problem& problem, const Target& target) {
  if (given == nullptr || !given->metadata().targets.contains(target)) {
    return select_or_warn(problem, target);
  }
  require_eligible(*given, problem, target);
  return *given;
}

void describe(const CudaKernel& kernel, const Problem& problem, const Target& target,
              Contents& contents, Step& step) {
  const std::shared_ptr<const Artifact> artifact = compile(kernel, problem, target);
  auto& known = contents.artifacts;
  step.artifact = static_cast<std::size_t>(std::ranges::find(known, artifact->key, &Artifact::key) -
                                           known.begin());
  if (step.artifact == known.size()) known.push_back(artifact);
  LaunchList launches;
  kernel.describe(problem, target, launches);
  step.launches.assign(launches.begin(), launches.end());
  cuda::apply(cuda::block_shapes_of(*artifact), step.launches);
}

/// A weight, or a weight's scale, is a tensor with no dynamic axis, whatever the op calls it.
bool is_weight(const Op& op, Slot slot) {
  return slot < op.parameters.size() &&
         std::ranges::none_of(
             ShapePattern(op, op.parameters[slot].shape).axes,
             [&](std::size_t axis) { return op.axes[axis].dynamic; });
}

/// Whether the call lets its kernel read this tensor while earlier kernels run.
bool is_promised_constant(const Call& call, const Use& use) {
  const auto promises = [&](std::string_view flag) {
    const Slot slot = slot_named(*call.op, flag, slot_count);
    return call.has(slot) && same_setting(call.inputs[slot], true);
  };
  const bool holds_indices = use.layout.dtype == DType::int32 || use.layout.dtype == DType::int64;
  return (promises("constant_weight") && is_weight(*call.op, use.slot)) ||
         (promises("constant_indices") && holds_indices);
}

/// Turns PDL off for a call that promises a tensor is constant although the program writes it. The
/// kernel would otherwise read it before the writer has finished.
void keep_promises(List& list) {
  for (Step& step : list.steps) {
    for (const Use& use : step.uses) {
      const bool stays =
          use.place.kind == Place::Kind::constant ||
          (use.place.kind == Place::Kind::input && !list.interface.mutated[use.place.index]);
      if (!stays && step.problem && is_promised_constant(step.problem->call(), use)) {
        step.pdl = false;
      }
    }
  }
}

}  // namespace

Recording::Recording(std::span<const Tensor> constants, const std::optional<Target>& target)
    : contents_(std::make_unique<Contents>()), target_(target) {
  for (Tensor constant : constants) {
    give_address(constant);
    contents_->constants.push_back({.layout = constant.as_fake(), .values = constant});
  }
}

Recording::~Recording() { abandon(); }

void Recording::give_address(Tensor& tensor) {
  if (!tensor.is_fake() || tensor.data != nullptr) return;
  // Far above any real memory.
  constexpr std::uintptr_t lowest = std::uintptr_t{1} << 61U;
  constexpr std::int64_t spacing = 256;
  static std::atomic<std::uintptr_t> used = 0;
  const ByteRange range = tensor.byte_range();
  const auto below = static_cast<std::uintptr_t>(round_up(-range.begin, spacing));
  const auto size = below + static_cast<std::uintptr_t>(round_up(range.end, spacing) + spacing);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  tensor.data = reinterpret_cast<void*>(lowest + (used.fetch_add(size) % lowest) + below);
}

program::Trace& Recording::trace() const {
  if (!trace_) fail(invalid, "the recorder is not between begin and end");
  return *trace_;
}

std::span<const Tensor> Recording::begin(std::span<const Tensor> inputs) {
  if (current() != nullptr || trace_) fail(invalid, "this thread is already recording a program");
  if (inputs.size() > Program::max_inputs) {
    fail(invalid, "got {} inputs, past the limit of {}", inputs.size(), Program::max_inputs);
  }
  for (const List& list : contents_->lists) {
    const std::vector<Tensor>& earlier = list.interface.inputs;
    if (inputs.size() != earlier.size()) {
      fail(invalid, "a set has {} inputs, expected {} as the first has", inputs.size(),
           earlier.size());
    }
    if (std::ranges::equal(inputs, earlier, same_layout)) {
      fail(invalid, "two sets of inputs are both {}", program::layouts_of(earlier));
    }
  }
  auto fresh = std::make_unique<program::Trace>(inputs, contents_->constants);
  if (!target_) {
    const bool is_host_data = fresh->has_fakes && fresh->device == Device::cpu();
    target_ = target_of(fresh->device && !is_host_data ? *fresh->device : best_device());
  }
  contents_->target = *target_;
  trace_ = std::move(fresh);
  start();
  return trace_->inputs;
}

std::span<const Tensor> Recording::constants() const noexcept {
  return trace_ ? trace_->constant_values : std::span<const Tensor>();
}

bool Recording::runs_calls() const noexcept { return trace_ && !trace_->has_fakes; }

Tensor Recording::empty(const Extents& shape, DType dtype) {
  Tensor tensor = Tensor::fake(shape, dtype);
  Buffer owner;
  if (runs_calls()) {
    owner = Buffer(trace().device.value_or(Device::cpu()),
                   static_cast<std::size_t>(tensor.byte_range().end));
    tensor = Tensor::view(owner.data(), dtype, shape, owner.device());
  }
  give_address(tensor);
  trace().add_intermediate(tensor, owner);
  return tensor;
}

void Recording::adopt(const Tensor& fresh) { trace().add_intermediate(fresh); }

void Recording::check_plain_write(const void* to, std::size_t size) const {
  const auto address = reinterpret_cast<std::intptr_t>(to);
  trace().check_plain_write({address, address + static_cast<std::int64_t>(size)});
}

bool Recording::traces(ByteRange addresses) const { return trace().meets(addresses); }

void Recording::add(const Call& call, const Choice& choice, const std::function<void()>& run) {
  const Pause pause;  // The kernel may call ops itself.
  const Op& op = *call.op;
  const Problem given(call);
  if (call.outputs.size() != given.results().size()) {
    op.refuse(fmt::format("out has 0 tensors, expected {}", given.results().size()));
  }
  Step step{.op = op.name};
  Call general = given.call();
  for (const Slot slot : call.tensor_slots()) {
    if (call.tensor(slot).numel() == 0) continue;
    Use& use = step.uses.emplace_back(
        trace().find(call.tensor(slot), slot < first_result_slot, is_written(op, slot),
                     fmt::format("[{}] {}", op.name, call.slot_name(slot))));
    use.slot = slot;
    use.name = call.slot_name(slot);
    *general.find_tensor(slot) = use.layout;
  }
  step.numbers = program::numbers_of(general);
  const Problem& problem = step.problem.emplace(general);
  check_aliases(call, problem);

  const bool follows_plan = choice.target && same_architecture(*choice.target, contents_->target);
  const Target target = follows_plan ? *choice.target : limited(contents_->target);
  const Kernel& kernel =
      choose(follows_plan || !choice.target ? choice.kernel : nullptr, problem, target);
  step.kernel = kernel.metadata().name;
  step.line = to_line({problem});
  step.pdl = choice.pdl && current_options().pdl;
  if (!problem.is_empty()) {
    step.workspace = kernel.workspace(problem, target);
    step.on_cpu = dynamic_cast<const CpuKernel*>(&kernel);
    if (const auto* on_gpu = dynamic_cast<const CudaKernel*>(&kernel)) {
      describe(*on_gpu, problem, target, *contents_, step);
    }
  }

  if (runs_calls()) run();
  for (const Use& use : step.uses) {
    if (use.written) trace().note_write(call.tensor(use.slot), use.place);
  }
  trace().list.steps.push_back(std::move(step));
}

void Recording::end(std::span<const Tensor> results) {
  List list = trace().finish(results);
  if (list.steps.empty()) fail(invalid, "the function called no op, so there is nothing to record");
  keep_promises(list);
  contents_->lists.push_back(std::move(list));
  abandon();
}

void Recording::abandon() noexcept {
  if (!trace_) return;
  trace_.reset();
  stop();
}

Program Recording::finish(bool returns_sequence) const {
  Contents contents = *contents_;
  contents.returns_sequence = returns_sequence;
  return Program(std::move(contents));
}

Program record(const RecordedFunction& function, const std::vector<Tensor>& inputs,
               const RecordOptions& options) {
  Recording recorder(options.constants, options.target);
  recorder.end(function(recorder, recorder.begin(inputs)));
  for (const std::vector<Tensor>& more : options.also) {
    recorder.end(function(recorder, recorder.begin(more)));
  }
  return recorder.finish();
}

}  // namespace opkiln

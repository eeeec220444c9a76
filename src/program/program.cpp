// Checks and runs a program.
#include <algorithm>
#include <forward_list>

#include "core/call_key.hpp"
#include "core/fail.hpp"
#include "core/fork.hpp"
#include "core/nvtx.hpp"
#include "core/overlap.hpp"
#include "core/text.hpp"
#include "cuda/gpu.hpp"
#include "opkiln/internal/interceptor.hpp"
#include "program/range_index.hpp"
#include "program/workspace.hpp"

namespace opkiln {
namespace {

using program::addresses_of;
using program::Constant;
using program::Contents;
using program::Interface;
using program::List;
using program::name_of;
using program::Place;
using program::Step;
using Kind = Place::Kind;
using Tensors = std::span<const Tensor>;

constexpr ErrorCode invalid = ErrorCode::invalid_argument;

/// A program's code and constants on one device.
struct DeviceState {
  Device device;
  std::vector<const cuda::Module*> modules;
  std::vector<Constant> constants;
  program::RangeIndex constant_addresses;
  const DeviceState* next = nullptr;
};

/// The memory of one run.
struct Memory {
  Tensors inputs;
  Tensors outputs;
  const DeviceState& loaded;
  Tensor workspace;
};

void check_layout(const Tensor& given, const Tensor& recorded, Kind kind, std::size_t index) {
  if (!same_layout(given, recorded) ||
      (given.alignment() < recorded.alignment() && given.numel() > 0)) {
    fail(invalid, "{} is {}, but the program is for {}", name_of(kind, index), to_string(given),
         to_string(recorded));
  }
  if (given.is_fake() || (given.data == nullptr && given.numel() > 0)) {
    fail(invalid, "{} {}, expected a tensor with memory", name_of(kind, index),
         given.is_fake() ? "is a fake" : "has a null pointer");
  }
}

void check_tensors(Tensors given, Tensors recorded, Kind kind, Device device) {
  for (std::size_t index = 0; index < given.size(); ++index) {
    check_layout(given[index], recorded[index], kind, index);
    if (given[index].device != device) {
      fail(invalid, "{} is on {}, expected {} as the first tensor is", name_of(kind, index),
           to_string(given[index].device), to_string(device));
    }
  }
}

/// Refuses a written tensor that shares an element with any other. The steps were checked when
/// they were recorded, assuming that no two of these overlap.
void check_apart(const Memory& memory, const Interface& interface) {
  struct Span {
    const Tensor* tensor;
    ByteRange addresses;
    std::size_t place;  ///< Among the inputs, the outputs and the workspace.
    bool written;
  };
  InlineVector<Span, Program::max_inputs + Program::max_outputs + 1> spans;
  const auto add = [&](const Tensor& tensor, bool written) {
    spans.push_back({&tensor, addresses_of(tensor), spans.size(), written});
  };
  const std::size_t inputs = memory.inputs.size();
  for (std::size_t i = 0; i < inputs; ++i) add(memory.inputs[i], interface.mutated[i]);
  for (const Tensor& output : memory.outputs) add(output, true);
  add(memory.workspace, true);
  const auto name = [&](std::size_t i) -> std::string {
    if (i + 1 == spans.size()) return "workspace";
    return i < inputs ? name_of(Kind::input, i) : name_of(Kind::output, i - inputs);
  };
  const auto refuse = [&](const Span& written, const std::string& other) {
    fail(invalid, "{} overlaps {}, expected separate memory", name(written.place), other);
  };
  // In order of address, a span can meet only those that follow it closely.
  std::ranges::sort(spans, {}, [](const Span& span) { return span.addresses.begin; });
  const DeviceState& loaded = memory.loaded;
  for (const Span* span = spans.begin(); span != spans.end(); ++span) {
    for (const Span* later = span + 1;
         later != spans.end() && later->addresses.begin < span->addresses.end; ++later) {
      if (!(span->written || later->written) || !overlaps(*span->tensor, *later->tensor)) continue;
      const bool goes_first = span->written && (!later->written || span->place < later->place);
      refuse(goes_first ? *span : *later, name((goes_first ? later : span)->place));
    }
    if (!span->written) continue;
    loaded.constant_addresses.for_each_meeting(span->addresses, [&](std::size_t index) {
      if (overlaps(*span->tensor, loaded.constants[index].values)) {
        refuse(*span, name_of(Kind::constant, index));
      }
    });
  }
}

void* pointer_to(const Place& place, const Memory& memory,
                 const program::WorkspaceLayout::Offsets& offsets) {
  const auto past = [&](const Tensor& base, std::int64_t bytes = 0) {
    return static_cast<std::byte*>(base.data) + bytes + place.offset;
  };
  switch (place.kind) {
    case Kind::input:
      return past(memory.inputs[place.index]);
    case Kind::constant:
      return past(memory.loaded.constants[place.index].values);
    case Kind::output:
      return past(memory.outputs[place.index]);
    default:
      return past(memory.workspace, offsets.intermediates[place.index]);
  }
}

Contents validated(Contents contents) {
  program::validate(contents);
  return contents;
}

std::string concatenated(const Contents& contents, std::string Artifact::* source) {
  std::vector<std::string> parts;
  parts.reserve(contents.artifacts.size());
  for (const auto& artifact : contents.artifacts) {
    parts.push_back(fmt::format("// Module {} of {}, compiled on its own for {}.\n{}",
                                parts.size() + 1, contents.artifacts.size(), artifact->target,
                                (*artifact).*source));
  }
  return join(parts, "\n");
}

}  // namespace

class Program::State {
 public:
  explicit State(Contents given) : contents(validated(std::move(given))), layout(contents) {}

  const DeviceState& on(Device device, StreamHandle stream) const {
    if (const DeviceState* found = find(device)) return *found;
    const std::scoped_lock lock(mutex_);
    if (const DeviceState* found = find(device)) return *found;
    DeviceState& added = devices_.emplace_front(load_on(device, stream));
    added.next = newest_;
    newest_ = &added;
    return added;
  }

  void check_workspace(const RunOptions& options) const {
    const std::size_t given = options.workspace == nullptr ? 0 : options.workspace_size;
    if (std::cmp_less(given, layout.bytes)) {
      fail(invalid, "workspace has {} bytes, expected {}", given, layout.bytes);
    }
    if (reinterpret_cast<std::uintptr_t>(options.workspace) % max_alignment != 0) {
      fail(invalid, "workspace is not aligned to {} bytes", max_alignment);
    }
  }

  void launch(std::size_t list, const Memory& memory, StreamHandle stream) const {
    const nvtx::Range running(range_name_);
    const std::vector<Step>& steps = contents.lists[list].steps;
    const auto& offsets = layout.lists[list];
    for (std::size_t index = 0; index < steps.size(); ++index) {
      const Step& step = steps[index];
      Bindings bindings;
      for (const program::Use& use : step.uses) {
        bindings.set_pointer(use.slot, pointer_to(use.place, memory, offsets));
      }
      for (const program::Number& each : step.numbers) {
        each.integer ? bindings.set_integer(each.slot, *each.integer)
                     : bindings.set_number(each.slot, double{each.value});
      }
      if (step.workspace.bytes > 0) {
        bindings.workspace = static_cast<std::byte*>(memory.workspace.data) + offsets.steps[index];
      }
      if (step.on_cpu != nullptr && step.problem) step.on_cpu->run(*step.problem, bindings);
      for (const Launch& launch : step.launches) {
        cuda::perform(*memory.loaded.modules[step.artifact], launch, bindings, step.pdl, stream);
      }
    }
  }

  Contents contents;
  program::WorkspaceLayout layout;

 private:
  [[nodiscard]] const DeviceState* find(Device device) const noexcept {
    const DeviceState* loaded = newest_;
    while (loaded != nullptr && loaded->device != device) loaded = loaded->next;
    return loaded;
  }

  [[nodiscard]] DeviceState load_on(Device device, StreamHandle stream) const {
    const Target target = target_of(device);
    if (to_string(target) != to_string(contents.target)) {
      fail(invalid, "the program is for {}, and cannot run on {}{}", to_string(contents.target),
           to_string(device), device == Device::cpu() ? "" : ", which is " + to_string(target));
    }
    DeviceState loaded{.device = device};
    for (const auto& artifact : contents.artifacts) {
      loaded.modules.push_back(&cuda::load_module(device.index, *artifact));
    }
    for (const List& list : contents.lists) {
      for (const Step& step : list.steps) check_launches(step, loaded, target);
    }
    for (const Constant& constant : contents.constants) {
      const std::size_t index = loaded.constants.size();
      if (constant.values.is_fake()) {
        fail(invalid, "constant {} has no values. Give the constants with with_constants", index);
      }
      if (constant.values.device == device) {
        loaded.constants.push_back(constant);
        continue;
      }
      if (is_capturing(device, stream)) {
        fail(ErrorCode::capturing,
             "constant {} would have to be copied to {} during graph capture. Warm up first: "
             "before the capture, run or prepare the program once",
             index, to_string(device));
      }
      loaded.constants.push_back(program::copied_to(device, constant));
    }
    for (const Constant& constant : loaded.constants) {
      loaded.constant_addresses.add(addresses_of(constant.values));
    }
    return loaded;
  }

  /// The grids were sized for the recorded GPU. Any other runs them too, with the same bits, unless
  /// blocks that wait on each other no longer fit.
  static void check_launches(const Step& step, const DeviceState& loaded, const Target& target) {
    try {
      for (const Launch& launch : step.launches) {
        cuda::check_launch(*loaded.modules[step.artifact], launch, target);
      }
    } catch (const Error& error) {
      fail(error.code(), "[{}] kernel {}: {}. Record the program on this GPU", step.op, step.kernel,
           error.what());
    }
  }

  std::string range_name_ = nvtx::range_name({"program"});
  mutable Mutex mutex_;
  mutable std::forward_list<DeviceState> devices_;
  mutable std::atomic<const DeviceState*> newest_ = nullptr;  ///< Read without the lock.
};

Program::Program(Contents contents) : state_(std::make_shared<const State>(std::move(contents))) {}

const Contents& Program::contents() const noexcept { return state_->contents; }
Target Program::target() const noexcept { return contents().target; }
std::size_t Program::list_count() const noexcept { return contents().lists.size(); }
bool Program::returns_sequence() const noexcept { return contents().returns_sequence; }

std::size_t Program::workspace_size() const noexcept {
  return static_cast<std::size_t>(state_->layout.bytes);
}

const Interface& Program::interface(std::size_t list) const {
  if (list >= list_count()) fail(invalid, "list is {}, expected less than {}", list, list_count());
  return contents().lists[list].interface;
}

std::vector<std::string> Program::calls(std::size_t list) const {
  static_cast<void>(interface(list));
  std::vector<std::string> names;
  for (const Step& step : contents().lists[list].steps) names.push_back(step.op);
  return names;
}

std::string Program::device_source() const {
  return concatenated(contents(), &Artifact::device_source);
}

std::string Program::module_source() const {
  return concatenated(contents(), &Artifact::module_source);
}

Program Program::with_constants(Tensors constants) const {
  Contents changed = contents();
  if (constants.size() != changed.constants.size()) {
    fail(invalid, "got {} constants, expected {}", constants.size(), changed.constants.size());
  }
  for (std::size_t index = 0; index < constants.size(); ++index) {
    Constant& constant = changed.constants[index];
    check_layout(constants[index], constant.layout, Kind::constant, index);
    constant = {.layout = constant.layout, .values = constants[index]};
  }
  return Program(std::move(changed));
}

std::size_t Program::list_for(Tensors inputs) const {
  for (std::size_t list = 0; list < list_count(); ++list) {
    if (std::ranges::equal(inputs, interface(list).inputs, same_layout)) return list;
  }
  std::vector<std::string> recorded;
  for (const List& list : contents().lists) {
    recorded.push_back(program::layouts_of(list.interface.inputs));
  }
  fail(invalid, "the inputs are {}, but the program was recorded for {}",
       program::layouts_of(inputs), one_of(recorded));
}

void Program::prepare(Device device) const { state_->on(device, nullptr); }

void Program::initialize_workspace(Device device, const RunOptions& options) const {
  state_->check_workspace(options);
  fill_bytes(device, options.workspace, std::byte{0},
             static_cast<std::size_t>(state_->layout.zeroed_bytes), options.stream);
}

void Program::run(Tensors inputs, Tensors outputs, const RunOptions& options) const {
  if (Interceptor::current() != nullptr) {
    fail(invalid, "a program cannot run while another is recorded. Call its function instead");
  }
  const std::size_t list = list_for(inputs);
  const Interface& recorded = interface(list);
  if (outputs.size() != recorded.outputs.size()) {
    fail(invalid, "out has {} tensors, expected {}", outputs.size(),
         program::layouts_of(recorded.outputs));
  }
  if (inputs.empty() && outputs.empty()) return;  // Nothing could show that it ran.
  const Device device = (inputs.empty() ? outputs : inputs).front().device;
  check_tensors(inputs, recorded.inputs, Kind::input, device);
  check_tensors(outputs, recorded.outputs, Kind::output, device);
  state_->check_workspace(options);
  const Memory memory{
      inputs, outputs, state_->on(device, options.stream),
      Tensor::view(options.workspace, DType::uint8, {state_->layout.bytes}, device)};
  check_apart(memory, recorded);
  state_->launch(list, memory, options.stream);
}

}  // namespace opkiln

#include "machine.hpp"

#include <algorithm>
#include <cstdlib>
#include <iterator>
#include <utility>

namespace standin {
namespace {

int setting(const char* name, int usual) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoi(text) : usual;
}

class MachineControl : public Control {
 public:
  std::vector<Launch> take_launches() override {
    const std::lock_guard lock(machine().mutex);
    std::vector<Launch> launches = machine().log;
    machine().log.clear();
    return launches;
  }
  std::vector<Launch> take_launches_on(void* stream) override {
    const std::lock_guard lock(machine().mutex);
    const auto is_wanted = [&](const Launch& launch) { return launch.stream == stream; };
    std::vector<Launch> launches;
    std::ranges::copy_if(machine().log, std::back_inserter(launches), is_wanted);
    std::erase_if(machine().log, is_wanted);
    return launches;
  }
  Resources resources() override {
    const std::lock_guard lock(machine().mutex);
    const auto destroyed = std::ranges::count(machine().streams, nullptr, &CUstream_st::context);
    return {.allocations = machine().allocations.size(),
            .modules = machine().modules.size(),
            .streams = machine().streams.size() - static_cast<std::size_t>(destroyed),
            .events = machine().events,
            .graphs = machine().graphs};
  }
  int module_loads() override {
    const std::lock_guard lock(machine().mutex);
    return static_cast<int>(machine().modules.size());
  }
  Allocation allocation_at(const void* address) override {
    const std::lock_guard lock(machine().mutex);
    return standin::allocation_at(reinterpret_cast<CUdeviceptr>(address));
  }
  std::vector<int> context_stack() override {
    std::vector<int> devices;
    for (CUcontext context : this_thread().contexts) devices.push_back(context->device);
    return devices;
  }
  void set_device(int device) override {
    this_thread().contexts.clear();
    if (device >= 0) this_thread().contexts.push_back(&machine().devices.at(device));
  }
  void set_other_context() override { this_thread().contexts.assign({&machine().other_context}); }
  void begin_capture(void* handle) override {
    const std::lock_guard lock(machine().mutex);
    auto* stream = static_cast<CUstream>(handle);
    *stream = {.context = stream->context, .capture = CU_STREAM_CAPTURE_STATUS_ACTIVE};
  }
  bool end_capture(void* handle) override {
    const std::lock_guard lock(machine().mutex);
    return std::exchange(static_cast<CUstream>(handle)->capture, CU_STREAM_CAPTURE_STATUS_NONE) ==
           CU_STREAM_CAPTURE_STATUS_ACTIVE;
  }
};

}  // namespace

Machine::Machine()
    : device_count(setting("STANDIN_DEVICES", 2)),
      version(setting("STANDIN_DRIVER_VERSION", CUDA_VERSION)) {
  log.reserve(64);
}

Machine& machine() {
  // Never destroyed: the library may free memory as the process exits.
  static auto* const instance = new Machine;
  return *instance;
}

ThreadState& this_thread() {
  thread_local ThreadState state;
  return state;
}

CUcontext current_context() {
  return this_thread().contexts.empty() ? nullptr : this_thread().contexts.back();
}

Allocation allocation_at(CUdeviceptr address) {
  const auto after = machine().allocations.upper_bound(address);
  if (after == machine().allocations.begin()) return {};
  const auto& [start, whole] = *std::prev(after);
  if (address - start >= whole.bytes_left) return {};
  return {whole.device, whole.bytes_left - static_cast<std::size_t>(address - start)};
}

bool violates_capture() {
  if (this_thread().capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
  bool violated = false;
  for (CUstream_st& stream : machine().streams) {
    if (!is_capturing(&stream) || stream.mode == CU_STREAM_CAPTURE_MODE_RELAXED) continue;
    if (stream.mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL && stream.capturer != &this_thread())
      continue;
    stream.capture = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    violated = true;
  }
  return violated;
}

}  // namespace standin

standin::Control* standin_control() {
  static standin::MachineControl control;
  return &control;
}

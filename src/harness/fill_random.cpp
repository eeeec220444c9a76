#include <algorithm>
#include <vector>

#include "core/fail.hpp"
#include "harness/memory.hpp"
#include "harness/scratch.hpp"
#include "harness/subject.hpp"

namespace opkiln {
namespace harness {
namespace {

/// Other views may live in the gaps of `to`, so those bytes are read first and written back.
void upload_elements(const Tensor& to, const Tensor& from, StreamHandle stream) {
  const auto [begin, end] = to.byte_range();
  const auto size = static_cast<std::size_t>(end - begin);
  if (size == 0) return;
  const std::byte* source = bytes_of(from) + begin;
  Buffer merged;
  if (!Footprint(to).is_dense()) {
    merged = Buffer(Device::cpu(), size);
    copy_bytes(to.device, merged.data(), bytes_of(to) + begin, size, stream);
    synchronize(to.device, stream);
    copy_elements(merged.data() - begin, from);
    source = merged.data();
  }
  copy_bytes(to.device, bytes_of(to) + begin, source, size, stream);
  synchronize(to.device, stream);
}

void fill_through_host(const Call& call, std::uint64_t seed, StreamHandle stream) {
  const Arena arena(call);
  const Buffer image(Device::cpu(), arena.size());
  const Call host = arena.bind(image);
  randomize_inputs(host, seed);
  for (const Slot slot : input_slots(call)) {
    upload_elements(call.tensor(slot), host.tensor(slot), stream);
  }
}

}  // namespace
}  // namespace harness

void fill_random(const Call& call, std::uint64_t seed, StreamHandle stream) {
  const Problem problem(call);
  for (const Slot slot : harness::input_slots(call)) {
    if (!call.tensor(slot).is_fake()) continue;
    call.op->refuse(
        fmt::format("{} is a fake, expected a tensor with memory to fill", call.slot_name(slot)));
  }
  Call inputs = call;
  inputs.outputs.clear();
  const Device device = problem.device().value_or(Device::cpu());
  harness::refuse_during_capture(*call.op, "fill_random", device, stream);
  if (device.backend == Backend::cpu) {
    harness::randomize_inputs(inputs, seed);
  } else {
    harness::fill_through_host(inputs, seed, stream);
  }
}

}  // namespace opkiln

#include "harness/scratch.hpp"

#include <algorithm>

#include "harness/memory.hpp"
#include "harness/random.hpp"

namespace opkiln::harness {
namespace {

Call with_outputs(const Subject& subject) {
  Call call = subject.call;
  if (call.outputs.empty()) call.outputs = subject.problem.call().outputs;
  return call;
}

void mark(const Arena::Region& region, const Tensor& tensor, std::byte* image) {
  const std::byte surroundings = region.is_written ? canary : poison;
  const Footprint footprint(tensor);
  if (footprint.is_dense()) {
    const ByteRange range = tensor.byte_range();
    std::fill(image + region.begin, bytes_of(tensor) + range.begin, surroundings);
    std::fill(bytes_of(tensor) + range.end, image + region.end, surroundings);
  } else {
    fill_host(image + region.begin, surroundings, region.end - region.begin);
  }
  if (region.is_read) return;
  footprint.for_each_run([&](std::int64_t offset, std::int64_t size) {
    std::fill_n(bytes_of(tensor) + offset, size, poison);
  });
}

/// Copies the elements alone, so that the marks between them stay.
void download_elements(const Tensor& to, const Tensor& from, const Stream& stream) {
  if (from.device.backend == Backend::cpu) return copy_elements(bytes_of(to), from);
  const auto [begin, end] = from.byte_range();
  const auto size = static_cast<std::size_t>(end - begin);
  if (size == 0) return;
  const bool is_dense = Footprint(from).is_dense();
  const Buffer staging = is_dense ? Buffer() : Buffer(Device::cpu(), size);
  Tensor landed = to;
  if (!is_dense) landed.data = staging.data() - begin;
  copy_bytes(from.device, bytes_of(landed) + begin, bytes_of(from) + begin, size, stream.handle());
  synchronize(from.device, stream.handle());
  if (!is_dense) copy_elements(bytes_of(to), landed);
}

}  // namespace

void randomize_inputs(const Call& host, std::uint64_t seed) {
  for (const Slot slot : input_slots(host)) randomize(host.tensor(slot), random_bits(seed, slot));
  if (host.op->make_valid) host.op->make_valid(host, seed);
}

Scratch::Scratch(const Subject& subject)
    : arena(with_outputs(subject)), image(Device::cpu(), arena.size()), host(arena.bind(image)) {
  for (const Arena::Region& region : arena.regions()) {
    mark(region, host.tensor(region.slot), image.data());
  }
  const std::vector<Slot> slots = input_slots(host);
  const auto is_fake = [&](Slot slot) { return subject.call.tensor(slot).is_fake(); };
  if (std::ranges::any_of(slots, is_fake)) randomize_inputs(host, subject.options.seed);
  for (const Slot slot : slots) {
    if (is_fake(slot)) continue;
    download_elements(host.tensor(slot), subject.call.tensor(slot), subject.stream);
  }
}

}  // namespace opkiln::harness

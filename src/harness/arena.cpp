#include "harness/arena.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/call_key.hpp"
#include "harness/memory.hpp"

namespace opkiln::harness {
namespace {

/// What allocators give, so that aligned tensors time as they do in a model.
constexpr std::int64_t block_alignment = 256;

/// A valid call's output overlaps an input only by being exactly that input.
bool share_elements(const Tensor& output, const Tensor& input) {
  return !output.is_fake() && output.numel() != 0 && output.data == input.data &&
         output.shape == input.shape;
}

}  // namespace

std::vector<Slot> input_slots(const Call& call) {
  std::vector<Slot> slots;
  for (const Slot slot : call.tensor_slots()) {
    if (slot < first_result_slot) slots.push_back(slot);
  }
  return slots;
}

Arena::Arena(const Call& call) : call_(call) {
  for (std::size_t result = 0; result < call.outputs.size(); ++result) {
    region_of_[result_slot(result)] = add_region(result_slot(result));
  }
  for (const Slot slot : input_slots(call)) {
    const auto* output = std::ranges::find_if(call.outputs, [&](const Tensor& candidate) {
      return share_elements(candidate, call.tensor(slot));
    });
    region_of_[slot] = output == call.outputs.end()
                           ? add_region(slot)
                           : static_cast<std::size_t>(output - call.outputs.begin());
    regions_[region_of_[slot]].is_read = true;
  }
}

std::size_t Arena::add_region(Slot slot) {
  const Tensor& tensor = call_.tensor(slot);
  const ByteRange range = tensor.byte_range();
  const auto begin = static_cast<std::int64_t>(size());
  const std::int64_t pointer = round_up(begin + guard_bytes - range.begin, block_alignment) +
                               (tensor.alignment() % max_alignment);
  regions_.push_back({.slot = slot,
                      .is_written = is_written(*call_.op, slot),
                      .begin = begin,
                      .pointer = pointer,
                      .end = round_up(pointer + range.end + guard_bytes, block_alignment)});
  return regions_.size() - 1;
}

Call Arena::bind(const Buffer& memory, std::size_t copy) const {
  Call bound = call_;
  for (const Slot slot : bound.tensor_slots()) {
    Tensor& tensor = *bound.find_tensor(slot);
    tensor.data = memory.data() + (copy * size()) + regions_[region_of_[slot]].pointer;
    tensor.device = memory.device();
    tensor.fake_alignment = 0;
  }
  return bound;
}

}  // namespace opkiln::harness

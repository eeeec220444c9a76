#include "program/contents.hpp"

#include <algorithm>
#include <bitset>

#include "core/arithmetic.hpp"
#include "core/call_key.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "program/byte_set.hpp"

namespace opkiln::program {
namespace {

constexpr std::int64_t max_bytes = std::int64_t{1} << 44U;

void require(bool condition, std::string_view what) {
  if (!condition) fail(ErrorCode::invalid_argument, "{} is out of range", what);
}

/// The whole of the memory that a place lies in.
Tensor whole_of(const Contents& contents, const List& list, const Place& place) {
  const auto at = [&](const auto& items) -> const auto& {
    require(place.index < items.size(), name_of(place.kind, place.index));
    return items[place.index];
  };
  switch (place.kind) {
    case Place::Kind::input:
      return at(list.interface.inputs);
    case Place::Kind::constant:
      return at(contents.constants).layout;
    case Place::Kind::output:
      return at(list.interface.outputs);
    default:
      return Tensor::fake({at(list.intermediate_bytes)}, DType::uint8);
  }
}

void validate_view(const Contents& contents, const List& list, const Place& place,
                   const Tensor& layout) {
  const Tensor whole = whole_of(contents, list, place);
  const ByteRange all = whole.byte_range();
  const ByteRange part = layout.byte_range();
  const std::string name = "a view of " + name_of(place.kind, place.index);
  require(place.offset >= all.begin - part.begin && place.offset <= all.end - part.end, name);
  require((place.offset | whole.alignment()) % layout.alignment() == 0, "the alignment of " + name);
}

void validate_use(const Contents& contents, const List& list, const Use& use) {
  const auto [kind, index, offset] = use.place;
  require(use.layout.numel() > 0, "the shape of a call's tensor");
  validate_view(contents, list, use.place, use.layout);
  const bool is_read_only = kind == Place::Kind::constant ||
                            (kind == Place::Kind::input && !list.interface.mutated[index]);
  if (use.written && is_read_only) {
    fail(ErrorCode::invalid_argument, "a call writes {}, which is read-only", name_of(kind, index));
  }
}

void validate_patch(const Launch& launch, const Patch& patch) {
  const bool is_map = patch.is_map();
  const std::size_t scalar = patch.kind == Patch::Kind::number ? sizeof(float) : sizeof(void*);
  require(patch.offset + (is_map ? 128 : scalar) <= launch.parameter_bytes().size() &&
              patch.slot < slot_count && patch.displacement > -max_bytes &&
              patch.displacement < max_bytes,
          "a kernel's parameter");
  if (!is_map) return;
  require(patch.offset % 64 == 0 && patch.tensor_map < launch.tensor_maps.size(), "a tensor map");
  const TensorMapSpec& map = launch.tensor_maps[patch.tensor_map];
  require(!map.shape.empty() && map.strides.size() == map.shape.size() &&
              map.box.size() == map.shape.size(),
          "the rank of a tensor map");
  for (const std::int64_t stride : map.strides) {
    require(stride >= 0 && stride < max_bytes, "a stride of a tensor map");
  }
}

void validate_launch(const Launch& launch) {
  constexpr std::uint32_t most = 1024;
  for (const Dim3& sizes : {launch.block, launch.cluster}) {
    require(std::max({sizes.x, sizes.y, sizes.z}) <= most && sizes.count() > 0,
            "a launch's block or cluster");
  }
  for (const Patch& patch : launch.patches) validate_patch(launch, patch);
}

/// A CPU kernel believes its problem, so each tensor must be as the call says.
void validate_against_call(const Step& step, const Call& call) {
  for (const Slot slot : call.tensor_slots()) {
    const Tensor& tensor = call.tensor(slot);
    if (tensor.numel() == 0) continue;
    const auto use = std::ranges::find(step.uses, slot, &Use::slot);
    require(use != step.uses.end() && same_layout(use->layout, tensor) &&
                use->layout.alignment() >= tensor.alignment() &&
                use->written == is_written(*call.op, slot),
            call.slot_name(slot) + " of " + call.op->name);
  }
  for (const Use& use : step.uses)
    require(call.find_tensor(use.slot) != nullptr, "a tensor's slot");
}

void validate_step(const Contents& contents, const List& list, const Step& step) {
  // A second value for a slot would replace the one that was checked.
  std::bitset<slot_count> taken;
  const auto take = [&](Slot slot, std::string_view what) {
    require(slot < slot_count && !taken[slot], what);
    taken.set(slot);
  };
  for (const Use& use : step.uses) {
    take(use.slot, "a tensor's slot");
    validate_use(contents, list, use);
  }
  for (const Number& number : step.numbers) take(number.slot, "a number's slot");
  require(step.workspace.zeroed_bytes <= step.workspace.bytes, "a kernel's workspace");
  for (const Launch& launch : step.launches) {
    require(step.artifact < contents.artifacts.size() &&
                launch.entry < contents.artifacts[step.artifact]->entries.size(),
            "a launch's kernel");
    validate_launch(launch);
  }
  if (step.problem) validate_against_call(step, step.problem->call());
}

/// Sums all the blocks as if none were reused, so that no layout of them can overflow.
void validate_memory(const List& list) {
  std::uint64_t left = std::uint64_t{1} << 58U;
  const auto take = [&](std::uint64_t bytes) {
    if (bytes > left) {
      fail(ErrorCode::invalid_argument,
           "the intermediates and scratch are past the limit of 2^58 bytes");
    }
    left -= bytes;
  };
  for (const std::int64_t bytes : list.intermediate_bytes) take(static_cast<std::uint64_t>(bytes));
  for (const Step& step : list.steps) take(step.workspace.bytes);
}

void require_within(std::size_t count, std::size_t limit, std::string_view things) {
  if (count <= limit) return;
  fail(ErrorCode::invalid_argument, "the program has {} {}, past the limit of {}", count, things,
       limit);
}

}  // namespace

std::string name_of(Place::Kind kind, std::size_t index) {
  constexpr std::array names{"input", "constant", "output", "intermediate"};
  return fmt::format("{} {}", names[static_cast<std::size_t>(kind)], index);
}

std::string layouts_of(std::span<const Tensor> tensors) {
  std::vector<std::string> layouts;
  for (const Tensor& tensor : tensors) layouts.push_back(to_string(tensor));
  return fmt::format("({})", join(layouts));
}

void for_each_piece(const Tensor& values, const ByteSink& take) {
  constexpr std::int64_t piece_bytes = 4 << 20;
  const ByteSet elements(values);
  const ByteRange all = addresses_of(values);
  std::string piece;
  for (std::int64_t begin = all.begin; begin < all.end; begin += piece_bytes) {
    const std::int64_t end = std::min(begin + piece_bytes, all.end);
    piece.resize(static_cast<std::size_t>(end - begin));
    copy_bytes(values.device, piece.data(),
               static_cast<const std::byte*>(values.data) + (begin - address_of(values)),
               piece.size());
    synchronize(values.device);
    for (std::int64_t at = begin; at < end;) {
      const ByteRange run = elements.run_from(at);
      std::fill(piece.begin() + (at - begin), piece.begin() + (std::min(run.begin, end) - begin),
                '\0');
      at = run.end;
    }
    take(piece);
  }
}

std::int64_t lead_of(const Tensor& layout) {
  const std::int64_t below = -layout.byte_range().begin;
  return round_up(below, max_alignment) - below;
}

Constant owned_constant(Device device, const Tensor& layout,
                        const std::function<void(std::byte*)>& fill) {
  const ByteRange range = layout.byte_range();
  const Buffer owner(device, static_cast<std::size_t>(lead_of(layout) + range.end - range.begin));
  std::byte* lowest = owner.data() + lead_of(layout);
  fill(lowest);
  return {layout,
          Tensor::view(lowest - range.begin, layout.dtype, layout.shape, device, layout.strides),
          owner};
}

Constant copied_to(Device device, const Constant& constant) {
  return owned_constant(device, constant.layout, [&](std::byte* to) {
    for_each_piece(constant.values, [&](std::string_view piece) {
      copy_bytes(device, to, piece.data(), piece.size());
      synchronize(device);
      to += piece.size();
    });
  });
}

void validate(const Contents& contents) {
  require(!contents.lists.empty(), "the number of launch lists");
  for (const List& list : contents.lists) {
    const Interface& interface = list.interface;
    require_within(interface.inputs.size(), Program::max_inputs, "inputs");
    require_within(interface.outputs.size(), Program::max_outputs, "outputs");
    require(interface.mutated.size() == interface.inputs.size() &&
                interface.inputs.size() == contents.lists.front().interface.inputs.size(),
            "the number of inputs");
    validate_memory(list);
    for (const auto& [place, layout] : interface.results) {
      require(place.kind == Place::Kind::input || place.kind == Place::Kind::output, "a result");
      validate_view(contents, list, place, layout);
    }
    for (const Step& step : list.steps) validate_step(contents, list, step);
  }
}

}  // namespace opkiln::program

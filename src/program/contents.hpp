// A program as plain data: what a recording yields, a file stores, and a run or an export reads.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/call_key.hpp"
#include "opkiln/launch.hpp"
#include "opkiln/program.hpp"
#include "storage/sealed_file.hpp"

namespace opkiln::program {

using Place = Program::Place;
using Interface = Program::Interface;

/// One tensor of a call. A tensor without elements has none.
struct Use {
  Slot slot = 0;
  Place place;
  Tensor layout;
  bool written = false;
  std::string name;  ///< As Call::slot_name gives it. A file holds this, and not the slot.
};

/// One number of a call.
struct Number {
  Slot slot = 0;
  float value = 0;
  std::string name;
  std::optional<std::int64_t> integer;  ///< If it has to stay whole.
};

/// One op call.
struct Step {
  std::string op;
  std::string kernel;
  std::string line;  ///< The call, as to_line() gives it.
  std::vector<Use> uses;
  std::vector<Number> numbers;
  WorkspaceNeed workspace;

  // A GPU runs these, whatever kernels the running release has.
  std::size_t artifact = 0;
  std::vector<Launch> launches;
  bool pdl = false;

  // The CPU runs the kernels of the running release.
  std::optional<Problem> problem;
  const CpuKernel* on_cpu = nullptr;
};

struct List {
  Interface interface;
  std::vector<std::int64_t> intermediate_bytes;
  std::vector<Step> steps;
};

struct Constant {
  Tensor layout;  ///< As recorded.
  Tensor values;  ///< A fake if the program has none.
  Buffer owner;   ///< Empty where the memory is the caller's.
};

struct Contents {
  Target target;
  bool returns_sequence = true;
  std::vector<Constant> constants;
  std::vector<std::shared_ptr<const Artifact>> artifacts;
  std::vector<List> lists;
};

inline std::int64_t address_of(const Tensor& tensor) {
  return reinterpret_cast<std::intptr_t>(tensor.data);
}

inline ByteRange addresses_of(const Tensor& tensor) {
  const ByteRange range = tensor.byte_range();
  return {address_of(tensor) + range.begin, address_of(tensor) + range.end};
}

inline bool intersect(ByteRange a, ByteRange b) {
  return std::max(a.begin, b.begin) < std::min(a.end, b.end);
}

inline std::vector<Number> numbers_of(const Call& call) {
  std::vector<Number> numbers;
  for (Slot slot = 0; slot < call.inputs.size(); ++slot) {
    if (!holds_number(call, slot)) continue;
    const auto* integer = std::get_if<std::int64_t>(&call.inputs[slot]);
    numbers.push_back(
        {slot, static_cast<float>(integer != nullptr ? *integer : call.get<double>(slot)),
         call.slot_name(slot), integer != nullptr ? std::optional(*integer) : std::nullopt});
  }
  return numbers;
}

/// "input 2".
std::string name_of(Place::Kind kind, std::size_t index);
/// "(bfloat16[4, 64], int32[4])".
std::string layouts_of(std::span<const Tensor> tensors);

/// The bytes from the lowest element to the highest, a piece at a time. Those between the elements
/// are zeros: they belong to other tensors.
void for_each_piece(const Tensor& values, const ByteSink& take);
/// How far past an aligned address the lowest byte goes, for the pointer to be aligned too.
std::int64_t lead_of(const Tensor& layout);
/// A constant with memory of its own on `device`, which `fill` gets the lowest byte of.
Constant owned_constant(Device device, const Tensor& layout,
                        const std::function<void(std::byte*)>& fill);
Constant copied_to(Device device, const Constant& constant);

/// Refuses anything that would lead a run outside its memory, as a damaged file could.
void validate(const Contents& contents);

}  // namespace opkiln::program

#include "program/trace.hpp"

#include <algorithm>
#include <utility>

#include "core/call_key.hpp"
#include "core/fail.hpp"
#include "core/overlap.hpp"
#include "opkiln/internal/recording.hpp"

namespace opkiln::program {
namespace {

constexpr ErrorCode invalid = ErrorCode::invalid_argument;
using Kind = Place::Kind;

/// Its alignment is the one that the view has in every run, not the one that it has now by luck.
Tensor layout_at(const Tensor& view, int base_alignment, std::int64_t offset) {
  const std::int64_t bits = offset | base_alignment;
  return Tensor::fake(view.shape, view.dtype, view.strides, static_cast<int>(bits & -bits));
}

[[noreturn]] void refuse_write(const Place& place) {
  fail(invalid,
       "{} is written by something other than an opkiln op, which a program cannot repeat. Do "
       "that with an op, or outside the recorded function",
       name_of(place.kind, place.index));
}

}  // namespace

Trace::Trace(std::span<const Tensor> given, std::span<const Constant> constants)
    : inputs(given.begin(), given.end()) {
  for (const Constant& constant : constants) constant_values.push_back(constant.values);
  for (Tensor& input : inputs) Recording::give_address(input);
  for (const auto* tensors : {&inputs, &constant_values}) {
    for (const Tensor& tensor : *tensors) {
      has_fakes |= tensor.is_fake();
      if (!device && !tensor.is_fake()) device = tensor.device;
    }
  }
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    add_given(Kind::input, index, inputs[index]);
    list.interface.inputs.push_back(inputs[index].as_fake());
  }
  list.interface.mutated.resize(inputs.size());
  for (std::size_t index = 0; index < constants.size(); ++index) {
    add_given(Kind::constant, index, constant_values[index]);
  }
}

void Trace::add_given(Kind kind, std::size_t index, const Tensor& tensor) {
  if (const Status status = well_formed(tensor); !status) {
    fail(invalid, "{} {}", name_of(kind, index), status.error());
  }
  for (const std::size_t near : addresses_.meeting(addresses_of(tensor))) {
    const Region& other = regions_[near];
    // Tied weights may overlap. Inputs may not, since a view of both could not be traced to either.
    if (other.place.kind == Kind::input && overlaps(other.whole, tensor)) {
      fail(invalid, "{} overlaps input {}, expected separate memory", name_of(kind, index),
           other.place.index);
    }
  }
  Region& region = regions_.emplace_back(Region{.place = {kind, index}, .whole = tensor});
  addresses_.add(addresses_of(tensor));
  region.defined.add(tensor);
  if (!has_fakes) region.checksums = Checksums(tensor);
}

void Trace::add_intermediate(const Tensor& fresh, const Buffer& owner) {
  const ByteRange addresses = addresses_of(fresh);
  if (fresh.numel() == 0 || meets(addresses)) return;
  const std::int64_t bytes = addresses.end - addresses.begin;
  Tensor whole = fresh;
  if (!fresh.is_contiguous()) {
    whole.data = static_cast<std::byte*>(fresh.data) + fresh.byte_range().begin;
    whole.shape = {bytes / size_of(fresh.dtype)};
    whole.strides = {1};
  }
  regions_.push_back({.place = {Kind::intermediate, list.intermediate_bytes.size()},
                      .whole = whole,
                      .owner = owner});
  addresses_.add(addresses);
  list.intermediate_bytes.push_back(bytes);
}

void Trace::check_unchanged(const Tensor& view) const {
  for (const std::size_t near : addresses_.meeting(addresses_of(view))) {
    if (!regions_[near].checksums.hold_for(view)) refuse_write(regions_[near].place);
  }
}

void Trace::check_plain_write(ByteRange addresses) const {
  for (const std::size_t near : addresses_.meeting(addresses)) {
    if (!regions_[near].defined.empty()) refuse_write(regions_[near].place);
  }
}

Use Trace::find(const Tensor& tensor, bool read, bool written, const std::string& name) const {
  const ByteRange addresses = addresses_of(tensor);
  for (const std::size_t near : addresses_.meeting(addresses)) {
    const Region& region = regions_[near];
    const ByteRange whole = addresses_of(region.whole);
    if (addresses.begin < whole.begin || addresses.end > whole.end) continue;
    const bool is_intermediate = region.place.kind == Kind::intermediate;
    if ((read || !is_intermediate) && !region.defined.contains(tensor)) {
      if (!is_intermediate) continue;  // It lies in the gaps of a strided tensor.
      fail(invalid, "{} has elements that come from no input, constant or earlier call", name);
    }
    if (written && region.place.kind == Kind::constant) {
      fail(invalid, "{} writes to constant {}. Pass that tensor as an input", name,
           region.place.index);
    }
    check_unchanged(tensor);
    const std::int64_t offset = address_of(tensor) - address_of(region.whole);
    const int alignment = is_intermediate ? max_alignment : region.whole.alignment();
    return {.place = {region.place.kind, region.place.index, offset},
            .layout = layout_at(tensor, alignment, offset),
            .written = written};
  }
  fail(invalid, "{} ({}) comes from no input, constant or earlier call. {}", name,
       to_string(tensor),
       written ? "Pass it as an input, or make it inside the recorded function"
               : "Pass it as an input, or list it among the constants");
}

void Trace::note_write(const Tensor& tensor, const Place& place) {
  if (place.kind == Kind::input) list.interface.mutated[place.index] = true;
  for (const std::size_t near : addresses_.meeting(addresses_of(tensor))) {
    Region& region = regions_[near];
    if (region.defined.empty() && !has_fakes) {
      region.checksums = Checksums(region.whole);
    } else {
      region.checksums.refresh(tensor);
    }
    if (region.place.kind == Kind::intermediate) region.defined.add(tensor);
  }
}

Interface::View Trace::add_result(const Tensor& result, std::size_t index) {
  std::vector<Tensor>& outputs = list.interface.outputs;
  if (result.numel() == 0) {
    outputs.push_back(Tensor::fake(result.shape, result.dtype));
    return {{Kind::output, outputs.size() - 1}, outputs.back()};
  }
  const Use use = find(result, true, false, fmt::format("result {}", index));
  if (use.place.kind == Kind::constant) {
    fail(invalid, "result {} is constant {}, expected an input or a call's result", index,
         use.place.index);
  }
  if (use.place.kind != Kind::intermediate) return {use.place, use.layout};

  const auto is_moved = [&](const Place& place) {
    return place.kind == Kind::intermediate && place.index == use.place.index;
  };
  Region& region = *std::ranges::find_if(regions_, is_moved, &Region::place);
  const bool is_whole =
      result.is_contiguous() && result.byte_range().end == list.intermediate_bytes[use.place.index];
  const Tensor& shaped = is_whole ? result : region.whole;
  region.place = {Kind::output, outputs.size()};
  region.whole.fake_alignment = max_alignment;  // As every output is.
  outputs.push_back(Tensor::fake(shaped.shape, shaped.dtype));
  for (Step& step : list.steps) {
    for (Use& other : step.uses) {
      if (is_moved(other.place))
        other.place = {Kind::output, region.place.index, other.place.offset};
    }
  }
  return {{Kind::output, region.place.index, use.place.offset}, use.layout};
}

List Trace::finish(std::span<const Tensor> results) {
  for (Region& region : regions_) {
    if (!std::exchange(region.checksums, {}).hold_for(region.whole)) refuse_write(region.place);
  }
  for (std::size_t index = 0; index < results.size(); ++index) {
    list.interface.results.push_back(add_result(results[index], index));
  }
  return std::move(list);
}

}  // namespace opkiln::program

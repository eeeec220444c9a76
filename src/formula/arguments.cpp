#include "formula/arguments.hpp"

#include <algorithm>
#include <cmath>

#include "core/call_key.hpp"
#include "core/strided_axes.hpp"
#include "declare/declaration.hpp"
#include "formula/fields.hpp"
#include "tile/formula/arguments.cuh"
#include "tile/fp8_scale.cuh"

namespace opkiln::formula {
namespace {

using tile::HostElements;
using tile::i64;

template <class Writer>
void write_tensor(const Member& member, const Call& call, Writer& writer) {
  const Slot slot = member.slot_in(call);
  const Tensor* tensor = call.find_tensor(slot);
  Extents shape;
  Extents strides;
  int group_axis = -1;
  tile::StridedAxes<i64> group{};
  const std::size_t own_rank = tensor != nullptr ? member.axes.size() : 0;
  // Another op of the family may have more axes here.
  shape.resize(rank_of(member) - own_rank, tensor != nullptr ? 1 : 0);
  strides.resize(shape.size());
  for (std::size_t entry = 0; entry < own_rank; ++entry) {
    const Extents part(member.part_of(tensor->shape, entry));
    const Extents steps(member.part_of(tensor->strides, entry));
    if (entry == member.group) {
      group = strided_axes<tile::StridedAxes<i64>>(part, std::array{steps});
      if (group.inner_count > 0) group_axis = static_cast<int>(shape.size());
    }
    shape.push_back(product_of(part));
    strides.push_back(entry == member.group ? group.outer_strides[0] : steps[0]);
  }
  const bool is_number = tensor == nullptr && call.has(slot);
  const bool is_whole = is_number && std::holds_alternative<std::int64_t>(call.inputs[slot]);
  is_whole ? writer.integer(slot) : writer.pointer(slot, tensor != nullptr);
  writer.number(slot, is_number);
  writer.put(group_axis);
  for (const std::int64_t extent : shape) writer.put(extent);
  for (const std::int64_t stride : strides) writer.put(stride);
  if (member.group_places != 0) writer.put(group);
  if (member.group_places == 0) writer.put(i64{0});
  writer.elements(slot, tensor != nullptr ? tensor->dtype : first_of(member.dtypes));
}

/// In the order of arguments_struct().
template <class Writer>
void write(const Problem& problem, Writer& writer) {
  const Call& call = problem.call();
  for (const Member& member : problem.op().declaration->members) {
    if (!has_field(member)) continue;
    if (member.is_axis) {
      writer.put(member.size_in(problem));
    } else if (member.is_tensor()) {
      write_tensor(member, call, writer);
    } else if (member.kind == ParameterKind::number) {
      writer.number(member.index, member.is_in(call));
      writer.put(0);
    } else if (member.kind == ParameterKind::text) {
      const auto text = member.value_in<std::string_view>(call);
      writer.put(tile::Text::of(text.begin(), text.size()));
    } else if (member.kind == ParameterKind::integers) {
      const auto integers = member.value_in<Integers>(call);
      tile::IntegerList list{std::ssize(integers)};
      std::ranges::copy(integers, list.items);
      writer.put(list);
    } else {
      // The bytes of a flag are those of the integer 0 or 1.
      writer.put(member.whole_in(call));
    }
    if (member.has_presence()) writer.put(i64{member.is_in(call) ? 1 : 0});
  }
}

/// Counts what DeviceWriter writes, so that a kernel can assert that its struct has that size.
struct ByteCounter {
  void put(const auto& value) { bytes += sizeof value; }
  void pointer(Slot /*slot*/, bool /*is_given*/) { bytes += sizeof(void*); }
  void number(Slot /*slot*/, bool /*is_given*/) { bytes += sizeof(float); }
  void integer(Slot /*slot*/) { bytes += sizeof(i64); }
  void elements(Slot /*slot*/, DType /*dtype*/) { bytes += sizeof(i64); }

  std::size_t bytes = 0;
};

struct DeviceWriter {
  void put(const auto& value) { writer.put(value); }
  void pointer(Slot slot, bool is_given) {
    writer.bind({.slot = static_cast<std::uint16_t>(slot)}, sizeof(void*), is_given);
  }
  void integer(Slot slot) {
    writer.bind({.kind = Patch::Kind::integer, .slot = static_cast<std::uint16_t>(slot)},
                sizeof(i64));
  }
  void number(Slot slot, bool is_given) { writer.bind_number(slot, is_given); }
  void elements(Slot /*slot*/, DType /*dtype*/) { writer.put(i64{0}); }

  ParameterWriter& writer;
};

HostElements::Format format_of(DType dtype) {
  using enum HostElements::Format;
  if (dtype == DType::float32) return float32;
  if (dtype == DType::bfloat16) return bfloat16;
  if (dtype == DType::float16) return float16;
  if (dtype == DType::uint8) return uint8;
  if (dtype == DType::int32) return int32;
  return dtype == DType::int64 ? int64 : other;
}

/// Drops the fraction for a dtype of whole numbers and saturates e4m3, as a GPU does.
double converted(tile::u8 dtype, double value) {
  if (DType{dtype} == DType::boolean) return value != 0 ? 1 : 0;
  if (DType{dtype} == DType::float8_e4m3fn) {
    return std::clamp<double>(value, -tile::fp8::largest_code, tile::fp8::largest_code);
  }
  return integer_dtypes.contains(DType{dtype}) ? std::trunc(value) : value;
}

struct HostWriter {
  void put(const auto& value) {
    if (sizeof value > rest.size()) throw_capacity_exceeded(sizeof(HostArguments));
    std::memcpy(rest.data(), &value, sizeof value);
    rest = rest.subspan(sizeof value);
  }
  void pointer(Slot slot, bool is_given) { put(is_given ? bindings.pointer(slot) : nullptr); }
  void integer(Slot slot) { put(bindings.integer(slot)); }
  void number(Slot slot, bool is_given) { put(is_given ? bindings.number(slot) : 0.0F); }
  void elements(Slot slot, DType dtype) {
    using tile::u8;
    put(HostElements{
        format_of(dtype), static_cast<u8>(dtype), static_cast<u8>(size_of(dtype)),
        static_cast<u8>(slot),
        [](const void* address, u8 type) { return load_element(address, DType{type}); },
        [](void* address, u8 type, double value) {
          store_element(address, DType{type}, converted(type, value));
        },
        exact,
        [](void* values, u8 written, u8 type, i64 index, double value) {
          static_cast<ExactValues*>(values)->set(written, index, converted(type, value));
        }});
  }

  std::span<std::byte> rest;
  const Bindings& bindings;
  ExactValues* exact;
};

Bindings bindings_of(const Call& host) {
  Bindings bindings;
  for (Slot slot = 0; slot < host.inputs.size(); ++slot)
    bindings.set_number(slot, host.inputs[slot]);
  for (const Slot slot : host.tensor_slots()) bindings.set_pointer(slot, host.tensor(slot).data);
  return bindings;
}

}  // namespace

std::size_t device_size(const Problem& problem) {
  ByteCounter counter;
  write(problem, counter);
  return counter.bytes;
}

void write_for_device(const Problem& problem, ParameterWriter& writer) {
  DeviceWriter device{writer};
  write(problem, device);
}

HostArguments::HostArguments(const Problem& problem, const Bindings& bindings, ExactValues* exact) {
  HostWriter writer{bytes_, bindings, exact};
  write(problem, writer);
}

HostArguments::HostArguments(const Problem& problem, const Call& host, ExactValues* exact)
    : HostArguments(problem, bindings_of(host), exact) {}

}  // namespace opkiln::formula

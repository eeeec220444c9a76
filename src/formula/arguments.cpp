#include "formula/arguments.hpp"

#include "core/strided_axes.hpp"
#include "declare/declaration.hpp"
#include "formula/fields.hpp"
#include "tile/formula/arguments.cuh"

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
  writer.pointer(slot, tensor != nullptr);
  writer.number(slot, tensor == nullptr && call.has(slot));
  writer.put(group_axis);
  for (const std::int64_t extent : shape) writer.put(extent);
  for (const std::int64_t stride : strides) writer.put(stride);
  if (member.has_group) writer.put(group);
  if (!member.has_group) writer.put(i64{0});
  writer.elements(slot, tensor != nullptr ? tensor->dtype : first_of(member.dtypes));
}

/// In the order of arguments_struct().
template <class Writer>
void write(std::span<const Member> members, const Problem& problem, Writer& writer) {
  const Call& call = problem.call();
  const auto value = [&]<class T>(const Member& member, T otherwise) {
    return member.value_in<T>(call) != nullptr ? *member.value_in<T>(call) : otherwise;
  };
  for (const Member& member : members) {
    if (!has_field(member)) continue;
    if (member.is_axis) {
      writer.put(member.source == Member::Source::axis ? problem.axis(member.index) : 0);
    } else if (member.is_tensor()) {
      write_tensor(member, call, writer);
    } else if (member.kind == ParameterKind::number) {
      writer.number(member.index, member.is_in(call));
      writer.put(0);
    } else if (member.kind == ParameterKind::text) {
      const std::string_view text = value(member, std::string_view());
      writer.put(tile::Text::of(text.begin(), text.size()));
    } else if (member.kind == ParameterKind::integers) {
      const Integers integers = value(member, Integers());
      tile::IntegerList list{std::ssize(integers)};
      std::ranges::copy(integers, list.items);
      writer.put(list);
    } else {
      // The bytes of a flag are those of the integer 0 or 1.
      writer.put(value(member, std::int64_t{value(member, false) ? 1 : 0}));
    }
    if (has_presence_field(member)) writer.put(i64{member.is_in(call) ? 1 : 0});
  }
}

struct DeviceWriter {
  void put(const auto& value) { writer.put(value); }
  void pointer(Slot slot, bool is_given) {
    writer.bind({.slot = static_cast<std::uint16_t>(slot)}, sizeof(void*), is_given);
  }
  void number(Slot slot, bool is_given) { writer.bind_number(slot, is_given); }
  void elements(Slot /*slot*/, DType /*dtype*/) { writer.put(i64{0}); }

  ParameterWriter& writer;
};

HostElements::Format format_of(DType dtype) {
  using enum HostElements::Format;
  if (dtype == DType::float32) return float32;
  if (dtype == DType::bfloat16) return bfloat16;
  if (dtype == DType::int32) return int32;
  return dtype == DType::int64 ? int64 : other;
}

/// The values come from `bindings`, or else from `host`.
struct HostWriter {
  void put(const auto& value) {
    if (sizeof value > rest.size()) throw_capacity_exceeded(sizeof(HostArguments));
    std::memcpy(rest.data(), &value, sizeof value);
    rest = rest.subspan(sizeof value);
  }
  void pointer(Slot slot, bool is_given) {
    if (!is_given) return put(static_cast<void*>(nullptr));
    put(bindings != nullptr ? bindings->pointer(slot) : host->tensor(slot).data);
  }
  void number(Slot slot, bool is_given) {
    if (!is_given) return put(0.0F);
    put(bindings != nullptr ? bindings->number(slot) : static_cast<float>(host->get<double>(slot)));
  }
  void elements(Slot slot, DType dtype) {
    using tile::u8;
    put(HostElements{
        format_of(dtype), static_cast<u8>(dtype), static_cast<u8>(size_of(dtype)),
        static_cast<u8>(slot),
        [](const void* address, u8 type) { return load_element(address, DType{type}); },
        [](void* address, u8 type, double value) { store_element(address, DType{type}, value); },
        exact,
        [](void* values, u8 written, i64 index, double value) {
          static_cast<ExactValues*>(values)->set(written, index, value);
        }});
  }

  std::span<std::byte> rest;
  const Bindings* bindings = nullptr;
  const Call* host = nullptr;
  ExactValues* exact = nullptr;
};

}  // namespace

std::size_t device_size(std::span<const Member> members) {
  std::size_t cells = 0;
  for (const Member& member : members) {
    if (!has_field(member)) continue;
    cells += has_presence_field(member) ? 2 : 1;
    if (member.kind == ParameterKind::integers) cells += max_rank;
    if (!member.is_tensor()) continue;
    cells +=
        2 + (2 * rank_of(member)) + (member.has_group ? sizeof(tile::StridedAxes<i64>) / 8 : 1);
  }
  return 8 * cells;
}

void write_for_device(std::span<const Member> members, const Problem& problem,
                      ParameterWriter& writer) {
  DeviceWriter device{writer};
  write(members, problem, device);
}

HostArguments::HostArguments(const Problem& problem, const Bindings& bindings) {
  HostWriter writer{.rest = bytes_, .bindings = &bindings};
  write(problem.op().declaration->members, problem, writer);
}

HostArguments::HostArguments(const Problem& problem, const Call& host, ExactValues& exact) {
  // The problem has each number as a double, where the call may have an integer.
  Call call = problem.call();
  for (const Slot slot : call.tensor_slots()) call.find_tensor(slot)->data = host.tensor(slot).data;
  HostWriter writer{.rest = bytes_, .host = &call, .exact = &exact};
  write(problem.op().declaration->members, problem, writer);
}

}  // namespace opkiln::formula

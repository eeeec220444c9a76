#include "core/call_key.hpp"

#include <bit>
#include <functional>

#include "core/fail.hpp"

namespace opkiln {
namespace {

class Hasher {
 public:
  template <class Integer>
  void add(Integer value) {
    state_ = (std::rotl(state_, 23) ^ static_cast<std::uint64_t>(value)) * 0x9e3779b97f4a7c15ULL;
  }
  void operator()(std::monostate /*none*/) { add(1); }
  void operator()(std::string_view text) { add(std::hash<std::string_view>()(text)); }
  void operator()(const Tensor& tensor) {
    add((static_cast<int>(tensor.dtype) << 8) | tensor.alignment());
    std::uint64_t steps = 0;
    bool empty = false;
    for (std::size_t axis = 0; axis < std::min(tensor.rank(), tensor.strides.size()); ++axis) {
      add(tensor.shape[axis]);
      empty |= tensor.shape[axis] == 0;
      if (tensor.shape[axis] != 1) {
        steps = (steps * 31) + static_cast<std::uint64_t>(tensor.strides[axis]);
      }
    }
    add(empty ? 0 : steps);
  }
  void operator()(const Integers& integers) {
    for (const std::int64_t integer : integers) add(integer);
  }
  void operator()(auto setting) { add(setting); }

  [[nodiscard]] std::uint64_t value() const { return state_ ^ (state_ >> 32U); }

 private:
  std::uint64_t state_ = 0;
};

bool same_tensor(const Tensor& a, const Tensor& b) {
  return same_layout(a, b) && a.alignment() == b.alignment();
}

}  // namespace

Status well_formed(const Tensor& tensor) {
  if (tensor.strides.size() != tensor.rank()) {
    return decline("has {} strides for {} axes", tensor.strides.size(), tensor.rank());
  }
  // With this much to spare, sums and byte counts of offsets cannot overflow.
  constexpr double limit = 0x1p58;
  double elements = 1;
  double reach = 0;
  for (std::size_t axis = 0; axis < tensor.rank(); ++axis) {
    const auto extent = static_cast<double>(tensor.shape[axis]);
    if (extent < 0) return decline("has the negative shape {}", to_string(tensor.shape));
    elements *= std::max(extent, 1.0);
    if (extent > 1) reach += extent * std::abs(static_cast<double>(tensor.strides[axis]));
  }
  if (elements > limit || reach > limit) {
    return decline("of shape {} is past the limit of 2^58 elements", to_string(tensor.shape));
  }
  // Kernels turn a stride into bytes whether or not they step along it.
  for (const std::int64_t stride : tensor.strides) {
    if (std::abs(static_cast<double>(stride)) <= limit) continue;
    return decline("has the stride {}, past the limit of 2^58 elements", stride);
  }
  if (tensor.numel() == 0) return {};
  if (!tensor.is_fake() && tensor.data == nullptr) return decline("has a null pointer");
  if (tensor.alignment() < size_of(tensor.dtype)) {
    return decline("is aligned to {} bytes, less than one {} element", tensor.alignment(),
                   to_string(tensor.dtype));
  }
  return {};
}

void check_minimum(const Op& op, Slot slot, double value) {
  if (slot >= op.parameters.size()) return;
  const Parameter& parameter = op.parameters[slot];
  if (value >= parameter.minimum || parameter.minimum == -std::numeric_limits<double>::infinity()) {
    return;
  }
  op.refuse(
      fmt::format("{} is {}, expected at least {}", parameter.name, value, parameter.minimum));
}

bool same_setting(const Argument& given, const Argument& validated) noexcept {
  if (std::holds_alternative<double>(validated)) return number_in(given).has_value();
  if (given.index() != validated.index()) return false;
  const auto equal = [&]<class T>(const T* value) {
    return value == nullptr || *value == *std::get_if<T>(&validated);
  };
  return equal(std::get_if<std::int64_t>(&given)) && equal(std::get_if<bool>(&given)) &&
         equal(std::get_if<std::string_view>(&given)) && equal(std::get_if<DType>(&given)) &&
         equal(std::get_if<Integers>(&given));
}

std::uint64_t key_hash(const Call& call) noexcept {
  Hasher hasher;
  hasher.add(reinterpret_cast<std::uintptr_t>(call.op));
  for (Slot slot = 0; slot < call.inputs.size(); ++slot) {
    // Whether a number is whole can change the dtype of a result.
    holds_number(call, slot) ? hasher.add(call.inputs[slot].index())
                             : std::visit(hasher, call.inputs[slot]);
  }
  for (const std::string_view name : call.operand_names) hasher(name);
  for (const Tensor& output : call.outputs) hasher(output);
  return hasher.value();
}

bool same_key(const Call& given, const Call& validated) noexcept {
  if (given.op != validated.op || given.inputs.size() != validated.inputs.size() ||
      given.operand_names != validated.operand_names) {
    return false;
  }
  for (Slot slot = 0; slot < given.inputs.size(); ++slot) {
    if (!same_setting(given.inputs[slot], validated, slot)) return false;
    const Tensor* tensor = given.find_tensor(slot);
    if (tensor != nullptr && !same_tensor(*tensor, *validated.find_tensor(slot))) return false;
  }
  return given.outputs.empty() || std::ranges::equal(given.outputs, validated.outputs, same_tensor);
}

}  // namespace opkiln

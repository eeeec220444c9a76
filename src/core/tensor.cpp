#include "opkiln/tensor.hpp"

#include <bit>

#include "core/call_key.hpp"
#include "core/collapse.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"

namespace opkiln {

void throw_capacity_exceeded(std::size_t capacity) {
  fail(ErrorCode::invalid_argument, "a list is past its limit of {} items", capacity);
}

std::string to_string(Device device) {
  return device.backend == Backend::cpu ? "cpu" : fmt::format("cuda:{}", device.index);
}

std::string to_string(const Extents& extents) {
  std::vector<std::string> items;
  for (const std::int64_t extent : extents) items.push_back(std::to_string(extent));
  return fmt::format("[{}]", join(items));
}

Extents row_major_strides(const Extents& shape) {
  Extents strides = shape;
  std::uint64_t stride = 1;  // Unsigned: validation refuses a shape that overflows, later.
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = static_cast<std::int64_t>(stride);
    stride *= static_cast<std::uint64_t>(std::max<std::int64_t>(shape[axis], 1));
  }
  return strides;
}

Tensor Tensor::view(const void* data, DType dtype, const Extents& shape, Device device,
                    const Extents& strides) {
  return {.data = const_cast<void*>(data),
          .dtype = dtype,
          .device = device,
          .shape = shape,
          .strides = strides.empty() ? row_major_strides(shape) : strides};
}

Tensor Tensor::fake(const Extents& shape, DType dtype, const Extents& strides, int alignment) {
  if (alignment <= 0 || !std::has_single_bit(static_cast<unsigned>(alignment))) {
    fail(ErrorCode::invalid_argument, "align is {}, expected a power of two", alignment);
  }
  Tensor tensor = view(nullptr, dtype, shape, {}, strides);
  tensor.fake_alignment = static_cast<std::uint8_t>(std::min(alignment, max_alignment));
  if (const Status status = well_formed(tensor); !status) {
    fail(ErrorCode::invalid_argument, "a fake tensor {}", status.error());
  }
  return tensor;
}

int Tensor::row_alignment() const noexcept {
  auto bits = static_cast<std::uint64_t>(alignment());
  for (std::size_t axis = 0; axis + 1 < rank(); ++axis) {
    if (shape[axis] > 1) bits |= static_cast<std::uint64_t>(strides[axis] * size_of(dtype));
  }
  return 1 << std::countr_zero(bits);
}

bool Tensor::is_contiguous() const noexcept {
  std::uint64_t expected = 1;  // Unsigned: messages describe tensors that were never validated.
  for (std::size_t axis = rank(); axis-- > 0;) {
    if (shape[axis] != 1 && static_cast<std::uint64_t>(strides[axis]) != expected) {
      return std::ranges::count(shape, 0) > 0;
    }
    expected *= static_cast<std::uint64_t>(shape[axis]);
  }
  return true;
}

ByteRange Tensor::byte_range() const noexcept {
  ByteRange range{0, size_of(dtype)};
  for (std::size_t axis = 0; axis < rank(); ++axis) {
    if (shape[axis] == 0) return {};
    const std::int64_t reach = (shape[axis] - 1) * strides[axis] * size_of(dtype);
    (reach < 0 ? range.begin : range.end) += reach;
  }
  return range;
}

std::int64_t Tensor::row_offset(std::int64_t row) const noexcept {
  return rank() < 2 ? 0 : offset_at(leading(shape), strides, row);
}

Tensor Tensor::as_fake() const noexcept {
  Tensor fake = *this;
  fake.fake_alignment = static_cast<std::uint8_t>(alignment());
  fake.data = nullptr;
  fake.device = {};
  return fake;
}

Tensor Tensor::transposed(int first, int second) const noexcept {
  Tensor result = *this;
  std::swap(result.shape[position(first)], result.shape[position(second)]);
  std::swap(result.strides[position(first)], result.strides[position(second)]);
  return result;
}

std::string to_string(const Tensor& tensor) {
  std::string text = std::string(to_string(tensor.dtype)) + to_string(tensor.shape);
  if (!tensor.is_contiguous()) text += " with strides " + to_string(tensor.strides);
  if (tensor.alignment() < max_alignment) {
    text += fmt::format(" aligned to {} bytes", tensor.alignment());
  }
  return text;
}

}  // namespace opkiln

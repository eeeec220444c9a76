// Passes over host memory, on every thread.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/collapse.hpp"
#include "cpu/thread_pool.hpp"
#include "opkiln/tensor.hpp"

namespace opkiln::harness {

/// Marks what a kernel must write or must not read. All-one bits are NaN in every floating dtype.
inline constexpr std::byte poison{0xFF};
/// Marks what a kernel must not write. It is not poison, which a stray copy would carry along.
inline constexpr std::byte canary{0xA5};
inline constexpr std::int64_t guard_bytes = 4096;

void fill_host(std::byte* to, std::byte value, std::int64_t size);
std::optional<std::int64_t> first_difference(const std::byte* a, const std::byte* b,
                                             std::int64_t size);

/// Calls `body` with a zero of the unsigned type that is as wide as `dtype`.
template <class Body>
void with_word(DType dtype, const Body& body) {
  switch (size_of(dtype)) {
    case 1:
      return body(std::uint8_t{});
    case 2:
      return body(std::uint16_t{});
    case 4:
      return body(std::uint32_t{});
    default:
      return body(std::uint64_t{});
  }
}

/// The memory that a tensor's elements occupy, as contiguous runs.
class Footprint {
 public:
  explicit Footprint(const Tensor& tensor);

  /// Whether the elements fill the tensor's byte range.
  [[nodiscard]] bool is_dense() const noexcept { return run_length_ == elements_; }

  /// Calls `body(offset, size)` in parallel, in bytes from the tensor's pointer.
  template <class Body>
  void for_each_run(const Body& body) const {
    constexpr std::int64_t grain = 1 << 16;
    if (elements_ == 0) return;
    cpu::parallel_for(elements_, grain, [&](std::int64_t index, std::int64_t end, int /*worker*/) {
      while (index < end) {
        const std::int64_t within = index % run_length_;
        const std::int64_t count = std::min(run_length_ - within, end - index);
        const std::int64_t offset = offset_at(shape_, strides_, index / run_length_) + within;
        body(lowest_ + (offset * element_size_), count * element_size_);
        index += count;
      }
    });
  }

 private:
  std::int64_t lowest_;
  std::int64_t element_size_;
  std::int64_t elements_ = 0;
  std::int64_t run_length_ = 0;
  Extents shape_;  ///< Of the runs.
  Extents strides_;
};

/// Copies a host tensor's elements, and nothing between them, to the same layout at `to`.
void copy_elements(std::byte* to, const Tensor& from);
/// Whether any element of a host tensor is all-one bits.
bool holds_poison(const Tensor& tensor);

inline std::byte* bytes_of(const Tensor& tensor) noexcept {
  return static_cast<std::byte*>(tensor.data);
}

}  // namespace opkiln::harness

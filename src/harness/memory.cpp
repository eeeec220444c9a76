#include "harness/memory.hpp"

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <mutex>
#include <utility>
#include <vector>

namespace opkiln::harness {
namespace {

constexpr std::int64_t bytes_per_task = 1 << 20;

}  // namespace

void fill_host(std::byte* to, std::byte value, std::int64_t size) {
  cpu::parallel_for(size, bytes_per_task, [&](std::int64_t begin, std::int64_t end, int) {
    std::fill(to + begin, to + end, value);
  });
}

std::optional<std::int64_t> first_difference(const std::byte* a, const std::byte* b,
                                             std::int64_t size) {
  std::mutex mutex;
  std::optional<std::int64_t> first;
  cpu::parallel_for(size, bytes_per_task, [&](std::int64_t begin, std::int64_t end, int) {
    if (std::memcmp(a + begin, b + begin, static_cast<std::size_t>(end - begin)) == 0) return;
    const std::int64_t found = std::mismatch(a + begin, a + end, b + begin).first - a;
    const std::scoped_lock lock(mutex);
    first = std::min(found, first.value_or(found));
  });
  return first;
}

Footprint::Footprint(const Tensor& tensor)
    : lowest_(tensor.byte_range().begin), element_size_(size_of(tensor.dtype)) {
  if (tensor.numel() == 0) return;
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;
  for (std::size_t axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape[axis] == 1 || tensor.strides[axis] == 0) continue;
    axes.emplace_back(std::abs(tensor.strides[axis]), tensor.shape[axis]);
  }
  std::ranges::sort(axes);

  elements_ = run_length_ = 1;
  for (const auto& [stride, extent] : axes) {
    elements_ *= extent;
    if (stride == run_length_) {
      run_length_ *= extent;
    } else {
      shape_.push_back(extent);
      strides_.push_back(stride);
    }
  }
  std::ranges::reverse(shape_);
  std::ranges::reverse(strides_);
}

void copy_elements(std::byte* to, const Tensor& from) {
  Footprint(from).for_each_run([&](std::int64_t offset, std::int64_t size) {
    std::copy_n(bytes_of(from) + offset, size, to + offset);
  });
}

bool holds_poison(const Tensor& tensor) {
  std::atomic<bool> found = false;
  with_word(tensor.dtype, [&]<class Word>(Word) {
    Footprint(tensor).for_each_run([&](std::int64_t offset, std::int64_t size) {
      const auto* words = reinterpret_cast<const Word*>(bytes_of(tensor) + offset);
      const std::size_t count = static_cast<std::size_t>(size) / sizeof(Word);
      Word any = 0;  // No early exit, so that the loop vectorises.
      for (std::size_t i = 0; i < count; ++i) any |= words[i] == std::numeric_limits<Word>::max();
      if (any != 0) found = true;
    });
  });
  return found;
}

}  // namespace opkiln::harness

#pragma once

#include <algorithm>
#include <cstddef>
#include <initializer_list>
#include <memory>
#include <span>
#include <type_traits>

#include "opkiln/export.h"

namespace opkiln {

[[noreturn]] OPKILN_API void throw_capacity_exceeded(std::size_t capacity);

/// A vector with a fixed capacity and no heap, for everything on the launch path.
template <class T, std::size_t Capacity>
class InlineVector {
  static_assert(std::is_trivially_copyable_v<T>, "InlineVector copies its items as bytes");

 public:
  using value_type = T;

  // Leaves the storage untouched: `= default` would let `{}` zero all of it.
  InlineVector() noexcept {}  // NOLINT(modernize-use-equals-default)
  InlineVector(std::initializer_list<T> items) : InlineVector(std::span(items)) {}
  explicit InlineVector(std::span<const T> items) { assign(items); }

  /// Copies the items alone, where `=` copies the whole capacity.
  void assign(std::span<const T> items) {
    clear();
    for (const T& item : items) push_back(item);
  }
  template <class... Arguments>
  T& emplace_back(const Arguments&... arguments) {
    if (size_ == Capacity) throw_capacity_exceeded(Capacity);
    return *std::construct_at(data() + size_++, arguments...);
  }
  void push_back(const T& item) { emplace_back(item); }
  void pop_back() noexcept { --size_; }
  void clear() noexcept { size_ = 0; }
  void resize(std::size_t size, const T& filler = T()) {
    while (size_ < size) push_back(filler);
    size_ = size;
  }

  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] bool empty() const noexcept { return size_ == 0; }
  T* data() noexcept { return items_; }
  [[nodiscard]] const T* data() const noexcept { return items_; }
  T* begin() noexcept { return data(); }
  T* end() noexcept { return data() + size_; }
  [[nodiscard]] const T* begin() const noexcept { return data(); }
  [[nodiscard]] const T* end() const noexcept { return data() + size_; }
  T& operator[](std::size_t index) noexcept { return items_[index]; }
  const T& operator[](std::size_t index) const noexcept { return items_[index]; }
  T& back() noexcept { return items_[size_ - 1]; }
  [[nodiscard]] const T& back() const noexcept { return items_[size_ - 1]; }

  friend bool operator==(const InlineVector& a, const InlineVector& b) {
    if (a.size_ != b.size_) return false;
    // A plain loop: these lists are too short to pay for a call to memcmp.
    for (std::size_t i = 0; i < a.size_; ++i) {
      if (!(a[i] == b[i])) return false;
    }
    return true;
  }

 private:
  std::size_t size_ = 0;
  union {
    T items_[Capacity];
  };
};

}  // namespace opkiln

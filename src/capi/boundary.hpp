// Where exceptions become status codes, and a caller's pointers are checked.
#pragma once

#include <span>
#include <string_view>

#include "core/fail.hpp"
#include "opkiln/opkiln.h"

namespace opkiln::capi {

/// Keeps the message of the exception being handled for opkiln_last_error, and gives its status.
opkiln_status record_failure() noexcept;

template <class Body>
opkiln_status guarded(const Body& body) noexcept {
  try {
    body();
    return OPKILN_OK;
  } catch (...) {
    return record_failure();
  }
}

template <class T>
T* non_null(T* pointer, std::string_view name) {
  if (pointer == nullptr) fail(ErrorCode::invalid_argument, "{} is null", name);
  return pointer;
}

template <class T>
std::span<const T> list(const T* items, std::size_t count, std::string_view name) {
  if (items == nullptr && count != 0) {
    fail(ErrorCode::invalid_argument, "{} is null, but its count is {}", name, count);
  }
  return {items, count};
}

/// Clears the result first, so that a caller may destroy it whether or not creating it worked.
template <class T>
T*& cleared(T** result, std::string_view name) {
  return *non_null(result, name) = nullptr;
}

}  // namespace opkiln::capi

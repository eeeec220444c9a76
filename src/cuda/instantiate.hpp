// The few generated lines that turn a function of a device header into a kernel.
#pragma once

#include <string>
#include <string_view>
#include <type_traits>

#include "cuda/entry_name.hpp"
#include "cuda/source.hpp"

namespace opkiln::cuda {

namespace detail {

/// As a template argument. A dtype or a tensor gives its element type, and a null tensor `void`.
template <class T>
std::string spelt(const T& value) {
  if constexpr (std::is_same_v<T, bool>) {
    return value ? "true" : "false";
  } else if constexpr (std::is_same_v<T, DType>) {
    return std::string(device_type(value));
  } else if constexpr (std::is_convertible_v<T, const Tensor*>) {
    return value != nullptr ? spelt(value->dtype) : "void";
  } else if constexpr (std::is_integral_v<T>) {
    return std::to_string(value);
  } else {
    return std::string(value);
  }
}

}  // namespace detail

/// "name<first, second>".
template <class First, class... Others>
std::string templated(std::string_view name, const First& first, const Others&... others) {
  std::string text = std::string(name) + '<' + detail::spelt(first);
  ((text += ", " + detail::spelt(others)), ...);
  return text + '>';
}

/// A kernel that passes its one parameter to a device function.
struct Entry {
  std::string name;        ///< From entry_name().
  std::string function;    ///< It takes `const Parameters&`.
  std::string parameters;  ///< That type.
  int threads = 0;
  int resident_blocks = 0;  ///< That the registers of one SM must hold. With 0, ptxas chooses.
};

/// `header` is as "ops/norm/cuda/rows.cuh", and the names of its family need no prefix. `preamble`
/// comes between it and the entries.
KernelSource instantiate(std::string_view header, std::initializer_list<Entry> entries,
                         std::string_view preamble = {});
/// One more, from the same header.
void add_entry(KernelSource& source, const Entry& entry);

}  // namespace opkiln::cuda

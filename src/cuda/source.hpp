// From a kernel's few generated lines to everything that NVRTC is given.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "opkiln/cuda_kernel.hpp"

namespace opkiln::cuda {

struct Header {
  std::string_view name;
  std::string_view text;
};

/// The .cuh files of the source tree, by their path from its root.
std::span<const Header> embedded_headers();

/// The whole input of one compile. It borrows from the KernelSource.
struct Recipe {
  Recipe(const KernelSource& source, const Target& target);

  /// The module with each header in place of its first #include.
  [[nodiscard]] std::string expanded() const;

  const KernelSource& source;
  std::string target;
  std::vector<Header> headers;  ///< Those that the module reaches.
  std::vector<std::string> options;
  std::string hash;
};

/// The name of a dtype in device code, such as "tile::bfloat16".
std::string_view device_type(DType dtype);

}  // namespace opkiln::cuda

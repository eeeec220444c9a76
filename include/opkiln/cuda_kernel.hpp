#pragma once

#include <string>
#include <utility>
#include <vector>

#include "opkiln/kernel.hpp"
#include "opkiln/launch.hpp"

namespace opkiln {

/// What NVRTC compiles.
struct KernelSource {
  /// The lines that include device headers and instantiate them as extern "C" functions.
  std::string module;
  std::vector<std::string> entries;  ///< The names of those functions.
  /// Name and text of headers beyond the library's own, which are always at hand.
  std::vector<std::pair<std::string, std::string>> headers;
};

class OPKILN_API CudaKernel : public Kernel {
 public:
  using Kernel::Kernel;
  /// Depends on static facts alone: widths, dtypes, layouts and settings, never a dynamic axis.
  [[nodiscard]] virtual KernelSource source(const Problem& problem, const Target& target) const = 0;
  /// Appends the launches of one run. Never called for an empty problem.
  virtual void describe(const Problem& problem, const Target& target,
                        LaunchList& launches) const = 0;
};

}  // namespace opkiln

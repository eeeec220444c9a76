// The kernels that a KernelDeclaration stands for: one for each combination of its constants.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "declare/call_view.hpp"
#include "declare/declaration.hpp"
#include "opkiln/registry.hpp"

namespace opkiln::declare {

/// Where a kernel comes from.
struct KernelOrigin {
  std::vector<Member> members;  ///< The names that it sees.
  bool is_built_in = false;     ///< Its source is one of the library's headers.
  bool takes_every_option = false;
  double estimate = 0;  ///< If it has no rule for one.
  Constants (*hook)(const Problem&, const Target&) = nullptr;
  /// Optional: hears of each problem that source is generated for.
  std::function<void(const Problem&)> on_source;
};

struct TileKernels {
  std::vector<std::string> names;
  KernelProvider provider;
};

/// Whether a program defined it as it ran.
bool is_users_kernel(const Kernel& kernel);

/// Refuses a kernel that does not fit the op.
TileKernels tile_kernels(const Op& op, KernelDeclaration kernel, KernelOrigin origin);

}  // namespace opkiln::declare

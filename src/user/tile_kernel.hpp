// The kernels that a KernelDefinition stands for: one for each combination of its constants.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "opkiln/definition.hpp"
#include "opkiln/registry.hpp"

namespace opkiln::user {

/// How a definition's kernels stand among their op's.
struct Standing {
  bool takes_every_option = false;
  double estimate = 0;
  /// Optional: hears of each problem that source is generated for.
  std::function<void(const Problem&)> on_source;
};

struct TileKernels {
  std::vector<std::string> names;
  KernelProvider provider;
};

/// Whether a definition made it.
bool is_tile_kernel(const Kernel& kernel);

/// Refuses a definition that does not fit the op.
TileKernels tile_kernels(const Op& op, const KernelDefinition& definition, Standing standing);

}  // namespace opkiln::user

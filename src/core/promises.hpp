// The flags by which a caller lets a kernel read while earlier kernels run.
#pragma once

#include <fmt/core.h>

#include <string_view>

#include "opkiln/op.hpp"

namespace opkiln {

/// `names` lists the tensors of indices that it covers.
inline Parameter constant_indices(std::string_view names) {
  return {
      .name = "constant_indices",
      .kind = ParameterKind::flag,
      .keyword_only = true,
      .default_value = false,
      .doc = fmt::format(
          "A promise that no kernel has written the {} since the stream was last synchronised, "
          "or since the graph that holds the call began, so that they may be read while "
          "earlier kernels run. A cudaMemcpyAsync from the host is no kernel. Take PyTorch's "
          "copy_ for one, unless it goes from the CPU to a contiguous tensor of the same dtype.",
          names)};
}

}  // namespace opkiln

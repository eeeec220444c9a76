// Warnings of calls that run far slower than they could.
#pragma once

#include "opkiln/artifact.hpp"
#include "opkiln/kernel.hpp"

namespace opkiln {

/// select_kernel(), for a call that is to run. It warns if every fast kernel declines a large one.
const Kernel& select_or_warn(const Problem& problem, const Target& target);

/// Warns if an old NVRTC has serialised the kernel's products.
void warn_of_old_compiler(const Kernel& kernel, const Artifact& artifact);

}  // namespace opkiln

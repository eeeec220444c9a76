// The steps of selection that plans, programs, bundles and the harness take on their own.
#pragma once

#include "core/options.hpp"
#include "opkiln/selection.hpp"

namespace opkiln {

/// The kernel that the options name for this op or, failing that, for the op it is built on.
const Kernel* overriding_kernel(const Op& op, const Target& target);
/// Throws Error(unsupported) with the reason.
void require_eligible(const Kernel& kernel, const Problem& problem, const Target& target);
/// As `explain`, but by the kernels' own estimates alone.
std::vector<Verdict> estimate_kernels(const Problem& problem, const Target& target);
/// Grows whenever a provider, a preference or a bundle is added.
std::uint64_t selection_revision();

}  // namespace opkiln

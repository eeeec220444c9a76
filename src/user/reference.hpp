// A defined op's reference, as the harness's judge and as the op's CPU kernel.
#pragma once

#include "opkiln/definition.hpp"
#include "opkiln/registry.hpp"

namespace opkiln::user {

/// As one task, since such a reference works out everything at once.
void run_reference(const ExactReference& reference, const Problem& problem, const Call& host,
                   ExactValues& exact);

/// Provides `cpu_general`, which rounds what the op's reference gives.
void provide_reference_kernel(const Op& op, const Target& target, KernelList& kernels);

}  // namespace opkiln::user

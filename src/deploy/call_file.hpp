#pragma once

#include "opkiln/kernel.hpp"
#include "opkiln/problem.hpp"

namespace opkiln {

/// Appends the call to the file that OPKILN_RECORD names, unless the file has it. `given` is the
/// kernel that the caller chose, if any. Throws Error(io) if the file cannot be written.
void record_call(const Problem& problem, const Kernel* given);

}  // namespace opkiln

#pragma once

#include "opkiln/kernel.hpp"

namespace opkiln {

/// Whether a call's tensor is as a kernel needs it, or else why not.
Status meets(const Call& call, const OperandNeed& need);

}  // namespace opkiln

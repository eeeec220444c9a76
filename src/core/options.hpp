// How this thread's options bear on a plan.
#pragma once

#include "opkiln/kernel.hpp"
#include "opkiln/options.hpp"

namespace opkiln {

/// Equal for equal settings of this thread, as far as they decide a plan.
std::uint64_t options_fingerprint();
/// The target with no more SMs than `sm_limit`.
Target limited(Target target);
/// `supports`, and the options' own demands.
Status eligibility(const Kernel& kernel, const Problem& problem, const Target& target);

}  // namespace opkiln

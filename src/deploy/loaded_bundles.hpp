// What the bundles that this process has loaded mean for selection and compiling.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "opkiln/doctor.hpp"
#include "opkiln/kernel.hpp"
#include "opkiln/recorded_call.hpp"

namespace opkiln {

/// Loads OPKILN_BUNDLE on first use. Throws each time if that fails.
void load_environment_bundle();

bool is_bundled(const Kernel& kernel, const Problem& problem, const Target& target);

/// Says why no bundle has a kernel for the call, and what to add to which.
std::string explain_miss(const RecordedCall& call, const Target& target);

bool has_bundles();
std::uint64_t bundles_revision();

/// Nothing unless a bundle is loaded or named.
std::vector<Finding> bundle_findings();

}  // namespace opkiln

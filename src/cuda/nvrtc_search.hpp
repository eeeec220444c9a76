#pragma once

#include <string>
#include <vector>

namespace opkiln::cuda {

/// What to hand to dlopen, in order. OPKILN_NVRTC, when set, is the only candidate. Code from an
/// NVRTC of a newer major version than the driver's does not load, so those are left out.
std::vector<std::string> nvrtc_candidates(int driver_version);

}  // namespace opkiln::cuda

#pragma once

#include <string>
#include <vector>

namespace opkiln::cuda {

/// 1208 for NVRTC 12.8.
constexpr int nvrtc_version(int major, int minor) { return (100 * major) + minor; }

struct NvrtcCandidate {
  std::string path;    ///< For dlopen.
  int newest_version;  ///< It is no newer than this.
};

/// The newest first. OPKILN_NVRTC, when set, is the only one. Code from an NVRTC of a newer major
/// version than the driver's does not load, so those are left out.
std::vector<NvrtcCandidate> nvrtc_candidates(int driver_version);

}  // namespace opkiln::cuda

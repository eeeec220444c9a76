#pragma once

#include <string>

#include "opkiln/tensor.hpp"

namespace opkiln {

/// What to choose and compile kernels for. Plain data, so that neither needs a GPU.
/// parse_target() and target_of() in device.hpp make one from text or from a real device.
struct OPKILN_API Target {
  Backend backend = Backend::cpu;
  int architecture = 0;  ///< 90 for compute capability 9.0.
  int sm_count = 0;
  int shared_memory_per_block = 0;  ///< The most that a block can opt in to, in bytes.
  int device_index = -1;            ///< The GPU that it was read from, if any.

  static Target cpu() noexcept { return {}; }
  /// With the figures of the usual data-centre part. Refuses an architecture it does not know.
  static Target cuda(int architecture);

  [[nodiscard]] bool supports_pdl() const noexcept { return architecture >= 90; }
  [[nodiscard]] bool supports_clusters() const noexcept { return architecture >= 90; }
  friend bool operator==(const Target&, const Target&) = default;
};

inline constexpr int oldest_architecture = 80;

/// "cpu", "sm_80", "sm_90a". Hopper is always sm_90a, which wgmma needs.
OPKILN_API std::string to_string(const Target& target);

}  // namespace opkiln

#pragma once

#include <optional>
#include <string>

namespace opkiln::cpu {

/// The model name, or "CPU" where the system does not say.
std::string processor_name();
/// The instruction set that Highway dispatches to, such as "AVX2".
std::string simd_name();

/// The processors in this process's affinity mask, or fewer under a CPU quota.
int usable_processors();
/// The tightest CPU quota on a process's control groups and their ancestors, in processors rounded
/// up. `membership` is its cgroup file in /proc, and `mount` holds the hierarchies.
std::optional<int> cgroup_quota(const std::string& membership, const std::string& mount);

}  // namespace opkiln::cpu

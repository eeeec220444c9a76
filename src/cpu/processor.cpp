#include "cpu/processor.hpp"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <limits>
#include <thread>

#include "core/arithmetic.hpp"
#include "cpu/simd_targets.hpp"

namespace opkiln::cpu {
namespace {

constexpr int unlimited = std::numeric_limits<int>::max();

/// Version 2 spells no limit "max", and version 1 spells it -1.
int quota_of_group(const std::string& folder) {
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return unlimited;
  return static_cast<int>(std::min<std::int64_t>(ceil_div(quota, period), unlimited));
}

int processors_in_affinity_mask() {
  cpu_set_t mask;
  if (sched_getaffinity(getpid(), sizeof mask, &mask) == 0) return CPU_COUNT(&mask);
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

}  // namespace

std::string processor_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (!line.starts_with("model name")) continue;
    const std::size_t name = line.find_first_not_of(": \t", line.find(':'));
    if (name != std::string::npos) return line.substr(name, line.find_last_not_of(' ') + 1 - name);
  }
  return "CPU";
}

std::string simd_name() {
  // The lowest bit is the best target.
  const std::int64_t targets = (hwy::SupportedTargets() & HWY_TARGETS) | HWY_STATIC_TARGET;
  return hwy::TargetName(targets & -targets);
}

int usable_processors() {
  return std::min(processors_in_affinity_mask(),
                  cgroup_quota("/proc/self/cgroup", "/sys/fs/cgroup").value_or(unlimited));
}

std::optional<int> cgroup_quota(const std::string& membership, const std::string& mount) {
  int tightest = unlimited;
  std::ifstream lines(membership);
  // Each line is "id:controllers:group". Version 2 names no controllers.
  for (std::string id, controllers, group; std::getline(lines, id, ':') &&
                                           std::getline(lines, controllers, ':') &&
                                           std::getline(lines, group);) {
    const bool unified = controllers.empty();
    if (!unified && (',' + controllers + ',').find(",cpu,") == std::string::npos) continue;
    const std::string root = unified ? mount : mount + "/cpu";
    // Up to the root itself, which is where a container sees its own group.
    tightest = std::min(tightest, quota_of_group(root));
    for (; group.starts_with('/'); group.resize(group.rfind('/'))) {
      tightest = std::min(tightest, quota_of_group(root + group));
    }
  }
  return tightest == unlimited ? std::nullopt : std::optional(tightest);
}

}  // namespace opkiln::cpu

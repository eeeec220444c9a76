#include <map>
#include <utility>

#include "core/fork.hpp"
#include "harness/probes.hpp"
#include "opkiln/internal/interruption.hpp"

namespace opkiln {

DeviceLimits device_limits(Device device) {
  // Held while measuring: probes that ran at once would slow each other.
  static Mutex mutex;
  const Interruption::Scope unstoppable(nullptr);
  auto& measured = made_once([] { return std::map<std::pair<Backend, int>, DeviceLimits>(); });
  const std::scoped_lock lock(mutex);
  const std::pair key(device.backend, device.index);
  if (const auto known = measured.find(key); known != measured.end()) return known->second;
  const DeviceLimits limits =
      device.backend == Backend::cpu ? harness::probe_cpu() : harness::probe_gpu(device);
  measured.emplace(key, limits);
  return limits;
}

}  // namespace opkiln

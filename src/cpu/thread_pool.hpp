#pragma once

#include <cstdint>
#include <string>

namespace opkiln::cpu {

/// OPKILN_NUM_THREADS, or the processors that this process may use. Fixed after the first call.
int thread_count();

using RangeFunction = void (*)(const void* context, std::int64_t begin, std::int64_t end,
                               int worker);
void parallel_ranges(std::int64_t count, std::int64_t grain, RangeFunction function,
                     const void* context);

/// Calls `body(begin, end, worker)` over disjoint ranges that cover [0, count), each at least
/// `grain` long but for the last. `worker` is below thread_count() and unique among this call's
/// concurrent bodies. Allocates nothing once the pool has started. When the pool is busy, the
/// caller does the work itself. An exception from `body` reaches the caller, as does an
/// Interruption, which a `body` that takes long polls itself.
template <class Body>
void parallel_for(std::int64_t count, std::int64_t grain, const Body& body) {
  const RangeFunction function = [](const void* context, std::int64_t begin, std::int64_t end,
                                    int worker) {
    (*static_cast<const Body*>(context))(begin, end, worker);
  };
  parallel_ranges(count, grain, function, &body);
}

}  // namespace opkiln::cpu

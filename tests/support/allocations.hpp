#pragma once

#include <cstdint>
#include <functional>

namespace opkiln::test {

/// How often this thread calls operator new during `action`.
std::int64_t allocations_in(const std::function<void()>& action);

}  // namespace opkiln::test

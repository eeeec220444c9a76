#pragma once

#include <cstdint>

namespace opkiln {

constexpr std::int64_t ceil_div(std::int64_t value, std::int64_t divisor) noexcept {
  return (value + divisor - 1) / divisor;
}

constexpr std::int64_t round_up(std::int64_t value, std::int64_t multiple) noexcept {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace opkiln

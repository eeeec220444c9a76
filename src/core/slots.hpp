// Finding a parameter that an op may lack.
#pragma once

#include <algorithm>
#include <string_view>

#include "opkiln/op.hpp"

namespace opkiln {

/// The slot of an argument that an op does not have. No call fills it.
inline constexpr Slot no_slot = first_result_slot - 1;

inline Slot slot_named(const Op& op, std::string_view name, Slot otherwise = no_slot) {
  const auto found = std::ranges::find(op.parameters, name, &Parameter::name);
  return found != op.parameters.end() ? static_cast<Slot>(found - op.parameters.begin())
                                      : otherwise;
}

}  // namespace opkiln

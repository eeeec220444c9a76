// The struct `Arguments` that a formula takes, as source.
#pragma once

#include <functional>
#include <span>
#include <string>

#include "core/members.hpp"

namespace opkiln::formula {

/// Whether a formula sees the member.
bool has_field(const Member& member);
/// A scalar is seen as having one element.
inline std::size_t rank_of(const Member& member) { return std::max<std::size_t>(member.rank, 1); }

/// `elements_of` names the type that reads a tensor's elements. By default, the host's.
std::string arguments_struct(std::span<const Member> members,
                             const std::function<std::string(const Member&)>& elements_of = {});

}  // namespace opkiln::formula

#pragma once

#include <fmt/core.h>

#include <utility>

#include "opkiln/error.hpp"

namespace opkiln {

template <class... Arguments>
[[noreturn]] void fail(ErrorCode code, fmt::format_string<Arguments...> format,
                       Arguments&&... arguments) {
  throw Error(code, fmt::format(format, std::forward<Arguments>(arguments)...));
}

template <class... Arguments>
Status decline(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  return Status::refused(fmt::format(format, std::forward<Arguments>(arguments)...));
}

}  // namespace opkiln

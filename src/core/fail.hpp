#pragma once

#include <fmt/core.h>

#include <utility>

#include "opkiln/error.hpp"

namespace opkiln {

// Out of line, so that the many places that refuse something cost little code and build time.
[[noreturn, gnu::cold]] void vfail(ErrorCode code, fmt::string_view format,
                                   fmt::format_args values);
[[gnu::cold]] Status vdecline(fmt::string_view format, fmt::format_args values);

template <class... Arguments>
[[noreturn]] void fail(ErrorCode code, fmt::format_string<Arguments...> format,
                       Arguments&&... arguments) {
  vfail(code, format, fmt::make_format_args(arguments...));
}

template <class... Arguments>
Status decline(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  return vdecline(format, fmt::make_format_args(arguments...));
}

}  // namespace opkiln

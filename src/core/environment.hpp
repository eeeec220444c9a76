#pragma once

#include <fmt/core.h>

#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <utility>

namespace opkiln {

/// Empty if the variable is not set.
inline std::string_view environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): we never set any
  return value != nullptr ? value : "";
}

/// One line on standard error, if OPKILN_LOG asks for it.
template <class... Arguments>
void log_line(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  static const bool wanted = !environment("OPKILN_LOG").empty() && environment("OPKILN_LOG") != "0";
  if (!wanted) return;
  const std::string line = fmt::format(format, std::forward<Arguments>(arguments)...);
  static_cast<void>(std::fprintf(stderr, "opkiln: %s\n", line.c_str()));
}

}  // namespace opkiln

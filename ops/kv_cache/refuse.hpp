// The errors of rope_table and of the readers of its configs.
#pragma once

#include <utility>

#include "core/fail.hpp"

namespace opkiln::kv_cache {

template <ErrorCode code = ErrorCode::invalid_argument, class... Arguments>
[[noreturn]] void refuse(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  fail(code, "[rope_table] {}", fmt::format(format, std::forward<Arguments>(arguments)...));
}

}  // namespace opkiln::kv_cache

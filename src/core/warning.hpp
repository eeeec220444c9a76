// Warnings go to the handler of set_warning_handler(). It may throw, and may take Python's lock, so
// never warn under a lock of the library.
#pragma once

#include <string>

namespace opkiln {

/// Without a handler, to standard error.
void warn(const std::string& message);

/// Of a call that is right but slow; without a handler, to the log. Only the first message about
/// each `subject` is given.
void warn_of_speed(const std::string& subject, const std::string& message);

}  // namespace opkiln

// What the reader and the writer of files of calls know about one line.
#pragma once

#include <string>
#include <string_view>

namespace opkiln {

/// Whether the text starts as `to_line` does, and ends before its JSON is complete.
bool is_unfinished_line(std::string_view text);
/// Whether it is a JSON object that names an op, which this process need not have.
bool looks_like_call(std::string_view line);

/// Text that is equal for lines that differ only in run-time numbers. Unlike `parse_call`, it
/// defines no op and no kernel.
std::string identity_of_line(std::string_view line);

}  // namespace opkiln

// The envelope of every stored binary format: one line, "opkiln KIND VERSION SIZE DIGEST", and then
// SIZE bytes with that digest.
#pragma once

#include <string>
#include <string_view>

namespace opkiln {

struct FileFormat {
  std::string_view kind;
  int version;  ///< The one written, and the newest one read.
};

/// Readers see the old file or the new one, never a part.
void write_sealed(const std::string& path, FileFormat format, std::string_view payload);
/// Throws Error(io) with the path and what is wrong with the file.
std::string read_sealed(const std::string& path, FileFormat format);

}  // namespace opkiln

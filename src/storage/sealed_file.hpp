// The envelope of every stored binary format: one line, "opkiln KIND VERSION SIZE DIGEST", and then
// SIZE bytes with that digest.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "storage/stdio_file.hpp"

namespace opkiln {

struct FileFormat {
  std::string_view kind;
  int version;  ///< The one written, and the newest one read.
};

/// Takes bytes a piece at a time.
using ByteSink = std::function<void(std::string_view)>;

/// As a Replacement. `produce` gives the payload twice: to be measured, and to be written.
void write_sealed(const std::string& path, FileFormat format,
                  const std::function<void(const ByteSink&)>& produce);
void write_sealed(const std::string& path, FileFormat format, std::string_view payload);

/// An open file that has passed its checks. Every failure is an Error(io) with the path and what is
/// wrong with the file.
class SealedFile {
 public:
  SealedFile(const std::string& path, FileFormat format);

  [[nodiscard]] std::uint64_t size() const { return size_; }
  /// Bytes of the payload.
  void read(std::uint64_t offset, void* to, std::size_t count);

 private:
  std::string path_;
  File file_;
  std::uint64_t start_ = 0;
  std::uint64_t size_ = 0;
  std::uint64_t position_ = 0;
};

/// The whole payload.
std::string read_sealed(const std::string& path, FileFormat format);

}  // namespace opkiln

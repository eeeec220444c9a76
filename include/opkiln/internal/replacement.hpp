// Not installed, and no part of the API.
#pragma once

#include <sys/types.h>

#include <cstdio>
#include <string>
#include <string_view>

#include "opkiln/export.h"

namespace opkiln::inline internal {

/// Writes a draft beside a file and renames it, so that readers get the old file or the new one.
/// A link is followed, and a file that was there passes on its mode. Every failure is an Error(io)
/// that leaves the old file as it was.
class OPKILN_API Replacement {
 public:
  /// For a file that holds code: whatever the umask, no other user may write a new one.
  static constexpr mode_t code_mode = 0644;

  /// `mode` is for a new file, less the umask.
  explicit Replacement(std::string path, mode_t mode = 0666);
  Replacement(const Replacement&) = delete;
  Replacement& operator=(const Replacement&) = delete;
  ~Replacement();

  void write(std::string_view bytes);
  /// Ends the draft. This is the last step that a full disk can fail.
  void close();
  void commit();

  /// The file that a draft of this name was to become; empty if it is no draft's name.
  static std::string_view destination_of(std::string_view name);

 private:
  [[noreturn]] void refuse(const std::string& cause) const;

  std::string path_;
  std::string destination_;
  std::string draft_;
  std::FILE* file_ = nullptr;
};

/// Stops one byte past `most`, so that the caller can tell a file that is too long. Throws
/// Error(io).
OPKILN_API std::string read_file(const std::string& path, std::size_t most);

/// Whether the paths lead to one file, or would once it is made.
OPKILN_API bool is_same_file(const std::string& a, const std::string& b);

}  // namespace opkiln::inline internal

#pragma once

#include <string>
#include <string_view>

#include "commands.hpp"
#include "opkiln/error.hpp"

namespace opkiln::cli {

/// For each file that a command reads: refuses a request that would also write it.
void require_not_written(const Request& request, const std::string& input);

/// A file that a command writes once its work is done. Readers see the old text or the new one.
class OutputFile {
 public:
  /// Refuses a path that cannot be written or that holds something else, so that no work is done in
  /// vain and nothing is lost. `noun` is what errors call the file, as in "page".
  OutputFile(std::string noun, std::string path, const std::string& other_output = {});

  /// Throws Error(io), and then the old file is as it was.
  void write(std::string_view text) const;

 private:
  [[noreturn]] void refuse(ErrorCode code, std::string_view cause) const;
  /// Of an error of the library's, which names the path too.
  [[noreturn]] void refuse(ErrorCode code, const Error& error) const;

  std::string noun_;
  std::string path_;
};

}  // namespace opkiln::cli

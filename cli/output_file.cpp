#include "output_file.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iomanip>

#include "opkiln/internal/replacement.hpp"

namespace opkiln::cli {
namespace {

namespace fs = std::filesystem;

constexpr ErrorCode bad_input = ErrorCode::invalid_argument;

/// A pipe or a device, which must be written to and not replaced.
bool is_stream(const std::string& path) {
  std::error_code error;
  return fs::is_other(path, error);
}

/// Such as "bundle"; empty unless it is one of opkiln's binary files.
std::string stored_kind(const std::string& path) {
  std::string start;
  std::string kind;
  int version = 0;
  std::ifstream(path) >> std::setw(8) >> start >> std::setw(16) >> kind >> version;
  return start == "opkiln" && version > 0 ? kind : "";
}

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

void require_not_written(const Request& request, const std::string& input) {
  for (const auto& [flag, path] :
       {std::pair("--trace", request.trace), std::pair("--html", request.html),
        std::pair("-o", request.output)}) {
    if (!is_same_file(path, input) || is_stream(path)) continue;
    refuse("{} would replace {}, and the command uses that file as an input", flag, input);
  }
}

OutputFile::OutputFile(std::string noun, std::string path, const std::string& other_output)
    : noun_(std::move(noun)), path_(std::move(path)) {
  std::error_code ignored;
  if (path_.ends_with('/') || fs::is_directory(path_, ignored))
    refuse(bad_input, "it names a folder");
  if (access(path_.c_str(), W_OK) != 0 && errno != ENOENT) refuse(bad_input, last_error());
  if (is_stream(path_)) return;
  if (is_same_file(path_, other_output)) {
    refuse(bad_input, "the command uses that file for something else");
  }
  const char* recording =
      std::getenv("OPKILN_RECORD");  // NOLINT(concurrency-mt-unsafe): none is set
  if (recording != nullptr && is_same_file(path_, recording)) {
    refuse(bad_input, "OPKILN_RECORD names that file");
  }
  try {
    const Replacement trial(path_);
  } catch (const Error& error) {
    refuse(bad_input, error);
  }
  if (const std::string kind = stored_kind(path_); !kind.empty() && kind != noun_) {
    refuse(bad_input, fmt::format("it holds an opkiln {}. Remove it, or name another file", kind));
  }
}

void OutputFile::write(std::string_view text) const {
  if (is_stream(path_)) {
    if (!(std::ofstream(path_, std::ios::binary) << text << std::flush))
      refuse(ErrorCode::io, last_error());
    return;
  }
  try {
    Replacement file(path_);
    file.write(text);
    file.commit();
  } catch (const Error& error) {
    refuse(ErrorCode::io, error);
  }
}

void OutputFile::refuse(ErrorCode code, std::string_view cause) const {
  throw Error(code, fmt::format("cannot write the {} {}: {}", noun_, path_, cause));
}

void OutputFile::refuse(ErrorCode code, const Error& error) const {
  const std::string_view message = error.what();
  refuse(code, message.substr(message.rfind(": ") + 2));
}

}  // namespace opkiln::cli

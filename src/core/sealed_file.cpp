#include "core/sealed_file.hpp"

#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <random>
#include <sstream>

#include "core/digest.hpp"
#include "core/fail.hpp"

namespace opkiln {
namespace {

struct CloseFile {
  void operator()(std::FILE* file) const { static_cast<void>(std::fclose(file)); }
};
using File = std::unique_ptr<std::FILE, CloseFile>;

std::string last_error() { return std::generic_category().message(errno); }

std::string first_line(std::string_view kind, int version, std::size_t size, std::string_view sum) {
  return fmt::format("opkiln {} {} {} {}\n", kind, version, size, sum);
}

}  // namespace

void write_sealed(const std::string& path, FileFormat format, std::string_view payload) {
  const std::string line = first_line(format.kind, format.version, payload.size(), digest(payload));
  // Random as well as by process, since hosts may share the folder.
  const std::string draft = fmt::format("{}.{}.{:08x}.tmp", path, getpid(), std::random_device()());
  File file(std::fopen(draft.c_str(), "wbxe"));
  if (!file) fail(ErrorCode::io, "cannot write {}: {}", path, last_error());
  const auto put = [&](std::string_view bytes) {
    return std::fwrite(bytes.data(), 1, bytes.size(), file.get()) == bytes.size();
  };
  if (!put(line) || !put(payload) || std::fclose(file.release()) != 0 ||
      std::rename(draft.c_str(), path.c_str()) != 0) {
    const std::string cause = last_error();
    static_cast<void>(std::remove(draft.c_str()));
    fail(ErrorCode::io, "cannot write {}: {}", path, cause);
  }
}

std::string read_sealed(const std::string& path, FileFormat format) {
  std::error_code error;
  const std::uintmax_t file_size = std::filesystem::file_size(path, error);
  if (error) fail(ErrorCode::io, "cannot read {}: {}", path, error.message());
  const File file(std::fopen(path.c_str(), "rbe"));
  if (!file) fail(ErrorCode::io, "cannot read {}: {}", path, last_error());

  std::array<char, 128> buffer{};
  const char* got = std::fgets(buffer.data(), buffer.size(), file.get());
  const std::string line = got != nullptr ? got : "";
  if (!line.starts_with(fmt::format("opkiln {} ", format.kind))) {
    fail(ErrorCode::io, "{} is not an opkiln {}", path, format.kind);
  }
  std::string word;
  std::string sum;
  int version = 0;
  std::size_t size = 0;
  std::istringstream(line) >> word >> word >> version >> size >> sum;
  if (version > format.version) {
    fail(ErrorCode::io, "{} has {} format {}, from a newer opkiln; this one reads up to {}", path,
         format.kind, version, format.version);
  }
  if (version < 1 || line != first_line(format.kind, version, size, sum)) {
    fail(ErrorCode::io, "{} is damaged: its first line is malformed", path);
  }
  if (file_size - line.size() != size) {
    fail(ErrorCode::io, "{} is {}: it holds {} bytes, expected {}", path,
         file_size - line.size() < size ? "truncated" : "damaged", file_size - line.size(), size);
  }
  std::string payload(size, '\0');
  if (std::fread(payload.data(), 1, size, file.get()) != size || digest(payload) != sum) {
    fail(ErrorCode::io, "{} is damaged: its checksum does not match", path);
  }
  return payload;
}

}  // namespace opkiln

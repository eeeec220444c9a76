#include "storage/sealed_file.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <filesystem>
#include <sstream>

#include "core/digest.hpp"
#include "core/fail.hpp"
#include "opkiln/internal/replacement.hpp"

namespace opkiln {
namespace {

constexpr std::uint64_t piece_bytes = 1 << 20;

std::string first_line(std::string_view kind, int version, std::uint64_t size,
                       std::string_view sum) {
  return fmt::format("opkiln {} {} {} {}\n", kind, version, size, sum);
}

}  // namespace

void write_sealed(const std::string& path, FileFormat format,
                  const std::function<void(const ByteSink&)>& produce) {
  Replacement file(path, Replacement::code_mode);
  // Seeking back to the first line would spare a pass, but mounts of object stores cannot seek.
  Digester measured;
  produce([&](std::string_view piece) { measured.add(piece); });
  file.write(first_line(format.kind, format.version, measured.size(), measured.digest()));
  Digester written;
  produce([&](std::string_view piece) {
    written.add(piece);
    file.write(piece);
  });
  if (written.digest() != measured.digest()) {
    fail(ErrorCode::io, "cannot write {}: its values changed while they were being saved", path);
  }
  file.commit();
}

void write_sealed(const std::string& path, FileFormat format, std::string_view payload) {
  write_sealed(path, format, [&](const ByteSink& sink) { sink(payload); });
}

SealedFile::SealedFile(const std::string& path, FileFormat format) : path_(path) {
  // Also refuses a pipe, which opening would wait for.
  std::error_code error;
  static_cast<void>(std::filesystem::file_size(path, error));
  if (error) fail(ErrorCode::io, "cannot read {}: {}", path, error.message());
  file_.reset(std::fopen(path.c_str(), "rbe"));
  struct stat facts{};
  if (!file_ || fstat(fileno(file_.get()), &facts) != 0) {
    fail(ErrorCode::io, "cannot read {}: {}", path, last_error());
  }

  std::array<char, 128> buffer{};
  const char* got = std::fgets(buffer.data(), buffer.size(), file_.get());
  const std::string line = got != nullptr ? got : "";
  if (!line.starts_with(fmt::format("opkiln {} ", format.kind))) {
    fail(ErrorCode::io, "{} is not an opkiln {}", path, format.kind);
  }
  std::string word;
  std::string sum;
  int version = 0;
  std::istringstream(line) >> word >> word >> version >> size_ >> sum;
  if (version > format.version) {
    fail(ErrorCode::io, "{} has {} format {}, from a newer opkiln; this one reads up to {}", path,
         format.kind, version, format.version);
  }
  if (version < 1 || line != first_line(format.kind, version, size_, sum)) {
    fail(ErrorCode::io, "{} is damaged: its first line is malformed", path);
  }
  start_ = line.size();
  if (const std::uint64_t held = static_cast<std::uint64_t>(facts.st_size) - start_;
      held != size_) {
    fail(ErrorCode::io, "{} is {}: it holds {} bytes, expected {}", path,
         held < size_ ? "truncated" : "damaged", held, size_);
  }

  Digester digester;
  for (std::string piece; position_ < size_; digester.add(piece)) {
    piece.resize(std::min(piece_bytes, size_ - position_));
    read(position_, piece.data(), piece.size());
  }
  if (digester.digest() != sum) {
    fail(ErrorCode::io, "{} is damaged: its checksum does not match", path);
  }
}

void SealedFile::read(std::uint64_t offset, void* to, std::size_t count) {
  if (count == 0) return;
  const bool is_there = offset == position_ ||
                        fseeko(file_.get(), static_cast<off_t>(start_ + offset), SEEK_SET) == 0;
  if (!is_there || std::fread(to, 1, count, file_.get()) != count) {
    fail(ErrorCode::io, "cannot read {}: {}", path_,
         std::feof(file_.get()) != 0 ? "it ends too soon" : last_error());
  }
  position_ = offset + count;
}

std::string read_sealed(const std::string& path, FileFormat format) {
  SealedFile file(path, format);
  std::string payload(file.size(), '\0');
  file.read(0, payload.data(), payload.size());
  return payload;
}

}  // namespace opkiln

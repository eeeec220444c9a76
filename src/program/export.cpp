// Writes a program's C into a folder.
#include <deque>
#include <filesystem>

#include "core/fail.hpp"
#include "opkiln/internal/replacement.hpp"
#include "program/c_source.hpp"

namespace opkiln {
namespace {

namespace fs = std::filesystem;

struct SourceFile {
  fs::path path;
  std::string text;
};

void require_replaceable(const fs::path& path) {
  std::error_code error;
  if (!fs::exists(path, error)) return;
  const std::uintmax_t size = fs::file_size(path, error);  // Fails unless it is a regular file.
  if (!error && program::is_generated(read_file(path, size))) return;
  fail(ErrorCode::io,
       "{} exists, and is not an unedited file of an earlier export. Remove it, or choose another "
       "name or folder",
       path.string());
}

/// No file is replaced until all are written.
void write_all(std::span<const SourceFile> sources) {
  std::deque<Replacement> files;
  for (const SourceFile& source : sources) {
    files.emplace_back(source.path).write(source.text);
    files.back().close();
  }
  for (Replacement& file : files) file.commit();
}

}  // namespace

std::string Program::host_source(std::string_view name) const {
  program::check_export_name(name);
  return target().backend == Backend::cpu ? "" : program::c_launcher(contents(), name);
}

void Program::export_to(const std::string& folder, std::string_view name,
                        WithConstants constants) const {
  program::check_export_name(name);
  if (target().backend == Backend::cpu) {
    fail(ErrorCode::unsupported,
         "a program for the CPU has no launches to export. Record it for a target such as sm_90");
  }
  const auto path = [&](std::string_view ending) {
    return fs::path(folder) / fmt::format("{}{}", name, ending);
  };
  std::array sources{SourceFile{path(".h"), program::c_header(contents(), name)},
                     SourceFile{path(".c"), host_source(name)},
                     SourceFile{path("_data.c"), program::c_data(contents(), name, constants)}};
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) fail(ErrorCode::io, "cannot make the folder {}: {}", folder, error.message());
  for (const SourceFile& source : sources) require_replaceable(source.path);
  write_all(sources);
}

}  // namespace opkiln

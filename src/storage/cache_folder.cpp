#include "storage/cache_folder.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>

#include "core/environment.hpp"
#include "core/fail.hpp"

namespace opkiln {

namespace fs = std::filesystem;

std::string cache_folder() {
  if (const auto own = environment("OPKILN_CACHE_DIR"); !own.empty()) return std::string(own);
  if (const auto xdg = environment("XDG_CACHE_HOME"); !xdg.empty()) return fs::path(xdg) / "opkiln";
  if (const auto home = environment("HOME"); !home.empty()) return fs::path(home) / ".cache/opkiln";
  return {};
}

std::string tuning_folder() {
  const fs::path folder = cache_folder();
  return folder.empty() ? folder : folder / "tuning";
}

Status check_private(const std::string& path) {
  struct stat facts{};
  if (stat(path.c_str(), &facts) != 0) return {};
  if (facts.st_uid != geteuid() && facts.st_uid != 0) {
    return decline("{} belongs to another user (uid {})", path, facts.st_uid);
  }
  if ((facts.st_mode & (S_IWGRP | S_IWOTH)) != 0) {
    return decline("other users can write to {} (mode {:o})", path, facts.st_mode & ALLPERMS);
  }
  return {};
}

bool is_trusted_folder(const std::string& folder) {
  if (folder.empty()) return false;
  const Status status = check_private(folder);
  static std::atomic_flag warned;
  if (!status && !warned.test_and_set()) {
    const std::string line =
        fmt::format("opkiln: not using the disk cache, as {}; `opkiln doctor` says what to do\n",
                    status.error());
    static_cast<void>(std::fputs(line.c_str(), stderr));
  }
  return static_cast<bool>(status);
}

void require_private_folder(const std::string& folder) {
  if (folder.empty()) fail(ErrorCode::io, "neither XDG_CACHE_HOME nor HOME is set");
  if (const Status status = check_private(folder); !status) {
    fail(ErrorCode::io, "{}", status.error());
  }
}

void make_private_folder(const std::string& folder) {
  // Each level gets its mode as it is made, so that a process beside this one never finds it open.
  fs::path level;
  for (const fs::path& part : fs::path(folder)) {
    level /= part;
    if (mkdir(level.c_str(), S_IRWXU) == 0) continue;
    const std::string cause = std::generic_category().message(errno);
    if (std::error_code error; !fs::is_directory(level, error)) {
      fail(ErrorCode::io, "cannot create {}: {}", folder, cause);
    }
  }
  require_private_folder(folder);
}

std::string cleared_of_foreign(std::string path) {
  std::error_code ignored;
  if (fs::is_symlink(path, ignored) || !check_private(path)) unlink(path.c_str());
  return path;
}

std::vector<std::string> names_in(const std::string& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace opkiln

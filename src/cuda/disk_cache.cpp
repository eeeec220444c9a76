#include "cuda/disk_cache.hpp"

#include <unistd.h>

#include <filesystem>
#include <vector>

#include "core/environment.hpp"
#include "core/fail.hpp"
#include "core/sealed_file.hpp"

namespace opkiln::cuda {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view extension = ".oka";

/// Empty if no variable says where.
fs::path cache_folder() {
  if (const auto own = environment("OPKILN_CACHE_DIR"); !own.empty()) return own;
  if (const auto xdg = environment("XDG_CACHE_HOME"); !xdg.empty()) return fs::path(xdg) / "opkiln";
  if (const auto home = environment("HOME"); !home.empty()) return fs::path(home) / ".cache/opkiln";
  return {};
}

fs::path created_cache_folder() {
  const fs::path folder = cache_folder();
  if (folder.empty()) fail(ErrorCode::io, "neither XDG_CACHE_HOME nor HOME is set");
  std::error_code error;
  // Private, because what it holds is run as code.
  if (fs::create_directories(folder, error)) fs::permissions(folder, fs::perms::owner_all, error);
  if (error) fail(ErrorCode::io, "cannot create {}: {}", folder.string(), error.message());
  return folder;
}

std::vector<fs::path> entries_starting_with(const fs::path& folder, const std::string& prefix) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename().string();
    if (name.starts_with(prefix) && name.ends_with(extension)) paths.push_back(entry->path());
  }
  return paths;
}

}  // namespace

std::optional<Artifact> read_cached(const std::string& recipe, const std::string& compiler) {
  const fs::path folder = cache_folder();
  if (folder.empty()) return std::nullopt;
  const std::string key = artifact_key(recipe, compiler);
  const std::vector<fs::path> candidates =
      compiler.empty() ? entries_starting_with(folder, key)
                       : std::vector{folder / (key + std::string(extension))};
  for (const fs::path& path : candidates) {
    if (std::error_code error; !fs::exists(path, error)) continue;
    try {
      Artifact artifact = Artifact::load(path.string());
      if (artifact.key.starts_with(key)) return artifact;
    } catch (const Error& error) {
      log_line("ignoring a cache entry: {}", error.what());
    }
  }
  return std::nullopt;
}

void write_cached(const Artifact& artifact) {
  try {
    artifact.save((created_cache_folder() / (artifact.key + std::string(extension))).string());
  } catch (const Error& error) {
    log_line("not cached: {}", error.what());
  }
}

Finding cache_finding() {
  try {
    const fs::path folder = created_cache_folder();
    // Only a real write tells: permissions say nothing of a full or read-only disk.
    const fs::path probe = folder / fmt::format("probe.{}", getpid());
    write_sealed(probe.string(), {"probe", 1}, "");
    std::error_code ignored;
    fs::remove(probe, ignored);
    return {
        "cache", true,
        fmt::format("{}, {} artifacts", folder.string(), entries_starting_with(folder, "").size())};
  } catch (const Error& error) {
    return {"cache", false, error.what(),
            "Set OPKILN_CACHE_DIR to a writable folder. Until then each process compiles its "
            "kernels again."};
  }
}

}  // namespace opkiln::cuda

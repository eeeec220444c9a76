#include "cuda/disk_cache.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cctype>
#include <charconv>
#include <chrono>
#include <set>
#include <vector>

#include "core/digest.hpp"
#include "core/environment.hpp"
#include "core/fail.hpp"
#include "core/per_thread.hpp"
#include "core/text.hpp"
#include "opkiln/cache.hpp"
#include "opkiln/internal/byte_size.hpp"
#include "opkiln/internal/replacement.hpp"
#include "opkiln/tuning_result.hpp"
#include "storage/cache_folder.hpp"
#include "storage/sealed_file.hpp"

namespace opkiln {
namespace {

constexpr std::int64_t default_size_limit = std::int64_t{1} << 30;
/// An older draft is taken for a killed writer's. A write takes milliseconds, and if its draft is
/// removed after all, the write only fails.
constexpr double abandoned_after_seconds = 60;
/// A process lists the folder again once it has added this share of the limit.
constexpr std::int64_t sweeps_per_limit = 64;

std::string artifact_path(const std::string& folder, const std::string& key) {
  return fmt::format("{}/{}{}", folder, key, artifact_extension);
}

// The folder may be any that the user names, so only names that opkiln makes count as its own.

bool starts_with_digest(std::string_view name) {
  return !name.empty() && name.find_first_not_of("0123456789abcdef") == digest_length;
}

bool is_artifact_name(std::string_view name) {
  return starts_with_digest(name) && name.substr(digest_length).starts_with("-nvrtc-") &&
         name.ends_with(artifact_extension);
}

bool is_tuning_name(std::string_view name) {
  return starts_with_digest(name) && name.substr(digest_length) == tuning_extension;
}

bool is_draft_name(std::string_view name) {
  const std::string_view destination = Replacement::destination_of(name);
  return is_artifact_name(destination) || is_tuning_name(destination);
}

/// The regular files with such names, the most recently used first.
std::vector<CachedArtifact> files_in(const std::string& folder, bool (*named)(std::string_view)) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  std::vector<CachedArtifact> files;
  for (const std::string& name : names_in(folder)) {
    const std::string path = fmt::format("{}/{}", folder, name);
    struct stat facts{};
    if (!named(name) || lstat(path.c_str(), &facts) != 0 || !S_ISREG(facts.st_mode)) continue;
    const double used = static_cast<double>(facts.st_mtim.tv_sec) +
                        (static_cast<double>(facts.st_mtim.tv_nsec) * 1e-9);
    files.push_back({name.substr(0, name.rfind('.')), path, facts.st_size, now.count() - used});
  }
  std::ranges::stable_sort(files, {}, &CachedArtifact::idle_seconds);
  return files;
}

/// Whether the file is now gone, which another process may have seen to.
bool remove_file(const CachedArtifact& file, std::int64_t& count, CacheRemoval& removal) {
  if (unlink(file.path.c_str()) == 0) {
    ++count;
    removal.bytes += file.bytes;
    return true;
  }
  if (errno == ENOENT) return true;
  const std::string cause = std::generic_category().message(errno);
  if (removal.failure.empty())
    removal.failure = fmt::format("cannot remove {}: {}", file.path, cause);
  return false;
}

void remove_leftovers(bool however_new, CacheRemoval& removal) {
  for (const std::string& folder : {cache_folder(), tuning_folder()}) {
    for (const CachedArtifact& draft : files_in(folder, is_draft_name)) {
      if (!however_new && draft.idle_seconds < abandoned_after_seconds) continue;
      remove_file(draft, removal.leftovers, removal);
    }
  }
}

/// Keeps the cache within its limit, without listing a large folder after every compile.
void sweep_after_adding(std::int64_t bytes) {
  static std::atomic<std::int64_t> allowance = 0;
  if ((allowance -= bytes) >= 0) return;
  std::int64_t limit = default_size_limit;
  try {
    limit = cache_size_limit();
  } catch (const Error& error) {
    log_line("keeping to the default size: {}", error.what());
  }
  const CacheRemoval removal = prune_cache(limit);
  if (removal.artifacts > 0) log_line("evicted {} artifacts from the cache", removal.artifacts);
  allowance = limit / sweeps_per_limit;
}

Artifact load_entry(const std::string& path) {
  if (const Status status = check_private(path); !status) fail(ErrorCode::io, "{}", status.error());
  Artifact artifact = Artifact::load(path);
  // Eviction goes by this time, since many file systems keep no time of access.
  utimensat(AT_FDCWD, path.c_str(), nullptr, 0);
  return artifact;
}

std::optional<Artifact> read_entry(const std::string& path, const std::string& key_start) {
  if (access(path.c_str(), F_OK) != 0) return std::nullopt;
  try {
    Artifact artifact = load_entry(path);
    if (artifact.key.starts_with(key_start)) return artifact;
  } catch (const Error& error) {
    log_line("ignoring a cache entry: {}", error.what());
  }
  return std::nullopt;
}

/// One compiler usually made the whole cache, so trying it first saves listing the folder.
struct LastCompiler {
  std::string name;
};

}  // namespace

std::int64_t internal::parse_size(std::string_view name, std::string_view text) {
  double number = -1;
  const char* end = std::to_address(text.end());
  std::string unit(std::from_chars(std::to_address(text.begin()), end, number).ptr, end);
  std::erase(unit, ' ');
  for (char& letter : unit) letter = static_cast<char>(std::toupper(letter & 0xff));
  double scale = 1;
  for (const std::string prefix : {"", "K", "M", "G", "T"}) {
    const bool known = unit == prefix || unit == prefix + "B" || unit == prefix + "IB";
    if (known && number >= 0 && number * scale < 0x1p62) {
      return static_cast<std::int64_t>(number * scale);
    }
    scale *= 1024;
  }
  fail(ErrorCode::invalid_argument, "{} is {}, expected a size such as 500M or 2G", name,
       quoted(text));
}

std::int64_t cache_size_limit() {
  constexpr const char* variable = "OPKILN_CACHE_MAX_SIZE";
  const std::string_view text = environment(variable);
  return text.empty() ? default_size_limit : parse_size(variable, text);
}

CacheContents cache_contents() {
  CacheContents contents{.folder = cache_folder()};
  require_private_folder(contents.folder);
  contents.artifacts = files_in(contents.folder, is_artifact_name);
  for (const CachedArtifact& artifact : contents.artifacts) contents.bytes += artifact.bytes;
  return contents;
}

CacheRemoval prune_cache(std::int64_t most_bytes) {
  auto [folder, artifacts, bytes] = cache_contents();
  CacheRemoval removal;
  remove_leftovers(false, removal);
  if (bytes <= most_bytes) return removal;
  std::set<std::string> winners;
  for (const TuningResult& result : stored_tuning_results()) winners.insert(result.artifact);
  std::ranges::stable_partition(artifacts,
                                [&](const auto& one) { return winners.contains(one.key); });
  for (; bytes > most_bytes && !artifacts.empty(); artifacts.pop_back()) {
    if (remove_file(artifacts.back(), removal.artifacts, removal)) bytes -= artifacts.back().bytes;
  }
  return removal;
}

CacheRemoval clear_cache() {
  CacheRemoval removal;
  for (const auto& file : cache_contents().artifacts) remove_file(file, removal.artifacts, removal);
  for (const auto& file : files_in(tuning_folder(), is_tuning_name)) {
    remove_file(file, removal.tuning_results, removal);
  }
  remove_leftovers(true, removal);
  rmdir(tuning_folder().c_str());  // Only if it is empty.
  return removal;
}

namespace cuda {

std::optional<Artifact> read_cached(const std::string& recipe, const std::string& compiler) {
  const std::string folder = cache_folder();
  if (!is_trusted_folder(folder)) return std::nullopt;
  const std::string key = artifact_key(recipe, compiler);
  if (!compiler.empty()) return read_entry(artifact_path(folder, key), key);
  std::string& likely = per_thread<LastCompiler>().name;
  if (auto artifact = read_entry(artifact_path(folder, key + likely), key)) return artifact;
  for (const std::string& name : names_in(folder)) {
    if (!name.starts_with(key) || !name.ends_with(artifact_extension)) continue;
    if (auto artifact = read_entry(fmt::format("{}/{}", folder, name), key)) {
      likely = name.substr(key.size(), name.size() - key.size() - artifact_extension.size());
      return artifact;
    }
  }
  return std::nullopt;
}

void write_cached(const Artifact& artifact) {
  try {
    const std::string folder = cache_folder();
    make_private_folder(folder);
    artifact.save(cleared_of_foreign(artifact_path(folder, artifact.key)));
    sweep_after_adding(std::ssize(artifact.cubin) + std::ssize(artifact.device_source));
  } catch (const Error& error) {
    log_line("not cached: {}", error.what());
  }
}

Finding cache_finding() {
  const std::string folder = cache_folder();
  for (const std::string& path : {folder, tuning_folder()}) {
    if (const Status status = check_private(path); !status) {
      return {"cache", false, fmt::format("{}, so nothing is loaded from it", status.error()),
              "Set OPKILN_CACHE_DIR to a folder that only you can write, such as a new one inside "
              "this one. If this one is yours and you trust its files, `chmod go-w` will do."};
    }
  }
  try {
    const std::int64_t limit = cache_size_limit();
    make_private_folder(folder);
    // Only a real write tells: permissions say nothing of a full or read-only disk.
    const std::string probe = artifact_path(folder, artifact_key(digest("probe"), "nvrtc-none"));
    write_sealed(cleared_of_foreign(probe), {"probe", 1}, "");
    unlink(probe.c_str());
    const CacheContents contents = cache_contents();
    const auto open = std::ranges::count_if(
        contents.artifacts, [](const auto& artifact) { return !check_private(artifact.path); });
    return {"cache", true,
            fmt::format("{}, {} artifacts, {} of {} MiB, {} tuning results{}", folder,
                        contents.artifacts.size(), contents.bytes >> 20, limit >> 20,
                        stored_tuning_results().size(),
                        open == 0 ? ""
                                  : fmt::format("; other users own or can write {} of the "
                                                "artifacts, which will be compiled again",
                                                open))};
  } catch (const Error& error) {
    return {"cache", false, error.what(),
            error.code() == ErrorCode::invalid_argument
                ? "Mend or unset the variable. Until then the limit is the default."
                : "Set OPKILN_CACHE_DIR to a writable folder. Until then each process compiles "
                  "the kernels that are not there already."};
  }
}

}  // namespace cuda
}  // namespace opkiln

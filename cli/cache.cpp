#include "opkiln/cache.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "commands.hpp"
#include "opkiln/artifact.hpp"
#include "opkiln/internal/byte_size.hpp"
#include "opkiln/tuning.hpp"

namespace opkiln::cli {
namespace {

Table artifact_table(const CacheContents& contents) {
  Table table{.key = "artifacts",
              .columns = {{"key"},
                          {"target"},
                          {"entry"},
                          {"bytes"},
                          {"idle_hours", "idle (h)", 1},
                          {"damage"},
                          {.key = "path", .json_only = true}}};
  for (const CachedArtifact& file : contents.artifacts) {
    Artifact artifact;
    std::string damage;
    try {
      artifact = Artifact::load(file.path);
    } catch (const Error& error) {
      damage = error.what();
    }
    table.rows.push_back({file.key, artifact.target,
                          artifact.entries.empty() ? std::string() : artifact.entries.front(),
                          file.bytes, std::max(file.idle_seconds, 0.0) / 3600, damage, file.path});
  }
  return table;
}

Table tuning_table(const CacheContents& contents) {
  Table table{.key = "tuning",
              .columns = {{"device"},
                          {.key = "target", .json_only = true},
                          {"sm_count", "SMs"},
                          {"op"},
                          {"problem_class", "class"},
                          {"kernel"},
                          {"microseconds", "us"},
                          {.key = "default_kernel", .json_only = true},
                          {.key = "default_microseconds", .json_only = true},
                          {.key = "artifact", .json_only = true},
                          {"artifact_path", "artifact"},
                          {.key = "call", .json_only = true}}};
  for (const TuningResult& result : stored_tuning_results()) {
    const auto file = std::ranges::find(contents.artifacts, result.artifact, &CachedArtifact::key);
    table.rows.push_back({result.device, result.target,
                          result.sm_count > 0 ? Value(std::int64_t{result.sm_count}) : Value(),
                          result.op, result.problem_class, result.kernel, result.microseconds,
                          result.default_kernel, result.default_microseconds, result.artifact,
                          file != contents.artifacts.end() ? Value(file->path) : Value(),
                          result.call});
  }
  return table;
}

Report listing() {
  const CacheContents contents = cache_contents();
  Report report{.facts = {{{"folder"}, contents.folder},
                          {{"bytes"}, contents.bytes},
                          {{"max_bytes", "limit"}, cache_size_limit()}},
                .tables = {artifact_table(contents), tuning_table(contents)}};
  report.notes = {fmt::format("{} artifact(s) and {} tuning result(s).", contents.artifacts.size(),
                              report.tables.back().rows.size())};
  return report;
}

Report removal_report(const CacheRemoval& removal) {
  const CacheContents contents = cache_contents();
  Report report{
      .ok = removal.failure.empty(),
      .facts = {{{"folder"}, contents.folder},
                {{"artifacts_removed", "artifacts removed"}, removal.artifacts},
                {{"tuning_results_removed", "tuning results removed"}, removal.tuning_results},
                {{"leftovers_removed", "unfinished files removed"}, removal.leftovers},
                {{"bytes_removed", "bytes removed"}, removal.bytes},
                {{"bytes", "bytes left"}, contents.bytes}}};
  if (!report.ok) report.notes = {removal.failure};
  return report;
}

}  // namespace

Report cache_command(const Request& request) {
  const std::string& action = request.words.front();
  if (action == "prune") {
    const std::string& size = request.max_size;
    return removal_report(
        prune_cache(size.empty() ? cache_size_limit() : parse_size("--max-size", size)));
  }
  if (action != "list" && action != "clear") {
    refuse("the action is \"{}\", expected list, prune or clear", action);
  }
  if (!request.max_size.empty()) {
    refuse("--max-size is only for `opkiln cache prune`");
  }
  return action == "list" ? listing() : removal_report(clear_cache());
}

}  // namespace opkiln::cli

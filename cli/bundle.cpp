#include "opkiln/bundle.hpp"

#include <fmt/core.h>
#include <fmt/ranges.h>

#include <charconv>
#include <filesystem>
#include <optional>

#include "call_files.hpp"
#include "commands.hpp"
#include "opkiln/device.hpp"
#include "opkiln/error.hpp"
#include "opkiln/internal/replacement.hpp"
#include "opkiln/registry.hpp"
#include "output_file.hpp"
#include "progress.hpp"

namespace opkiln::cli {
namespace {

TokenRange parse_tokens(std::string_view text) {
  const auto number = [&](std::string_view digits) {
    std::int64_t value = 0;
    const auto [stop, error] = std::from_chars(digits.begin(), digits.end(), value);
    if (stop != digits.end() || error != std::errc()) {
      refuse("--tokens is \"{}\", expected LEAST:MOST or MOST, such as 1:16384", text);
    }
    return value;
  };
  const std::size_t colon = text.find(':');
  if (colon == std::string_view::npos) return {.most = number(text)};
  return {number(text.substr(0, colon)), number(text.substr(colon + 1))};
}

Report summarize(const Bundle& bundle, const std::string& path) {
  const auto count = [](const auto& items) { return static_cast<std::int64_t>(items.size()); };
  return {.facts = {{{"bundle"}, path},
                    {{"bytes"}, static_cast<std::int64_t>(std::filesystem::file_size(path))},
                    {{"release"}, bundle.release},
                    {{"targets"}, fmt::format("{}", fmt::join(bundle.targets, ", "))},
                    {{"tokens"}, fmt::format("{}:{}", bundle.tokens.least, bundle.tokens.most)},
                    {{"call_count", "calls"}, count(bundle.calls)},
                    {{"kernel_count", "kernels"}, count(bundle.kernels)},
                    {{"tuning_count", "tuning results"}, count(bundle.tuning)}}};
}

Report list(const std::string& path) {
  const Bundle bundle = Bundle::load(path);
  Table kernels{.key = "kernels",
                .columns = {{"target"},
                            {"op"},
                            {"kernel"},
                            {"bytes"},
                            {"registers"},
                            {"key"},
                            {.key = "module_source", .json_only = true}}};
  for (const auto& [op, kernel, artifact] : bundle.kernels) {
    kernels.rows.push_back({artifact.target, op, kernel,
                            static_cast<std::int64_t>(artifact.cubin.size()), artifact.registers,
                            artifact.key, artifact.module_source});
  }
  Table tuning{
      .key = "tuning",
      .columns = {{"device"}, {"op"}, {"problem_class", "class"}, {"kernel"}, {"artifact"}},
      .json_only = bundle.tuning.empty()};
  for (const TuningResult& result : bundle.tuning) {
    tuning.rows.push_back(
        {result.device, result.op, result.problem_class, result.kernel, result.artifact});
  }
  Table calls{.key = "calls", .columns = {{"call"}}};
  for (const std::string& line : bundle.calls) calls.rows.push_back({line});
  Report report = summarize(bundle, path);
  report.tables = {kernels, tuning, calls};
  return report;
}

Report build(const std::vector<RecordedCall>& calls, BundleOptions options, const Request& request,
             const std::string& path) {
  const OutputFile can_be_written("bundle", path);
  static_cast<void>(Replacement(path));  // Unlike text, a bundle cannot go to a pipe or a device.
  if (!request.targets.empty()) options.targets.clear();
  for (const std::string& target : request.targets) options.targets.push_back(parse_target(target));
  if (!request.tokens.empty()) options.tokens = parse_tokens(request.tokens);
  std::optional<Progress> progress;
  options.progress = [&](std::size_t total, const std::string& label) {
    (progress ? *progress : progress.emplace(total)).begin_step(label);
  };
  const Bundle bundle = Bundle::build(calls, options);
  bundle.save(path);
  return summarize(bundle, path);
}

/// A plan's kernel is recorded by name, and a later release may have none of that name.
RecordedCall without_retired_kernels(RecordedCall call) {
  std::erase_if(call.options.kernels, [](const auto& chosen) {
    const Op& op = registry().op(chosen.first);
    return registry().kernel(op, Target::cpu(), chosen.second) == nullptr &&
           registry().kernel(op, Target::cuda(90), chosen.second) == nullptr;
  });
  return call;
}

Report upgrade(const Request& request) {
  const std::string& path = request.words.front();
  const Bundle old = Bundle::load(path);
  std::vector<RecordedCall> calls;
  calls.reserve(old.calls.size());
  for (const std::string& line : old.calls)
    calls.push_back(without_retired_kernels(parse_call(line)));
  BundleOptions options{.tokens = old.tokens, .tuning = old.tuning};
  for (const std::string& target : old.targets) options.targets.push_back(parse_target(target));
  return build(calls, options, request, request.output.empty() ? path : request.output);
}

}  // namespace

Report bundle_command(const Request& request) {
  if (request.list || request.upgrade) {
    if (request.words.size() > 1) refuse("--list and --upgrade take one bundle");
    return request.list ? list(request.words.front()) : upgrade(request);
  }
  if (request.targets.empty()) refuse("--target is missing, expected one such as sm_90");
  if (request.output.empty()) refuse("-o is missing, expected the bundle to write");
  std::vector<RecordedCall> calls;
  for (const std::string& file : request.words) {
    std::vector<RecordedCall> more = read_call_file(file, request).calls;
    // A call takes kilobytes, so the longer list stays where it is.
    if (more.size() > calls.size()) calls.swap(more);
    calls.insert(calls.end(), more.begin(), more.end());
  }
  return build(calls, {.tuning = stored_tuning_results()}, request, request.output);
}

}  // namespace opkiln::cli

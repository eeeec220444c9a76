#include "core/tuning_file.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/cache_folder.hpp"
#include "core/digest.hpp"
#include "core/environment.hpp"
#include "core/fail.hpp"
#include "core/sealed_file.hpp"
#include "core/stored_value.hpp"

namespace opkiln {
namespace {

/// The payload is a JSON object of these fields.
constexpr FileFormat tuning_format{"tuning", 1};

template <class SomeResult, class Visit>
void for_each_field(SomeResult& result, const Visit& visit) {
  visit("device", result.device);
  visit("target", result.target);
  visit("sm_count", result.sm_count);
  visit("op", result.op);
  visit("problem_class", result.problem_class);
  visit("kernel", result.kernel);
  visit("artifact", result.artifact);
  visit("call", result.call);
  visit("microseconds", result.microseconds);
  visit("default_kernel", result.default_kernel);
  visit("default_microseconds", result.default_microseconds);
}

TuningResult read_result(const std::string& path) {
  if (const Status status = check_private(path); !status) fail(ErrorCode::io, "{}", status.error());
  const std::string payload = read_sealed(path, tuning_format);
  try {
    return nlohmann::json::parse(payload).get<TuningResult>();
  } catch (const std::exception& error) {
    fail(ErrorCode::io, "{} is damaged: {:.200}", path, error.what());
  }
}

}  // namespace

void store_tuning_result(const TuningResult& result) {
  make_private_folder(cache_folder());
  make_private_folder(tuning_folder());
  // A file for each result, so that processes that tune side by side lose none of each other's.
  const std::string name = digest(fmt::format("{}\n{}\n{}\n{}\n{}", result.op, result.problem_class,
                                              result.target, result.device, result.sm_count));
  write_sealed(
      cleared_of_foreign(fmt::format("{}/{}{}", tuning_folder(), name, tuning_extension)),
      tuning_format,
      nlohmann::json(result).dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + '\n');
}

std::vector<TuningResult> stored_tuning_results() {
  const std::string folder = tuning_folder();
  const std::vector<std::string> names = names_in(folder);
  std::vector<TuningResult> results;
  if (names.empty() || !is_trusted_folder(cache_folder()) || !is_trusted_folder(folder)) return {};
  for (const std::string& name : names) {
    if (!name.ends_with(tuning_extension)) continue;
    try {
      results.push_back(read_result(fmt::format("{}/{}", folder, name)));
    } catch (const Error& error) {
      log_line("ignoring a tuning result: {}", error.what());
    }
  }
  std::ranges::stable_sort(results, {}, identity);
  return results;
}

void to_json(nlohmann::json& json, const TuningResult& result) {
  for_each_field(result, [&](const char* name, const auto& value) { json[name] = value; });
}

void from_json(const nlohmann::json& json, TuningResult& result) {
  for_each_field(result, [&](const char* name, auto& value) { read_field(json, name, value); });
  if (result.sm_count < 0) fail(ErrorCode::invalid_argument, "sm_count is negative");
}

}  // namespace opkiln

#include "storage/tuning_file.hpp"

#include <algorithm>

#include "core/digest.hpp"
#include "core/environment.hpp"
#include "core/fail.hpp"
#include "storage/cache_folder.hpp"
#include "storage/sealed_file.hpp"

namespace opkiln {
namespace {

constexpr FileFormat tuning_format{"tuning", 1};

TuningResult load_result(const std::string& path) {
  if (const Status status = check_private(path); !status) fail(ErrorCode::io, "{}", status.error());
  // The result holds a recorded call, which escaping can make twice as long.
  const Json json =
      Json::parse(read_sealed(path, tuning_format), "its payload", 3 * Json::max_bytes);
  return read_tuning_result({json, "its payload"});
}

}  // namespace

void store_tuning_result(const TuningResult& result) {
  make_private_folder(cache_folder());
  make_private_folder(tuning_folder());
  // A file for each result, so that processes that tune side by side lose none of each other's.
  const std::string name = digest(fmt::format("{}\n{}\n{}\n{}\n{}", result.op, result.problem_class,
                                              result.target, result.device, result.sm_count));
  write_sealed(cleared_of_foreign(fmt::format("{}/{}{}", tuning_folder(), name, tuning_extension)),
               tuning_format, write_tuning_result(result).dump(2) + '\n');
}

std::vector<TuningResult> stored_tuning_results() {
  const std::string folder = tuning_folder();
  const std::vector<std::string> names = names_in(folder);
  std::vector<TuningResult> results;
  if (names.empty() || !is_trusted_folder(cache_folder()) || !is_trusted_folder(folder)) return {};
  for (const std::string& name : names) {
    if (!name.ends_with(tuning_extension)) continue;
    try {
      results.push_back(load_result(fmt::format("{}/{}", folder, name)));
    } catch (const Error& error) {
      log_line("ignoring the tuning result {}: {}", name, error.what());
    }
  }
  std::ranges::stable_sort(results, {}, identity);
  return results;
}

Json write_tuning_result(const TuningResult& result) {
  return {{"device", result.device},
          {"target", result.target},
          {"sm_count", result.sm_count},
          {"op", result.op},
          {"problem_class", result.problem_class},
          {"kernel", result.kernel},
          {"artifact", result.artifact},
          {"call", result.call},
          {"microseconds", result.microseconds},
          {"default_kernel", result.default_kernel},
          {"default_microseconds", result.default_microseconds}};
}

TuningResult read_tuning_result(const JsonField& map) {
  return {.device = map["device"].text(),
          .target = map["target"].text(),
          .sm_count = map["sm_count"].count<int>(),
          .op = map["op"].text(),
          .problem_class = map["problem_class"].text(),
          .kernel = map["kernel"].text(),
          .artifact = map["artifact"].text(),
          .call = map["call"].text(),
          .microseconds = map["microseconds"].number(),
          .default_kernel = map["default_kernel"].text(),
          .default_microseconds = map["default_microseconds"].number()};
}

}  // namespace opkiln

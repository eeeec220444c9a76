// A bundle's payload is a CBOR map of its fields.
#include <nlohmann/json.hpp>

#include "core/cbor_file.hpp"
#include "core/stored_value.hpp"
#include "core/tuning_file.hpp"
#include "cuda/artifact_json.hpp"
#include "opkiln/bundle.hpp"

namespace opkiln {
namespace {

constexpr FileFormat bundle_format{"bundle", 1};

}  // namespace

void Bundle::save(const std::string& path) const {
  nlohmann::json map{{"release", release}, {"targets", targets},
                     {"calls", calls},     {"tokens", {tokens.least, tokens.most}},
                     {"tuning", tuning},   {"kernels", nlohmann::json::array()}};
  for (const BundledKernel& held : kernels) {
    map["kernels"].push_back(
        {{"op", held.op}, {"kernel", held.kernel}, {"artifact", held.artifact}});
  }
  write_cbor(path, bundle_format, map);
}

Bundle Bundle::load(const std::string& path) {
  Bundle bundle;
  read_cbor(path, bundle_format, [&](const nlohmann::json& map, const BulkReader&) {
    map.at("release").get_to(bundle.release);
    map.at("targets").get_to(bundle.targets);
    map.at("calls").get_to(bundle.calls);
    bundle.tokens = {integer_from<std::int64_t>(map.at("tokens").at(0)),
                     integer_from<std::int64_t>(map.at("tokens").at(1))};
    map.at("tuning").get_to(bundle.tuning);
    for (const nlohmann::json& held : map.at("kernels").get_ref<const nlohmann::json::array_t&>()) {
      bundle.kernels.push_back({held.at("op"), held.at("kernel"), held.at("artifact")});
    }
  });
  return bundle;
}

}  // namespace opkiln

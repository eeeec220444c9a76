// A bundle's payload is a CBOR map of its fields.

#include "opkiln/bundle.hpp"
#include "storage/artifact_file.hpp"
#include "storage/cbor_file.hpp"
#include "storage/tuning_file.hpp"

namespace opkiln {

constexpr FileFormat bundle_format{"bundle", 1};

void Bundle::save(const std::string& path) const {
  const auto write_kernel = [](const BundledKernel& held) -> Json {
    return {{"op", held.op}, {"kernel", held.kernel}, {"artifact", write_artifact(held.artifact)}};
  };
  write_cbor(path, bundle_format,
             {{"release", release},
              {"targets", Json::list(targets)},
              {"tokens", Json::List{tokens.least, tokens.most}},
              {"calls", Json::list(calls)},
              {"tuning", Json::list(tuning, write_tuning_result)},
              {"kernels", Json::list(kernels, write_kernel)}});
}

Bundle Bundle::load(const std::string& path) {
  Bundle bundle;
  read_cbor(path, bundle_format, [&](const JsonField& map, const BulkReader&) {
    const Extents tokens = map["tokens"].extents();
    if (tokens.size() != 2) map["tokens"].refuse("the least and the most");
    bundle = {.release = map["release"].text(),
              .targets = map["targets"].texts(),
              .tokens = {tokens[0], tokens[1]},
              .calls = map["calls"].texts()};
    for (const JsonField& result : map["tuning"].items()) {
      bundle.tuning.push_back(read_tuning_result(result));
    }
    for (const JsonField& held : map["kernels"].items()) {
      bundle.kernels.push_back(
          {held["op"].text(), held["kernel"].text(), read_artifact(held["artifact"])});
    }
  });
  return bundle;
}

}  // namespace opkiln

#include "storage/artifact_file.hpp"

#include "storage/cbor_file.hpp"

namespace opkiln {

constexpr FileFormat artifact_format{"artifact", 1};

Json write_artifact(const Artifact& artifact) {
  return {{"recipe", artifact.recipe},
          {"key", artifact.key},
          {"target", artifact.target},
          {"compiler", artifact.compiler},
          {"module_source", artifact.module_source},
          {"device_source", artifact.device_source},
          {"entries", Json::list(artifact.entries)},
          {"cubin", Json::Bytes{artifact.cubin}},
          {"log", artifact.log},
          {"registers", artifact.registers},
          {"spill_bytes", artifact.spill_bytes}};
}

Artifact read_artifact(const JsonField& map) {
  return {.recipe = map["recipe"].text(),
          .key = map["key"].text(),
          .target = map["target"].text(),
          .compiler = map["compiler"].text(),
          .module_source = map["module_source"].text(),
          .device_source = map["device_source"].text(),
          .entries = map["entries"].texts(),
          .cubin = map["cubin"].bytes(),
          .log = map["log"].text(),
          .registers = map["registers"].integer(),
          .spill_bytes = map["spill_bytes"].integer()};
}

bool Artifact::serializes_wgmma() const {
  return log.find("wgmma.mma_async instructions are serialized") != std::string::npos;
}

void Artifact::save(const std::string& path) const {
  write_cbor(path, artifact_format, write_artifact(*this));
}

Artifact Artifact::load(const std::string& path) {
  Artifact artifact;
  read_cbor(path, artifact_format,
            [&](const JsonField& map, const BulkReader&) { artifact = read_artifact(map); });
  return artifact;
}

}  // namespace opkiln

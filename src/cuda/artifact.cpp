#include "opkiln/artifact.hpp"

#include <nlohmann/json.hpp>

#include "core/cbor_file.hpp"
#include "core/stored_value.hpp"
#include "cuda/artifact_json.hpp"

namespace opkiln {
namespace {

constexpr FileFormat artifact_format{"artifact", 1};

/// The payload is a CBOR map of these fields and of "cubin", a byte string.
template <class SomeArtifact, class Visit>
void for_each_field(SomeArtifact& artifact, const Visit& visit) {
  visit("recipe", artifact.recipe);
  visit("key", artifact.key);
  visit("target", artifact.target);
  visit("compiler", artifact.compiler);
  visit("module_source", artifact.module_source);
  visit("device_source", artifact.device_source);
  visit("entries", artifact.entries);
  visit("log", artifact.log);
  visit("registers", artifact.registers);
  visit("spill_bytes", artifact.spill_bytes);
}

}  // namespace

bool Artifact::serializes_wgmma() const {
  return log.find("wgmma.mma_async instructions are serialized") != std::string::npos;
}

void to_json(nlohmann::json& map, const Artifact& artifact) {
  for_each_field(artifact, [&](const char* name, const auto& value) { map[name] = value; });
  map["cubin"] = nlohmann::json::binary({artifact.cubin.begin(), artifact.cubin.end()});
}

void from_json(const nlohmann::json& map, Artifact& artifact) {
  for_each_field(artifact, [&](const char* name, auto& value) { read_field(map, name, value); });
  const auto& bytes = map.at("cubin").get_binary();
  artifact.cubin.assign(bytes.begin(), bytes.end());
}

void Artifact::save(const std::string& path) const { write_cbor(path, artifact_format, *this); }

Artifact Artifact::load(const std::string& path) {
  Artifact artifact;
  read_cbor(path, artifact_format,
            [&](const nlohmann::json& map, const BulkReader&) { map.get_to(artifact); });
  return artifact;
}

}  // namespace opkiln

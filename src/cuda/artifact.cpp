#include "opkiln/artifact.hpp"

#include <nlohmann/json.hpp>

#include "core/fail.hpp"
#include "core/sealed_file.hpp"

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

void Artifact::save(const std::string& path) const {
  nlohmann::json map;
  for_each_field(*this, [&](const char* name, const auto& value) { map[name] = value; });
  map["cubin"] = nlohmann::json::binary({cubin.begin(), cubin.end()});
  std::string payload;
  nlohmann::json::to_cbor(map, payload);
  write_sealed(path, artifact_format, payload);
}

Artifact Artifact::load(const std::string& path) {
  const std::string payload = read_sealed(path, artifact_format);
  try {
    const nlohmann::json map = nlohmann::json::from_cbor(payload);
    Artifact artifact;
    for_each_field(artifact, [&](const char* name, auto& value) { map.at(name).get_to(value); });
    const auto& bytes = map.at("cubin").get_binary();
    artifact.cubin.assign(bytes.begin(), bytes.end());
    return artifact;
  } catch (const nlohmann::json::exception& error) {
    fail(ErrorCode::io, "{} is damaged: {}", path, error.what());
  }
}

}  // namespace opkiln

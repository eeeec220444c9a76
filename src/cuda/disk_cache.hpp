// Artifacts on disk, one file each, named by key. A failure here only costs a compile.
#pragma once

#include <optional>
#include <string>

#include "opkiln/artifact.hpp"
#include "opkiln/doctor.hpp"

namespace opkiln::cuda {

/// With an empty `compiler`, an artifact from any compiler will do.
std::optional<Artifact> read_cached(const std::string& recipe, const std::string& compiler);
void write_cached(const Artifact& artifact);
Finding cache_finding();

inline std::string artifact_key(const std::string& recipe, const std::string& compiler) {
  return recipe + "-" + compiler;
}

}  // namespace opkiln::cuda

// An artifact as it is stored, alone or inside another file.
#pragma once

#include "opkiln/artifact.hpp"
#include "opkiln/internal/json.hpp"

namespace opkiln {

Json write_artifact(const Artifact& artifact);
Artifact read_artifact(const JsonField& map);

}  // namespace opkiln

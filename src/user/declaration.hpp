#pragma once

#include "declare/declaration.hpp"

namespace opkiln::user {

/// From a signature or a .op file, with the definition's other fields added to it.
declare::Declaration declaration_of(const OpDefinition& definition);

}  // namespace opkiln::user

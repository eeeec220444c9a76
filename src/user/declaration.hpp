#pragma once

#include "declare/declaration.hpp"

namespace opkiln::user {

/// From a signature or a .op file, with the definition's other fields added to it.
declare::Declaration declaration_of(const OpDefinition& definition);

/// With a plain base name and Unix line ends, so that a source is the same however it was saved.
SourceFile as_stored(const SourceFile& file);

}  // namespace opkiln::user

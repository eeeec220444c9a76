#pragma once

#include "declare/declaration.hpp"

namespace opkiln::declare {

/// The op, with its requirements, derived axes, cost and tolerance, and with the declaration in it.
Op op_from(Declaration declared);

}  // namespace opkiln::declare

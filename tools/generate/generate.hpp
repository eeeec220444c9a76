// The text of each file that derives from the op declarations.
#pragma once

#include <span>
#include <string>

#include "opkiln/op.hpp"

namespace opkiln::generate {

using Ops = std::span<const Op* const>;

std::string cpp_header(Ops ops);
std::string python_stub(Ops ops);
std::string reference_page(Ops ops);

}  // namespace opkiln::generate

// The signature of an op, as text. docs/declarations.md has the grammar.
#pragma once

#include <string_view>

#include "expression/lexer.hpp"
#include "opkiln/error.hpp"
#include "opkiln/op.hpp"

namespace opkiln::declare {

/// Every axis comes out dynamic. The defaults borrow from the text.
Op parse_signature(std::string_view text);
/// Takes a setting of this kind, as a default is spelt.
Argument parse_value(expression::Lexer& lexer, ParameterKind kind);
Argument parse_value(expression::Lexer& lexer, const Parameter& parameter);
DType parse_one_dtype(expression::Lexer& lexer);
/// Refuses the next token, which is not `what`.
[[noreturn]] void expected(const expression::Lexer& lexer, std::string_view what);

/// Whether generated source and Python can both use the name.
Status usable_name(std::string_view name);
/// Whether CUDA has a function of this name, so that a constant cannot.
bool is_device_function(std::string_view name);

}  // namespace opkiln::declare

// What each operator and function of the language means, on terms of any type.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "expression/lexer.hpp"
#include "expression/types.hpp"

namespace opkiln::expression {

class Functions {
 public:
  /// Errors go through `lexer`, to point at their token.
  Functions(GraphBuilder& graph, const Context& context, const Lexer& lexer)
      : graph_(&graph), types_(graph, context), context_(&context), lexer_(&lexer) {}

  /// In alphabetical order.
  static std::vector<std::string> names();

  Term prefix(const Token& symbol, const Term& term);
  Term infix(const Token& symbol, const Term& a, const Term& b);
  /// `name` is one of names().
  Term call(const Token& name, std::span<const Term> arguments);

 private:
  Term on_bits(const Token& symbol, const Term& a, const Term& b);
  Term of_one(std::string_view name, const Term& x);
  Term index(const Token& name, const Term& axis);
  Term index(const Token& name, Index index);
  Term random(const Token& name, std::span<const Term> arguments);
  Term along_row(const Token& name, const Term& x);
  Term fold(Operation fold, Operation of_floats, Operation of_integers, const Term& x);
  Term first_extreme(const Token& name, const Term& x, bool largest);
  Term negated(const Term& x);
  Term lesser(const Term& a, const Term& b);
  Term greater(const Term& a, const Term& b);
  void require_integer(const Token& token, const Term& term) const;

  GraphBuilder* graph_;
  Types types_;
  const Context* context_;
  const Lexer* lexer_;
};

}  // namespace opkiln::expression

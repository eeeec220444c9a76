// Recursive descent, which only parentheses deepen:
//
//   text   = {name "=" term ";"} term {"," term} [","]
//   term   = factor {operator factor}, by the levels below
//   factor = {"-" | "~"} (number | name | name "(" arguments ")" | "(" term ")")
#include <algorithm>
#include <cmath>
#include <map>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "expression/functions.hpp"

namespace opkiln::expression {
namespace {

/// Python's operators, loosest first.
constexpr std::array<std::string_view, 6> levels[] = {{"<", "<=", ">", ">=", "==", "!="},
                                                      {"|"},
                                                      {"^"},
                                                      {"&"},
                                                      {"<<", ">>"},
                                                      {"+", "-"},
                                                      {"*", "/", "//", "%"}};

class Parser {
 public:
  Parser(std::string_view text, const Context& context)
      : lexer_(text),
        context_(&context),
        graph_(context.inputs.size()),
        types_(graph_, context),
        functions_(graph_, context, lexer_) {}

  Expression parse() && {
    while (at_assignment()) {
      const Token name = lexer_.take();
      lexer_.take();
      const Term value = term();
      variables_[name.text] = value;
      if (!lexer_.accept(";")) expected("\";\" and then a result");
    }
    std::vector<Result> results;
    do {
      if (results.size() == max_results) past_limit(max_results, "results");
      results.push_back(types_.result(term()));
    } while (lexer_.accept(",") && lexer_.peek().kind != Token::Kind::end);
    if (lexer_.peek().kind != Token::Kind::end) expected("an operator or the end");
    Expression expression = std::move(graph_).finish(std::move(results));
    if (expression.nodes().size() > max_nodes) past_limit(max_nodes, "distinct values");
    if (expression.fold_count() > max_folds) past_limit(max_folds, "reductions and scans");
    return expression;
  }

 private:
  [[nodiscard]] bool at_assignment() const {
    Lexer ahead = lexer_;
    return ahead.take().kind == Token::Kind::name && ahead.accept("=");
  }

  [[nodiscard]] bool at_operator(std::size_t level) const {
    const Token& next = lexer_.peek();
    return next.kind == Token::Kind::symbol && std::ranges::count(levels[level], next.text) > 0;
  }

  Term term(std::size_t level = 0) {
    if (level == std::size(levels)) return factor();
    Term left = term(level + 1);
    while (at_operator(level)) {
      const Token symbol = lexer_.take();
      left = functions_.infix(symbol, left, term(level + 1));
      if (level == 0 && at_operator(0)) {
        lexer_.refuse(lexer_.peek(), "comparisons cannot be chained; write (a < b) & (b < c)");
      }
    }
    return left;
  }

  Term factor() {
    std::vector<Token> symbols;
    while (lexer_.peek().text == "-" || lexer_.peek().text == "~") {
      const Token symbol = lexer_.take();
      const bool cancels = symbol.text == "-" && !symbols.empty() && symbols.back().text == "-";
      cancels ? symbols.pop_back() : symbols.push_back(symbol);
    }
    Term value = atom();
    for (; !symbols.empty(); symbols.pop_back()) value = functions_.prefix(symbols.back(), value);
    return value;
  }

  Term atom() {
    const Token token = lexer_.peek();
    if (token.kind == Token::Kind::number) {
      lexer_.take();
      return token.integer ? types_.whole(*token.integer) : types_.number(token.number);
    }
    if (token.kind == Token::Kind::name) {
      lexer_.take();
      return lexer_.peek().text == "(" ? call(token) : variable(token);
    }
    if (token.text != "(") expected("a number, a name or \"(\"");
    open();
    const Term inner = term();
    close();
    return inner;
  }

  static bool is_function(std::string_view name) {
    return std::ranges::count(Functions::names(), name) > 0;
  }

  Term variable(const Token& name) {
    if (const auto found = variables_.find(name.text); found != variables_.end()) {
      return found->second;
    }
    const std::span inputs = context_->inputs;
    if (const auto found = std::ranges::find(inputs, name.text, &Input::name);
        found != inputs.end()) {
      return types_.input(static_cast<std::size_t>(found - inputs.begin()), *found);
    }
    if (name.text == "inf") return types_.number(HUGE_VAL);
    if (is_function(name.text)) expected(fmt::format("\"(\" after {}", name.text));
    std::vector<std::string> known = names_of(inputs);
    for (const auto& entry : variables_) known.emplace_back(entry.first);
    lexer_.refuse(name, fmt::format("unknown name {}, expected {}", describe(name), one_of(known)));
  }

  Term call(const Token& name) {
    if (variables_.contains(name.text) ||
        std::ranges::count(context_->inputs, name.text, &Input::name) > 0) {
      lexer_.refuse(name, describe(name) + " names a value here, so it cannot be called");
    }
    if (!is_function(name.text)) {
      lexer_.refuse(name, fmt::format("unknown function {}, expected {}", describe(name),
                                      one_of(Functions::names())));
    }
    std::vector<Term> arguments;
    open();
    while (lexer_.peek().text != ")") {
      arguments.push_back(term());
      if (!lexer_.accept(",")) break;
    }
    close();
    return functions_.call(name, arguments);
  }

  void open() {
    if (++depth_ > max_depth) past_limit(max_depth, "nested parentheses");
    lexer_.take();
  }

  void close() {
    if (!lexer_.accept(")")) expected("\")\"");
    --depth_;
  }

  [[noreturn]] void expected(std::string_view what) const {
    const Token& token = lexer_.peek();
    std::string_view hint;
    if (token.text == "**") hint = "; a power is pow(x, y)";
    if (token.text == "and" || token.text == "or") hint = "; conditions are joined by & and |";
    lexer_.refuse(token, fmt::format("found {}, expected {}{}", describe(token), what, hint));
  }

  [[noreturn]] void past_limit(std::size_t limit, std::string_view things) const {
    lexer_.refuse(lexer_.peek(), fmt::format("the limit of {} {} is passed", limit, things));
  }

  Lexer lexer_;
  const Context* context_;
  GraphBuilder graph_;
  Types types_;
  Functions functions_;
  std::map<std::string_view, Term> variables_;
  std::size_t depth_ = 0;
};

}  // namespace

Expression Expression::parse(std::string_view text, const Context& context) {
  if (text.size() > max_length) {
    fail(ErrorCode::invalid_argument, "at column {}, the limit of {} characters is passed",
         max_length + 1, max_length);
  }
  return Parser(text, context).parse();
}

Expression Expression::parse(std::string_view text, std::span<const std::string_view> names) {
  std::vector<Input> inputs;
  inputs.reserve(names.size());
  for (const std::string_view name : names) inputs.push_back({name});
  return parse(text, Context{inputs});
}

}  // namespace opkiln::expression

// Recursive descent, which only parentheses deepen:
//
//   text       = {name "=" sum ";"} sum {"," sum} [","]
//   comparison = sum [("<" | "<=" | ">" | ">=" | "==" | "!=") sum]
//   sum        = product {("+" | "-") product}
//   product    = factor {("*" | "/") factor}
//   factor     = {"-"} (number | name | name "(" arguments ")" | "(" comparison ")")
#include <algorithm>
#include <map>
#include <optional>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "expression/graph_builder.hpp"
#include "expression/lexer.hpp"
#include "opkiln/call.hpp"

namespace opkiln::expression {
namespace {

struct Operator {
  std::string_view symbol;
  Operation operation;
  bool swaps = false;
};

constexpr Operator comparisons[] = {
    {"<", Operation::less},       {"<=", Operation::less_equal},
    {">", Operation::less, true}, {">=", Operation::less_equal, true},
    {"==", Operation::equal},     {"!=", Operation::not_equal}};
constexpr Operator sums[] = {{"+", Operation::add}, {"-", Operation::subtract}};
constexpr Operator products[] = {{"*", Operation::multiply}, {"/", Operation::divide}};
constexpr std::span<const Operator> levels[] = {comparisons, sums, products};  // Loosest first.

/// The one function that is not an operation: it is a maximum, then a minimum.
constexpr OperationInfo clamp{Operation::maximum, "clamp", 3};

struct Term {
  NodeIndex node = 0;
  std::optional<Token> comparison;  ///< Its symbol, if the term is a condition and not a number.
};

class Parser {
 public:
  Parser(std::string_view text, std::span<const std::string_view> inputs)
      : lexer_(text), inputs_(inputs) {}

  Expression parse() && {
    while (at_assignment()) {
      const Token name = lexer_.take();
      lexer_.take();
      const NodeIndex value = number(term());
      variables_[name.text] = value;
      if (!lexer_.accept(";")) expected("\";\" and then a result");
    }
    std::vector<NodeIndex> results;
    do {
      if (results.size() == max_results) past_limit(max_results, "results");
      results.push_back(number(term()));
    } while (lexer_.accept(",") && lexer_.peek().kind != Token::Kind::end);
    if (lexer_.peek().kind != Token::Kind::end) expected("an operator or the end");
    return std::move(graph_).finish(inputs_.size(), results);
  }

 private:
  [[nodiscard]] bool at_assignment() const {
    Lexer ahead = lexer_;
    return ahead.take().kind == Token::Kind::name && ahead.accept("=");
  }

  Term term(std::size_t level = 0) {
    if (level == std::size(levels)) return factor();
    Term left = term(level + 1);
    while (true) {
      const auto found = std::ranges::find(levels[level], lexer_.peek().text, &Operator::symbol);
      if (found == levels[level].end()) return left;
      const Token symbol = lexer_.take();
      if (level == 0 && left.comparison) lexer_.refuse(symbol, "comparisons cannot be chained");
      NodeIndex a = number(left);
      NodeIndex b = number(term(level + 1));
      if (found->swaps) std::swap(a, b);
      left = {counted(graph_.operation(found->operation, {a, b}))};
      if (level == 0) left.comparison = symbol;
    }
  }

  Term factor() {
    std::size_t signs = 0;
    while (lexer_.accept("-")) ++signs;
    const Term value = atom();
    if (signs == 0) return value;
    const NodeIndex node = number(value);
    return {signs % 2 == 0 ? node : counted(graph_.operation(Operation::negate, {node}))};
  }

  Term atom() {
    const Token token = lexer_.peek();
    if (token.kind == Token::Kind::number) return {counted(graph_.constant(lexer_.take().number))};
    if (token.kind == Token::Kind::name) {
      lexer_.take();
      return {counted(lexer_.peek().text == "(" ? call(token) : variable(token))};
    }
    if (token.text != "(") expected("a number, a name or \"(\"");
    open();
    const Term inner = term();
    close();
    return inner;
  }

  NodeIndex variable(const Token& name) {
    if (const auto found = variables_.find(name.text); found != variables_.end())
      return found->second;
    if (const auto found = std::ranges::find(inputs_, name.text); found != inputs_.end()) {
      return graph_.input(static_cast<std::size_t>(found - inputs_.begin()));
    }
    if (find_function(name.text) != nullptr) expected(fmt::format("\"(\" after {}", name.text));
    std::vector<std::string> known(inputs_.begin(), inputs_.end());
    for (const auto& entry : variables_) known.emplace_back(entry.first);
    lexer_.refuse(name, fmt::format("unknown name {}, expected {}", describe(name), one_of(known)));
  }

  static const OperationInfo* find_function(std::string_view name) {
    if (name == clamp.name) return &clamp;
    const auto* found = std::ranges::find(functions, name, &OperationInfo::name);
    return found != functions.end() ? found : nullptr;
  }

  [[nodiscard]] const OperationInfo& function_named(const Token& name) const {
    if (variables_.contains(name.text) || std::ranges::count(inputs_, name.text) > 0) {
      lexer_.refuse(name, describe(name) + " names a value here, so it cannot be called");
    }
    if (const OperationInfo* function = find_function(name.text)) return *function;
    std::vector<std::string> known = names_of(functions);
    known.emplace(std::ranges::lower_bound(known, clamp.name), clamp.name);
    lexer_.refuse(name,
                  fmt::format("unknown function {}, expected {}", describe(name), one_of(known)));
  }

  NodeIndex call(const Token& name) {
    const OperationInfo& function = function_named(name);
    std::vector<NodeIndex> arguments;
    open();
    while (lexer_.peek().text != ")") {
      const bool is_condition = function.operation == Operation::where && arguments.empty();
      const Term argument = term();
      if (is_condition && !argument.comparison) expected("a comparison as where's first argument");
      arguments.push_back(is_condition ? argument.node : number(argument));
      if (!lexer_.accept(",")) break;
    }
    close();
    const std::size_t count = arguments.size();
    const bool clamps = &function == &clamp;
    if (count != function.arity && !(clamps && count == 2)) {
      lexer_.refuse(name,
                    fmt::format("{} got {} argument{}, expected {}{}", name.text, count,
                                count == 1 ? "" : "s", clamps ? "2 or " : "", function.arity));
    }
    arguments.resize(max_arity);
    if (!clamps)
      return graph_.operation(function.operation, {arguments[0], arguments[1], arguments[2]});
    const NodeIndex raised = graph_.operation(Operation::maximum, {arguments[0], arguments[1]});
    return count == 2 ? raised : graph_.operation(Operation::minimum, {raised, arguments[2]});
  }

  void open() {
    if (++depth_ > max_depth) past_limit(max_depth, "nested parentheses");
    lexer_.take();
  }

  void close() {
    if (!lexer_.accept(")")) expected("\")\"");
    --depth_;
  }

  [[nodiscard]] NodeIndex number(const Term& term) const {
    if (term.comparison) {
      lexer_.refuse(*term.comparison, "a comparison can only be where's first argument");
    }
    return term.node;
  }

  [[nodiscard]] NodeIndex counted(NodeIndex node) const {
    if (graph_.size() > max_nodes) past_limit(max_nodes, "distinct values");
    return node;
  }

  [[noreturn]] void expected(std::string_view what) const {
    const Token& token = lexer_.peek();
    const bool wants_power = token.text == "**" || token.text == "^";
    lexer_.refuse(token, fmt::format("found {}, expected {}{}", describe(token), what,
                                     wants_power ? "; a power is pow(x, y)" : ""));
  }

  [[noreturn]] void past_limit(std::size_t limit, std::string_view things) const {
    lexer_.refuse(lexer_.peek(), fmt::format("the limit of {} {} is passed", limit, things));
  }

  Lexer lexer_;
  std::span<const std::string_view> inputs_;
  std::map<std::string_view, NodeIndex> variables_;
  GraphBuilder graph_;
  std::size_t depth_ = 0;
};

}  // namespace

Expression Expression::parse(std::string_view text, std::span<const std::string_view> inputs) {
  if (text.size() > max_length) {
    fail(ErrorCode::invalid_argument, "at column {}, the limit of {} characters is passed",
         max_length + 1, max_length);
  }
  return Parser(text, inputs).parse();
}

}  // namespace opkiln::expression

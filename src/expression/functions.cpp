#include "expression/functions.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace opkiln::expression {
namespace {

/// The functions that are made of several operations. Casts go by the names of the dtypes.
constexpr std::string_view composites[] = {"clamp", "index", "isinf", "isnan", "random", "sign"};
constexpr std::string_view row_functions[] = {
    "all", "amax", "amin", "any", "argmax", "argmin", "cumprod", "cumsum", "mean", "prod", "sum"};

const OperationInfo* find_operation(std::string_view name) {
  const auto* found = std::ranges::find(functions, name, &OperationInfo::name);
  return found != functions.end() ? found : nullptr;
}

/// The fewest and the most arguments.
std::pair<std::size_t, std::size_t> arity_of(std::string_view name) {
  if (name == "clamp") return {2, 3};
  if (name == "random") return {1, 2};
  const OperationInfo* operation = find_operation(name);
  const std::size_t count = operation != nullptr ? operation->arity() : 1;
  return {count, count};
}

}  // namespace

std::vector<std::string> Functions::names() {
  std::vector<std::string> names = names_of(functions);
  names.insert(names.end(), std::begin(composites), std::end(composites));
  names.insert(names.end(), std::begin(row_functions), std::end(row_functions));
  for (const DType dtype : all_dtypes) names.emplace_back(to_string(dtype));
  std::ranges::sort(names);
  return names;
}

void Functions::require_integer(const Token& token, const Term& term) const {
  if (!term.is_float()) return;
  lexer_->refuse(token,
                 fmt::format("{} got a float, expected an integer or a bool{}", describe(token),
                             token.text == "^" ? "; a power is pow(x, y)" : ""));
}

Term Functions::negated(const Term& x) {
  if (x.is_float()) return types_.on_floats(Operation::negate, x, x);
  return types_.unary(
      Operation::negate, x,
      types_.arithmetic(Operation::subtract, Operation::integer_subtract, types_.whole(0), x));
}

Term Functions::lesser(const Term& a, const Term& b) {
  return types_.arithmetic(Operation::minimum, Operation::integer_minimum, a, b);
}

Term Functions::greater(const Term& a, const Term& b) {
  return types_.arithmetic(Operation::maximum, Operation::integer_maximum, a, b);
}

Term Functions::prefix(const Token& symbol, const Term& term) {
  if (symbol.text == "-") return negated(term);
  require_integer(symbol, term);
  return types_.invert(term);
}

Term Functions::infix(const Token& symbol, const Term& a, const Term& b) {
  using enum Operation;
  const std::string_view text = symbol.text;
  if (text == "<" || text == "<=") return types_.compare(text == "<" ? less : less_equal, a, b);
  if (text == ">" || text == ">=") return types_.compare(text == ">" ? less : less_equal, b, a);
  if (text == "==" || text == "!=") return types_.compare(text == "==" ? equal : not_equal, a, b);
  if (text == "+") return types_.arithmetic(add, integer_add, a, b);
  if (text == "*") return types_.arithmetic(multiply, integer_multiply, a, b);
  if (text == "/") return types_.on_floats(divide, a, b);
  if (text == "&" || text == "|" || text == "^") return on_bits(symbol, a, b);

  const Term left = b.is_bool() ? types_.counted(a) : a;
  if (text == "-") return types_.arithmetic(subtract, integer_subtract, left, b);
  if (text == "<<" || text == ">>") return on_bits(symbol, left, b);
  if (a.is_float() || b.is_float()) {
    return types_.on_floats(text == "%" ? real_remainder : real_floor_divide, a, b);
  }
  return types_.on_integers(text == "%" ? integer_remainder : integer_floor_divide, left, b);
}

Term Functions::on_bits(const Token& symbol, const Term& a, const Term& b) {
  using enum Operation;
  require_integer(symbol, a);
  require_integer(symbol, b);
  const std::string_view text = symbol.text;
  if (text.size() == 2) return types_.on_integers(text == "<<" ? shift_left : shift_right, a, b);
  const auto [of_flags, of_integers] = text == "&"   ? std::pair(both, integer_and)
                                       : text == "|" ? std::pair(either, integer_or)
                                                     : std::pair(just_one, integer_xor);
  if (!a.is_bool() || !b.is_bool()) return types_.on_integers(of_integers, a, b);
  return {graph_->operation(of_flags, a.node, b.node), DType::boolean,
          std::max(a.priority, b.priority)};
}

Term Functions::call(const Token& name, std::span<const Term> arguments) {
  const std::string_view text = name.text;
  const std::size_t count = arguments.size();
  if (const auto [fewest, most] = arity_of(text); count < fewest || count > most) {
    lexer_->refuse(
        name, fmt::format("{} got {} argument{}, expected {}{}", text, count, count == 1 ? "" : "s",
                          fewest < most ? fmt::format("{} or ", fewest) : "", most));
  }
  const Term& x = arguments[0];
  if (text == "where") return types_.where(x, arguments[1], arguments[2]);
  if (text == "minimum") return lesser(x, arguments[1]);
  if (text == "maximum" || text == "clamp") {
    const Term raised = greater(x, arguments[1]);
    return count == 2 ? raised : lesser(raised, arguments[2]);
  }
  if (text == "pow")
    return types_.arithmetic(Operation::pow, Operation::integer_pow, x, arguments[1]);
  if (text == "index") return index(name, x);
  if (text == "random") return random(name, arguments);
  return std::ranges::count(row_functions, text) > 0 ? along_row(name, x) : of_one(text, x);
}

Term Functions::of_one(std::string_view name, const Term& x) {
  using enum Operation;
  const Term zero = types_.whole(0);
  if (name == "isnan" || name == "isinf") {
    const Term size = types_.on_floats(abs, x, x);
    const Term flag = name == "isnan" ? types_.compare(not_equal, size, size)
                                      : types_.compare(equal, size, types_.number(HUGE_VAL));
    return {flag.node, flag.dtype, flag.priority};
  }
  if (name == "sign") {
    if (!x.is_float())
      return x.is_bool() ? x : lesser(greater(x, types_.whole(-1)), types_.whole(1));
    const Term above = types_.compare(less, zero, x);
    return types_.on_floats(subtract, above, types_.compare(less, x, zero));
  }
  const OperationInfo* function = find_operation(name);
  if (function == nullptr) return types_.cast(parse_dtype(name), x);
  const Operation operation = function->operation;
  if (!x.is_float()) {
    const bool is_signed = !x.is_bool() && x.dtype != DType::uint8;
    if (operation == abs) return types_.unary(abs, x, is_signed ? greater(x, negated(x)) : x);
    if (operation == relu) return types_.unary(relu, x, is_signed ? greater(x, zero) : x);
    if (operation == floor || operation == ceil || operation == round || operation == trunc) {
      return types_.unary(operation, x, x);
    }
  }
  return types_.on_floats(operation, x, x);
}

Term Functions::index(const Token& name, const Term& axis) {
  const auto rank = static_cast<std::int64_t>(context_->rank.value_or(0));
  const Node& node = (*graph_)[axis.whole.value_or(axis.node)];
  if (axis.dtype != DType::int64 || node.operation != Operation::constant) {
    lexer_->refuse(name, "index needs an axis that is written as a whole number");
  }
  const std::int64_t given = node.constant.integer;
  if (given < -rank || given >= rank) {
    lexer_->refuse(name, fmt::format("index got the axis {}, but the results have {} {}", given,
                                     rank, rank == 1 ? "axis" : "axes"));
  }
  return index(name, Index{static_cast<std::size_t>(given < 0 ? given + rank : given)});
}

Term Functions::index(const Token& name, Index index) {
  if (!context_->rank) lexer_->refuse(name, "there are no elements to count here");
  const bool is_along_row = !index.axis || *index.axis + 1 == context_->rank;
  const NodeIndex node = graph_->index(index, is_along_row && context_->width != 1);
  if (graph_->index_count() > context_->most_indices) {
    lexer_->refuse(name,
                   fmt::format("the limit of {} operands and indices is passed", max_operands));
  }
  return {node, DType::int64};
}

Term Functions::random(const Token& name, std::span<const Term> arguments) {
  for (const Term& argument : arguments) require_integer(name, argument);
  const NodeIndex seed = types_.integer(arguments[0]);
  const Term counter = arguments.size() > 1 ? arguments[1] : index(name, Index{});
  return {graph_->operation(Operation::uniform, seed, types_.integer(counter))};
}

Term Functions::fold(Operation fold, Operation of_floats, Operation of_integers, const Term& x) {
  if (x.is_float()) return {graph_->fold(fold, of_floats, x.node)};
  return {graph_->fold(fold, of_integers, types_.integer(x)), DType::int64};
}

Term Functions::along_row(const Token& name, const Term& x) {
  using enum Operation;
  const std::string_view text = name.text;
  if (!context_->width) {
    lexer_->refuse(name, fmt::format("{} works along a row, which only rowwise does", text));
  }
  if (text.ends_with("sum")) return fold(text == "sum" ? reduce : scan, add, integer_add, x);
  if (text.ends_with("prod")) {
    return fold(text == "prod" ? reduce : scan, multiply, integer_multiply, x);
  }
  const bool varies = (*graph_)[x.node].varies;
  if (text == "mean") {
    // The sum of narrower integers is exact, but that of these could wrap.
    const Term sum =
        fold(reduce, add, integer_add, x.dtype == DType::int64 ? Term{types_.real(x)} : x);
    return types_.on_floats(divide, sum, varies ? Term{graph_->width()} : types_.number(1));
  }
  const bool largest = text == "any" || text.ends_with("max");
  const Operation extreme = largest ? Operation::maximum : Operation::minimum;
  const Operation integer_extreme = largest ? integer_maximum : integer_minimum;
  const bool tests = text == "any" || text == "all";
  if (!tests && varies && context_->width == 0) {
    lexer_->refuse(name, fmt::format("{} has no value for rows of 0 elements", text));
  }
  if (text.starts_with("arg")) {
    return varies ? first_extreme(name, x, largest) : Term{graph_->integer(0), DType::int64};
  }
  if (tests || x.is_bool()) {
    const Term ones{types_.real({types_.boolean(x), DType::boolean})};
    const Term found = fold(reduce, extreme, integer_extreme, ones);
    return {types_.compare(less, types_.whole(0), found).node, DType::boolean};
  }
  return {fold(reduce, extreme, integer_extreme, x).node, x.dtype};
}

Term Functions::first_extreme(const Token& name, const Term& x, bool largest) {
  using enum Operation;
  const Term place = index(name, types_.whole(-1));
  constexpr std::int64_t low_half = 0xffffffff;
  // Where the value and the index fit in one key, the row is passed over only once.
  if ((x.is_float() || size_of(x.dtype) < 4) && context_->width <= low_half) {
    const Term value{types_.real(x)};
    const NodeIndex key =
        graph_->operation(argmax_key, largest ? value.node : negated(value).node, place.node);
    const Term best{graph_->fold(reduce, integer_maximum, key), DType::int64};
    return types_.on_integers(integer_and, types_.invert(best), types_.whole(low_half));
  }
  const Term best = largest ? fold(reduce, Operation::maximum, integer_maximum, x)
                            : fold(reduce, Operation::minimum, integer_minimum, x);
  const NodeIndex is_best = types_.compare(equal, x, best).node;
  const Term wins{graph_->operation(either, is_best, types_.compare(not_equal, x, x).node),
                  DType::boolean};
  const Term nowhere = types_.whole(std::numeric_limits<std::int64_t>::max());
  return fold(reduce, Operation::minimum, integer_minimum, types_.where(wins, place, nowhere));
}

}  // namespace opkiln::expression

//   signature = name "(" parameter {"," parameter} ")" ["->" (result | "(" [results] ")")]
//   parameter = "*" | ["mut"] name ":" ["mut"] (tensor ["|" "number"] | setting) ["?" | "=" value]
//   tensor    = dtypes "[" [axis {"," axis}] "]"
//   setting   = kind ["(" (">=" number | dtypes | word {"|" word}) ")"]
//   result    = name ["..."] ":" [name "|"] dtype "[" ... "]" ["=" inputs] ["if" flag]
#include "declare/signature.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/call_key.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "expression/expression.hpp"

namespace opkiln::declare {
namespace {

using expression::Lexer;
using expression::Token;

constexpr std::size_t longest_name = 64;

constexpr std::string_view keywords =
    " alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t"
    " char32_t class co_await co_return co_yield compl concept const const_cast consteval"
    " constexpr constinit continue decltype default delete do double dynamic_cast else enum"
    " explicit export extern false float for friend goto if inline int long mutable namespace new"
    " noexcept not not_eq nullptr operator or or_eq private protected public register"
    " reinterpret_cast requires return short signed sizeof static static_assert static_cast struct"
    " switch template this thread_local throw true try typedef typeid typename union unsigned"
    " using virtual void volatile wchar_t while xor xor_eq"
    " False None True as assert async await def del elif except finally from global import in is"
    " lambda nonlocal pass raise with yield ";
constexpr std::string_view ours =
    " Arguments Shared architecture blockDim blockIdx gridDim kernel mut produce sm_count"
    " threadIdx tile warpSize workspace ";

constexpr std::string_view device_functions =
    " abs acos asin atan ceil clock cos cosh erf exp exp2 floor fma free j0 j1 jn log log10 log2"
    " malloc max min nan norm pow printf remainder round rsqrt sin sinh sqrt tan tanh trunc y0 y1"
    " yn ";

bool is_among(std::string_view words, std::string_view name) {
  for (std::size_t at = words.find(name); at != std::string_view::npos;
       at = words.find(name, at + 1)) {
    if (words[at - 1] == ' ' && words[at + name.size()] == ' ') return true;
  }
  return false;
}

constexpr std::pair<std::string_view, ParameterKind> kinds[] = {
    {"number", ParameterKind::number},    {"integer", ParameterKind::integer},
    {"flag", ParameterKind::flag},        {"text", ParameterKind::text},
    {"dtype", ParameterKind::dtype},      {"integers", ParameterKind::integers},
    {"operands", ParameterKind::operands}};

void expect(Lexer& lexer, std::string_view symbol) {
  if (!lexer.accept(symbol)) expected(lexer, quoted(symbol));
}

/// Items with commas between them, up to and including `end`.
template <class Item>
void list(Lexer& lexer, std::string_view end, const Item& item) {
  while (!lexer.accept(end)) {
    item();
    if (!lexer.accept(",") && lexer.peek().text != end) {
      expected(lexer, fmt::format(R"("," or "{}")", end));
    }
  }
}

double parse_number(Lexer& lexer, bool is_whole) {
  const double sign = lexer.accept("-") ? -1 : 1;
  const double size = lexer.peek().number;
  if (lexer.peek().kind != Token::Kind::number || !std::isfinite(size)) expected(lexer, "a number");
  if (is_whole && (size != std::floor(size) || size >= 0x1p53)) {
    expected(lexer, "a whole number below 2^53");
  }
  lexer.take();
  return sign * size;
}

bool names_dtype(std::string_view word, DType dtype) {
  return word == to_string(dtype) || (word == "half" && half_dtypes.contains(dtype)) ||
         (word == "float" && floating_dtypes.contains(dtype)) ||
         (word == "index" && index_dtypes.contains(dtype));
}

class Parser {
 public:
  explicit Parser(std::string_view text) : lexer_(text) {}

  Op parse() && {
    const Token name = word("the op's name");
    if (const Status status = usable_name(name.text); !status) lexer_.refuse(name, status.error());
    op_.name = name.text;
    expect(lexer_, "(");
    list(lexer_, ")", [&] { parameter(); });
    if (lexer_.accept("-")) {
      expect(lexer_, ">");
      if (lexer_.accept("(")) {
        list(lexer_, ")", [&] { result(); });
      } else {
        result();
      }
    }
    if (lexer_.peek().kind != Token::Kind::end) {
      expected(lexer_, "\"->\" and the results, or the end");
    }
    if (std::ranges::none_of(op_.parameters, brings_a_tensor)) {
      lexer_.refuse(name, "the op takes no tensor, expected at least one that is not optional");
    }
    if (op_.results.empty() && std::ranges::none_of(op_.parameters, &Parameter::mutated)) {
      expected(lexer_, "a result, since no tensor is mut");
    }
    return std::move(op_);
  }

 private:
  static bool brings_a_tensor(const Parameter& parameter) {
    return !parameter.optional &&
           (parameter.kind == ParameterKind::tensor || parameter.kind == ParameterKind::operands);
  }

  void parameter() {
    if (lexer_.accept("*")) {
      keyword_only_ = true;
      return;
    }
    within_limit(op_.parameters.size(), max_parameters, "parameters");
    Parameter parameter{.keyword_only = keyword_only_, .mutated = lexer_.accept("mut")};
    const Token name = new_name();
    parameter.name = name.text;
    expect(lexer_, ":");
    parameter.mutated |= lexer_.accept("mut");
    if (!setting(parameter)) {
      parameter.dtype_of = model();
      if (parameter.dtype_of.empty()) parameter.dtypes = dtypes();
      parameter.shape = shape(name);
      if (lexer_.accept("|")) {
        expect(lexer_, "number");
        parameter.kind = ParameterKind::tensor_or_number;
      }
    }
    const bool is_tensor = parameter.kind == ParameterKind::tensor;
    if (parameter.mutated && !is_tensor) lexer_.refuse(name, "only a tensor can be mut");
    parameter.optional = lexer_.accept("?");
    const bool has_default = !is_tensor && !parameter.optional && lexer_.accept("=");
    if (has_default) parameter.default_value = parse_value(lexer_, parameter);
    if (omissible_ && !keyword_only_ && !has_default && !parameter.optional) {
      lexer_.refuse(name, describe(name) +
                              " is required, so it must come before those that a call "
                              "may leave out");
    }
    omissible_ = has_default || parameter.optional;
    op_.parameters.push_back(std::move(parameter));
  }

  /// Takes a kind other than a tensor, with what bounds its values, if one comes next.
  bool setting(Parameter& parameter) {
    using enum ParameterKind;
    const auto* found = std::ranges::find_if(
        kinds, [&](const auto& kind) { return kind.first == lexer_.peek().text; });
    // A tensor may be named as a kind is, and then lends its dtype.
    Lexer ahead = lexer_;
    ahead.take();
    if (found == std::end(kinds) || ahead.accept("[")) return false;
    lexer_.take();
    parameter.kind = found->second;
    if (parameter.kind == flag || !lexer_.accept("(")) return true;
    if (parameter.kind == text) {
      do {
        parameter.choices.emplace_back(word("a choice").text);
      } while (lexer_.accept("|"));
    } else if (parameter.kind == dtype || parameter.kind == operands) {
      parameter.dtypes = dtypes();
    } else {
      expect(lexer_, ">=");
      parameter.minimum = parse_number(lexer_, false);
    }
    expect(lexer_, ")");
    return true;
  }

  void result() {
    within_limit(op_.results.size(), max_results, "results");
    const Token name = new_name();
    op_.variable_results |= ellipsis();
    expect(lexer_, ":");
    Result result{.name = std::string(name.text)};
    if (const Parameter* next = next_parameter(); next && next->kind == ParameterKind::dtype) {
      result.dtype_parameter = lexer_.take().text;
      expect(lexer_, "|");
    }
    result.dtype_of = model();
    if (result.dtype_of.empty()) result.dtype = parse_one_dtype(lexer_);
    result.shape = shape(name);
    for (bool more = lexer_.accept("="); more; more = lexer_.accept("|")) {
      if (next_parameter() == nullptr && lexer_.peek().text != "*") {
        expected(lexer_, R"(an input that the result may replace, or "*")");
      }
      result.may_be.emplace_back(lexer_.take().text);
    }
    if (lexer_.accept("if")) {
      const Parameter* flag = next_parameter();
      if (flag == nullptr || flag->kind != ParameterKind::flag || flag->optional) {
        expected(lexer_, "a flag that is not optional");
      }
      result.only_if = lexer_.take().text;
    }
    op_.results.push_back(std::move(result));
  }

  /// The one that the next token names, if any.
  [[nodiscard]] const Parameter* next_parameter() const {
    const auto found = std::ranges::find(op_.parameters, lexer_.peek().text, &Parameter::name);
    return found != op_.parameters.end() ? &*found : nullptr;
  }

  /// Takes the name of an earlier tensor, if one comes next.
  std::string model() {
    const Parameter* found = next_parameter();
    if (found == nullptr) return {};
    if (found->kind != ParameterKind::tensor || found->optional) {
      expected(lexer_, "a dtype, or a tensor that is not optional");
    }
    lexer_.take();
    return found->name;
  }

  DTypeSet dtypes() {
    DTypeSet chosen;
    do {
      const auto is_named = [&](DType dtype) { return names_dtype(lexer_.peek().text, dtype); };
      if (std::ranges::none_of(all_dtypes, is_named)) {
        expected(lexer_, "a dtype, half, float, index, an earlier tensor or a kind of setting");
      }
      for (const DType dtype : all_dtypes) {
        if (is_named(dtype)) chosen = chosen | DTypeSet{dtype};
      }
      lexer_.take();
    } while (lexer_.accept("|"));
    return chosen;
  }

  bool ellipsis() {
    if (!lexer_.accept(".")) return false;
    if (!lexer_.accept(".") || !lexer_.accept(".")) expected(lexer_, "\"...\"");
    return true;
  }

  std::string shape(const Token& owner) {
    if (!lexer_.accept("[")) expected(lexer_, fmt::format("\"[\" and the axes of {}", owner.text));
    std::vector<std::string> entries;
    bool has_group = false;
    bool is_open = false;
    list(lexer_, "]", [&] {
      if (is_open) expected(lexer_, "\"]\"");
      is_open = entries.empty() && ellipsis();
      if (is_open) return;
      within_limit(entries.size(), max_rank, "axes in a tensor");
      const Token name = lexer_.peek();
      const auto index = static_cast<std::size_t>(
          std::ranges::find(op_.axes, name.text, &Axis::name) - op_.axes.begin());
      const bool is_new = index == op_.axes.size();
      if (is_new) within_limit(index, max_axes, "axes");
      static_cast<void>(is_new ? new_name() : lexer_.take());
      const bool is_group = ellipsis();
      if (is_group && std::exchange(has_group, true)) {
        lexer_.refuse(name, "a shape can have only one axis with \"...\"");
      }
      if (is_new) {
        op_.axes.push_back({.name = std::string(name.text), .dynamic = true});
        is_group_[index] = is_group;
      } else if (is_group_[index] != is_group) {
        lexer_.refuse(name, describe(name) + " must have \"...\" everywhere or nowhere");
      }
      entries.push_back(fmt::format("{}{}", name.text, is_group ? "..." : ""));
      is_open = lexer_.accept("|");
      if (is_open && !ellipsis()) expected(lexer_, "\"...\"");
    });
    if (!is_open) return join(entries);
    return entries.empty() ? "..." : join(entries) + " | ...";
  }

  Token word(std::string_view what) {
    if (lexer_.peek().kind != Token::Kind::name) expected(lexer_, what);
    return lexer_.take();
  }

  Token new_name() {
    const Token name = word("a name");
    if (const Status status = usable_name(name.text); !status) lexer_.refuse(name, status.error());
    if (std::ranges::count(taken_, name.text) > 0) {
      lexer_.refuse(name, describe(name) + " already names a parameter, a result or an axis");
    }
    taken_.push_back(name.text);
    return name;
  }

  void within_limit(std::size_t count, std::size_t limit, std::string_view things) const {
    if (count < limit) return;
    lexer_.refuse(lexer_.peek(), fmt::format("the limit of {} {} is passed", limit, things));
  }

  Lexer lexer_;
  Op op_;
  std::vector<std::string_view> taken_;
  std::array<bool, max_axes> is_group_{};
  bool keyword_only_ = false;
  bool omissible_ = false;
};

}  // namespace

void expected(const Lexer& lexer, std::string_view what) {
  lexer.refuse(lexer.peek(), fmt::format("found {}, expected {}", describe(lexer.peek()), what));
}

Argument parse_value(Lexer& lexer, const Parameter& parameter) {
  return parse_value(lexer, takes_integers(parameter) ? ParameterKind::integer : parameter.kind);
}

DType parse_one_dtype(Lexer& lexer) {
  for (const DType dtype : all_dtypes) {
    if (lexer.accept(to_string(dtype))) return dtype;
  }
  expected(lexer, "one dtype, such as float32");
}

Argument parse_value(Lexer& lexer, ParameterKind kind) {
  switch (kind) {
    case ParameterKind::flag:
      if (lexer.accept("true") || lexer.accept("True")) return true;
      if (lexer.accept("false") || lexer.accept("False")) return false;
      expected(lexer, "true or false");
    case ParameterKind::text: {
      if (lexer.peek().kind != Token::Kind::quoted) expected(lexer, "text in double quotes");
      const std::string_view text = lexer.take().text;
      return text.substr(1, text.size() - 2);
    }
    case ParameterKind::dtype:
      return parse_one_dtype(lexer);
    case ParameterKind::integer:
      return static_cast<std::int64_t>(parse_number(lexer, true));
    case ParameterKind::integers: {
      Integers integers;
      expect(lexer, "[");
      list(lexer, "]", [&] {
        if (integers.size() == max_rank) expected(lexer, fmt::format("at most {} items", max_rank));
        integers.push_back(static_cast<std::int64_t>(parse_number(lexer, true)));
      });
      return integers;
    }
    default:
      return parse_number(lexer, false);
  }
}

Status usable_name(std::string_view name) {
  if (!is_identifier(name) || name.size() > longest_name) {
    return decline("{} is not a name of at most {} letters, digits and underscores", quoted(name),
                   longest_name);
  }
  if (is_among(keywords, name)) return decline("{} is a keyword of C++ or Python", quoted(name));
  if (is_among(ours, name) || name.starts_with('_') || name.ends_with('_') ||
      name.starts_with("TILE_") || name.starts_with("opkiln_")) {
    return decline("{} is a name that opkiln keeps for itself", quoted(name));
  }
  return {};
}

bool is_device_function(std::string_view name) { return is_among(device_functions, name); }

Op parse_signature(std::string_view text) {
  if (text.size() > expression::max_length) {
    fail(ErrorCode::invalid_argument, "the signature is past the limit of {} characters",
         expression::max_length);
  }
  try {
    return Parser(text).parse();
  } catch (const Error& error) {
    fail(error.code(), "in the signature, {}", error.what());
  }
}

}  // namespace opkiln::declare

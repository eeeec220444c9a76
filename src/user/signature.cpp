//   signature = name "(" parameter {"," parameter} ")" ["->" (result | "(" [results] ")")]
//   parameter = "*" | ["mut"] name ":" ["mut"] (tensor | setting)
//   tensor    = dtypes "[" [axis {"," axis}] "]" ["?"]
//   setting   = ("number" | "integer" | "flag") ["?" | "=" value]
#include "user/signature.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "expression/expression.hpp"
#include "expression/lexer.hpp"

namespace opkiln::user {
namespace {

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
    expect("(");
    list(")", [&] { parameter(); });
    if (lexer_.accept("-")) {
      expect(">");
      if (lexer_.accept("(")) {
        list(")", [&] { result(); });
      } else {
        result();
      }
    }
    if (lexer_.peek().kind != Token::Kind::end) expected("\"->\" and the results, or the end");
    if (std::ranges::none_of(op_.parameters, is_required_tensor)) {
      lexer_.refuse(name, "the op takes no tensor, expected at least one that is not optional");
    }
    if (op_.results.empty() && std::ranges::none_of(op_.parameters, &Parameter::mutated)) {
      expected("a result, since no tensor is mut");
    }
    return std::move(op_);
  }

 private:
  static bool is_required_tensor(const Parameter& parameter) {
    return parameter.kind == ParameterKind::tensor && !parameter.optional;
  }

  template <class Item>
  void list(std::string_view end, const Item& item) {
    while (!lexer_.accept(end)) {
      item();
      if (!lexer_.accept(",") && lexer_.peek().text != end) {
        expected(fmt::format(R"("," or "{}")", end));
      }
    }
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
    expect(":");
    parameter.mutated |= lexer_.accept("mut");
    parameter.kind = kind();
    if (parameter.kind == ParameterKind::tensor) {
      parameter.dtype_of = model();
      if (parameter.dtype_of.empty()) parameter.dtypes = dtypes();
      parameter.shape = shape(name);
    } else if (parameter.mutated) {
      lexer_.refuse(name, "only a tensor can be mut");
    }
    parameter.optional = lexer_.accept("?");
    const bool has_default =
        parameter.kind != ParameterKind::tensor && !parameter.optional && lexer_.accept("=");
    if (has_default) parameter.default_value = value(parameter.kind);
    if (omissible_ && !has_default && !parameter.optional) {
      lexer_.refuse(name, describe(name) +
                              " is required, so it must come before those that a call "
                              "may leave out");
    }
    omissible_ = has_default || parameter.optional;
    op_.parameters.push_back(std::move(parameter));
  }

  void result() {
    within_limit(op_.results.size(), max_results, "results");
    const Token name = new_name();
    expect(":");
    Result result{.name = std::string(name.text), .dtype_of = model()};
    if (result.dtype_of.empty()) {
      const auto* found = std::ranges::find(all_dtypes, lexer_.peek().text,
                                            [](DType dtype) { return to_string(dtype); });
      if (found == all_dtypes.end()) expected("one dtype, such as float32, or a tensor's name");
      result.dtype = *found;
      lexer_.take();
    }
    result.shape = shape(name);
    op_.results.push_back(std::move(result));
  }

  ParameterKind kind() {
    if (lexer_.accept("number")) return ParameterKind::number;
    if (lexer_.accept("integer")) return ParameterKind::integer;
    return lexer_.accept("flag") ? ParameterKind::flag : ParameterKind::tensor;
  }

  /// Takes the name of an earlier tensor, if one comes next.
  std::string model() {
    const auto found = std::ranges::find(op_.parameters, lexer_.peek().text, &Parameter::name);
    if (found == op_.parameters.end()) return {};
    if (!is_required_tensor(*found)) expected("a dtype, or a tensor that is not optional");
    lexer_.take();
    return found->name;
  }

  DTypeSet dtypes() {
    std::vector<DType> chosen;
    do {
      const std::size_t before = chosen.size();
      std::ranges::copy_if(all_dtypes, std::back_inserter(chosen),
                           [&](DType dtype) { return names_dtype(lexer_.peek().text, dtype); });
      if (chosen.size() == before) {
        expected("a dtype, half, float, index, an earlier tensor, number, integer or flag");
      }
      lexer_.take();
    } while (lexer_.accept("|"));
    // A set is made from a list of fixed length, in which repeats do no harm.
    const auto pick = [&](DType dtype) {
      return std::ranges::count(chosen, dtype) > 0 ? dtype : chosen.front();
    };
    return std::apply([&](auto... each) { return DTypeSet{pick(each)...}; }, all_dtypes);
  }

  std::string shape(const Token& owner) {
    if (!lexer_.accept("[")) expected(fmt::format("\"[\" and the axes of {}", owner.text));
    std::vector<std::string> entries;
    bool has_group = false;
    list("]", [&] {
      within_limit(entries.size(), max_rank, "axes in a tensor");
      const Token name = lexer_.peek();
      const auto index = static_cast<std::size_t>(
          std::ranges::find(op_.axes, name.text, &Axis::name) - op_.axes.begin());
      const bool is_new = index == op_.axes.size();
      if (is_new) within_limit(index, max_axes, "axes");
      static_cast<void>(is_new ? new_name() : lexer_.take());
      const bool is_group = lexer_.accept(".");
      if (is_group && !(lexer_.accept(".") && lexer_.accept("."))) expected("\"...\"");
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
    });
    return join(entries);
  }

  Argument value(ParameterKind kind) {
    if (kind == ParameterKind::flag) {
      if (lexer_.accept("true") || lexer_.accept("True")) return true;
      if (lexer_.accept("false") || lexer_.accept("False")) return false;
      expected("true or false");
    }
    const double sign = lexer_.accept("-") ? -1 : 1;
    const double size = lexer_.peek().number;
    if (lexer_.peek().kind != Token::Kind::number || !std::isfinite(size)) expected("a number");
    const bool is_integer = kind == ParameterKind::integer;
    if (is_integer && (size != std::floor(size) || size >= 0x1p53)) {
      expected("a whole number below 2^53");
    }
    lexer_.take();
    return is_integer ? Argument(static_cast<std::int64_t>(sign * size)) : Argument(sign * size);
  }

  Token word(std::string_view what) {
    if (lexer_.peek().kind != Token::Kind::name) expected(what);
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

  void expect(std::string_view symbol) {
    if (!lexer_.accept(symbol)) expected(quoted(symbol));
  }

  void within_limit(std::size_t count, std::size_t limit, std::string_view things) const {
    if (count < limit) return;
    lexer_.refuse(lexer_.peek(), fmt::format("the limit of {} {} is passed", limit, things));
  }

  [[noreturn]] void expected(std::string_view what) const {
    lexer_.refuse(lexer_.peek(),
                  fmt::format("found {}, expected {}", describe(lexer_.peek()), what));
  }

  expression::Lexer lexer_;
  Op op_;
  std::vector<std::string_view> taken_;
  std::array<bool, max_axes> is_group_{};
  bool keyword_only_ = false;
  bool omissible_ = false;
};

}  // namespace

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

}  // namespace opkiln::user

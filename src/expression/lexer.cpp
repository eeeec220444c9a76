#include "expression/lexer.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <optional>
#include <utility>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace opkiln::expression {
namespace {

constexpr std::string_view spaces = " \t\r\n\f";

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_word_character(char c) { return is_digit(c) || is_identifier({&c, 1}); }
bool is_exponent(char c) { return c == 'e' || c == 'E'; }

/// 16, 8 or 2 after 0x, 0o or 0b, and otherwise 10.
int base_of(std::string_view number) {
  if (number.size() < 2 || number[0] != '0') return 10;
  const int letter = number[1] | ('a' - 'A');
  if (letter == 'x') return 16;
  if (letter == 'o') return 8;
  return letter == 'b' ? 2 : 10;
}

/// Includes any letters that follow, so that "2x" is one bad number.
std::size_t number_length(std::string_view text) {
  std::size_t length = 1;
  for (; length < text.size(); ++length) {
    const char c = text[length];
    const bool signs =
        (c == '+' || c == '-') && is_exponent(text[length - 1]) && base_of(text) == 10;
    if (!signs && c != '.' && !is_word_character(c)) break;
  }
  return length;
}

std::optional<double> read_prefixed(std::string_view digits, int base) {
  if (digits.empty() || digits.ends_with('_') || digits.find("__") != std::string_view::npos) {
    return std::nullopt;
  }
  double value = 0;
  for (const char& c : digits) {
    if (c == '_') continue;
    int digit = 0;
    if (std::from_chars(&c, &c + 1, digit, base).ec != std::errc()) return std::nullopt;
    value = (value * base) + digit;
  }
  return value;
}

/// What a decimal past the range of float64 rounds to: infinity, or zero.
double saturated(const std::string& number) {
  const std::size_t exponent_at = std::min(number.find_first_of("eE"), number.size());
  const std::size_t point = std::min(number.find('.'), exponent_at);
  const double shift =
      static_cast<double>(point) - static_cast<double>(number.find_first_not_of("0."));
  const double exponent =
      exponent_at < number.size() ? std::strtod(&number[exponent_at + 1], nullptr) : 0;
  return shift + exponent > 0 ? HUGE_VAL : 0;
}

std::optional<double> read_decimal(std::string_view text) {
  std::string number;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const bool separates =
        text[i] == '_' && is_digit(text[i - 1]) && i + 1 < text.size() && is_digit(text[i + 1]);
    if (!separates) number += text[i];
  }
  double value = 0;
  const auto [end, error] = std::from_chars(number.data(), number.data() + number.size(), value);
  if (end != number.data() + number.size()) return std::nullopt;
  if (error == std::errc::result_out_of_range) value = saturated(number);
  const bool looks_octal = number[0] == '0' && value != 0 && std::ranges::all_of(number, is_digit);
  return looks_octal ? std::nullopt : std::optional(value);
}

std::optional<std::int64_t> read_integer(std::string_view text, int base) {
  std::string digits(text);
  std::erase(digits, '_');
  std::int64_t value = 0;
  const char* const last = digits.data() + digits.size();
  const auto [end, error] = std::from_chars(digits.data(), last, value, base);
  return end == last && error == std::errc() ? std::optional(value) : std::nullopt;
}

}  // namespace

std::string describe(const Token& token) {
  return token.kind == Token::Kind::end ? "the end" : quoted(token.text);
}

Token Lexer::take() {
  rest_.remove_prefix(std::min(rest_.find_first_not_of(spaces), rest_.size()));
  Token token{Token::Kind::symbol, rest_.substr(0, 1)};
  if (rest_.empty()) {
    token.kind = Token::Kind::end;
  } else if (is_digit(rest_[0]) || (rest_[0] == '.' && rest_.size() > 1 && is_digit(rest_[1]))) {
    token = {Token::Kind::number, rest_.substr(0, number_length(rest_))};
    const int base = base_of(token.text);
    const auto value =
        base == 10 ? read_decimal(token.text) : read_prefixed(token.text.substr(2), base);
    if (!value) refuse(token, describe(token) + " is not a number");
    token.number = *value;
    token.integer = read_integer(token.text.substr(base == 10 ? 0 : 2), base);
  } else if (is_word_character(rest_[0])) {
    token = {Token::Kind::name,
             {rest_.begin(), std::ranges::find_if_not(rest_, is_word_character)}};
  } else if (rest_[0] == '"' && rest_.find('"', 1) != std::string_view::npos) {
    token = {Token::Kind::quoted, rest_.substr(0, rest_.find('"', 1) + 1)};
  } else {
    for (const std::string_view pair : {"<=", ">=", "==", "!=", "**", "//", "<<", ">>"}) {
      if (rest_.starts_with(pair)) token.text = rest_.substr(0, 2);
    }
  }
  rest_.remove_prefix(token.text.size());
  return std::exchange(next_, token);
}

bool Lexer::accept(std::string_view symbol) {
  if (next_.text != symbol) return false;
  take();
  return true;
}

void Lexer::refuse(const Token& token, std::string_view cause) const {
  constexpr std::size_t context = 40;
  const auto offset = static_cast<std::size_t>(token.text.data() - source_.data());
  const std::size_t before = std::min(offset, context);
  std::string excerpt(source_.substr(offset - before, before + context));
  std::ranges::replace_if(excerpt, [](char c) { return c < ' ' || c > '~'; }, ' ');
  fail(ErrorCode::invalid_argument, "at column {}, {}\n  {}\n  {}^", offset + 1, cause, excerpt,
       std::string(before, ' '));
}

}  // namespace opkiln::expression

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace opkiln::expression {

struct Token {
  enum class Kind : std::uint8_t { name, number, quoted, symbol, end };

  Kind kind = Kind::end;
  std::string_view text;  ///< A piece of the source, even at the end.
  double number = 0;
  std::optional<std::int64_t> integer;  ///< Of a number that is written whole, and fits.
};

/// In quotes, or "the end".
std::string describe(const Token& token);

/// Reads tokens as Python does. A character with no meaning is a symbol, for the parser to refuse.
class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) { take(); }

  [[nodiscard]] const Token& peek() const noexcept { return next_; }
  Token take();
  /// Takes the next token if it is `symbol`.
  bool accept(std::string_view symbol);
  /// Throws Error(invalid_argument), showing where `token` stands in the source.
  [[noreturn]] void refuse(const Token& token, std::string_view cause) const;

 private:
  std::string_view source_;
  std::string_view rest_;
  Token next_;
};

}  // namespace opkiln::expression

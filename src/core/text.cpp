#include "core/text.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace opkiln {

std::string join(const std::vector<std::string>& items, std::string_view separator) {
  std::string text;
  for (const std::string& item : items) {
    if (&item != items.data()) text += separator;
    text += item;
  }
  return text;
}

std::string one_of(const std::vector<std::string>& items) {
  if (items.size() < 2) return items.empty() ? "nothing" : items.front();
  return join({items.begin(), items.end() - 1}) + " or " + items.back();
}

std::string quoted(std::string_view text) {
  constexpr std::size_t longest = 200;
  std::string result = "\"";
  for (const char letter : text.substr(0, longest)) {
    if (letter >= ' ' && letter <= '~') {
      result += letter;
    } else {
      result += fmt::format("\\x{:02x}", static_cast<unsigned char>(letter));
    }
  }
  return result + (text.size() > longest ? "...\"" : "\"");
}

bool is_identifier(std::string_view text) noexcept {
  const auto starts = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_';
  };
  return !text.empty() && starts(text.front()) &&
         std::ranges::all_of(text, [&](char c) { return starts(c) || (c >= '0' && c <= '9'); });
}

}  // namespace opkiln

// Pieces of messages.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace opkiln {

std::string join(const std::vector<std::string>& items, std::string_view separator = ", ");
/// "a, b or c".
std::string one_of(const std::vector<std::string>& items);
/// A user's text in quotes, cut short and with unprintable bytes escaped.
std::string quoted(std::string_view text);
/// Whether it is an ASCII letter or underscore followed by those or digits.
bool is_identifier(std::string_view text) noexcept;

/// The `name` of each item.
template <class Items>
std::vector<std::string> names_of(const Items& items) {
  std::vector<std::string> names;
  names.reserve(items.size());
  for (const auto& item : items) names.emplace_back(item.name);
  return names;
}

}  // namespace opkiln

// Reports for people.
#include <fmt/core.h>

#include <algorithm>

#include "report.hpp"

namespace opkiln::cli {
namespace {

struct Spelling {
  const Column& column;

  std::string operator()(std::monostate /*none*/) const { return {}; }
  std::string operator()(bool value) const { return value ? "yes" : "no"; }
  std::string operator()(std::int64_t value) const { return std::to_string(value); }
  std::string operator()(const std::string& value) const { return value; }
  std::string operator()(double value) const {
    if (column.percent) return fmt::format("{:.0f}%", 100 * value);
    return fmt::format("{:.{}f}", value, column.decimals);
  }
  std::string operator()(const Sizes& sizes) const {
    std::string text;
    for (const auto& [name, size] : sizes) {
      text += fmt::format("{}{}={}", text.empty() ? "" : " ", name, size);
    }
    return text;
  }
};

bool is_number(const Value& value) {
  return std::holds_alternative<double>(value) || std::holds_alternative<std::int64_t>(value);
}

/// Numbers line up on the right, and a column with nothing in it is left out.
std::string table_text(const Table& table) {
  std::vector<std::string> lines(table.rows.size() + 1);
  for (std::size_t index = 0; index < table.columns.size(); ++index) {
    const Column& column = table.columns[index];
    if (column.json_only) continue;
    std::vector<std::string> cells{column.heading};
    std::size_t width = 0;
    bool numeric = false;
    for (const std::vector<Value>& row : table.rows) {
      std::string& cell = cells.emplace_back(to_text(row[index], column));
      std::ranges::replace(cell, '\n', ' ');
      width = std::max(width, cell.size());
      numeric = numeric || is_number(row[index]);
    }
    if (width == 0) continue;
    width = std::max(width, column.heading.size());
    for (std::size_t line = 0; line < lines.size(); ++line) {
      lines[line] += numeric ? fmt::format("{:>{}}  ", cells[line], width)
                             : fmt::format("{:<{}}  ", cells[line], width);
    }
  }
  std::string text;
  for (const std::string& line : lines)
    text += line.substr(0, line.find_last_not_of(' ') + 1) + '\n';
  return text;
}

}  // namespace

std::string to_text(const Value& value, const Column& column) {
  return std::visit(Spelling{column}, value);
}

std::string to_text(const Report& report) {
  std::string text;
  const auto start_paragraph = [&] { text += text.empty() ? "" : "\n"; };
  for (const auto& [column, value] : report.facts) {
    text += fmt::format("{}: {}\n", column.heading, to_text(value, column));
  }
  for (const Table& table : report.tables) {
    if (table.json_only || table.rows.empty()) continue;
    start_paragraph();
    text += table_text(table);
  }
  if (!report.notes.empty()) start_paragraph();
  for (const std::string& note : report.notes) text += note + '\n';
  return text;
}

}  // namespace opkiln::cli

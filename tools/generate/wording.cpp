#include "wording.hpp"

#include <fmt/core.h>

#include <cctype>
#include <cmath>
#include <sstream>

namespace opkiln::generate {
namespace {

constexpr std::size_t columns = 100;

std::string sentence(std::string text) {
  if (!text.empty() && text.back() != '.') text += '.';
  return text;
}

std::string tensor_rules(const std::string& shape, const std::string& dtype_of,
                         const std::string& dtypes) {
  const std::string dtype = dtype_of.empty() ? dtypes : fmt::format("the dtype of `{}`", dtype_of);
  return sentence(join({shape.empty() ? "A tensor" : fmt::format("`[{}]`", shape), dtype}, " in "));
}

}  // namespace

std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  std::string text;
  for (const std::string& part : parts) {
    if (!text.empty() && !part.empty()) text += separator;
    text += part;
  }
  return text;
}

std::string replace_all(std::string text, std::string_view from, std::string_view to) {
  for (auto at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
  return text;
}

std::string wrap(std::string_view text, std::string_view prefix, std::string_view hang) {
  std::string wrapped;
  const auto finish = [&wrapped](std::string& line) {
    wrapped += line.erase(line.find_last_not_of(' ') + 1) + '\n';
  };
  std::istringstream lines{std::string(text)};
  for (std::string source; std::getline(lines, source);) {
    std::string line(prefix);
    std::istringstream words(source);
    for (std::string word; std::getline(words, word, ' ');) {
      if (line.size() + word.size() > columns) {
        finish(line);
        line.assign(prefix).append(hang);
      }
      line += word + ' ';
    }
    finish(line);
  }
  return wrapped;
}

std::string camel_case(std::string_view name) {
  std::string text;
  bool starts_word = true;
  for (const char letter : name) {
    if (letter != '_') text += starts_word ? static_cast<char>(std::toupper(letter)) : letter;
    starts_word = letter == '_';
  }
  return text;
}

std::string quote(std::string_view text) {
  const std::string escaped =
      replace_all(replace_all(std::string(text), "\\", "\\\\"), "\"", "\\\"");
  return '"' + replace_all(escaped, "\n", "\\n") + '"';
}

std::string with_commas(const Integers& integers) {
  std::vector<std::string> items;
  for (const std::int64_t integer : integers) items.push_back(std::to_string(integer));
  return join(items, ", ");
}

std::string python_literal(const Argument& value) {
  if (const auto* number = std::get_if<double>(&value)) {
    const std::string text = fmt::format("{}", *number);
    if (!std::isfinite(*number)) return fmt::format("float({})", quote(text));
    return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
  }
  if (const auto* integer = std::get_if<std::int64_t>(&value)) return std::to_string(*integer);
  if (const auto* flag = std::get_if<bool>(&value)) return *flag ? "True" : "False";
  if (const auto* text = std::get_if<std::string_view>(&value)) return quote(*text);
  if (const auto* dtype = std::get_if<DType>(&value)) return quote(to_string(*dtype));
  if (const auto* integers = std::get_if<Integers>(&value)) {
    return fmt::format("({}{})", with_commas(*integers), integers->size() == 1 ? "," : "");
  }
  return "None";
}

bool has_default(const Parameter& parameter) {
  return !std::holds_alternative<std::monostate>(parameter.default_value);
}

bool is_required(const Parameter& parameter) {
  return !parameter.optional && !has_default(parameter);
}

std::string python_default(const Parameter& parameter, std::string_view equals) {
  return is_required(parameter) ? ""
                                : std::string(equals) + python_literal(parameter.default_value);
}

std::string describe(const Parameter& parameter) {
  std::vector<std::string> parts{sentence(parameter.doc)};
  const std::string dtypes = parameter.dtypes.empty() ? "" : to_string(parameter.dtypes);
  if (parameter.kind == ParameterKind::tensor) {
    parts.push_back(tensor_rules(parameter.shape, parameter.dtype_of, dtypes));
  } else if (parameter.kind == ParameterKind::tensor_or_number) {
    if (has_default(parameter)) {
      parts.push_back(sentence(join({"A number, or a tensor", dtypes}, " in ")));
    } else {
      parts.push_back(tensor_rules(parameter.shape, parameter.dtype_of, dtypes));
      parts.emplace_back("Or a number.");
    }
  } else if (!dtypes.empty()) {
    parts.push_back(fmt::format("Takes {}.", dtypes));
  }
  if (parameter.mutated) parts.emplace_back("Written in place.");
  if (std::isfinite(parameter.minimum)) {
    parts.push_back(fmt::format("At least {}.", parameter.minimum));
  }
  if (!parameter.choices.empty()) {
    parts.push_back(fmt::format("One of `{}`.", join(parameter.choices, "`, `")));
  }
  return join(parts, " ");
}

std::string describe(const Op& op, const Result& result) {
  std::vector<std::string> parts{sentence(result.doc)};
  // An op that counts its own results sets their dtypes too.
  const std::string dtype(op.variable_results ? "" : to_string(result.dtype));
  parts.push_back(tensor_rules(result.shape, result.dtype_of, dtype));
  if (op.variable_results) parts.emplace_back("There may be several.");
  if (!result.only_if.empty()) parts.push_back(fmt::format("Only with `{}`.", result.only_if));
  if (!result.may_be.empty()) {
    const std::string inputs = fmt::format("`{}`", join(result.may_be, "` or `"));
    parts.push_back(fmt::format("May be {} itself.", replace_all(inputs, "`*`", "an input")));
  }
  return join(parts, " ");
}

}  // namespace opkiln::generate

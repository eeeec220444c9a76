// JSON to and from text. This is the only file of the library that includes nlohmann-json.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "opkiln/internal/json.hpp"

namespace opkiln::inline internal {
namespace {

constexpr ErrorCode invalid = ErrorCode::invalid_argument;

/// Builds a value from the parser's events. The names of those are nlohmann's.
class Reader {
 public:
  Reader(std::string_view text, std::string_view subject) : text_(text), subject_(subject) {}

  /// Nothing if the text is cut short.
  std::optional<Json> read() {
    if (!nlohmann::json::sax_parse(text_, this)) return std::nullopt;
    return std::move(whole_);
  }

  bool null() { return add({}); }
  bool boolean(bool flag) { return add(flag); }
  bool number_integer(std::int64_t integer) { return add(integer); }
  bool number_unsigned(std::uint64_t integer) { return add(integer); }
  bool number_float(double number, const std::string& /*spelling*/) { return add(number); }
  bool string(const std::string& text) { return add(text); }
  static bool binary(const nlohmann::json::binary_t& /*bytes*/) { return false; }
  bool start_object(std::size_t /*size*/) { return open(Json::Object()); }
  bool start_array(std::size_t /*size*/) { return open(Json::List()); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool key(const std::string& key) {
    count_item();
    if (open_.back().value.find(key) != nullptr) {
      fail(invalid, "in {}, the key {} is given twice", subject_, opkiln::quoted(key));
    }
    open_.back().key = key;
    return true;
  }

  bool parse_error(std::size_t end, const std::string& /*token*/,
                   const nlohmann::json::exception& error) {
    if (dynamic_cast<const nlohmann::json::out_of_range*>(&error) != nullptr) {
      fail(invalid, "in {}, a number is too large for float64", subject_);
    }
    if (end > text_.size()) return false;
    constexpr std::size_t context = 30;
    const std::string_view before = text_.substr(0, end);
    const auto breaks = std::ranges::count(before, '\n');
    fail(invalid, "{} is not valid JSON at {}column {}, after {}", subject_,
         breaks > 0 ? fmt::format("line {}, ", breaks + 1) : "", end - (before.rfind('\n') + 1),
         opkiln::quoted(before.substr(end - std::min(end, context))));
  }

 private:
  void count_item() {
    if (open_.size() > Json::max_depth) {
      fail(invalid, "{} nests past the limit of {} levels", subject_, Json::max_depth);
    }
    if (++items_ > Json::max_items) {
      fail(invalid, "{} is past the limit of {} items", subject_, Json::max_items);
    }
  }

  bool add(Json value) {
    count_item();
    if (open_.empty()) {
      whole_ = std::move(value);
    } else if (auto& [key, parent] = open_.back(); parent.is<Json::List>()) {
      parent.push_back(std::move(value));
    } else {
      parent[key] = std::move(value);
    }
    return true;
  }

  bool open(Json empty) {
    count_item();
    open_.push_back({.value = std::move(empty)});
    return true;
  }

  bool close() {
    Json value = std::move(open_.back().value);
    open_.pop_back();
    return add(std::move(value));
  }

  std::string_view text_;
  std::string_view subject_;
  std::size_t items_ = 0;
  /// The lists and objects that have not ended, each with the key of its next value.
  std::vector<Json::Member> open_;
  Json whole_;
};

struct Writer {
  int indent = 0;
  bool only_ascii = false;
  std::string text;

  void write_scalar(const nlohmann::json& scalar) {
    text += scalar.dump(-1, ' ', only_ascii, nlohmann::json::error_handler_t::replace);
  }

  void start_line(int depth) {
    if (indent > 0) text += fmt::format("\n{:{}}", "", indent * depth);
  }

  template <class Item>
  void write_all(const std::vector<Item>& items, std::string_view brackets, int depth) {
    text += brackets.front();
    for (const Item& item : items) {
      if (&item != items.data()) text += ',';
      start_line(depth + 1);
      write(item, depth + 1);
    }
    if (!items.empty()) start_line(depth);
    text += brackets.back();
  }

  void write(const Json::Member& member, int depth) {
    write_scalar(member.key);
    text += indent > 0 ? ": " : ":";
    write(member.value, depth);
  }

  void write(const Json& value, int depth) {
    if (const auto* items = value.get_if<Json::List>()) return write_all(*items, "[]", depth);
    if (const auto* members = value.get_if<Json::Object>()) return write_all(*members, "{}", depth);
    if (const auto* flag = value.get_if<bool>()) return write_scalar(*flag);
    if (const auto* integer = value.get_if<std::int64_t>()) return write_scalar(*integer);
    if (const auto* large = value.get_if<std::uint64_t>()) return write_scalar(*large);
    if (const auto* number = value.get_if<double>()) return write_scalar(*number);
    if (const auto* string = value.get_if<std::string>()) return write_scalar(*string);
    text += value.is_null() ? "null" : "\"<bytes>\"";
  }
};

}  // namespace

Json Json::parse(std::string_view text, std::string_view subject, std::size_t most) {
  if (text.size() > most) fail(invalid, "{} is past the limit of {} bytes", subject, most);
  // The parser would take one for the end of the text.
  if (text.find('\0') != std::string_view::npos) {
    fail(invalid, "{} has a zero byte, expected UTF-8 text", subject);
  }
  if (std::optional<Json> value = Reader(text, subject).read()) return std::move(*value);
  fail(invalid, "{} is cut short, expected one whole JSON value", subject);
}

bool Json::is_cut_short(std::string_view text) try {
  return !Reader(text, "the text").read();
} catch (const Error&) {
  return false;
}

std::string Json::dump(int indent) const {
  Writer writer{.indent = indent};
  writer.write(*this, 0);
  return std::move(writer.text);
}

std::string Json::shown() const {
  constexpr std::size_t longest = 80;
  Writer writer{.only_ascii = true};
  writer.write(*this, 0);
  return writer.text.size() > longest ? writer.text.substr(0, longest) + "..." : writer.text;
}

}  // namespace opkiln::inline internal

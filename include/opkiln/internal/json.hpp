// JSON values, and the one reader and writer of their text. Not installed, and no part of the API.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "opkiln/tensor.hpp"

namespace opkiln::inline internal {

/// A value of JSON or CBOR. An object keeps its keys in the order that they came. Nearly all of it
/// is out of line, since a JSON library's templates would add ten seconds to each file's build.
class OPKILN_API Json {
 public:
  struct Member;
  using List = std::vector<Json>;
  using Object = std::vector<Member>;
  /// Only CBOR has these.
  struct Bytes {
    std::string data;
  };

  static constexpr std::size_t max_bytes = std::size_t{1} << 20U;
  static constexpr std::size_t max_depth = 16;
  static constexpr std::size_t max_items = 4096;  ///< Keys, values and brackets.

  /// Refuses bad syntax, a key given twice, and text past a limit. Each is an
  /// Error(invalid_argument) that calls the text `subject`, such as "the line".
  static Json parse(std::string_view text, std::string_view subject, std::size_t most = max_bytes);
  /// Whether the text is the start of a value, and ends too soon.
  static bool is_cut_short(std::string_view text);

  Json(std::monostate null = {}) noexcept;
  Json(bool flag) noexcept;
  Json(std::int64_t integer) noexcept;
  Json(std::uint64_t integer) noexcept;
  template <std::integral Integer>
  Json(Integer integer) noexcept : Json(std::int64_t{integer}) {}
  Json(double number) noexcept;  ///< Text has no infinity and no NaN, and writes them as null.
  Json(std::string_view text);
  Json(const std::string& text);
  Json(const char* text);
  Json(Bytes bytes) noexcept;
  Json(List items) noexcept;
  Json(Object members) noexcept;
  Json(std::initializer_list<Member> members);
  Json(DType dtype);
  Json(const Extents& extents);
  Json(const Tensor& layout);  ///< Its dtype, shape, strides and alignment.
  Json(const Json& other);
  Json(Json&& other) noexcept;
  Json& operator=(Json other) noexcept;
  ~Json();

  template <class Items, class Convert = std::identity>
  static Json list(const Items& items, const Convert& convert = {}) {
    Json json = List();
    for (const auto& item : items) json.push_back(convert(item));
    return json;
  }
  template <class Pairs>
  static Json object(const Pairs& pairs);

  /// These two make null an object or a list first. A missing key is added, with null.
  Json& operator[](std::string_view key);
  void push_back(Json item);

  /// Null for a value of another type. An integer is a std::int64_t wherever it fits one.
  template <class T>
  [[nodiscard]] const T* get_if() const noexcept {
    return std::get_if<T>(&value_);
  }
  template <class T>
  [[nodiscard]] bool is() const noexcept {
    return std::holds_alternative<T>(value_);
  }
  [[nodiscard]] bool is_null() const noexcept { return is<std::monostate>(); }
  /// Integers count.
  [[nodiscard]] std::optional<double> number() const noexcept;
  /// Null unless this is an object with that key.
  [[nodiscard]] const Json* find(std::string_view key) const noexcept;

  /// On one line, unless `indent` gives the spaces for each level. Bytes of text that are not
  /// UTF-8, as a path or a compiler's log may have, become U+FFFD.
  [[nodiscard]] std::string dump(int indent = 0) const;
  /// For a message: escaped, and cut short.
  [[nodiscard]] std::string shown() const;

 private:
  std::variant<std::monostate, bool, std::int64_t, std::uint64_t, double, std::string, Bytes, List,
               Object>
      value_;
};

struct Json::Member {
  std::string key;
  Json value;
};

template <class Pairs>
Json Json::object(const Pairs& pairs) {
  Json json = Object();
  for (const auto& [key, value] : pairs) json[key] = value;
  return json;
}

/// Reads a value as the type that a format expects. Anything else is an Error(invalid_argument)
/// that says where: "arguments.x.shape[0] is 4.5, expected a whole number". It borrows the value.
class OPKILN_API JsonField {
 public:
  /// Errors call the whole value `name`, and its members by their keys.
  JsonField(const Json& value, std::string_view name) : value_(&value), path_(name) {}

  [[nodiscard]] const Json& json() const noexcept { return *value_; }
  [[noreturn]] void refuse(std::string_view expected) const;

  [[nodiscard]] std::vector<std::string> keys() const;
  void allow_only(std::initializer_list<std::string_view> allowed) const;
  [[nodiscard]] bool has(std::string_view key) const;
  JsonField operator[](std::string_view key) const;
  [[nodiscard]] std::vector<JsonField> items(
      std::size_t most = std::numeric_limits<std::size_t>::max()) const;

  [[nodiscard]] const std::string& text() const;
  [[nodiscard]] std::vector<std::string> texts() const;
  [[nodiscard]] const std::string& bytes() const;
  [[nodiscard]] bool flag() const;
  [[nodiscard]] double number() const;
  [[nodiscard]] std::int64_t integer() const;
  [[nodiscard]] std::int64_t integer(std::int64_t least, std::int64_t most) const;
  /// An integer from zero that fits the type.
  template <std::integral Integer = std::int64_t>
  [[nodiscard]] Integer count() const {
    using Bound = std::conditional_t<sizeof(Integer) < 8, Integer, std::int64_t>;
    return static_cast<Integer>(integer(0, std::numeric_limits<Bound>::max()));
  }
  [[nodiscard]] DType dtype() const;
  [[nodiscard]] Extents extents() const;
  /// A fake, which is row-major and aligned unless the object says otherwise.
  [[nodiscard]] Tensor tensor() const;

 private:
  template <class T>
  const T& as(std::string_view expected) const;
  [[nodiscard]] JsonField child(const Json& value, std::string_view path) const;

  const Json* value_;
  std::string path_;
  bool is_root_ = true;
};

}  // namespace opkiln::inline internal

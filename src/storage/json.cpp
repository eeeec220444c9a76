#include "opkiln/internal/json.hpp"

#include <algorithm>
#include <utility>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace opkiln::inline internal {
namespace {

constexpr ErrorCode invalid = ErrorCode::invalid_argument;

/// Adds the place to an error of the library's own.
template <class Make>
auto blaming(const std::string& path, const Make& make) try {
  return make();
} catch (const Error& error) {
  fail(invalid, "in {}: {}", path, error.what());
}

}  // namespace

Json::Json(std::monostate /*null*/) noexcept {}
Json::Json(bool flag) noexcept : value_(flag) {}
Json::Json(std::int64_t integer) noexcept : value_(integer) {}
Json::Json(std::uint64_t integer) noexcept : value_(integer) {
  if (std::in_range<std::int64_t>(integer)) *this = static_cast<std::int64_t>(integer);
}
Json::Json(double number) noexcept : value_(number) {}
Json::Json(std::string_view text) : value_(std::string(text)) {}
Json::Json(const std::string& text) : value_(text) {}
Json::Json(const char* text) : value_(std::string(text)) {}
Json::Json(Bytes bytes) noexcept : value_(std::move(bytes)) {}
Json::Json(List items) noexcept : value_(std::move(items)) {}
Json::Json(Object members) noexcept : value_(std::move(members)) {}
Json::Json(std::initializer_list<Member> members) : value_(Object(members)) {}
Json::Json(DType dtype) : Json(to_string(dtype)) {}
Json::Json(const Extents& extents) : Json(list(extents)) {}
Json::Json(const Tensor& layout)
    : Json{{"dtype", layout.dtype},
           {"shape", layout.shape},
           {"strides", layout.strides},
           {"alignment", layout.alignment()}} {}
Json::Json(const Json& other) = default;
Json::Json(Json&& other) noexcept = default;
Json::~Json() = default;

Json& Json::operator=(Json other) noexcept {
  value_ = std::move(other.value_);
  return *this;
}

Json& Json::operator[](std::string_view key) {
  if (is_null()) *this = Object();
  auto& members = std::get<Object>(value_);
  const auto found = std::ranges::find(members, key, &Member::key);
  return (found != members.end() ? *found : members.emplace_back(Member{std::string(key)})).value;
}

void Json::push_back(Json item) {
  if (is_null()) *this = List();
  std::get<List>(value_).push_back(std::move(item));
}

std::optional<double> Json::number() const noexcept {
  if (const auto* integer = get_if<std::int64_t>()) return static_cast<double>(*integer);
  if (const auto* large = get_if<std::uint64_t>()) return static_cast<double>(*large);
  return is<double>() ? std::optional(*get_if<double>()) : std::nullopt;
}

const Json* Json::find(std::string_view key) const noexcept {
  const auto* members = get_if<Object>();
  if (members == nullptr) return nullptr;
  const auto found = std::ranges::find(*members, key, &Member::key);
  return found != members->end() ? &found->value : nullptr;
}

void JsonField::refuse(std::string_view expected) const {
  fail(invalid, "{} is {}, expected {}", path_, value_->shown(), expected);
}

template <class T>
const T& JsonField::as(std::string_view expected) const {
  if (!value_->is<T>()) refuse(expected);
  return *value_->get_if<T>();
}

JsonField JsonField::child(const Json& value, std::string_view path) const {
  JsonField field(value, path);
  field.is_root_ = false;
  return field;
}

std::vector<std::string> JsonField::keys() const {
  std::vector<std::string> keys;
  for (const Json::Member& member : as<Json::Object>("an object")) keys.push_back(member.key);
  return keys;
}

void JsonField::allow_only(std::initializer_list<std::string_view> allowed) const {
  for (const std::string& key : keys()) {
    if (std::ranges::count(allowed, key) > 0) continue;
    fail(invalid, "{} has the unknown key {}, expected {}", path_, quoted(key),
         one_of({allowed.begin(), allowed.end()}));
  }
}

bool JsonField::has(std::string_view key) const {
  as<Json::Object>("an object");
  return value_->find(key) != nullptr;
}

JsonField JsonField::operator[](std::string_view key) const {
  if (!has(key)) fail(invalid, "{} lacks the key {}", path_, quoted(key));
  // Each item of a list gets a copy of the path, so a long key is cut.
  return child(*value_->find(key), fmt::format("{}{:.64}", is_root_ ? "" : path_ + '.', key));
}

std::vector<JsonField> JsonField::items(std::size_t most) const {
  const auto& list = as<Json::List>("a list");
  if (list.size() > most) refuse(fmt::format("a list of at most {} items", most));
  std::vector<JsonField> fields;
  for (const Json& item : list) {
    fields.push_back(child(item, fmt::format("{}[{}]", path_, fields.size())));
  }
  return fields;
}

const std::string& JsonField::text() const { return as<std::string>("text"); }
const std::string& JsonField::bytes() const { return as<Json::Bytes>("a byte string").data; }
bool JsonField::flag() const { return as<bool>("true or false"); }
double JsonField::number() const {
  if (const auto number = value_->number()) return *number;
  refuse("a number");
}
std::int64_t JsonField::integer() const { return as<std::int64_t>("a whole number below 2^63"); }

std::int64_t JsonField::integer(std::int64_t least, std::int64_t most) const {
  const auto* integer = value_->get_if<std::int64_t>();
  if (integer == nullptr || *integer < least || *integer > most) {
    refuse(fmt::format("a whole number from {} to {}", least, most));
  }
  return *integer;
}

std::vector<std::string> JsonField::texts() const {
  std::vector<std::string> texts;
  for (const JsonField& item : items()) texts.push_back(item.text());
  return texts;
}

DType JsonField::dtype() const {
  const std::string& name = text();
  return blaming(path_, [&] { return parse_dtype(name); });
}

Extents JsonField::extents() const {
  Extents list;
  for (const JsonField& item : items(max_rank)) list.push_back(item.integer());
  return list;
}

Tensor JsonField::tensor() const {
  as<Json::Object>(R"(a tensor, as in {"dtype":"bfloat16","shape":[8,64]})");
  const JsonField& self = *this;
  const DType type = self["dtype"].dtype();
  const Extents shape = self["shape"].extents();
  const Extents strides = has("strides") ? self["strides"].extents() : row_major_strides(shape);
  if (strides.size() != shape.size()) self["strides"].refuse("one stride for each axis");
  const std::int64_t bytes = has("alignment") ? self["alignment"].integer() : max_alignment;
  if (bytes <= 0 || (bytes & (bytes - 1)) != 0) self["alignment"].refuse("a power of two");
  const auto alignment = static_cast<int>(std::min<std::int64_t>(bytes, max_alignment));
  return blaming(path_, [&] { return Tensor::fake(shape, type, strides, alignment); });
}

}  // namespace opkiln::inline internal

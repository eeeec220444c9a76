#include "storage/cbor_file.hpp"

#include <bit>
#include <utility>

#include "core/fail.hpp"

namespace opkiln {
namespace {

/// What an item starts with (RFC 8949, section 3).
struct Head {
  enum Type : std::uint8_t { positive, negative, bytes, text, array, map, tag, simple };
  enum Simple : std::uint8_t { no = 20, yes, null };

  Type type;
  std::uint64_t argument;
  unsigned size =
      0;  ///< Of the argument, in bytes. One below 24 may lie in the first byte instead.
};

[[noreturn]] void refuse(std::string_view cause) {
  fail(ErrorCode::invalid_argument, "its payload is damaged: {}", cause);
}

class Decoder {
 public:
  explicit Decoder(SealedFile& file) : file_(file) {
    value = read_item(0);
    if (position_ != file.size()) refuse("it goes on after its value");
  }

  Json value;
  std::vector<BulkReader::Extent> bulk;

 private:
  /// Returns where those bytes are.
  std::uint64_t skip(std::uint64_t size) {
    if (size > file_.size() - position_) refuse("it ends inside a value");
    return std::exchange(position_, position_ + size);
  }

  std::string read(std::uint64_t size) {
    const std::uint64_t offset = skip(size);
    std::string bytes(size, '\0');
    file_.read(offset, bytes.data(), size);
    return bytes;
  }

  Head read_head() {
    const unsigned first = static_cast<unsigned char>(read(1)[0]);
    const unsigned low = first % 32;
    const auto type = static_cast<Head::Type>(first / 32);
    if (low > 27 || type == Head::tag) refuse("it has a tag, or a value of no stated length");
    if (low < 24) return {type, low};
    Head head{type, 0, 1U << (low - 24)};
    for (const unsigned char byte : read(head.size)) head.argument = (head.argument << 8U) | byte;
    return head;
  }

  static Json simple_value(const Head& head) {
    if (head.size == 8) return std::bit_cast<double>(head.argument);
    if (head.size == 4)
      return double{std::bit_cast<float>(static_cast<std::uint32_t>(head.argument))};
    if (head.size == 2) {
      const auto bits = static_cast<std::uint16_t>(head.argument);
      return load_element(&bits, DType::float16);
    }
    if (head.argument == Head::no || head.argument == Head::yes) return head.argument == Head::yes;
    if (head.argument != Head::null) refuse("it has a simple value that JSON lacks");
    return {};
  }

  Json::Member read_member(std::size_t depth) {
    const Head key = read_head();
    if (key.type != Head::text) refuse("it has a key that is no text");
    std::string name = read(key.argument);
    if (name != bulk_key) return {std::move(name), read_item(depth)};
    const Head head = read_head();
    if (head.type != Head::bytes) refuse(fmt::format("its {} are no byte string", bulk_key));
    bulk.push_back({skip(head.argument), head.argument});
    return {std::move(name), bulk.size() - 1};
  }

  Json read_item(std::size_t depth) {
    const Head head = read_head();
    if (head.type == Head::positive) return head.argument;
    if (head.type == Head::negative) {
      if (!std::in_range<std::int64_t>(head.argument)) refuse("it has an integer below -2^63");
      return -1 - static_cast<std::int64_t>(head.argument);
    }
    if (head.type == Head::bytes) return Json::Bytes{read(head.argument)};
    if (head.type == Head::text) return read(head.argument);
    if (head.type == Head::simple) return simple_value(head);
    if (depth == Json::max_depth) {
      refuse(fmt::format("it nests past the limit of {} levels", Json::max_depth));
    }
    if (head.type == Head::array) {
      Json::List items;
      while (items.size() < head.argument) items.push_back(read_item(depth + 1));
      return items;
    }
    Json::Object members;
    while (members.size() < head.argument) members.push_back(read_member(depth + 1));
    return members;
  }

  SealedFile& file_;
  std::uint64_t position_ = 0;
};

class Encoder {
 public:
  Encoder(const Json& value, std::span<const BulkSource> bulk, const ByteSink& sink)
      : bulk_(bulk), sink_(sink) {
    write_item(value);
    sink(pending_);
  }

 private:
  /// In its shortest form, unless it states a size.
  void write_head(Head head) {
    if (head.size == 0 && head.argument >= 24) {
      head.size = std::bit_ceil(static_cast<unsigned>(std::bit_width(head.argument) + 7) / 8);
    }
    const std::uint64_t low = head.size == 0 ? head.argument : 24 + std::countr_zero(head.size);
    pending_ += static_cast<char>((head.type * std::uint64_t{32}) + low);
    for (unsigned byte = head.size; byte-- > 0;) {
      pending_ += static_cast<char>(head.argument >> (8 * byte));
    }
  }

  void write_string(Head::Type type, const std::string& bytes) {
    write_head({type, bytes.size()});
    pending_ += bytes;
  }

  void write_member(const Json::Member& member) {
    write_string(Head::text, member.key);
    if (member.key != bulk_key) return write_item(member.value);
    const BulkSource& source = bulk_[JsonField(member.value, bulk_key).count<std::size_t>()];
    write_head({Head::bytes, source.size});
    sink_(std::exchange(pending_, {}));
    source.produce(sink_);
  }

  void write_item(const Json& value) {
    if (const auto* members = value.get_if<Json::Object>()) {
      write_head({Head::map, members->size()});
      for (const Json::Member& member : *members) write_member(member);
    } else if (const auto* items = value.get_if<Json::List>()) {
      write_head({Head::array, items->size()});
      for (const Json& item : *items) write_item(item);
    } else if (const auto* text = value.get_if<std::string>()) {
      write_string(Head::text, *text);
    } else if (const auto* bytes = value.get_if<Json::Bytes>()) {
      write_string(Head::bytes, bytes->data);
    } else {
      write_head(scalar_head(value));
    }
  }

  static Head scalar_head(const Json& value) {
    if (const auto* integer = value.get_if<std::int64_t>()) {
      const auto bits = static_cast<std::uint64_t>(*integer);
      return *integer < 0 ? Head{Head::negative, ~bits} : Head{Head::positive, bits};
    }
    if (const auto* large = value.get_if<std::uint64_t>()) return {Head::positive, *large};
    if (const auto* number = value.get_if<double>()) {
      return {Head::simple, std::bit_cast<std::uint64_t>(*number), sizeof(double)};
    }
    const auto* flag = value.get_if<bool>();
    if (flag == nullptr) return {Head::simple, Head::null};
    return {Head::simple, *flag ? Head::yes : Head::no};
  }

  std::span<const BulkSource> bulk_;
  const ByteSink& sink_;
  std::string pending_;  ///< Passed on before each long byte string, and at the end.
};

}  // namespace

void write_cbor(const std::string& path, FileFormat format, const Json& value,
                std::span<const BulkSource> bulk) {
  write_sealed(path, format, [&](const ByteSink& sink) { const Encoder all(value, bulk, sink); });
}

void read_cbor(const std::string& path, FileFormat format,
               const std::function<void(const JsonField&, const BulkReader&)>& take) {
  SealedFile file(path, format);
  try {
    Decoder decoder(file);
    take(JsonField(decoder.value, "its payload"), BulkReader(file, std::move(decoder.bulk)));
  } catch (const Error& error) {
    fail(ErrorCode::io, "cannot load {}: {}", path, error.what());
  }
}

}  // namespace opkiln

#include "core/cbor_file.hpp"

#include <nlohmann/json.hpp>
#include <utility>

#include "core/fail.hpp"

namespace opkiln {
namespace {

using Json = nlohmann::json;

constexpr std::size_t max_depth = 16;

[[noreturn]] void refuse(std::string_view cause) {
  fail(ErrorCode::invalid_argument, "its payload is damaged: {}", cause);
}

/// What an item starts with (RFC 8949, section 3).
struct Head {
  enum Type : std::uint8_t { number = 0, bytes = 2, text, array, map, tag };

  /// The shortest form is that of a number, but for its type.
  void append_to(std::string& encoded) const {
    const std::size_t first = encoded.size();
    Json::to_cbor(argument, encoded);
    encoded[first] = static_cast<char>(encoded[first] + (type * 32));
  }

  unsigned type;
  std::uint64_t argument;
};

/// Copies a payload for the decoder, with a number in place of each long byte string. The decoder
/// recurses without limit, even within a string of no stated length, so this also checks the depth.
class Walker {
 public:
  explicit Walker(SealedFile& file) : file_(file) {
    copy_item(0);
    if (position_ != file.size()) refuse("it goes on after its value");
  }

  std::string copied;
  std::vector<BulkReader::Extent> bulk;

 private:
  /// Returns where those bytes are.
  std::uint64_t skip(std::uint64_t size) {
    if (size > file_.size() - position_) refuse("it ends inside a value");
    return std::exchange(position_, position_ + size);
  }

  std::string_view copy(std::uint64_t size) {
    const std::uint64_t offset = skip(size);
    const std::size_t start = copied.size();
    copied.resize(start + size);
    file_.read(offset, copied.data() + start, size);
    return std::string_view(copied).substr(start);
  }

  Head copy_head() {
    const unsigned first = static_cast<unsigned char>(copy(1)[0]);
    const unsigned low = first % 32;
    Head head{first / 32, low < 24 ? low : 0};
    if (low > 27 || head.type == Head::tag) refuse("it has a tag, or a value of no stated length");
    for (const unsigned char byte : copy(low < 24 ? 0 : 1U << (low - 24))) {
      head.argument = (head.argument << 8U) | byte;
    }
    return head;
  }

  void number_bulk() {
    const std::size_t start = copied.size();
    const auto [type, size] = copy_head();
    if (type != Head::bytes) refuse(fmt::format("its {} are no byte string", bulk_key));
    copied.resize(start);
    Head{Head::number, bulk.size()}.append_to(copied);
    bulk.push_back({skip(size), size});
  }

  /// Returns whether it was the key of a long byte string.
  bool copy_item(std::size_t depth) {
    const auto [type, count] = copy_head();
    if (type == Head::bytes || type == Head::text) return copy(count) == bulk_key;
    if (type != Head::array && type != Head::map) return false;
    if (depth == max_depth) refuse(fmt::format("it nests past the limit of {} levels", max_depth));
    for (std::uint64_t item = 0; item < count; ++item) {
      if (type == Head::map && copy_item(depth + 1)) {
        number_bulk();
      } else {
        copy_item(depth + 1);
      }
    }
    return false;
  }

  SealedFile& file_;
  std::uint64_t position_ = 0;
};

/// Appends to `encoded`, and passes that on before each long byte string.
void encode(const Json& value, std::span<const BulkSource> bulk, std::string& encoded,
            const ByteSink& sink) {
  if (bulk.empty() || !value.is_structured()) return Json::to_cbor(value, encoded);
  Head{value.is_object() ? Head::map : Head::array, value.size()}.append_to(encoded);
  for (auto item = value.begin(); item != value.end(); ++item) {
    if (value.is_object()) Json::to_cbor(item.key(), encoded);
    if (value.is_object() && item.key() == bulk_key) {
      const BulkSource& source = bulk[item->get<std::size_t>()];
      Head{Head::bytes, source.size}.append_to(encoded);
      sink(std::exchange(encoded, {}));
      source.produce(sink);
    } else {
      encode(*item, bulk, encoded, sink);
    }
  }
}

}  // namespace

void write_cbor(const std::string& path, FileFormat format, const Json& value,
                std::span<const BulkSource> bulk) {
  write_sealed(path, format, [&](const ByteSink& sink) {
    std::string encoded;
    encode(value, bulk, encoded, sink);
    sink(encoded);
  });
}

void read_cbor(const std::string& path, FileFormat format,
               const std::function<void(const Json&, const BulkReader&)>& take) {
  SealedFile file(path, format);
  try {
    Walker walker(file);
    take(Json::from_cbor(walker.copied), BulkReader(file, std::move(walker.bulk)));
  } catch (const Json::exception& error) {
    fail(ErrorCode::io, "{} is damaged: {}", path, error.what());
  } catch (const Error& error) {
    fail(ErrorCode::io, "cannot load {}: {}", path, error.what());
  }
}

}  // namespace opkiln

// Sealed files whose payload is one CBOR value.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "opkiln/internal/json.hpp"
#include "storage/sealed_file.hpp"

namespace opkiln {

/// A byte string under this key may be gigabytes long, so it is never held in a JSON value. There,
/// a number stands for it.
inline constexpr const char* bulk_key = "bytes";

struct BulkSource {
  std::uint64_t size = 0;
  std::function<void(const ByteSink&)> produce;
};

/// The numbers in `value` are places in `bulk`.
void write_cbor(const std::string& path, FileFormat format, const Json& value,
                std::span<const BulkSource> bulk = {});

/// The long byte strings of an open file, by the numbers that stand for them.
class BulkReader {
 public:
  struct Extent {
    std::uint64_t offset;
    std::uint64_t size;
  };

  BulkReader(SealedFile& file, std::vector<Extent> extents)
      : file_(file), extents_(std::move(extents)) {}

  [[nodiscard]] std::uint64_t size(std::size_t number) const { return extents_[number].size; }
  void read(std::size_t number, void* to) const {
    file_.read(extents_[number].offset, to, size(number));
  }

 private:
  SealedFile& file_;
  std::vector<Extent> extents_;
};

/// Every refusal, even one that `take` throws, becomes an Error(io) that names the file.
void read_cbor(const std::string& path, FileFormat format,
               const std::function<void(const JsonField&, const BulkReader&)>& take);

}  // namespace opkiln

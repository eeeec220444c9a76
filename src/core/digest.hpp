#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace opkiln {

inline constexpr std::size_t digest_length = 32;

/// XXH3's 128 bits in hexadecimal. It detects accidents, not forgery.
std::string digest(std::string_view bytes);
/// Its 64-bit form.
std::uint64_t short_digest(std::string_view bytes);

/// digest(), of bytes that come in pieces.
class Digester {
 public:
  Digester();
  Digester(const Digester&) = delete;
  Digester& operator=(const Digester&) = delete;
  ~Digester();

  void add(std::string_view bytes);
  [[nodiscard]] std::string digest() const;
  [[nodiscard]] std::uint64_t size() const { return size_; }

 private:
  struct State;
  std::unique_ptr<State> state_;
  std::uint64_t size_ = 0;
};

}  // namespace opkiln

#include "core/digest.hpp"

#include <fmt/core.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace opkiln {
namespace {

std::string to_text(XXH128_hash_t hash) {
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

}  // namespace

std::string digest(std::string_view bytes) {
  return to_text(XXH3_128bits(bytes.data(), bytes.size()));
}

std::uint64_t short_digest(std::string_view bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}

struct Digester::State : XXH3_state_t {};

Digester::Digester() : state_(std::make_unique<State>()) { XXH3_128bits_reset(state_.get()); }
Digester::~Digester() = default;

void Digester::add(std::string_view bytes) {
  XXH3_128bits_update(state_.get(), bytes.data(), bytes.size());
  size_ += bytes.size();
}

std::string Digester::digest() const { return to_text(XXH3_128bits_digest(state_.get())); }

}  // namespace opkiln

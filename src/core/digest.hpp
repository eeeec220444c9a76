#pragma once

#include <string>
#include <string_view>

namespace opkiln {

inline constexpr std::size_t digest_length = 32;

/// XXH3's 128 bits in hexadecimal. It detects accidents, not forgery.
std::string digest(std::string_view bytes);

}  // namespace opkiln

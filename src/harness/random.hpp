#pragma once

#include <cstdint>

#include "opkiln/tensor.hpp"

namespace opkiln::harness {

/// The `index`th number of a SplitMix64 sequence, so that threads need share no state.
constexpr std::uint64_t random_bits(std::uint64_t seed, std::uint64_t index) noexcept {
  std::uint64_t bits = seed + ((index + 1) * 0x9E3779B97F4A7C15);
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31U);
}

/// Gives a host tensor standard normal values, or integers in [0, 128). They follow from the seed
/// and the layout, whatever the number of threads.
void randomize(const Tensor& tensor, std::uint64_t seed);

}  // namespace opkiln::harness

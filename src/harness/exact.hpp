// Running an op's reference.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "opkiln/problem.hpp"

namespace opkiln::harness {

struct ExactElement {
  std::int64_t index = 0;  ///< In row-major order.
  double value = 0;
};
/// By rising index. One that the reference set twice is there twice.
using ExactElements = std::vector<ExactElement>;

/// By slot: a sample of each result, and all that is written to each mutated tensor.
std::array<ExactElements, slot_count> run_reference(const Problem& problem, const Call& host,
                                                    std::uint64_t seed);

/// Those that the reference gives among a result's `indices`, which rise.
ExactElements exact_elements(const Problem& problem, const Call& host, Slot slot,
                             std::span<const std::int64_t> indices);

}  // namespace opkiln::harness

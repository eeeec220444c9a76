#pragma once

#include <cstdint>

#include "opkiln/tensor.hpp"
#include "tile/exact_functions.cuh"

namespace opkiln::harness {

using tile::fn::random_bits;

/// Gives a host tensor standard normal values, or integers in [0, 128). They follow from the seed
/// and the layout, whatever the number of threads.
void randomize(const Tensor& tensor, std::uint64_t seed);

}  // namespace opkiln::harness

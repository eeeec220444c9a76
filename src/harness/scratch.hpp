#pragma once

#include <cstdint>

#include "harness/arena.hpp"
#include "harness/subject.hpp"

namespace opkiln::harness {

/// Gives the input tensors of a host call valid random values.
void randomize_inputs(const Call& host, std::uint64_t seed);

/// A call's tensors as every run finds them, in host memory that nothing runs on: inputs copied or
/// random with poison round them, outputs poisoned, and canaries round all that the call writes.
struct Scratch {
  explicit Scratch(const Subject& subject);

  Arena arena;
  Buffer image;
  Call host;  ///< Over the image.
};

}  // namespace opkiln::harness

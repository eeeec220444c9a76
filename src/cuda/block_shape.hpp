// The block of a kernel whose size only the compiler knows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "opkiln/artifact.hpp"
#include "opkiln/launch.hpp"

namespace opkiln::cuda {

struct BlockShape {
  std::uint32_t threads = 0;
  std::size_t shared_bytes = 0;
  std::size_t entry = 0;
};

/// From the mangled names of the empty kernels `opkiln_block_shape<threads, shared_bytes, entry>`,
/// if the code has any. Needs no GPU.
std::vector<BlockShape> block_shapes_of(const Artifact& artifact);

/// Gives each launch the shape of its entry.
void apply(std::span<const BlockShape> shapes, std::span<Launch> launches) noexcept;

}  // namespace opkiln::cuda

// What the host and the GPU probes agree on.
#pragma once

namespace probes {

struct Parameters {
  unsigned* memory;
  int steps;
};

inline constexpr int block_threads = 256;
inline constexpr int loads_per_thread = 8;  // Of 16 bytes each.
inline constexpr int fmas_per_step = 256;   // For each thread.
inline constexpr int mmas_per_step = 8;     // For each warp, of m16n8k16.
inline constexpr int wgmmas_per_step = 4;   // For each warpgroup, of m64n256k16.

}  // namespace probes

// Sending a few bytes to another block of a cluster, with no cluster-wide barrier.
#pragma once

#include "tile/barrier.cuh"

namespace tile::detail {

/// Partial results for one row: one or two words.
template <int count>
struct alignas(4 * count) Message {
  /// Writes it to `to` in the shared memory of `block`, and counts the bytes on that one's barrier.
  TILE_DEVICE void send(Message& to, const Barrier& barrier, u32 block) const {
    const u32 address = address_in_block(shared_address(&to), block);
    const u32 counter = address_in_block(barrier.address(), block);
    if constexpr (count == 1) {
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
                   :
                   : "r"(address), "f"(values[0]), "r"(counter)
                   : "memory");
    } else {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];"
          :
          : "r"(address), "f"(values[0]), "f"(values[1]), "r"(counter)
          : "memory");
    }
  }

  float values[count];
};

}  // namespace tile::detail

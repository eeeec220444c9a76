// The warp-wide matrix instructions and asynchronous copies of sm_80 and later.
#pragma once

#include "tile/grid.cuh"

namespace tile {

/// Which mma operand a Fragment is, A or B. It sets the register order of the 8 x 8 blocks: on the
/// left the row varies fastest, and on the right k does.
enum class Side { left, right };

/// 16 rows by 16 of k, as four 8 x 8 blocks.
struct Fragment {
  u32 blocks[4];
};

/// ldmatrix.x4. Lane l gives the address of row l % 8 of block l / 8. `transposes` adds .trans.
template <bool transposes>
TILE_DEVICE Fragment load_fragment(u32 address) {
  Fragment fragment;
  u32* b = fragment.blocks;
  if constexpr (transposes) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                 : "r"(address)
                 : "memory");
  }
  return fragment;
}

/// The same for two blocks, whose addresses come from the first 16 lanes.
template <bool transposes>
TILE_DEVICE void load_blocks(u32 (&blocks)[2], u32 address) {
  if constexpr (transposes) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(blocks[0]), "=r"(blocks[1])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(blocks[0]), "=r"(blocks[1])
                 : "r"(address)
                 : "memory");
  }
}

/// The reverse of load_fragment.
TILE_DEVICE void store_fragment(u32 address, const Fragment& fragment) {
  const u32* b = fragment.blocks;
  if constexpr (is_hopper) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3])
                 : "memory");
  } else {
    __syncwarp();  // As stmatrix does, it follows the warp's earlier reads.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 row = __shfl_sync(all_lanes, address, 8 * i + lane_index() / 4);
      asm volatile("st.shared.b32 [%0], %1;" ::"r"(row + lane_index() % 4 * 4), "r"(b[i])
                   : "memory");
    }
  }
}

/// Transposes one 8 x 8 block of a Fragment.
TILE_DEVICE u32 transpose_block(u32 block) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(block));
  return block;
}

/// Like store_fragment, with each block transposed.
TILE_DEVICE void store_transposed_fragment(u32 address, Fragment fragment) {
  u32* b = fragment.blocks;
  if constexpr (is_hopper) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
        "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3])
        : "memory");
  } else {
#pragma unroll
    for (u32& block : fragment.blocks) block = transpose_block(block);
    store_fragment(address, fragment);
  }
}

/// The 16 columns from `k` on of a warp's accumulators, as a left operand.
template <class T, int count>
TILE_DEVICE Fragment rounded_fragment(const float (&sums)[count], int k = 0) {
  const float* values = sums + k / 2;
  return {pack_pair<T>(values[0], values[1]), pack_pair<T>(values[2], values[3]),
          pack_pair<T>(values[4], values[5]), pack_pair<T>(values[6], values[7])};
}

/// d[16, 8] += left · rightᵀ, where `first` and `second` are the right operand's two 8 x 8 blocks.
template <class T>
TILE_DEVICE void mma_eight_columns(float* d, const Fragment& left, u32 first, u32 second) {
  const u32* a = left.blocks;
#define TILE_MMA(type)                                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(first), "r"(second))
  if constexpr (is_same<T, bfloat16>) {
    TILE_MMA("bf16");
  } else {
    TILE_MMA("f16");
  }
#undef TILE_MMA
}

/// sums[16, 16] += left · rightᵀ. Lane l holds sums[4 j + 2 h + e] at row l / 4 + 8 h and column
/// 8 j + 2 (l % 4) + e.
template <class T>
TILE_DEVICE void mma(float* sums, const Fragment& left, const Fragment& right) {
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    mma_eight_columns<T>(sums + 4 * j, left, right.blocks[2 * j], right.blocks[2 * j + 1]);
  }
}

/// The maximum over a quad: the four lanes that share an accumulator row.
TILE_DEVICE float quad_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(all_lanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(all_lanes, value, 2));
}

/// A 4 x 4 transpose within a quad: lane i ends with word i of each lane, in lane order.
TILE_DEVICE void transpose_in_quad(u32 (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = (lane_index() & bit) != 0;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if ((low & bit) != 0) continue;
      const u32 got = __shfl_xor_sync(all_lanes, upper ? words[low] : words[low + bit], bit);
      words[low] = upper ? got : words[low];
      words[low + bit] = upper ? words[low + bit] : got;
    }
  }
}

/// Starts copying 16 bytes to shared memory.
TILE_DEVICE void copy_async(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}
/// Only the first `bytes` are read from `from`; the rest are zeros.
template <bool is_read_once = false>
TILE_DEVICE void copy_async(u32 to, const void* from, int bytes) {
  if constexpr (is_read_once) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to),
                 "l"(from), "r"(bytes), "l"(read_once_policy())
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
                 : "memory");
  }
}
/// The same in pieces of 4 or 8 bytes, for a source that is aligned only to that.
template <int piece_bytes>
TILE_DEVICE void copy_pieces_async(u32 to, const void* from, int bytes) {
#pragma unroll
  for (int at = 0; at < 16; at += piece_bytes) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to + at),
                 "l"(static_cast<const u8*>(from) + at), "n"(piece_bytes),
                 "r"(clamp(bytes - at, 0, piece_bytes))
                 : "memory");
  }
}
/// Starts copying one T, of 4, 8 or 16 bytes, to shared memory.
template <class T>
TILE_DEVICE void copy_word_async(T* to, const T* from) {
  if constexpr (sizeof(T) == 16) {
    copy_async(shared_address(to), from);
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(from),
                 "n"(int{sizeof(T)})
                 : "memory");
  }
}
TILE_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most `pending` of this thread's committed cp.async groups are unfinished.
template <int pending>
TILE_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

}  // namespace tile

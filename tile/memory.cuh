// Whole-vector access to global memory. The instructions are volatile, so that the compiler
// cannot lift them above wait_for_predecessor().
#pragma once

#include "tile/numeric.cuh"

namespace tile {

/// `address` is aligned to the vector's size, or to 16 bytes if that is less.
template <int count, class T>
TILE_DEVICE Vector<T, count> load_vector(const T* address) {
  Vector<T, count> vector;
  u32* w = vector.words;
  if constexpr (vector.word_count == 1) {
    asm volatile("ld.global.b32 %0, [%1];" : "=r"(w[0]) : "l"(address) : "memory");
  } else if constexpr (vector.word_count == 2) {
    asm volatile("ld.global.v2.b32 {%0, %1}, [%2];"
                 : "=r"(w[0]), "=r"(w[1])
                 : "l"(address)
                 : "memory");
  } else {
#pragma unroll
    for (int i = 0; i < vector.word_count; i += 4) {
      const u32* from = reinterpret_cast<const u32*>(address) + i;
      asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(w[i]), "=r"(w[i + 1]), "=r"(w[i + 2]), "=r"(w[i + 3])
                   : "l"(from)
                   : "memory");
    }
  }
  return vector;
}

template <class T, int count>
TILE_DEVICE void store_vector(T* address, const Vector<T, count>& vector) {
  const u32* w = vector.words;
  if constexpr (Vector<T, count>::word_count == 1) {
    asm volatile("st.global.b32 [%0], %1;" ::"l"(address), "r"(w[0]) : "memory");
  } else if constexpr (Vector<T, count>::word_count == 2) {
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(address), "r"(w[0]), "r"(w[1])
                 : "memory");
  } else {
#pragma unroll
    for (int i = 0; i < Vector<T, count>::word_count; i += 4) {
      asm volatile(
          "st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(reinterpret_cast<u32*>(address) + i),
          "r"(w[i]), "r"(w[i + 1]), "r"(w[i + 2]), "r"(w[i + 3])
          : "memory");
    }
  }
}

/// A predicated 16-byte store, with no branch.
template <class T, int count>
TILE_DEVICE void store_vector_if(bool stores, T* address, const Vector<T, count>& vector) {
  static_assert(sizeof(vector) == 16);
  const u32* w = vector.words;
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(
          address),
      "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(int{stores})
      : "memory");
}

/// Safe before wait_for_predecessor(): every write goes through L2, so nothing there goes stale.
TILE_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

TILE_DEVICE void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

/// The evict-first L2 policy, for data that one SM reads once. Any cache hint keeps neighbouring
/// SMs from sharing a request, so never give one for data that several of them read.
TILE_DEVICE u64 read_once_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

TILE_DEVICE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

template <class T>
TILE_DEVICE T& shared_at(u32 address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

}  // namespace tile

// Hopper's warpgroup matrix instruction: sums[64, n] += left[64, 16] · right[n, 16]ᵀ, with the
// right operand in shared memory and the left there or in registers. It runs asynchronously,
// between wgmma_begin() and wgmma_wait(). With float8 the depth is 32, and both sides are k-major.
//
// Thread t holds, for each 8 columns j, sums[4 j + 2 h + e] at row 16 (t / 32) + t % 32 / 4 + 8 h
// and column 8 j + 2 (t % 4) + e.
#pragma once

#include "tile/mma.cuh"

namespace tile {

TILE_DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TILE_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until at most `pending` committed groups are unfinished.
template <int pending>
TILE_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}

/// Keeps the compiler from moving uses of the sums across the waits around them.
template <int count>
TILE_DEVICE void pin_registers(float (&sums)[count]) {
#pragma unroll
  for (int i = 0; i < count; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

TILE_DEVICE void pin_registers(Fragment& fragment) {
#pragma unroll
  for (u32& block : fragment.blocks) asm volatile("" : "+r"(block)::"memory");
}

/// Zeroes operands whose first values go unused, as when the first product replaces the sums.
/// Before 12.9, ptxas serialises any wgmma whose registers may be uninitialised.
template <class T, int count>
TILE_DEVICE void define_registers([[maybe_unused]] T (&operands)[count]) {
#if TILE_COMPILER_VERSION < 1209
#pragma unroll
  for (int i = 0; i < count; ++i) {
    operands[i] = {};
    if constexpr (is_same<T, Fragment>) pin_registers(operands[i]);
  }
  if constexpr (is_same<T, float>) pin_registers(operands);
#endif
}

/// Moves registers between the warpgroups of a block. Each calls one of these, all its threads
/// together.
template <int count>
TILE_DEVICE void shrink_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count));
}
template <int count>
TILE_DEVICE void grow_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count));
}

// The asm names every accumulator register, so each n has its own list, which extends the last.
#define TILE_EIGHT(i)                                                                         \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), \
      "+f"(d[i + 6]), "+f"(d[i + 7])
#define TILE_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define TILE_NAMES_32 TILE_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define TILE_NAMES_48 TILE_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define TILE_NAMES_64 TILE_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define TILE_NAMES_80 TILE_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define TILE_NAMES_96 TILE_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define TILE_NAMES_112 TILE_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define TILE_NAMES_128 TILE_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define TILE_NAMES_144 TILE_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define TILE_NAMES_160 TILE_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define TILE_NAMES_176 TILE_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define TILE_NAMES_192 TILE_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define TILE_NAMES_208 TILE_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define TILE_NAMES_224 TILE_NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define TILE_NAMES_240 TILE_NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define TILE_NAMES_256 TILE_NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define TILE_SUMS_16 TILE_EIGHT(0)
#define TILE_SUMS_32 TILE_SUMS_16, TILE_EIGHT(8)
#define TILE_SUMS_48 TILE_SUMS_32, TILE_EIGHT(16)
#define TILE_SUMS_64 TILE_SUMS_48, TILE_EIGHT(24)
#define TILE_SUMS_80 TILE_SUMS_64, TILE_EIGHT(32)
#define TILE_SUMS_96 TILE_SUMS_80, TILE_EIGHT(40)
#define TILE_SUMS_112 TILE_SUMS_96, TILE_EIGHT(48)
#define TILE_SUMS_128 TILE_SUMS_112, TILE_EIGHT(56)
#define TILE_SUMS_144 TILE_SUMS_128, TILE_EIGHT(64)
#define TILE_SUMS_160 TILE_SUMS_144, TILE_EIGHT(72)
#define TILE_SUMS_176 TILE_SUMS_160, TILE_EIGHT(80)
#define TILE_SUMS_192 TILE_SUMS_176, TILE_EIGHT(88)
#define TILE_SUMS_208 TILE_SUMS_192, TILE_EIGHT(96)
#define TILE_SUMS_224 TILE_SUMS_208, TILE_EIGHT(104)
#define TILE_SUMS_240 TILE_SUMS_224, TILE_EIGHT(112)
#define TILE_SUMS_256 TILE_SUMS_240, TILE_EIGHT(120)

#define TILE_WGMMA(n, type, a, b, add, flip_a, flip_b)                                             \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #add                                             \
               ", 0;\n"                                                                            \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" TILE_NAMES_##n \
               "}, %" #a ", %" #b ", p, 1, 1, %" #flip_a ", %" #flip_b "; }"                       \
               : TILE_SUMS_##n                                                                     \
               : "l"(left), "l"(right), "r"(int{adds}), "n"(int{!left_k_major}),                   \
                 "n"(int{!right_k_major}))

#define TILE_WGMMA_HELD(n, type, a0, a1, a2, a3, b, add, flip_b)                                   \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #add                                             \
               ", 0;\n"                                                                            \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" TILE_NAMES_##n \
               "}, {%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b ", p, 1, 1, %" #flip_b "; }"    \
               : TILE_SUMS_##n                                                                     \
               : "r"(left.blocks[0]), "r"(left.blocks[1]), "r"(left.blocks[2]),                    \
                 "r"(left.blocks[3]), "l"(right), "r"(int{adds}), "n"(int{!right_k_major}))

#define TILE_WGMMA_FLOAT8(n, left_text, b, add, ...)                                       \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #add                                     \
               ", 0;\n"                                                                    \
               "wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 {" TILE_NAMES_##n \
               "}, " left_text ", %" #b ", p, 1, 1; }"                                     \
               : TILE_SUMS_##n                                                             \
               : __VA_ARGS__, "l"(right), "r"(int{adds}))

/// An operand in shared memory is a descriptor; in registers, each warp holds its 16 rows. Without
/// `adds`, the product replaces the sums. i0 to i6 number the asm operands that follow the sums.
#define TILE_DEFINE_WGMMA(n, i0, i1, i2, i3, i4, i5, i6)                                 \
  template <class T, bool left_k_major, bool right_k_major>                              \
  TILE_DEVICE void wgmma(float(&d)[n / 2], u64 left, u64 right, bool adds) {             \
    if constexpr (is_same<T, float8_e4m3fn>) {                                           \
      TILE_WGMMA_FLOAT8(n, "%" #i0, i1, i2, "l"(left));                                  \
    } else if constexpr (is_same<T, bfloat16>) {                                         \
      TILE_WGMMA(n, "bf16", i0, i1, i2, i3, i4);                                         \
    } else {                                                                             \
      TILE_WGMMA(n, "f16", i0, i1, i2, i3, i4);                                          \
    }                                                                                    \
  }                                                                                      \
  template <class T, bool right_k_major>                                                 \
  TILE_DEVICE void wgmma(float(&d)[n / 2], const Fragment& left, u64 right, bool adds) { \
    if constexpr (is_same<T, float8_e4m3fn>) {                                           \
      TILE_WGMMA_FLOAT8(n, "{%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}", i4, i5,           \
                        "r"(left.blocks[0]), "r"(left.blocks[1]), "r"(left.blocks[2]),   \
                        "r"(left.blocks[3]));                                            \
    } else if constexpr (is_same<T, bfloat16>) {                                         \
      TILE_WGMMA_HELD(n, "bf16", i0, i1, i2, i3, i4, i5, i6);                            \
    } else {                                                                             \
      TILE_WGMMA_HELD(n, "f16", i0, i1, i2, i3, i4, i5, i6);                             \
    }                                                                                    \
  }

TILE_DEFINE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
TILE_DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
TILE_DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
TILE_DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
TILE_DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
TILE_DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
TILE_DEFINE_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
TILE_DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
TILE_DEFINE_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
TILE_DEFINE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
TILE_DEFINE_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
TILE_DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
TILE_DEFINE_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
TILE_DEFINE_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
TILE_DEFINE_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
TILE_DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)

}  // namespace tile

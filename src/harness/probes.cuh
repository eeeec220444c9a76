// Kernels that each saturate one resource: memory, the float32 units or the tensor cores.
#pragma once

#include "src/harness/probe_parameters.cuh"

namespace probes {

/// Keeps a value alive, at the cost of a store that almost never happens.
__device__ inline void keep(const Parameters& parameters, unsigned value) {
  if (value == 0x9E3779B9U) *parameters.memory = value;
}

/// Two bfloat16 values of either sign and of size 0.5 to 2. Zeros would draw less power, and so
/// run at clocks that real data never sees.
__device__ inline unsigned noise(unsigned index) {
  unsigned bits = (index + 1) * 0x9E3779B1U;
  bits = (bits ^ (bits >> 15)) * 0x85EBCA6BU;
  return ((bits ^ (bits >> 13)) & 0x80FF80FFU) | 0x3F003F00U;
}

template <int Count>
__device__ inline void keep_sum(const Parameters& parameters, const float (&values)[Count]) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < Count; ++i) sum += values[i];
  keep(parameters, __float_as_uint(sum));
}

__device__ inline void read(const Parameters& parameters) {
  const uint4* from = reinterpret_cast<const uint4*>(parameters.memory) +
                      blockIdx.x * (block_threads * loads_per_thread) + threadIdx.x;
  unsigned folded = 0;
#pragma unroll
  for (int i = 0; i < loads_per_thread; ++i) {
    uint4 words;
    asm("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
        : "l"(from + i * block_threads));
    folded ^= words.x ^ words.y ^ words.z ^ words.w;
  }
  keep(parameters, folded);
}

__device__ inline void multiply_add(const Parameters& parameters) {
  constexpr int chain_count = 8;
  const float factor = __uint_as_float(noise(threadIdx.x)) * 0.25F;
  float chains[chain_count];
#pragma unroll
  for (int i = 0; i < chain_count; ++i) chains[i] = static_cast<float>(i);
  for (int step = 0; step < parameters.steps; ++step) {
#pragma unroll
    for (int i = 0; i < fmas_per_step; ++i) {
      chains[i % chain_count] = __fmaf_rn(chains[i % chain_count], factor, 0.75F);
    }
  }
  keep_sum(parameters, chains);
}

__device__ inline void warp_mma(const Parameters& parameters) {
  const unsigned seed = threadIdx.x * 32;
  float sums[4 * mmas_per_step] = {};
  for (int step = 0; step < parameters.steps; ++step) {
#pragma unroll
    for (int i = 0; i < mmas_per_step; ++i) {
      float* d = sums + 4 * i;
      asm volatile(
          "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
          "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
          : "r"(noise(seed)), "r"(noise(seed + 1)), "r"(noise(seed + 2)), "r"(noise(seed + 3)),
            "r"(noise(seed + 4 + 2 * i)), "r"(noise(seed + 5 + 2 * i)));
    }
  }
  keep_sum(parameters, sums);
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

#define PROBES_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define PROBES_16(i) PROBES_4(i), PROBES_4(i + 4), PROBES_4(i + 8), PROBES_4(i + 12)
#define PROBES_64(i) PROBES_16(i), PROBES_16(i + 16), PROBES_16(i + 32), PROBES_16(i + 48)

__device__ inline void wgmma_m64n256k16(float (&d)[128], unsigned long long a,
                                        unsigned long long b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, "
      "%14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, "
      "%28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, "
      "%42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, "
      "%56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69, "
      "%70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, "
      "%84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, "
      "%98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, "
      "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, "
      "%126, %127}, "
      "%128, %129, 1, 1, 1, 0, 0;"
      : PROBES_64(0), PROBES_64(64)
      : "l"(a), "l"(b));
}

/// Describes rows of 128 bytes in shared memory, swizzled by 128, in groups of eight.
__device__ inline unsigned long long descriptor_of(const void* tile) {
  const unsigned long long address = __cvta_generic_to_shared(tile) & 0x3FFFF;
  return (address >> 4) | (1ULL << 16) | ((1024ULL >> 4) << 32) | (1ULL << 62);
}

__device__ inline void warpgroup_mma(const Parameters& parameters) {
  constexpr int row_words = 32;
  constexpr int words = (64 + 256) * row_words;
  __shared__ __align__(1024) unsigned tiles[words];
  for (int i = threadIdx.x; i < words; i += block_threads) tiles[i] = noise(i);
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();

  const unsigned long long a = descriptor_of(tiles);
  const unsigned long long b = descriptor_of(tiles + 64 * row_words);
  float d[128] = {};
  for (int step = 0; step < parameters.steps; ++step) {
    asm volatile("wgmma.fence.sync.aligned;" : PROBES_64(0), PROBES_64(64) : : "memory");
    // Sixteen elements along k are 32 bytes, which a descriptor counts as 2.
#pragma unroll
    for (int k = 0; k < wgmmas_per_step; ++k) wgmma_m64n256k16(d, a + 2 * k, b + 2 * k);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    // The other warpgroup keeps the tensor cores busy during this wait.
    asm volatile("wgmma.wait_group.sync.aligned 0;" : PROBES_64(0), PROBES_64(64) : : "memory");
  }
  keep_sum(parameters, d);
}

#endif

}  // namespace probes

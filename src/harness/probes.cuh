// Kernels that each saturate one resource: memory, the float32 units or the tensor cores.
#pragma once

#include "src/harness/probe_parameters.cuh"
#include "tile/shared_tile.cuh"
#include "tile/tma.cuh"
#include "tile/wgmma.cuh"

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

__device__ inline void warpgroup_mma(const Parameters& parameters) {
  using T = tile::bfloat16;
  __shared__ tile::SharedPanel<T, tile::wgmma_rows + 256, true> rows;
  for (int i = threadIdx.x; i < sizeof rows / sizeof(T); i += block_threads) {
    rows.elements[i].bits = noise(i);
  }
  tile::fence_async_proxy();
  __syncthreads();

  float sums[128] = {};
  for (int step = 0; step < parameters.steps; ++step) {
    tile::pin_registers(sums);
    tile::wgmma_begin();
#pragma unroll
    for (int k = 0; k < wgmmas_per_step * tile::wgmma_depth; k += tile::wgmma_depth) {
      tile::wgmma<T, true, true>(sums, rows.descriptor(0, k), rows.descriptor(tile::wgmma_rows, k),
                                 true);
    }
    tile::wgmma_commit();
    // The other warpgroup keeps the tensor cores busy during this wait.
    tile::wgmma_wait<0>();
    tile::pin_registers(sums);
  }
  keep_sum(parameters, sums);
}

#endif

}  // namespace probes

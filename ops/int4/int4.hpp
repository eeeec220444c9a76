// Where the arguments of pack_int4 and int4_linear sit, for their references and their kernels.
#pragma once

#include "ops/int4/cuda/parameters.cuh"
#include "ops/matmul/product.hpp"

namespace opkiln::int4 {

inline constexpr Slot loose_slot = 0;
inline constexpr Slot packed_slot = result_slot(0);

inline constexpr Slot x_slot = 0;
inline constexpr Slot codes_slot = 1;
inline constexpr Slot scales_slot = 2;
inline constexpr Slot zeros_slot = 3;

inline constexpr int smallest_group = 32;
inline constexpr int largest_group = 128;

/// The columns that share a scale.
inline int group_size(const Call& call) {
  const std::int64_t groups = call.tensor(scales_slot).size(1);
  return groups == 0 ? largest_group : static_cast<int>(call.tensor(x_slot).size(-1) / groups);
}

template <class Byte>
Bricks<Byte> bricks_of(const Tensor& packed, void* data) {
  return {static_cast<Byte*>(data), packed.stride(0), packed.stride(1), packed.stride(2)};
}

inline LooseCodes loose_codes_of(const Tensor& codes, const void* data) {
  return {static_cast<const tile::u8*>(data), codes.size(0), codes.size(1), codes.stride(0),
          codes.stride(1)};
}

void provide_cpu_packing(const Op& op, const Target& target, KernelList& kernels);
void provide_cuda_packing(const Op& op, const Target& target, KernelList& kernels);
void provide_cuda_products(const Op& op, const Target& target, KernelList& kernels);

}  // namespace opkiln::int4

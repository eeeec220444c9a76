// Where the arguments of append_kv sit, for its reference and its kernels.
#pragma once

#include <array>
#include <cstdint>

#include "opkiln/registry.hpp"

namespace opkiln::kv_cache {

/// The keys' arguments, or the values'.
struct Half {
  Slot rows;
  Slot cache;
  Slot scale;
};

inline constexpr Half keys{.rows = 0, .cache = 2, .scale = 5};
inline constexpr Half values{.rows = 1, .cache = 3, .scale = 6};
inline constexpr std::array halves{keys, values};
/// The argument `slots`, whose entries are called places here, to tell them from a call's slots.
inline constexpr Slot places_slot = 4;

/// Tokens that the caches can hold.
inline std::int64_t capacity_of(const Problem& problem) {
  const Tensor& cache = problem.tensor(keys.cache);
  return cache.size(0) * cache.size(1);
}

/// Where a token goes, from `places` in host memory; -1 if it is skipped.
inline std::int64_t place_of(const Problem& problem, const void* places, std::int64_t token) {
  const Tensor& tensor = problem.tensor(places_slot);
  const std::int64_t offset = token * tensor.stride(0);
  const std::int64_t place = tensor.dtype == DType::int64
                                 ? static_cast<const std::int64_t*>(places)[offset]
                                 : static_cast<const std::int32_t*>(places)[offset];
  return place >= 0 && place < capacity_of(problem) ? place : -1;
}

/// Adds the workloads, and what makes their calls valid.
void add_examples(Op& op);

void provide_cpu_kernels(const Op& op, const Target& target, KernelList& kernels);
void provide_cuda_kernels(const Op& op, const Target& target, KernelList& kernels);

}  // namespace opkiln::kv_cache

// Where the arguments of append_kv, rope and rope_append_kv sit, for references and kernels.
#pragma once

#include <cstdint>

#include "core/slots.hpp"
#include "opkiln/registry.hpp"

namespace opkiln::kv_cache {

/// The keys' arguments, the values' or the queries'. Only queries go to a result, not to a cache.
struct Part {
  Slot rows = no_slot;
  Slot target = no_slot;
  Slot scale = no_slot;
  Slot norm = no_slot;
};

struct Roles {
  Part queries;  ///< The x of rope.
  Part keys;
  Part values;
  /// The argument `slots`, whose entries are called places here, to tell them from a call's slots.
  Slot places = no_slot;
  Slot positions = no_slot;
  Slot table = no_slot;
  Slot interleaved = no_slot;
  Slot constant_indices = no_slot;
  Slot eps = no_slot;
  Slot weight_offset = no_slot;

  [[nodiscard]] bool turns() const noexcept { return table != no_slot; }
  [[nodiscard]] bool appends() const noexcept { return places != no_slot; }
};

inline constexpr Roles append_roles{.keys = {.rows = 0, .target = 2, .scale = 5},
                                    .values = {.rows = 1, .target = 3, .scale = 6},
                                    .places = 4};
inline constexpr Roles rope_roles{.queries = {.rows = 0, .target = result_slot(0)},
                                  .positions = 1,
                                  .table = 2,
                                  .interleaved = 3,
                                  .constant_indices = 4};
inline constexpr Roles fused_roles{.queries = {.rows = 0, .target = result_slot(0), .norm = 8},
                                   .keys = {.rows = 1, .target = 5, .scale = 13, .norm = 9},
                                   .values = {.rows = 2, .target = 6, .scale = 14},
                                   .places = 7,
                                   .positions = 3,
                                   .table = 4,
                                   .interleaved = 12,
                                   .constant_indices = 15,
                                   .eps = 10,
                                   .weight_offset = 11};

inline const Roles& roles_of(const Op& op) {
  if (op.results.empty()) return append_roles;
  return op.mutation.rows ? fused_roles : rope_roles;
}

/// Tokens that the caches can hold.
inline std::int64_t capacity_of(const Problem& problem) {
  const Tensor& cache = problem.tensor(roles_of(problem.op()).keys.target);
  return cache.size(0) * cache.size(1);
}

/// A token's entry of an index tensor whose `data` is in host memory; -1 unless in [0, limit).
inline std::int64_t index_at(const Tensor& tensor, const void* data, std::int64_t token,
                             std::int64_t limit) {
  const std::int64_t offset = token * tensor.stride(0);
  const std::int64_t index = tensor.dtype == DType::int64
                                 ? static_cast<const std::int64_t*>(data)[offset]
                                 : static_cast<const std::int32_t*>(data)[offset];
  return index >= 0 && index < limit ? index : -1;
}

/// Adds the workloads, and what makes their calls valid.
void add_examples(Op& op);

void provide_cpu_kernels(const Op& op, const Target& target, KernelList& kernels);
void provide_cuda_kernels(const Op& op, const Target& target, KernelList& kernels);

}  // namespace opkiln::kv_cache

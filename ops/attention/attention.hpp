// What attention, varlen_attention and paged_attention share on the host.
#pragma once

#include "core/slots.hpp"
#include "opkiln/launch.hpp"
#include "opkiln/registry.hpp"
#include "ops/attention/batch.cuh"

namespace opkiln::attention {

inline constexpr Slot q_slot = 0;
inline constexpr Slot k_slot = 1;
inline constexpr Slot v_slot = 2;
inline constexpr Slot out_slot = result_slot(0);
inline constexpr Slot lse_slot = result_slot(1);

/// Where the other roles sit in one op's calls.
struct Roles {
  explicit Roles(const Op& op);

  Slot q_offsets;
  Slot kv_offsets;
  Slot kv_lens;
  Slot page_table;
  Slot sinks;
  Slot causal;
  Slot scale;
  Slot window;
  Slot softcap;
  Slot k_scale;
  Slot v_scale;
  Slot constant_indices;
};

/// Sizes, strides and settings, with no pointers and none of the call's numbers.
Batch shape_of(const Problem& problem, const Roles& roles);
/// The whole view, over host memory.
Batch view_of(const Problem& problem, const Roles& roles, const Bindings& bindings);
/// Has the runtime fill in what shape_of() leaves out. `view` lies in the launch's parameters.
void bind(Launch& launch, Batch& view, const Problem& problem, const Roles& roles);

/// An element of a host tensor.
float number_at(const FloatTensor& numbers, std::int64_t index = 0);

/// The queries of all sequences, times their heads.
inline i64 result_rows(const Batch& view) {
  return view.q_rows * view.heads * (view.indexing.is_dense() ? view.sequences : 1);
}

inline double real(i64 count) { return static_cast<double>(count); }

/// The host never reads a length, so estimates take rows to be shared evenly and tables to be full.
double mean_q_len(const Batch& batch);
double mean_kv_len(const Batch& batch);

void reference(const Problem& problem, const Call& host, std::size_t result, std::int64_t row,
               std::span<const std::int64_t> columns, double* values);

/// Adds the workloads, and what makes their calls valid.
void add_examples(Op& op);

void provide_cpu_kernels(const Op& op, const Target& target, KernelList& kernels);
void provide_cuda_kernels(const Op& op, const Target& target, KernelList& kernels);

}  // namespace opkiln::attention

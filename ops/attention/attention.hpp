// What attention, varlen_attention and paged_attention share on the host.
#pragma once

#include "core/slots.hpp"
#include "opkiln/launch.hpp"
#include "opkiln/registry.hpp"
#include "ops/attention/view.cuh"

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
View shape_of(const Problem& problem, const Roles& roles);
/// The whole view, over host memory.
View view_of(const Problem& problem, const Roles& roles, const Bindings& bindings);
/// Has the runtime fill in what shape_of() leaves out. `view` lies in the launch's parameters.
void bind(Launch& launch, View& view, const Problem& problem, const Roles& roles);

/// An element of a host tensor.
float number_at(const Numbers& numbers, std::int64_t index = 0);

/// The queries of all sequences, times their heads.
inline i64 result_rows(const View& view) {
  return view.q_rows * view.heads * (view.form.is_dense() ? view.batch : 1);
}

/// The keys of a sequence if its page table is full, or packed rows are shared evenly. For
/// estimates, since the host never reads a length.
double usual_kv_len(const View& view);

void reference(const Problem& problem, const Call& host, std::size_t result, std::int64_t row,
               std::span<const std::int64_t> columns, double* values);

/// Adds the workloads, and what makes their calls valid.
void add_examples(Op& op);

void provide_cpu_kernels(const Op& op, const Target& target, KernelList& kernels);
void provide_cuda_kernels(const Op& op, const Target& target, KernelList& kernels);

}  // namespace opkiln::attention

// Makes the Batch of a call, for the CPU and CUDA kernels.
#pragma once

#include "ops/attention/batch.cuh"
#include "ops/attention/declared.hpp"

namespace opkiln::attention {

/// Fills in sizes, strides and settings. for_each_value() visits the pointers and scalars.
Batch batch_of(const CallView& call);

/// Calls `pointer(field, slot)` and `number(field, slot)` for each value that is bound at run time.
template <class Pointer, class Number>
void for_each_value(Batch& batch, const CallView& call, Pointer pointer, Number number) {
  const auto tensor = [&](auto& field, const auto& given) {
    if (given.tensor != nullptr) pointer(field.data, given.slot);
  };
  tensor(batch.q, call.q);
  tensor(batch.k, call.k);
  tensor(batch.k_rope, call.k_rope_cache);
  tensor(batch.v, call.v);
  tensor(batch.out, call.output);
  tensor(batch.lse, call.lse);
  tensor(batch.q_offsets, call.q_offsets);
  tensor(batch.kv_offsets, call.kv_offsets);
  tensor(batch.kv_lens, call.kv_lens);
  tensor(batch.page_table, call.page_table);
  tensor(batch.page_table, call.slots);
  tensor(batch.spans, call.spans);
  tensor(batch.mask, call.mask);
  tensor(batch.sinks, call.sinks);
  const auto scale = [&](FloatTensor& field, const NumberArgument& given, bool is_given) {
    tensor(field, given);
    if (is_given && given.tensor == nullptr) number(field.number, given.slot);
  };
  scale(batch.q_scale, call.q_scale, call.has_q_scale);
  scale(batch.k_scale, call.k_scale, call.has_k_scale);
  scale(batch.v_scale, call.v_scale, call.has_v_scale);
  if (call.has_scale) number(batch.scale, call.scale.slot);
  if (call.has_softcap) number(batch.softcap, call.softcap.slot);
}

/// Reads an element from host memory.
float number_at(const FloatTensor& tensor, i64 index = 0);

/// The queries of all sequences, times their heads.
inline i64 result_rows(const Batch& batch) {
  return batch.q_rows * batch.heads * (batch.indexing.is_dense() ? batch.sequences : 1);
}

inline double real(i64 count) { return static_cast<double>(count); }

/// The host never reads lengths, so estimates assume equal sequences and full page tables.
double mean_q_len(const Batch& batch);
double mean_kv_len(const Batch& batch);

}  // namespace opkiln::attention

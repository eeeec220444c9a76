#include "ops/attention/batch.hpp"

#include <algorithm>
#include <cmath>

namespace opkiln::attention {
namespace {

/// An axis with one entry may have any stride, so 0 stands for them all, and for a missing axis.
i64 stride_of(const Tensor& tensor, int axis) {
  return -axis <= static_cast<int>(tensor.rank()) && tensor.size(axis) > 1 ? tensor.stride(axis)
                                                                           : 0;
}

i64 word_stride_of(const Tensor& tensor, int axis) {
  return stride_of(tensor, axis) * size_of(tensor.dtype) / 4;
}

HeadTensor head_tensor(const Tensor& tensor, bool has_columns = true) {
  const int head = has_columns ? -2 : -1;
  return {.outer = stride_of(tensor, head - 2),
          .row = stride_of(tensor, head - 1),
          .head = stride_of(tensor, head),
          .column = has_columns ? tensor.stride(-1) : 0};
}

IndexTensor index_tensor(const TensorArgument& given) {
  if (!given) return {};
  return {.stride = word_stride_of(*given, -1), .is_int64 = given->dtype == DType::int64};
}

FloatTensor float_tensor(const Tensor* tensor, float otherwise) {
  if (tensor == nullptr) return {.number = otherwise};
  using enum FloatTensor::Kind;
  const FloatTensor::Kind half = tensor->dtype == DType::bfloat16 ? bfloat16 : float16;
  return {.stride = stride_of(*tensor, -1),
          .kind = tensor->dtype == DType::float32 ? float32 : half};
}

MaskKind kind_of(const TensorArgument& mask) {
  if (!mask) return MaskKind::none;
  if (mask->dtype == DType::boolean) return MaskKind::boolean;
  if (mask->dtype == DType::float32) return MaskKind::float32;
  return mask->dtype == DType::bfloat16 ? MaskKind::bfloat16 : MaskKind::float16;
}

i64 sequences_of(const CallView& call) {
  if (call.slots) return call.tokens;
  return call.q_offsets && !call.page_table ? call.bounds - 1 : call.batch;
}

}  // namespace

Batch batch_of(const CallView& call) {
  const TensorArgument& table = call.slots ? call.slots : call.page_table;
  Batch batch{
      .q = head_tensor(*call.q),
      .k = head_tensor(*call.k),
      .k_rope = call.k_rope_cache ? head_tensor(*call.k_rope_cache) : HeadTensor{},
      .v = head_tensor(*call.v),
      .out = head_tensor(*call.output),
      .lse = call.lse ? head_tensor(*call.lse, false) : HeadTensor{},
      .q_offsets = index_tensor(call.q_offsets),
      .kv_offsets = index_tensor(call.kv_offsets),
      .kv_lens = index_tensor(call.kv_lens),
      .page_table = index_tensor(table),
      .table_row_stride = table ? word_stride_of(*table, -2) : 0,
      .spans = index_tensor(call.spans),
      .span_outer_stride = call.spans ? word_stride_of(*call.spans, -3) : 0,
      .span_row_stride = call.spans ? word_stride_of(*call.spans, -2) : 0,
      .mask = call.mask ? head_tensor(*call.mask) : HeadTensor{},
      .sinks = float_tensor(call.sinks.tensor, -tile::infinity),
      .q_scale = float_tensor(call.q_scale.tensor, 1),
      .k_scale = float_tensor(call.k_scale.tensor, 1),
      .v_scale = float_tensor(call.v_scale.tensor, 1),
      .scale = static_cast<float>(1 / std::sqrt(std::max(real(call.d), 1.0))),
      .sequences = sequences_of(call),
      .q_rows = call.tokens,
      .kv_rows = call.page_table && call.pages > 0 ? call.page_table->size(-1) : call.keys,
      .pages = call.pages,
      .page_size = table ? call.page_size : 1,
      .heads = call.heads,
      .kv_heads = call.kv_heads,
      .d = call.d,
      .d_rope = call.k_rope_cache ? call.d_rope : 0,
      .dv = call.dv,
      .mask_keys = call.mask ? call.m : 0,
      .indexing = {call.has_q_offsets, call.has_kv_offsets, call.has_page_table, call.has_slots},
      .masking = {call.window > 0 && !call.causal, call.has_spans, kind_of(call.mask)},
      .causal = call.causal,
      .has_lse = call.has_lse,
      .has_slow_epilogue = call.lse || call.sinks || call.v_scale.tensor != nullptr,
      .has_float8_cache = call.k->dtype == DType::float8_e4m3fn};
  if (batch.mask_keys <= 1) batch.mask.column = 1;  // The stride of a single entry is arbitrary.
  // Without a causal mask, a query may lie further from a key than there are keys.
  const i64 longest = std::max(batch.most_keys(), batch.masking.is_two_sided ? batch.q_rows : 0);
  batch.window = call.window > 0 ? std::min<i64>(call.window, longest) : longest;
  return batch;
}

float number_at(const FloatTensor& tensor, i64 index) {
  using enum FloatTensor::Kind;
  if (tensor.kind == number) return tensor.number;
  const DType half = tensor.kind == bfloat16 ? DType::bfloat16 : DType::float16;
  const DType dtype = tensor.kind == float32 ? DType::float32 : half;
  const auto* first = static_cast<const std::byte*>(tensor.data);
  return static_cast<float>(load_element(first + (index * tensor.stride * size_of(dtype)), dtype));
}

double mean_q_len(const Batch& batch) {
  if (batch.indexing.is_dense()) return real(batch.q_rows);
  if (!batch.indexing.has_q_offsets) return 1;
  return real(batch.q_rows) / real(std::max<i64>(batch.sequences, 1));
}

double mean_kv_len(const Batch& batch) {
  const double rows = real(batch.most_keys());
  return batch.indexing.has_kv_offsets ? rows / real(std::max<i64>(batch.sequences, 1)) : rows;
}

}  // namespace opkiln::attention

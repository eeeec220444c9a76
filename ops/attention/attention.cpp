#include "ops/attention/attention.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace opkiln::attention {
namespace {

/// An axis with one entry may have any stride, so 0 stands for them all.
i64 stride_of(const Tensor& tensor, int axis) {
  return tensor.size(axis) > 1 ? tensor.stride(axis) : 0;
}

i64 word_stride_of(const Tensor& tensor, int axis) {
  return stride_of(tensor, axis) * size_of(tensor.dtype) / 4;
}

HeadTensor heads_of(const Tensor& tensor, bool has_columns = true) {
  const int head = has_columns ? -2 : -1;
  const bool has_outer = tensor.rank() == (has_columns ? 4 : 3);
  return {.outer = has_outer ? stride_of(tensor, 0) : 0,
          .row = stride_of(tensor, head - 1),
          .head = stride_of(tensor, head),
          .column = has_columns ? tensor.stride(-1) : 0};
}

IndexTensor indices_of(const Tensor* tensor) {
  if (tensor == nullptr) return {};
  return {.stride = word_stride_of(*tensor, -1), .is_int64 = tensor->dtype == DType::int64};
}

FloatTensor numbers_of(const Tensor* tensor, float otherwise) {
  if (tensor == nullptr) return {.number = otherwise};
  using enum FloatTensor::Kind;
  const FloatTensor::Kind half = tensor->dtype == DType::bfloat16 ? bfloat16 : float16;
  return {.stride = tensor->numel() > 1 ? tensor->stride(-1) : 0,
          .kind = tensor->dtype == DType::float32 ? float32 : half};
}

/// Calls `pointer(field, slot)` and `number(field, slot)` for each run-time value of the call.
template <class Pointer, class Number>
void for_each_value(Batch& view, const Call& call, const Roles& roles, Pointer pointer,
                    Number number) {
  const auto tensor = [&](auto& field, Slot slot) {
    if (call.find_tensor(slot) != nullptr) pointer(field.data, slot);
  };
  const auto scalar = [&](float& field, Slot slot) {
    if (slot < max_parameters && call.has(slot) && call.find_tensor(slot) == nullptr)
      number(field, slot);
  };
  tensor(view.q, q_slot);
  tensor(view.k, k_slot);
  tensor(view.v, v_slot);
  tensor(view.out, out_slot);
  tensor(view.lse, lse_slot);
  tensor(view.q_offsets, roles.q_offsets);
  tensor(view.kv_offsets, roles.kv_offsets);
  tensor(view.kv_lens, roles.kv_lens);
  tensor(view.page_table, roles.page_table);
  tensor(view.sinks, roles.sinks);
  tensor(view.k_scale, roles.k_scale);
  tensor(view.v_scale, roles.v_scale);
  scalar(view.k_scale.number, roles.k_scale);
  scalar(view.v_scale.number, roles.v_scale);
  scalar(view.scale, roles.scale);
  scalar(view.softcap, roles.softcap);
}

}  // namespace

Roles::Roles(const Op& op)
    : q_offsets(slot_named(op, "q_offsets")),
      kv_offsets(slot_named(op, "kv_offsets", slot_named(op, "page_offsets"))),
      kv_lens(slot_named(op, "kv_lens")),
      page_table(slot_named(op, "page_table")),
      sinks(slot_named(op, "sinks")),
      causal(slot_named(op, "causal")),
      scale(slot_named(op, "scale")),
      window(slot_named(op, "window")),
      softcap(slot_named(op, "softcap")),
      k_scale(slot_named(op, "k_scale")),
      v_scale(slot_named(op, "v_scale")),
      constant_indices(slot_named(op, "constant_indices")) {}

Batch shape_of(const Problem& problem, const Roles& roles) {
  const Call& call = problem.call();
  const Tensor& q = call.tensor(q_slot);
  const Tensor& k = call.tensor(k_slot);
  const Tensor* lse = call.find_tensor(lse_slot);
  Batch view{
      .q = heads_of(q),
      .k = heads_of(k),
      .v = heads_of(call.tensor(v_slot)),
      .out = heads_of(call.tensor(out_slot)),
      .lse = lse != nullptr ? heads_of(*lse, false) : HeadTensor{},
      .q_offsets = indices_of(call.find_tensor(roles.q_offsets)),
      .kv_offsets = indices_of(call.find_tensor(roles.kv_offsets)),
      .kv_lens = indices_of(call.find_tensor(roles.kv_lens)),
      .page_table = indices_of(call.find_tensor(roles.page_table)),
      .sinks = numbers_of(call.find_tensor(roles.sinks), -std::numeric_limits<float>::infinity()),
      .k_scale = numbers_of(call.find_tensor(roles.k_scale), 1),
      .v_scale = numbers_of(call.find_tensor(roles.v_scale), 1),
      .scale = static_cast<float>(1 / std::sqrt(std::max(static_cast<double>(q.size(-1)), 1.0))),
      .sequences = q.size(0),
      .q_rows = q.size(-3),
      .kv_rows = k.size(-3),
      .page_size = 1,
      .heads = q.size(-2),
      .kv_heads = k.size(-2),
      .d = q.size(-1),
      .dv = call.tensor(v_slot).size(-1),
      .indexing = {call.has(roles.q_offsets), call.has(roles.kv_offsets),
                   call.has(roles.page_table)},
      .causal = call.get<bool>(roles.causal),
      .has_lse = lse != nullptr,
      .has_extras = lse != nullptr || call.find_tensor(roles.sinks) != nullptr ||
                    call.find_tensor(roles.v_scale) != nullptr,
      .has_float8_cache = k.dtype == DType::float8_e4m3fn};
  if (const Tensor* table = call.find_tensor(roles.page_table)) {
    view.sequences = call.tensor(roles.kv_lens).size(0);
    view.kv_rows = k.size(0) > 0 ? table->size(-1) : 0;
    view.table_row_stride = table->rank() == 2 ? word_stride_of(*table, 0) : 0;
    view.pages = k.size(0);
    view.page_size = k.size(1);
  } else if (view.indexing.has_q_offsets) {
    view.sequences = call.tensor(roles.q_offsets).size(0) - 1;
  }
  const i64 longest = view.kv_rows * view.page_size;
  const i64 window = call.has(roles.window) ? call.get<std::int64_t>(roles.window) : 0;
  view.window = window > 0 ? std::min(window, longest) : longest;
  return view;
}

Batch view_of(const Problem& problem, const Roles& roles, const Bindings& bindings) {
  Batch view = shape_of(problem, roles);
  for_each_value(
      view, problem.call(), roles, [&](auto*& field, Slot slot) { field = bindings.pointer(slot); },
      [&](float& field, Slot slot) { field = bindings.number(slot); });
  return view;
}

void bind(Launch& launch, Batch& view, const Problem& problem, const Roles& roles) {
  for_each_value(
      view, problem.call(), roles,
      [&](auto*& field, Slot slot) { launch.bind_pointer(field, slot); },
      [&](float& field, Slot slot) { launch.bind_number(field, slot); });
}

float number_at(const FloatTensor& numbers, std::int64_t index) {
  using enum FloatTensor::Kind;
  if (numbers.kind == number) return numbers.number;
  const DType half = numbers.kind == bfloat16 ? DType::bfloat16 : DType::float16;
  const DType dtype = numbers.kind == float32 ? DType::float32 : half;
  const auto* first = static_cast<const std::byte*>(numbers.data);
  return static_cast<float>(load_element(first + (index * numbers.stride * size_of(dtype)), dtype));
}

double mean_q_len(const Batch& batch) {
  if (batch.indexing.is_dense()) return real(batch.q_rows);
  if (!batch.indexing.has_q_offsets) return 1;
  return real(batch.q_rows) / real(std::max<i64>(batch.sequences, 1));
}

double mean_kv_len(const Batch& view) {
  const auto rows = static_cast<double>(view.kv_rows * view.page_size);
  return view.indexing.has_kv_offsets ? rows / static_cast<double>(std::max<i64>(view.sequences, 1))
                                      : rows;
}

}  // namespace opkiln::attention

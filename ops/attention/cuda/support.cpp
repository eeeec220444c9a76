#include "ops/attention/cuda/support.hpp"

#include <algorithm>

#include "core/fail.hpp"

namespace opkiln::attention {

KernelMetadata with_needs(KernelMetadata metadata, const Op& op) {
  const CallView call(op);
  const DTypeSet cached =
      call.has_page_table ? half_dtypes | DTypeSet{DType::float8_e4m3fn} : half_dtypes;
  metadata.op = op.name;
  for (const Slot slot : {call.q.slot, call.k.slot, call.v.slot, call.output.slot}) {
    metadata.needs.push_back(
        {.slot = slot,
         .dtypes = slot == call.k.slot || slot == call.v.slot ? cached : half_dtypes,
         .contiguous_rows = true,
         .row_alignment = 16,
         .row_multiple = 16});
  }
  return metadata;
}

Job::Job(const Problem& problem, const Target& target)
    : problem(problem),
      target(target),
      call(problem),
      batch(batch_of(call)),
      config{.d = static_cast<int>(call.d),
             .dv = static_cast<int>(call.dv),
             .group = static_cast<int>(call.heads / std::max<i64>(call.kv_heads, 1)),
             .page_size = static_cast<int>(call.page_size),
             .indexing = batch.indexing,
             .has_softcap = call.has_softcap,
             .has_float8_cache = batch.has_float8_cache} {}

std::string Job::entry_name(std::string_view kernel) const {
  return cuda::entry_name(problem.op().name, kernel, {call.q->dtype, call.k->dtype},
                          {{"d", config.d},
                           {"dv", config.dv == config.d ? 0 : config.dv},
                           {"g", config.group},
                           {"page", config.page_size}});
}

std::string Job::config_source() const {
  return fmt::format("Config{{{}, {}, {}, {}, {{{}, {}, {}}}, {}, {}}}", config.d, config.dv,
                     config.group, config.page_size, call.has_q_offsets, call.has_kv_offsets,
                     call.has_page_table, config.has_softcap, config.has_float8_cache);
}

void Job::bind_batch(Launch& launch, Batch& to) const {
  to = batch;
  for_each_value(
      to, call, [&](auto*& field, Slot slot) { launch.bind_pointer(field, slot); },
      [&](float& field, Slot slot) { launch.bind_number(field, slot); });
}

Status Job::can_map(std::initializer_list<TensorArgument> tensors) const {
  for (const auto& [slot, tensor] : tensors) {
    bool fits = tensor->numel() > 0;
    for (std::size_t axis = 0; axis < tensor->rank(); ++axis) {
      const i64 stride = tensor->strides[axis];
      if (tensor->shape[axis] > 1 && (stride <= 0 || stride >= cuda::map_stride_limit))
        fits = false;
    }
    if (!fits) {
      return decline("{} is {}, needs elements and positive strides",
                     problem.call().slot_name(slot), to_string(*tensor));
    }
  }
  return {};
}

void Job::bind_map(Launch& launch, tile::TensorMap& map, const TensorArgument& tensor,
                   int box_heads, int box_rows) const {
  TensorMapSpec spec{
      .dtype = tensor->dtype,
      .box = {static_cast<int>(tile::line_bytes / size_of(tensor->dtype)), box_heads, box_rows, 1},
      .swizzle_bytes = tile::line_bytes};
  for (int axis = -1; axis >= -4; --axis) {
    const i64 extent = -axis <= static_cast<int>(tensor->rank()) ? tensor->size(axis) : 1;
    spec.shape.push_back(extent);
    // Even the stride of an axis with one entry has to be a multiple of 16 bytes.
    spec.strides.push_back(extent > 1 ? tensor->stride(axis) : 16);
  }
  launch.bind_tensor_map(map, tensor.slot, spec);
}

Status Job::is_within_limits(int widest_head) const {
  if (std::min(batch.d, batch.dv) == 0 || std::max(batch.d, batch.dv) > widest_head) {
    return decline("d is {} and dv is {}, each needs to be from 8 to {}", batch.d, batch.dv,
                   widest_head);
  }
  if (batch.heads == 0) return decline("q has no heads");
  // Positions are 32-bit, with room for a last partial tile.
  constexpr i64 limit = i64{1} << 30;
  if (std::max({batch.sequences, result_rows(batch), batch.kv_rows * batch.page_size, batch.pages,
                batch.page_size}) > limit) {
    return decline("needs at most 2^30 sequences, pages, keys, and queries times heads");
  }
  for (const auto& [slot, indices] :
       {call.q_offsets, call.kv_offsets, call.kv_lens, call.page_table}) {
    if (indices != nullptr && indices->byte_range().end - indices->byte_range().begin > 4 * limit) {
      return decline("{} needs to lie within 4 GiB", problem.call().slot_name(slot));
    }
  }
  return {};
}

}  // namespace opkiln::attention

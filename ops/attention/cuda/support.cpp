#include "ops/attention/cuda/support.hpp"

#include <algorithm>

#include "core/fail.hpp"

namespace opkiln::attention {

KernelMetadata with_needs(KernelMetadata metadata, const Op& op) {
  const CallView call(op);
  const DTypeSet loaded =
      call.has_k_scale ? half_dtypes | DTypeSet{DType::float8_e4m3fn} : half_dtypes;
  metadata.op = op.name;
  const auto need = [&](Slot slot, DTypeSet dtypes) {
    metadata.needs.push_back({.slot = slot,
                              .dtypes = dtypes,
                              .contiguous_rows = true,
                              .row_alignment = 16,
                              .row_multiple = 16});
  };
  for (const Slot slot : {call.q.slot, call.k.slot, call.v.slot}) need(slot, loaded);
  need(call.output.slot, half_dtypes);
  if (call.has_k_rope_cache) need(call.k_rope_cache.slot, loaded);
  return metadata;
}

Job::Job(const Problem& problem, const Target& target)
    : problem(problem),
      target(target),
      call(problem),
      batch(batch_of(call)),
      config{.d = static_cast<int>(call.d),
             .dv = static_cast<int>(call.dv),
             .d_rope = static_cast<int>(batch.d_rope),
             .group = static_cast<int>(call.heads / std::max<i64>(call.kv_heads, 1)),
             .page_size = static_cast<int>(call.page_size),
             .indexing = batch.indexing,
             .masking = batch.masking,
             .has_softcap = call.has_softcap,
             .has_float8_cache = batch.has_float8_cache,
             .has_float8_queries = call.q->dtype == DType::float8_e4m3fn,
             .has_head_scales = batch.q_scale.stride != 0 || batch.k_scale.stride != 0,
             .has_int64_slots = call.slots && call.slots->dtype == DType::int64} {}

std::string Job::entry_name(std::string_view kernel) const {
  return cuda::entry_name(problem.op().name, kernel, {call.q->dtype, call.k->dtype},
                          {{"d", config.d},
                           {"dv", config.dv == config.d ? 0 : config.dv},
                           {"g", config.group},
                           {"page", config.page_size}});
}

std::string Job::config_source() const {
  const auto [has_q_offsets, has_kv_offsets, is_paged, is_sparse] = config.indexing;
  const auto [is_two_sided, has_spans, mask] = config.masking;
  return fmt::format(
      "Config{{{}, {}, {}, {}, {}, {{{}, {}, {}, {}}}, {{{}, {}, MaskKind{{{}}}}}, {}, {}, {}, {}, "
      "{}}}",
      config.d, config.dv, config.d_rope, config.group, config.page_size, has_q_offsets,
      has_kv_offsets, is_paged, is_sparse, is_two_sided, has_spans, static_cast<int>(mask),
      config.has_softcap, config.has_float8_cache, config.has_float8_queries,
      config.has_head_scales, config.has_int64_slots);
}

std::string source_of(const Tiling& tiling) {
  return fmt::format("Tiling{{{}, {}, {}, {}, {}, {}, {}, {}}}", tiling.rows, tiling.keys,
                     tiling.stages, tiling.q_in_registers, tiling.slices, tiling.early_weights,
                     tiling.q_stages, tiling.takes_turns);
}

Status Job::can_slice(int slices) const {
  if (slices == 1 || config.dv % (16 * slices) == 0) return {};
  return decline("dv is {}, needs a multiple of {} for {} warps to share it", config.dv,
                 16 * slices, slices);
}

Status Job::fits(int shared_bytes) const {
  if (shared_bytes <= target.shared_memory_per_block) return {};
  return decline("d is {} and dv is {}, too wide for the shared memory of {}", config.d, config.dv,
                 to_string(target));
}

void Job::bind_batch(Launch& launch, Batch& to) const {
  to = batch;
  for_each_value(
      to, call, [&](auto*& field, Slot slot) { launch.bind_pointer(field, slot); },
      [&](float& field, Slot slot) { launch.bind_number(field, slot); });
}

Status Job::can_map(std::initializer_list<TensorArgument> tensors) const {
  for (const auto& [slot, tensor] : tensors) {
    if (tensor == nullptr) continue;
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

Status Job::is_within_limits() const {
  if (std::min(batch.d, batch.dv) == 0 || batch.d > 576 || batch.dv > 512) {
    return decline("d is {} and dv is {}, needs from 8 to 576 and 512", batch.d, batch.dv);
  }
  if (call.k_rope_cache &&
      (call.dk * call.d_rope == 0 || call.dk * size_of(call.k->dtype) % tile::line_bytes != 0)) {
    return decline("k_cache is {} wide beside k_rope_cache, needs a multiple of 128 bytes",
                   call.dk);
  }
  if (batch.mask.column != 1) return decline("mask needs a contiguous last axis");
  if (batch.heads == 0) return decline("q has no heads");
  // Positions are 32-bit, with room for a last partial tile.
  constexpr i64 limit = i64{1} << 30;
  const i64 slots = call.slots ? batch.pages * batch.page_size : 0;
  if (std::max({batch.sequences, result_rows(batch), batch.most_keys(), batch.pages,
                batch.page_size, batch.mask_keys, slots}) > limit) {
    return decline("needs at most 2^30 sequences, pages, keys, and queries times heads");
  }
  for (const auto& [slot, indices] :
       {call.q_offsets, call.kv_offsets, call.kv_lens, call.page_table, call.slots, call.spans}) {
    if (indices != nullptr && indices->byte_range().end - indices->byte_range().begin > 4 * limit) {
      return decline("{} needs to lie within 4 GiB", problem.call().slot_name(slot));
    }
  }
  return {};
}

}  // namespace opkiln::attention

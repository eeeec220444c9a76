#include "ops/attention/cuda/support.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "cuda/entry_name.hpp"
#include "cuda/general.hpp"
#include "cuda/source.hpp"

namespace opkiln::attention {

KernelMetadata with_needs(KernelMetadata metadata, const Op& op) {
  constexpr DTypeSet cache_dtypes{DType::bfloat16, DType::float16, DType::float8_e4m3fn};
  metadata.op = op.name;
  for (const Slot slot : {q_slot, k_slot, v_slot, out_slot}) {
    const bool is_cache = Roles(op).page_table != no_slot && (slot == k_slot || slot == v_slot);
    metadata.needs.push_back({.slot = slot,
                              .dtypes = is_cache ? cache_dtypes : half_dtypes,
                              .contiguous_rows = true,
                              .row_alignment = 16,
                              .row_multiple = 16});
  }
  return metadata;
}

Job::Job(const Problem& problem, const Target& target)
    : problem(problem),
      target(target),
      roles(problem.op()),
      batch(shape_of(problem, roles)),
      config{.d = static_cast<int>(batch.d),
             .dv = static_cast<int>(batch.dv),
             .group = static_cast<int>(batch.heads / std::max<i64>(batch.kv_heads, 1)),
             .page_size = batch.indexing.is_paged ? static_cast<int>(batch.page_size) : 0,
             .indexing = batch.indexing,
             .has_softcap = problem.call().has(roles.softcap),
             .has_float8_cache = batch.has_float8_cache} {}

void Job::add_entry(KernelSource& source, std::string_view kernel, std::string_view header,
                    std::string_view function, std::string_view more, std::string_view parameters,
                    std::string_view launch_bounds) const {
  source.entries.push_back(cuda::entry_name(
      problem.op().name, kernel, {problem.tensor(q_slot).dtype, problem.tensor(k_slot).dtype},
      {{"d", config.d},
       {"dv", config.dv == config.d ? 0 : config.dv},
       {"g", config.group},
       {"page", config.page_size}}));
  source.module += fmt::format(
      "#include \"ops/attention/cuda/{}.cuh\"\n"
      "using namespace opkiln::attention;\n"
      "extern \"C\" __global__ void __launch_bounds__({})\n"
      "{}(const __grid_constant__ {} p) {{\n"
      "  {}<{}, Config{{{}, {}, {}, {}, {{{}, {}, {}}}, {}, {}}}{}{}>(p);\n"
      "}}\n",
      header, launch_bounds, source.entries.back(), parameters, function,
      cuda::device_type(problem.tensor(q_slot).dtype), config.d, config.dv, config.group,
      config.page_size, config.indexing.has_q_offsets, config.indexing.has_kv_offsets,
      config.indexing.is_paged, config.has_softcap, config.has_float8_cache,
      more.empty() ? "" : ", ", more);
}

void Job::bind_batch(Launch& launch, Batch& to) const {
  to = batch;
  bind(launch, to, problem, roles);
  launch.waits_for_predecessor = true;
}

Status Job::can_map(std::initializer_list<Slot> slots) const {
  for (const Slot slot : slots) {
    const Tensor& tensor = problem.tensor(slot);
    bool fits = tensor.numel() > 0;
    for (std::size_t axis = 0; axis < tensor.rank(); ++axis) {
      const std::int64_t stride = tensor.strides[axis];
      if (tensor.shape[axis] > 1 && (stride <= 0 || stride >= cuda::map_stride_limit)) fits = false;
    }
    if (!fits) {
      return decline("{} is {}, needs elements and positive strides",
                     problem.call().slot_name(slot), to_string(tensor));
    }
  }
  return {};
}

void Job::bind_map(Launch& launch, tile::TensorMap& map, Slot slot, int box_heads,
                   int box_rows) const {
  const Tensor& tensor = problem.tensor(slot);
  TensorMapSpec spec{
      .dtype = tensor.dtype,
      .box = {static_cast<int>(tile::line_bytes / size_of(tensor.dtype)), box_heads, box_rows, 1},
      .swizzle_bytes = tile::line_bytes};
  for (int axis = -1; axis >= -4; --axis) {
    const std::int64_t extent = -axis <= static_cast<int>(tensor.rank()) ? tensor.size(axis) : 1;
    spec.shape.push_back(extent);
    // Even the stride of an axis with one entry has to be a multiple of 16 bytes.
    spec.strides.push_back(extent > 1 ? tensor.stride(axis) : 16);
  }
  launch.bind_tensor_map(map, slot, spec);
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
  for (const Slot slot : {roles.q_offsets, roles.kv_offsets, roles.kv_lens, roles.page_table}) {
    const Tensor* indices = problem.call().find_tensor(slot);
    if (indices != nullptr && indices->byte_range().end - indices->byte_range().begin > 4 * limit) {
      return decline("{} needs to lie within 4 GiB", problem.call().slot_name(slot));
    }
  }
  return {};
}

}  // namespace opkiln::attention

// The host side of the fast CUDA kernels: which calls each takes, its source and its launch.
#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/general.hpp"
#include "cuda/instantiate.hpp"
#include "ops/kv_cache/cuda/parameters.cuh"
#include "ops/kv_cache/declared.hpp"

namespace opkiln::kv_cache {
namespace {

/// The most blocks in a grid, and the most that a tile::Divisor divides.
constexpr i64 max_count = cuda::max_grid;

/// The metadata of a kernel that moves each floating tensor, except the scales, in aligned chunks.
KernelMetadata metadata_for(const Op& op, const std::string& name,
                            decltype(KernelMetadata::design) design) {
  KernelMetadata metadata{.name = name,
                          .op = op.name,
                          .targets = {Backend::cuda, oldest_architecture},
                          .design = std::move(design),
                          .batch_invariant = true};
  const CallView call(op);
  for (const TensorArgument& tensor :
       {call.q, call.k, call.v, call.cos_sin, call.k_cache, call.v_cache, call.q_norm, call.k_norm,
        TensorArgument{call.v_norm.slot}, call.y}) {
    if (tensor.slot == no_slot) continue;
    metadata.needs.push_back({.slot = tensor.slot,
                              .contiguous_rows = true,
                              .row_alignment = chunk_bytes,
                              .row_multiple = chunk_bytes});
  }
  return metadata;
}

double microseconds(const Problem& problem, const Target& target) {
  return 1 + (roofline(problem).bytes / (2.3e4 * target.sm_count));
}

tile::Divisor divisor_of(i64 value) {
  return tile::Divisor::of(std::clamp<i64>(value, 1, max_count));
}

Status has_few_slots(const CallView& call) {
  if (call.pages * call.page_size <= max_count) return {};
  return decline("k_cache has {} slots, needs at most {}", call.pages * call.page_size, max_count);
}

void bind_rows(Launch& launch, RowOperands& to, const TensorArgument& rows,
               const TensorArgument& cache, const NumberArgument& scale) {
  to = {
      .width = rows->size(2),
      .row_strides = {rows->stride(0), rows->stride(1)},
      .cache_strides = {cache->stride(0), cache->stride(-3), cache->stride(-2), cache->stride(-1)}};
  launch.bind_pointer(to.rows, rows.slot);
  launch.bind_pointer(to.cache, cache.slot);
  if (scale.tensor != nullptr) {
    launch.bind_pointer(to.scale_tensor, scale.slot);
    to.scale_stride = scale.tensor->numel() > 1 ? scale.tensor->stride(-1) : 0;
  } else if (scale.slot != no_slot) {
    launch.bind_number(to.scale_number, scale.slot);
  }
}

void bind_append(Launch& launch, AppendOperands& to, const CallView& call) {
  bind_rows(launch, to.keys, call.k, call.k_cache, call.k_scale);
  bind_rows(launch, to.values, call.v, call.v_cache, call.v_scale);
  launch.bind_pointer(to.slots, call.slots.slot);
  to.slot_stride = call.slots->stride(0);
  to.capacity = call.pages * call.page_size;
}

void bind_rope(Launch& launch, RopeOperands& to, const CallView& call) {
  to = {.position_stride = call.positions->stride(-1),
        .table_shape = {call.max_positions, call.r},
        .table_strides = {call.cos_sin->stride(0), call.cos_sin->stride(1)}};
  bind_rows(launch, to.queries, call.q, call.y, {});
  launch.bind_pointer(to.positions, call.positions.slot);
  launch.bind_pointer(to.table, call.cos_sin.slot);
  if (call.q_norm) launch.bind_pointer(to.query_norm, call.q_norm.slot);
  if (call.k_norm) launch.bind_pointer(to.key_norm, call.k_norm.slot);
  if (call.v_norm.tensor != nullptr) {
    launch.bind_pointer(to.value_norm, call.v_norm.slot);
  } else if (call.has_v_norm) {
    launch.bind_number(to.value_weight, call.v_norm.slot);
  }
  if (!call.has_eps) return;
  launch.bind_number(to.eps, call.eps.slot);
  launch.bind_number(to.weight_offset, call.weight_offset.slot);
}

void bind_axes(Launch& launch, AxisOperands& to, const CallView& call) {
  to = {.pair_stride = call.pair_axes->stride(0),
        .axis_stride = call.positions->stride(0),
        .count = static_cast<u32>(call.axes)};
  launch.bind_pointer(to.pair_axes, call.pair_axes.slot);
}

/// A call with no tokens still has caches, so it is not an empty problem. It gets one idle block.
Launch& add_launch(LaunchList& launches, i64 threads, int block_threads) {
  return cuda::add_launch(launches, std::max<i64>(ceil_div(threads, block_threads), 1),
                          block_threads);
}

class AppendKernel final : public CudaKernel {
 public:
  explicit AppendKernel(const Op& op)
      : CudaKernel(metadata_for(op, "cuda_chunks", {{"block_threads", append_threads}})) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    return microseconds(problem, target);
  }

  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    const CallView call(problem);
    return cuda::instantiate(
        "ops/kv_cache/cuda/append.cuh",
        {{cuda::entry_name(metadata().op, metadata().name, {call.k->dtype, call.k_cache->dtype}),
          cuda::templated("append", call.k.tensor, call.k_cache.tensor, call.slots.tensor,
                          call.k_scale.tensor, call.v_scale.tensor),
          "AppendParameters", append_threads}});
  }

  void describe(const Problem& problem, const Target& /*target*/,
                LaunchList& launches) const override {
    const CallView call(problem);
    const i64 threads = call.tokens * call.heads * head_chunks(call);
    Launch& launch = add_launch(launches, threads, append_threads);
    auto& p = launch.parameters<AppendParameters>() = {.threads = static_cast<u32>(threads),
                                                       .head_chunks = divisor_of(head_chunks(call)),
                                                       .heads = divisor_of(call.heads),
                                                       .page_size = divisor_of(call.page_size)};
    bind_append(launch, p.append, call);
  }

 private:
  static i64 head_chunks(const CallView& call) {
    return ceil_div(std::max(call.d, call.dv),
                    chunk_size_of(size_of(call.k->dtype), size_of(call.k_cache->dtype)));
  }

  Status accepts(const Problem& problem, const Target& /*target*/) const override {
    const CallView call(problem);
    const i64 chunks = std::max<i64>(call.tokens, 1) * call.heads * head_chunks(call);
    if (Status status = has_few_slots(call); !status || chunks <= max_count) return status;
    return decline("k or v has {} chunks of {} bytes, needs at most {}", chunks, chunk_bytes,
                   max_count);
  }
};

class RopeKernel final : public CudaKernel {
 public:
  RopeKernel(const Op& op, int lane_heads)
      : CudaKernel(metadata_for(op, fmt::format("cuda_heads_x{}", lane_heads),
                                {{"block_threads", rope_threads}, {"heads_per_lane", lane_heads}})),
        lane_heads_(lane_heads) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    // One head a lane is fastest within a single wave. Past that, more keep more loads in flight.
    const CallView call(problem);
    const bool is_one_wave = call.tokens * token_warps(call, 1) <= sm_warps * target.sm_count;
    return microseconds(problem, target) * (is_one_wave == (lane_heads_ == 1) ? 1 : 1.1);
  }

  [[nodiscard]] KernelSource source(const Problem& problem, const Target& target) const override {
    const CallView call(problem);
    const DType stored = (call.k_cache ? call.k_cache : call.q)->dtype;
    const std::string rope = cuda::templated(
        "Rope", call.q.tensor, call.positions.tensor, call.pair_axes.tensor, call.cos_sin.tensor,
        call.q_norm.tensor, call.k_norm.tensor, call.v_norm.tensor, call.k_cache.tensor,
        call.slots.tensor, call.k_scale.tensor, call.v_scale.tensor, call.d, call.r, call.dv,
        lane_heads_, lane_keys(call, lane_heads_), call.has_v_norm, call.interleaved,
        call.constant_indices);
    // Before Hopper, unless told that one block is enough, ptxas spills to fit one more on an SM.
    const int resident_blocks = target.architecture < 90 ? 1 : 0;
    return cuda::instantiate("ops/kv_cache/cuda/rope.cuh",
                             {{cuda::entry_name(metadata().op, metadata().name,
                                                {call.q->dtype, stored}, {{"d", call.d}}),
                               rope + "::run", "RopeParameters", rope_threads, resident_blocks}});
  }

  void describe(const Problem& problem, const Target& target, LaunchList& launches) const override {
    const CallView call(problem);
    const i64 warps = call.tokens * token_warps(call, lane_heads_);
    Launch& launch = add_launch(launches, warps * tile::warp_size, rope_threads);
    auto& p = launch.parameters<RopeParameters>() = {
        .warps = static_cast<u32>(warps),
        .token_warps = divisor_of(token_warps(call, lane_heads_)),
        .query_warps = static_cast<u32>(warps_for(call.q_heads, call.d, lane_heads_)),
        .query_heads = static_cast<u32>(call.q_heads),
        .key_heads = static_cast<u32>(call.heads),
        .page_size = divisor_of(call.page_size),
        // Release early only if this kernel leaves most of each SM to those before and after it.
        .releases_early = warps <= sm_warps / 4 * target.sm_count};
    bind_rope(launch, p.rope, call);
    if (call.slots) bind_append(launch, p.append, call);
    if (call.pair_axes) bind_axes(launch, p.axes, call);
  }

 private:
  static constexpr i64 sm_warps = 64;

  static i64 key_width(const CallView& call) { return std::max(call.d, call.dv); }
  static i64 warps_for(i64 heads, i64 width, i64 lane_heads) {
    const i64 side_by_side = tile::warp_size / head_lanes_of(static_cast<int>(width));
    return ceil_div(heads, side_by_side * lane_heads);
  }
  /// No more than there are. Four of the widest, with their values, would take 130 registers.
  static i64 lane_keys(const CallView& call, int lane_heads) {
    const int most = std::min(lane_heads, key_width(call) > widest_head / 2 ? 2 : 4);
    return std::clamp<i64>(warps_for(call.heads, key_width(call), 1), 1, most);
  }
  static i64 token_warps(const CallView& call, int lane_heads) {
    return warps_for(call.q_heads, call.d, lane_heads) +
           warps_for(call.heads, key_width(call), lane_keys(call, lane_heads));
  }

  Status accepts(const Problem& problem, const Target& /*target*/) const override {
    const CallView call(problem);
    if (call.d == 0) return decline("d is 0, needs at least {}", lane_features);
    for (const auto& [name, width] : {std::pair{"d", call.d}, {"r", call.r}, {"dv", call.dv}}) {
      if (width % lane_features == 0 && width <= widest_head) continue;
      return decline("{} is {}, needs a multiple of {} up to {}", name, width, lane_features,
                     widest_head);
    }
    if (call.axes < 1 || call.axes > tile::warp_size) {
      return decline("positions has {} axes, needs 1 to {}", call.axes, tile::warp_size);
    }
    if (call.max_positions > max_count) {
      return decline("cos_sin has {} rows, needs at most {}", call.max_positions, max_count);
    }
    if (const i64 heads = call.tokens * (call.q_heads + call.heads); heads > max_count) {
      return decline("the tokens have {} heads in all, needs at most {}", heads, max_count);
    }
    return has_few_slots(call);
  }

  int lane_heads_;
};

}  // namespace

void provide_append_kernel(const Op& op, const Target& /*target*/, KernelList& kernels) {
  kernels.push_back(std::make_unique<AppendKernel>(op));
}

void provide_rope_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  for (const int lane_heads : {1, 4})
    kernels.push_back(std::make_unique<RopeKernel>(op, lane_heads));
}

}  // namespace opkiln::kv_cache

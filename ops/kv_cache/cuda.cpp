// The host side of the CUDA kernels: which calls each kernel takes, its source and its launch.
#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/entry_name.hpp"
#include "cuda/source.hpp"
#include "opkiln/cuda_kernel.hpp"
#include "ops/kv_cache/kv_cache.hpp"
#include "ops/kv_cache/parameters.cuh"

namespace opkiln::kv_cache {
namespace {

/// The most blocks in a grid, and the most that a tile::Divisor divides.
constexpr std::int64_t max_count = 0x7fffffff;

constexpr Part keys = append_roles.keys;
constexpr Part values = append_roles.values;

std::string_view type_at(const Problem& problem, Slot slot) {
  const Tensor* tensor = problem.call().find_tensor(slot);
  return tensor != nullptr ? cuda::device_type(tensor->dtype) : "void";
}

/// Zero for a tensor that the call leaves out.
std::int64_t size_at(const Problem& problem, Slot slot, int axis) {
  const Tensor* tensor = problem.call().find_tensor(slot);
  return tensor != nullptr ? tensor->size(axis) : 0;
}

std::string entry_for(const KernelMetadata& metadata, const Problem& problem,
                      std::int64_t fixed_width = 0) {
  const Roles& roles = roles_of(problem.op());
  const DType rows = problem.tensor(roles.turns() ? roles.queries.rows : roles.keys.rows).dtype;
  const DType stored = roles.appends() ? problem.tensor(roles.keys.target).dtype : rows;
  return cuda::entry_name(metadata.op, metadata.name, {rows, stored}, {{"d", fixed_width}});
}

/// `header` is in this folder, and `body` is a function there.
KernelSource instantiate(const std::string& entry, std::string_view header,
                         std::string_view definitions, std::string_view launch_bounds,
                         std::string_view parameters, std::string_view body) {
  return {fmt::format("#include \"ops/kv_cache/{}\"\n"
                      "using namespace opkiln::kv_cache;\n{}"
                      "extern \"C\" __global__ void __launch_bounds__({})\n"
                      "{}(const __grid_constant__ {} p) {{ {}(p); }}\n",
                      header, definitions, launch_bounds, entry, parameters, body),
          {entry}};
}

KernelSource append_source(const KernelMetadata& metadata, const Problem& problem,
                           std::string_view parameters, std::string_view body) {
  const auto type = [&](Slot slot) { return type_at(problem, slot); };
  return instantiate(entry_for(metadata, problem), "append.cuh", "", std::to_string(block_threads),
                     parameters,
                     fmt::format("{}<{}, {}, {}, {}, {}>", body, type(keys.rows), type(keys.target),
                                 type(append_roles.places), type(keys.scale), type(values.scale)));
}

/// The struct that rope.cuh describes.
std::string define_form(const Problem& problem) {
  const Roles& roles = roles_of(problem.op());
  std::string text = "struct Form {\n";
  for (const auto& [name, slot] : {std::pair{"Element", roles.queries.rows},
                                   {"Position", roles.positions},
                                   {"Table", roles.table},
                                   {"QueryNorm", roles.queries.norm},
                                   {"KeyNorm", roles.keys.norm},
                                   {"Stored", roles.keys.target},
                                   {"Place", roles.places},
                                   {"KeyScale", roles.keys.scale},
                                   {"ValueScale", roles.values.scale}}) {
    text += fmt::format("  using {} = {};\n", name, type_at(problem, slot));
  }
  return text + fmt::format("  static constexpr bool interleaved = {};\n}};\n",
                            problem.call().get<bool>(roles.interleaved));
}

void bind_part(Launch& launch, HalfOperands& operands, const Problem& problem, const Part& part) {
  const Tensor& rows = problem.tensor(part.rows);
  const Tensor& target = problem.tensor(part.target);
  launch.bind_pointer(operands.rows, part.rows);
  launch.bind_pointer(operands.cache, part.target);
  if (problem.call().find_tensor(part.scale) != nullptr) {
    launch.bind_pointer(operands.scale_tensor, part.scale);
  } else if (part.scale != no_slot) {
    launch.bind_number(operands.scale_number, part.scale);
  }
  operands.width = rows.size(2);
  operands.row_strides = {rows.stride(0), rows.stride(1), rows.stride(2)};
  operands.cache_strides = {target.stride(0), target.stride(-3), target.stride(-2),
                            target.stride(-1)};
}

void bind_turn(Launch& launch, TurnOperands& turn, const Problem& problem) {
  const Roles& roles = roles_of(problem.op());
  const Tensor& table = problem.tensor(roles.table);
  bind_part(launch, turn.queries, problem, roles.queries);
  launch.bind_pointer(turn.positions, roles.positions);
  turn.position_stride = problem.tensor(roles.positions).stride(0);
  launch.bind_pointer(turn.table, roles.table);
  turn.table_rows = table.size(0);
  turn.pairs = table.size(1) / 2;
  turn.table_strides = {table.stride(0), table.stride(1)};
  const auto bind_norm = [&](const void*& pointer, tile::i64& stride, Slot slot) {
    if (!problem.call().has(slot)) return;
    launch.bind_pointer(pointer, slot);
    stride = problem.tensor(slot).stride(0);
  };
  bind_norm(turn.query_norm, turn.query_norm_stride, roles.queries.norm);
  bind_norm(turn.key_norm, turn.key_norm_stride, roles.keys.norm);
  if (roles.eps == no_slot) return;
  launch.bind_number(turn.eps, roles.eps);
  launch.bind_number(turn.weight_offset, roles.weight_offset);
}

/// Binds the tensors. The caches keep a call with no tokens from being an empty problem, so it
/// gets one idle block.
template <class Parameters>
Parameters& add_launch(const Problem& problem, std::int64_t blocks, LaunchList& launches,
                       int threads = block_threads) {
  const Roles& roles = roles_of(problem.op());
  Launch& launch = launches.emplace_back();
  launch.grid.x = static_cast<std::uint32_t>(std::clamp<std::int64_t>(blocks, 1, max_count));
  launch.block.x = static_cast<std::uint32_t>(threads);
  launch.waits_for_predecessor = true;
  auto& p = launch.parameters<Parameters>();
  if constexpr (requires { p.turn; }) bind_turn(launch, p.turn, problem);
  if (!roles.appends()) return p;
  bind_part(launch, p.operands.keys, problem, roles.keys);
  bind_part(launch, p.operands.values, problem, roles.values);
  launch.bind_pointer(p.operands.places, roles.places);
  p.operands.place_stride = problem.tensor(roles.places).stride(0);
  p.operands.capacity = capacity_of(problem);
  return p;
}

/// The kernel moves whole chunks of each tensor in `slots`.
KernelMetadata describe_kernel(const Op& op, const std::string& name, int threads,
                               std::initializer_list<Slot> slots) {
  KernelMetadata metadata{.name = name,
                          .op = op.name,
                          .targets = {Backend::cuda, oldest_architecture},
                          .design = {{"block_threads", threads}},
                          .batch_invariant = true};
  for (const Slot slot : slots) {
    if (slot == no_slot) continue;
    metadata.needs.push_back({.slot = slot,
                              .contiguous_rows = true,
                              .row_alignment = chunk_bytes,
                              .row_multiple = chunk_bytes});
  }
  return metadata;
}

Status has_few_slots(const Problem& problem) {
  if (capacity_of(problem) <= max_count) return {};
  return decline("k_cache has {} slots, needs at most {}", capacity_of(problem), max_count);
}

class ChunksKernel final : public CudaKernel {
 public:
  explicit ChunksKernel(const Op& op)
      : CudaKernel(describe_kernel(op, "cuda_chunks", block_threads,
                                   {keys.rows, values.rows, keys.target, values.target})) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    return 1 + (roofline(problem).bytes / (2.3e4 * target.sm_count));
  }

  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    return append_source(metadata(), problem, "ChunksParameters", "append_chunks");
  }

  void describe(const Problem& problem, const Target& /*target*/,
                LaunchList& launches) const override {
    const Tensor& k = problem.tensor(keys.rows);
    const std::int64_t threads = k.size(0) * k.size(1) * head_chunks(problem);
    auto& p = add_launch<ChunksParameters>(problem, ceil_div(threads, block_threads), launches);
    p.threads = static_cast<tile::u32>(threads);
    p.head_chunks = tile::Divisor::of(head_chunks(problem));
    p.heads = tile::Divisor::of(k.size(1));
    p.page_size = tile::Divisor::of(problem.tensor(keys.target).size(1));
  }

 private:
  static std::int64_t head_chunks(const Problem& problem) {
    const Tensor& k = problem.tensor(keys.rows);
    return ceil_div(std::max(k.size(2), problem.tensor(values.rows).size(2)),
                    chunk_size_of(size_of(k.dtype), size_of(problem.tensor(keys.target).dtype)));
  }

  Status accepts(const Problem& problem, const Target& /*target*/) const override {
    const Tensor& k = problem.tensor(keys.rows);
    if (Status status = has_few_slots(problem); !status) return status;
    const std::int64_t chunks =
        std::max<std::int64_t>(k.size(0), 1) * k.size(1) * head_chunks(problem);
    if (chunks > max_count) {
      return decline("k or v has {} chunks of {} bytes, needs at most {}", chunks, chunk_bytes,
                     max_count);
    }
    return {};
  }
};

/// rope and rope_append_kv, with `count` heads for each lane.
class HeadsKernel final : public CudaKernel {
 public:
  HeadsKernel(const Op& op, int count) : CudaKernel(describe_design(op, count)), count_(count) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    // One head a lane ends soonest, until it takes a second wave. More keep more loads in flight.
    const bool is_one_wave = warps(problem, 1) <= resident_warps * target.sm_count;
    const double time = 1 + (roofline(problem).bytes / (2.3e4 * target.sm_count));
    return is_one_wave == (count_ == 1) ? time : 1.1 * time;
  }

  [[nodiscard]] KernelSource source(const Problem& problem, const Target& target) const override {
    const Roles& roles = roles_of(problem.op());
    // Left to choose before Hopper, ptxas spills to fit one more block on an SM.
    const std::string launch_bounds =
        fmt::format("{}{}", heads_block_threads, target.architecture < 90 ? ", 1" : "");
    return instantiate(
        entry_for(metadata(), problem, size_at(problem, roles.queries.rows, 2)), "rope.cuh",
        define_form(problem), launch_bounds, "HeadsParameters",
        fmt::format("turn_heads<Form, HeadsShape{{{}, {}, {}, {}, {}}}>",
                    size_at(problem, roles.queries.rows, 2), size_at(problem, roles.table, 1),
                    size_at(problem, roles.values.rows, 2), count_,
                    problem.call().get<bool>(roles.constant_indices)));
  }

  void describe(const Problem& problem, const Target& target, LaunchList& launches) const override {
    const Roles& roles = roles_of(problem.op());
    const std::int64_t total = warps(problem, count_);
    auto& p =
        add_launch<HeadsParameters>(problem, ceil_div(total, heads_block_threads / tile::warp_size),
                                    launches, heads_block_threads);
    const std::int64_t query_warps = part_warps(problem, roles.queries, count_);
    const auto divisor = [](std::int64_t value) {
      return tile::Divisor::of(std::clamp<std::int64_t>(value, 1, max_count));
    };
    p.warps = static_cast<tile::u32>(total);
    p.token_warps = divisor(query_warps + part_warps(problem, roles.keys, count_));
    p.query_warps = static_cast<tile::u32>(query_warps);
    p.query_heads = static_cast<tile::u32>(size_at(problem, roles.queries.rows, 1));
    p.key_heads = static_cast<tile::u32>(size_at(problem, roles.keys.rows, 1));
    p.page_size = divisor(size_at(problem, roles.keys.target, 1));
    // Only while it leaves most of each SM to its neighbours.
    p.releases_at_once = total <= resident_warps / 4 * target.sm_count;
  }

 private:
  static constexpr std::int64_t resident_warps = 64;  ///< On one SM.
  static constexpr int widest = tile::warp_size * lane_features;

  static KernelMetadata describe_design(const Op& op, int count) {
    const Roles& roles = roles_of(op);
    KernelMetadata metadata = describe_kernel(
        op, fmt::format("cuda_heads_x{}", count), heads_block_threads,
        {roles.queries.rows, roles.keys.rows, roles.values.rows, roles.table, roles.keys.target,
         roles.values.target, roles.queries.norm, roles.keys.norm, roles.queries.target});
    metadata.design.emplace_back("heads_per_lane", count);
    return metadata;
  }

  static std::int64_t head_lanes(const Problem& problem) {
    return head_lanes_of(
        static_cast<int>(size_at(problem, roles_of(problem.op()).queries.rows, 2)));
  }

  /// For one token.
  static std::int64_t part_warps(const Problem& problem, const Part& part, int count) {
    return ceil_div(size_at(problem, part.rows, 1), tile::warp_size / head_lanes(problem) * count);
  }

  static std::int64_t warps(const Problem& problem, int count) {
    const Roles& roles = roles_of(problem.op());
    return size_at(problem, roles.queries.rows, 0) *
           (part_warps(problem, roles.queries, count) + part_warps(problem, roles.keys, count));
  }

  Status accepts(const Problem& problem, const Target& /*target*/) const override {
    const Roles& roles = roles_of(problem.op());
    const std::int64_t d = size_at(problem, roles.queries.rows, 2);
    const std::int64_t r = size_at(problem, roles.table, 1);
    const std::int64_t dv = size_at(problem, roles.values.rows, 2);
    if (d == 0 || d > widest) return decline("d is {}, needs {} to {}", d, lane_features, widest);
    for (const auto& [name, width] : {std::pair{"d", d}, {"r", r}, {"dv", dv}}) {
      if (width % lane_features == 0) continue;
      return decline("{} is {}, needs a multiple of {}", name, width, lane_features);
    }
    if (const std::int64_t most = head_lanes(problem) * lane_features; dv > most) {
      return decline("dv is {}, needs at most {} beside a d of {}", dv, most, d);
    }
    if (const std::int64_t rows = size_at(problem, roles.table, 0); rows > max_count) {
      return decline("cos_sin has {} rows, needs at most {}", rows, max_count);
    }
    const std::int64_t heads =
        size_at(problem, roles.queries.rows, 0) *
        (size_at(problem, roles.queries.rows, 1) + size_at(problem, roles.keys.rows, 1));
    if (heads > max_count) {
      return decline("the tokens have {} heads in all, needs at most {}", heads, max_count);
    }
    return roles.appends() ? has_few_slots(problem) : Status();
  }

  int count_;
};

class GeneralKernel final : public CudaKernel {
 public:
  explicit GeneralKernel(const Op& op)
      : CudaKernel(describe_kernel(op, "cuda_general", block_threads, {})) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    return 5 + (roofline(problem).bytes / (5e3 * target.sm_count));
  }

  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    if (!roles_of(problem.op()).turns()) {
      return append_source(metadata(), problem, "GeneralParameters", "append_any");
    }
    return instantiate(entry_for(metadata(), problem), "rope.cuh", define_form(problem),
                       std::to_string(block_threads), "GeneralTurnParameters", "turn_any<Form>");
  }

  void describe(const Problem& problem, const Target& /*target*/,
                LaunchList& launches) const override {
    const Roles& roles = roles_of(problem.op());
    const std::int64_t tokens = size_at(problem, roles.turns() ? roles.positions : roles.places, 0);
    const std::int64_t query_heads = size_at(problem, roles.queries.rows, 1);
    const std::int64_t key_heads = size_at(problem, roles.keys.rows, 1);
    const std::int64_t page_size = size_at(problem, roles.keys.target, 1);
    const std::int64_t blocks =
        ceil_div(tokens * (query_heads + key_heads), block_threads / tile::warp_size);
    if (roles.turns()) {
      auto& p = add_launch<GeneralTurnParameters>(problem, blocks, launches);
      p.tokens = tokens;
      p.query_heads = query_heads;
      p.key_heads = key_heads;
      p.page_size = page_size;
    } else {
      auto& p = add_launch<GeneralParameters>(problem, blocks, launches);
      p.tokens = tokens;
      p.heads = key_heads;
      p.page_size = page_size;
    }
  }
};

}  // namespace

void provide_cuda_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  if (roles_of(op).turns()) {
    for (const int count : {1, 4}) kernels.push_back(std::make_unique<HeadsKernel>(op, count));
  } else {
    kernels.push_back(std::make_unique<ChunksKernel>(op));
  }
  kernels.push_back(std::make_unique<GeneralKernel>(op));
}

}  // namespace opkiln::kv_cache

// The host side of the two prefill kernels.
#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "ops/attention/cuda_support.hpp"

namespace opkiln::attention {
namespace {

std::string to_source(const Design& design) {
  return fmt::format("Design{{{}, {}, {}, {}}}", design.rows, design.keys, design.stages,
                     design.holds_q);
}

/// Where a call has offsets, the split kernel runs first and takes the short sequences.
class PrefillKernel : public TensorCoreKernel {
 public:
  PrefillKernel(const Op& op, std::string_view family, TargetRange targets, int rows)
      : TensorCoreKernel(op, fmt::format("{}_{}", family, rows), targets, {{"tile_rows", rows}}),
        rows_(rows) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const final {
    const Job job = job_of(problem);
    const View& view = job.view;
    const Design design = design_for(job.shape);
    const double q_len = job.usual_q_len();
    const int tokens = rows_ / job.shape.pack();
    const double longest = std::min(usual_kv_len(view), static_cast<double>(view.window) + tokens);
    const double usual =
        view.causal ? std::min(longest, std::max(usual_kv_len(view) - (q_len / 2), 0.0)) : longest;
    const double tiles = static_cast<double>(view.batch * (view.heads / job.shape.pack())) *
                         std::ceil(q_len / tokens);
    const double blocks = std::max((longest / design.keys) + 1,
                                   tiles * ((usual / design.keys) + 1) / target.sm_count);
    const double time = 2 + std::max(blocks * block_microseconds(job.shape, design),
                                     split::reading_microseconds(job, target));
    // Only the split kernel evens out the lengths of a decoding batch.
    if (view.form.is_paged && !view.form.has_q_offsets)
      return time + split::microseconds(job, target);
    if (!is_mixed(job, target)) return time;
    // Among batches that look like decoding, still prefer the kernel with the better prefill.
    return 3 +
           (q_len > most_split_queries ? time : split::microseconds(job, target) + (time / 100));
  }

  [[nodiscard]] KernelSource source(const Problem& problem, const Target& target) const final {
    const Job job = job_of(problem);
    KernelSource source;
    if (is_mixed(job, target)) split::add_entries(source, job);
    add_entry(source, job, design_for(job.shape));
    return source;
  }

  [[nodiscard]] WorkspaceNeed workspace(const Problem& problem, const Target& target) const final {
    const Job job = job_of(problem);
    return is_mixed(job, target) ? split::workspace(job, target) : WorkspaceNeed{};
  }

  void describe(const Problem& problem, const Target& target, LaunchList& launches) const final {
    const Job job = job_of(problem);
    const View& view = job.view;
    const Design design = design_for(job.shape);
    const bool mixed = is_mixed(job, target) && split::can_count(job, most_split_queries);
    if (mixed) split::describe(job, target, most_split_queries, launches);
    Launch& launch = launches.emplace_back();
    launch.entry = is_mixed(job, target) ? 2 : 0;
    launch.shared_bytes = static_cast<std::size_t>(design.shared_bytes(job.shape));
    const std::int64_t row_tiles = ceil_div(view.q_rows, rows_ / job.shape.pack());
    const std::int64_t most_tiles =
        view.heads / job.shape.pack() *
        (view.form.is_dense() ? view.batch * row_tiles : row_tiles + view.sequence_count());
    launch.grid.x = static_cast<std::uint32_t>(
        std::min(most_tiles, std::int64_t{target.sm_count} * blocks_per_sm(job, design, target)));
    PrefillParameters& p = start(launch, job, design);
    job.bind_view(launch, p.view);
    p.split_queries = mixed ? most_split_queries : 0;
  }

 protected:
  [[nodiscard]] int rows() const { return rows_; }

  [[nodiscard]] virtual Design design_for(const Shape& shape) const = 0;
  /// Of a whole SM, for one block of keys.
  [[nodiscard]] virtual double block_microseconds(const Shape& shape,
                                                  const Design& design) const = 0;
  [[nodiscard]] virtual int blocks_per_sm(const Job& job, const Design& design,
                                          const Target& target) const = 0;
  virtual void add_entry(KernelSource& source, const Job& job, const Design& design) const = 0;
  /// Sets the block's size and starts the parameters.
  virtual PrefillParameters& start(Launch& launch, const Job& job, const Design& design) const = 0;

 private:
  static bool is_mixed(const Job& job, const Target& target) {
    return job.view.form.has_q_offsets && split::fits(job, target);
  }

  int rows_;
};

/// Of q, k or v as [outer, rows, heads, columns], in boxes that are one line wide.
void bind_map(const Problem& problem, Launch& launch, tile::TensorMap& map, Slot slot,
              int box_heads, int box_rows) {
  const Tensor& tensor = problem.tensor(slot);
  TensorMapSpec spec{.dtype = tensor.dtype,
                     .box = {tile::tile_depth, box_heads, box_rows, 1},
                     .swizzle_bytes = tile::line_bytes};
  for (int axis = -1; axis >= -4; --axis) {
    const std::int64_t extent = -axis <= static_cast<int>(tensor.rank()) ? tensor.size(axis) : 1;
    spec.shape.push_back(extent);
    // Even the stride of an axis with one entry has to be a multiple of 16 bytes.
    spec.strides.push_back(extent > 1 ? tensor.stride(axis) : 8);
  }
  launch.bind_tensor_map(map, slot, spec);
}

/// Whether the copy engine takes a tensor whose rows are aligned.
bool can_map(const Tensor& tensor) {
  for (std::size_t axis = 0; axis < tensor.rank(); ++axis) {
    const std::int64_t stride = tensor.strides[axis];
    if (tensor.shape[axis] > 1 && (stride <= 0 || stride >= std::int64_t{1} << 37)) return false;
  }
  return tensor.numel() > 0;
}

class HopperKernel final : public PrefillKernel {
 public:
  HopperKernel(const Op& op, int rows)
      : PrefillKernel(op, "wgmma", {Backend::cuda, 90, 90}, rows) {}

 private:
  static constexpr int shared_limit = 227 * 1024;

  [[nodiscard]] Design design_for(const Shape& shape) const override {
    Design design{.rows = rows(),
                  .keys = shape.dv > 128 ? 80 : 128,
                  .stages = 3,
                  .holds_q = shape.d <= 128 && rows() <= 128};
    if (design.shared_bytes(shape) > shared_limit) design.stages = 2;
    return design;
  }

  [[nodiscard]] double block_microseconds(const Shape& shape, const Design& design) const override {
    constexpr double cycles_per_microsecond = 1600;
    const int warpgroups = design.rows / tile::wgmma_rows;
    const double products = design.keys * (shape.d + shape.dv) / 32.0;
    const double softmax = design.keys * 5.5;
    // Two warpgroups take turns at best, and one can hide only half its products.
    return std::max({warpgroups * products, warpgroups * softmax, products + (0.9 * softmax)}) /
           cycles_per_microsecond;
  }

  [[nodiscard]] int blocks_per_sm(const Job& /*job*/, const Design& /*design*/,
                                  const Target& /*target*/) const override {
    return 1;
  }

  void add_entry(KernelSource& source, const Job& job, const Design& design) const override {
    job.add_entry(source, "hopper", "prefill_on_hopper", to_source(design), "HopperParameters",
                  fmt::format("{}, 1", design.hopper_threads()));
  }

  PrefillParameters& start(Launch& launch, const Job& job, const Design& design) const override {
    auto& p = launch.parameters<HopperParameters>();
    bind_map(job.problem, launch, p.q, q_slot, job.shape.pack(), design.rows / job.shape.pack());
    if (const int box_keys = design.box_keys(job.shape); box_keys > 0) {
      bind_map(job.problem, launch, p.k, k_slot, 1, box_keys);
      bind_map(job.problem, launch, p.v, v_slot, 1, box_keys);
    }
    launch.block.x = static_cast<std::uint32_t>(design.hopper_threads());
    return p.prefill;
  }

  Status accepts_job(const Job& job, const Target& /*target*/) const override {
    const auto [d, dv] = std::pair(job.shape.d, job.shape.dv);
    if (d % tile::tile_depth != 0 || dv % tile::tile_depth != 0) {
      return decline("d is {} and dv is {}, each needs to be a multiple of 64", d, dv);
    }
    if (rows() > 128 && d + dv > 128) {
      return decline("d is {} and dv is {}, needs 64 for three warpgroups", d, dv);
    }
    if (rows() > 128 && design_for(job.shape).box_keys(job.shape) == 0) {
      return decline("page_size is {}, needs a multiple of 8 for three warpgroups",
                     job.shape.page_size);
    }
    for (const Slot slot : {q_slot, k_slot, v_slot}) {
      const Tensor& tensor = job.problem.tensor(slot);
      if (!can_map(tensor)) {
        return decline("{} is {}, needs elements and positive strides",
                       job.problem.call().slot_name(slot), to_string(tensor));
      }
    }
    return {};
  }
};

class PortableKernel final : public PrefillKernel {
 public:
  PortableKernel(const Op& op, int rows)
      : PrefillKernel(op, "mma", {Backend::cuda, oldest_architecture}, rows) {}

 private:
  [[nodiscard]] Design design_for(const Shape& shape) const override {
    // As many keys as the registers hold, and two blocks to an SM where they can be.
    const int keys = rows() > 64 && shape.dv > 96 ? 48 : 64;
    return {.rows = rows(), .keys = shape.d > 192 ? 32 : keys};
  }

  [[nodiscard]] double block_microseconds(const Shape& shape, const Design& design) const override {
    // With 16 rows to a warp, reading shared memory takes as long as the products.
    return (design.rows + 40) * design.keys * (shape.d + shape.dv + 64.0) / 2e6;
  }

  [[nodiscard]] int blocks_per_sm(const Job& job, const Design& design,
                                  const Target& target) const override {
    return 2 * design.shared_bytes(job.shape) < target.shared_memory_per_block ? 2 : 1;
  }

  void add_entry(KernelSource& source, const Job& job, const Design& design) const override {
    job.add_entry(source, "portable", "prefill_portably", to_source(design), "PrefillParameters",
                  fmt::format("{}, 2", portable_warps * tile::warp_size));
  }

  PrefillParameters& start(Launch& launch, const Job& /*job*/,
                           const Design& /*design*/) const override {
    launch.block.x = portable_warps * tile::warp_size;
    return launch.parameters<PrefillParameters>();
  }

  Status accepts_job(const Job& job, const Target& /*target*/) const override {
    if (rows() == 64 || std::max(job.shape.d, job.shape.dv) <= 128) return {};
    return decline("d is {} and dv is {}, needs at most 128 for 32 rows to a warp", job.shape.d,
                   job.shape.dv);
  }
};

}  // namespace

void provide_prefill_kernels(const Op& op, KernelList& kernels) {
  for (const int rows : {64, 128, 192}) kernels.push_back(std::make_unique<HopperKernel>(op, rows));
  for (const int rows : {64, 128}) kernels.push_back(std::make_unique<PortableKernel>(op, rows));
}

}  // namespace opkiln::attention

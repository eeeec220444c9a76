// The host side of the two prefill kernels.
#include <algorithm>
#include <bit>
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

struct Variant {
  int rows;
  /// Whether the split kernel runs first, and takes the short sequences of a call with offsets.
  bool is_mixed;
  bool is_batch_invariant;
};

class PrefillKernel : public TensorCoreKernel {
 public:
  PrefillKernel(const Op& op, std::string_view family, TargetRange targets, const Variant& variant)
      : TensorCoreKernel(
            {.name = fmt::format("{}_{}{}", family, variant.rows, variant.is_mixed ? "_mixed" : ""),
             .targets = targets,
             .design = {{"tile_rows", variant.rows}},
             .batch_invariant = variant.is_batch_invariant},
            op),
        rows_(variant.rows),
        is_mixed_(variant.is_mixed) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const final {
    const Job job = job_of(problem);
    const View& view = job.view;
    const double q_len = job.usual_q_len();
    double working = microseconds(job, target, view.batch, q_len);
    if (view.form.has_q_offsets) {
      // The rows may as well be one long sequence among single queries.
      const i64 longest = std::max<i64>(view.q_rows - view.batch + 1, 1);
      working = std::sqrt(working * microseconds(job, target, 1, static_cast<double>(longest)));
    }
    // Where reading the keys takes longest, the faster kernel still wins the tie.
    const double time =
        2 + std::max(working, split::reading_microseconds(job, target)) + (working / 100);
    if (view.form.is_dense()) return time;
    // Among batches that look like decoding, still prefer the kernel with the better prefill.
    const double mixed =
        3 + (q_len > most_split_queries ? time : split::microseconds(job, target) + (time / 100));
    if (is_mixed_) return mixed;
    // Only the split kernel evens out the short sequences that a batch may hold.
    return view.batch > 1 || !view.form.has_q_offsets ? std::max(time, mixed) + 1 : time;
  }

  [[nodiscard]] KernelSource source(const Problem& problem, const Target& target) const final {
    const Job job = job_of(problem);
    KernelSource source;
    if (is_mixed_) split::add_entries(source, job, target);
    add_entry(source, job, design_for(job.shape));
    return source;
  }

  [[nodiscard]] WorkspaceNeed workspace(const Problem& problem, const Target& target) const final {
    return is_mixed_ ? split::workspace(job_of(problem), target) : WorkspaceNeed{};
  }

  void describe(const Problem& problem, const Target& target, LaunchList& launches) const final {
    const Job job = job_of(problem);
    const View& view = job.view;
    const Design design = design_for(job.shape);
    if (is_mixed_) split::describe(job, target, most_split_queries, launches);
    Launch& launch = launches.emplace_back();
    launch.entry = is_mixed_ ? 2 : 0;
    const std::int64_t row_tiles = ceil_div(view.q_rows, rows_ / job.shape.pack());
    const std::int64_t most_tiles =
        view.heads / job.shape.pack() *
        (view.form.is_dense() ? view.batch * row_tiles : row_tiles + view.sequence_count());
    launch.grid.x = static_cast<std::uint32_t>(
        std::min(most_tiles, std::int64_t{target.sm_count} * blocks_per_sm(job, design, target)));
    PrefillParameters& p = start(launch, job, design);
    job.bind_view(launch, p.view);
    p.split_queries = is_mixed_ ? most_split_queries : 0;
  }

 protected:
  [[nodiscard]] int rows() const { return rows_; }

  virtual Status accepts_prefill(const Job& job, const Target& target) const = 0;
  [[nodiscard]] virtual Design design_for(const Shape& shape) const = 0;
  /// Of a whole SM, for one block of keys.
  [[nodiscard]] virtual double block_microseconds(const Shape& shape,
                                                  const Design& design) const = 0;
  [[nodiscard]] virtual int blocks_per_sm(const Job& job, const Design& design,
                                          const Target& target) const = 0;
  virtual void add_entry(KernelSource& source, const Job& job, const Design& design) const = 0;
  /// Sets the block's size and memory, and starts the parameters.
  virtual PrefillParameters& start(Launch& launch, const Job& job, const Design& design) const = 0;

 private:
  /// Of the products and the softmax, for this many sequences of one length.
  [[nodiscard]] double microseconds(const Job& job, const Target& target, i64 sequences,
                                    double q_len) const {
    const View& view = job.view;
    const Design design = design_for(job.shape);
    const int tokens = rows_ / job.shape.pack();
    const double kv_len = std::max(usual_kv_len(view), view.form.is_dense() ? 0 : q_len);
    const double longest = std::min(kv_len, static_cast<double>(view.window) + tokens);
    const auto seen_before = [&](double later_queries) {
      return view.causal ? std::clamp(kv_len - later_queries, 0.0, longest) : longest;
    };
    const double usual = seen_before(q_len / 2);
    const double shortest = seen_before(q_len);
    const i64 packs = view.heads / job.shape.pack();
    const double tiles = static_cast<double>(sequences * packs) * std::ceil(q_len / tokens);
    const auto blocks_of = [&](double keys) { return (keys / design.keys) + 1; };
    // Short causal tiles fill the gaps in a last round, but tiles of like length leave them open.
    const double blocks = std::max({blocks_of(longest), tiles * blocks_of(usual) / target.sm_count,
                                    std::ceil(tiles / target.sm_count) * blocks_of(shortest)});
    return blocks * block_microseconds(job.shape, design);
  }

  Status accepts_job(const Job& job, const Target& target) const final {
    if (is_mixed_ && !job.view.form.has_q_offsets) return decline("needs q_offsets");
    Status status = accepts_prefill(job, target);
    return status && is_mixed_ ? split::accepts(job, target, most_split_queries) : status;
  }

  int rows_;
  bool is_mixed_;
};

class HopperKernel final : public PrefillKernel {
 public:
  HopperKernel(const Op& op, const Variant& variant)
      : PrefillKernel(op, "wgmma", hopper, variant) {}

 private:
  static constexpr int shared_limit = 227 * 1024;

  [[nodiscard]] Design design_for(const Shape& shape) const override {
    Design design{.rows = rows(),
                  .keys = shape.dv > 128 ? 80 : 128,
                  .stages = 3,
                  .holds_q = shape.d <= 128 && shape.dv <= 192 && rows() <= 128};
    if (design.shared_bytes(shape.widened()) > shared_limit) design.stages = 2;
    return design;
  }

  [[nodiscard]] double block_microseconds(const Shape& shape, const Design& design) const override {
    constexpr double cycles_per_microsecond = 1600;
    const int warpgroups = design.rows / tile::wgmma_rows;
    const double products = design.keys * (shape.d + shape.dv) / 32.0;
    const double softmax = design.keys * 4.5;
    const double widening = shape.has_float8_cache ? 3 * products : 0;
    // The tensor cores, the exponential units, the loaders or one warpgroup's own round, whichever
    // is longest.
    return std::max({warpgroups * products, warpgroups * softmax, widening,
                     products + softmax + (100 * warpgroups)}) /
           cycles_per_microsecond;
  }

  [[nodiscard]] int blocks_per_sm(const Job& /*job*/, const Design& /*design*/,
                                  const Target& /*target*/) const override {
    return 1;
  }

  void add_entry(KernelSource& source, const Job& job, const Design& design) const override {
    job.add_entry(source, fmt::format("wgmma_{}x{}", design.rows, design.keys), "hopper",
                  "prefill_on_hopper", to_source(design), "HopperParameters",
                  fmt::format("{}, 1", design.hopper_threads()));
  }

  PrefillParameters& start(Launch& launch, const Job& job, const Design& design) const override {
    auto& p = launch.parameters<HopperParameters>();
    job.bind_map(launch, p.q, q_slot, job.shape.pack(), design.rows / job.shape.pack());
    if (const int box_keys = design.box_keys(job.shape); box_keys > 0) {
      job.bind_map(launch, p.k, k_slot, 1, box_keys);
      job.bind_map(launch, p.v, v_slot, 1, box_keys);
    }
    launch.block.x = static_cast<std::uint32_t>(design.hopper_threads());
    launch.shared_bytes = static_cast<std::size_t>(design.shared_bytes(job.shape.widened()));
    return p.prefill;
  }

  Status accepts_prefill(const Job& job, const Target& /*target*/) const override {
    const auto [d, dv] = std::pair(job.shape.d, job.shape.dv);
    // Loads fill the rest of a head's last tile with zeros.
    const auto fits = [&](int width) {
      const bool ends_in_second_tile = width > 64 && width < 128 && width % tile::wgmma_depth == 0;
      return width % tile::tile_depth == 0 || (ends_in_second_tile && !job.shape.has_float8_cache);
    };
    if (!fits(d) || !fits(dv)) {
      return decline("d is {} and dv is {}, each needs to be a multiple of 64{}", d, dv,
                     job.shape.has_float8_cache ? " with an fp8 cache" : ", or 80, 96 or 112");
    }
    if (rows() > 128 && std::max(d, dv) > 64) {
      return decline("d is {} and dv is {}, needs at most 64 for three warpgroups", d, dv);
    }
    if (design_for(job.shape).shared_bytes(job.shape.widened()) > shared_limit) {
      return decline("d is {} and dv is {}, too wide for {} rows", d, dv, rows());
    }
    if (job.shape.has_float8_cache) {
      return rows() > 128 ? decline("needs a 16-bit cache for three warpgroups")
                          : job.can_map({q_slot});
    }
    if (rows() > 128 && design_for(job.shape).box_keys(job.shape) == 0) {
      return decline("page_size is {}, needs a multiple of 8 for three warpgroups",
                     job.shape.page_size);
    }
    return job.can_map({q_slot, k_slot, v_slot});
  }
};

class PortableKernel final : public PrefillKernel {
 public:
  PortableKernel(const Op& op, const Variant& variant)
      : PrefillKernel(op, "mma", {Backend::cuda, oldest_architecture}, variant) {}

 private:
  [[nodiscard]] Design design_for(const Shape& shape) const override {
    // As many keys as the registers hold, and two blocks to an SM where they can be.
    const int keys = rows() > 64 && shape.dv > 64 ? 48 : 64;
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
    job.add_entry(source, fmt::format("mma_{}x{}", design.rows, design.keys), "portable",
                  "prefill_portably", to_source(design), "PrefillParameters",
                  fmt::format("{}, 2", portable_warps * tile::warp_size));
  }

  PrefillParameters& start(Launch& launch, const Job& job, const Design& design) const override {
    launch.shared_bytes = static_cast<std::size_t>(design.shared_bytes(job.shape));
    launch.block.x = portable_warps * tile::warp_size;
    return launch.parameters<PrefillParameters>();
  }

  Status accepts_prefill(const Job& job, const Target& target) const override {
    if (rows() > 64 && hopper.contains(target) && job.shape.dv > 64 &&
        !std::has_single_bit(static_cast<unsigned>(job.shape.pack()))) {
      return decline("a head ratio of {} would spill registers on Hopper", job.shape.group);
    }
    if (rows() == 64 || std::max(job.shape.d, job.shape.dv) <= 128) return {};
    return decline("d is {} and dv is {}, needs at most 128 for 32 rows to a warp", job.shape.d,
                   job.shape.dv);
  }
};

}  // namespace

void provide_prefill_kernels(const Op& op, const Target& target, KernelList& kernels) {
  for (const bool is_mixed : {false, true}) {
    if (is_mixed && Roles(op).q_offsets == no_slot) break;
    // Kernels agree bit for bit if they take the same blocks of keys, as all the Hopper ones do.
    for (const int rows : {64, 128, 192}) {
      kernels.push_back(std::make_unique<HopperKernel>(op, Variant{rows, is_mixed, !is_mixed}));
    }
    for (const int rows : {64, 128}) {
      const bool stands_alone = !is_mixed && rows == 64 && !hopper.contains(target);
      kernels.push_back(
          std::make_unique<PortableKernel>(op, Variant{rows, is_mixed, stands_alone}));
    }
  }
}

}  // namespace opkiln::attention

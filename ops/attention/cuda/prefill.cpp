// The host side of the two prefill kernels, on wgmma and on mma.sync.
#include <algorithm>
#include <bit>
#include <cmath>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "ops/attention/cuda/support.hpp"

namespace opkiln::attention {
namespace {

struct Variant {
  bool is_wgmma;
  int rows;
  /// Whether the decode kernel runs first, and takes the short sequences of a call with offsets.
  bool is_mixed;
};

Tiling wgmma_tiling(const Config& config, int rows) {
  Tiling tiling{.rows = rows,
                .keys = config.dv > 128 ? 80 : 128,
                .stages = 3,
                .q_in_registers = config.d <= 128 && config.dv <= 192 && rows <= 128};
  if (tiling.shared_bytes(config.widened()) > tile::hopper_shared_bytes) tiling.stages = 2;
  return tiling;
}

/// As many keys as the registers hold, and two blocks to an SM where they fit.
Tiling mma_tiling(const Config& config, int rows) {
  const int keys = rows > 64 && config.dv > 64 ? 48 : 64;
  return {.rows = rows, .keys = config.d > 192 ? 32 : keys};
}

class Prefill {
 public:
  static constexpr int widest_head = SplitKeys::widest_head;

  Prefill(const Job& job, const Variant& variant)
      : job_(job),
        batch_(job.batch),
        config_(job.config),
        variant_(variant),
        tiling_((variant.is_wgmma ? wgmma_tiling : mma_tiling)(config_, variant.rows)),
        decode_(job, max_split_queries) {}

  [[nodiscard]] Status accepts() const {
    if (variant_.is_mixed && !batch_.indexing.has_q_offsets) return decline("needs q_offsets");
    const Status status = variant_.is_wgmma ? wgmma_accepts() : mma_accepts();
    return status && variant_.is_mixed ? decode_.accepts() : status;
  }

  [[nodiscard]] double estimate() const {
    const double q_len = mean_q_len(batch_);
    double working = microseconds(batch_.sequences, q_len);
    if (batch_.indexing.has_q_offsets) {
      // The batch may also be one long sequence among single queries, so take the geometric mean.
      const i64 longest = std::max<i64>(batch_.q_rows - batch_.sequences + 1, 1);
      working = std::sqrt(working * microseconds(1, real(longest)));
    }
    // If memory is the bottleneck, the last term breaks the tie in favour of faster compute.
    const double time = 2 + std::max(working, decode_.reading_microseconds()) + (working / 100);
    if (batch_.indexing.is_dense()) return time;
    // Among batches that look like decoding, still prefer the kernel with the better prefill.
    const double mixed = 3 + (q_len > max_split_queries ? time : decode_.estimate() + (time / 100));
    if (variant_.is_mixed) return mixed;
    // Only the decode kernel load-balances short sequences, so prefer the mixed variant for them.
    const bool is_one_prompt = batch_.sequences <= 1 && batch_.indexing.has_q_offsets;
    return is_one_prompt ? time : std::max(time, mixed) + 1;
  }

  [[nodiscard]] KernelSource source() const {
    const std::string kind = variant_.is_wgmma ? "wgmma" : "mma";
    const std::string tiling = fmt::format("Tiling{{{}, {}, {}, {}}}", tiling_.rows, tiling_.keys,
                                           tiling_.stages, tiling_.q_in_registers);
    KernelSource source = variant_.is_mixed ? decode_.source() : KernelSource{};
    source.module += cuda::instantiate("ops/attention/cuda/prefill_" + kind + ".cuh", {}).module;
    cuda::add_entry(source,
                    {job_.entry_name(fmt::format("{}_{}x{}", kind, tiling_.rows, tiling_.keys)),
                     job_.function("prefill_" + kind, tiling),
                     variant_.is_wgmma ? "WgmmaParameters" : "PrefillParameters", threads(),
                     variant_.is_wgmma ? 1 : 2});
    return source;
  }

  [[nodiscard]] WorkspaceNeed workspace() const {
    return variant_.is_mixed ? decode_.workspace() : WorkspaceNeed{};
  }

  void describe(LaunchList& launches) const {
    if (variant_.is_mixed) decode_.describe(launches);
    const i64 row_tiles = ceil_div(batch_.q_rows, tokens());
    const i64 most_tiles = batch_.heads / config_.pack() *
                           (batch_.indexing.is_dense() ? batch_.sequences * row_tiles
                                                       : row_tiles + batch_.padded_sequences());
    const bool two_fit =
        !variant_.is_wgmma && 2 * shared_bytes() < job_.target.shared_memory_per_block;
    const i64 resident_blocks = i64{two_fit ? 2 : 1} * job_.target.sm_count;
    Launch& launch = cuda::add_launch(launches, std::min(most_tiles, resident_blocks), threads());
    launch.entry = variant_.is_mixed ? 2 : 0;
    launch.shared_bytes = static_cast<std::size_t>(shared_bytes());
    auto& p = variant_.is_wgmma ? bind_maps(launch) : launch.parameters<PrefillParameters>();
    job_.bind_batch(launch, p.batch);
    p.split_queries = variant_.is_mixed ? max_split_queries : 0;
  }

 private:
  [[nodiscard]] int tokens() const { return tiling_.rows / config_.pack(); }
  [[nodiscard]] int threads() const {
    return variant_.is_wgmma ? tiling_.wgmma_threads() : mma_warps * tile::warp_size;
  }
  [[nodiscard]] int shared_bytes() const {
    return tiling_.shared_bytes(variant_.is_wgmma ? config_.widened() : config_);
  }

  PrefillParameters& bind_maps(Launch& launch) const {
    auto& p = launch.parameters<WgmmaParameters>();
    job_.bind_map(launch, p.q, job_.call.q, config_.pack(), tokens());
    if (const int box_keys = tiling_.box_keys(config_); box_keys > 0) {
      job_.bind_map(launch, p.k, job_.call.k, 1, box_keys);
      job_.bind_map(launch, p.v, job_.call.v, 1, box_keys);
    }
    return p.prefill;
  }

  /// The time of a whole SM for one block of keys.
  [[nodiscard]] double block_microseconds() const {
    const int widths = config_.d + config_.dv;
    // With 16 rows to a warp, mma.sync takes as long to read shared memory as to multiply.
    if (!variant_.is_wgmma) return (tiling_.rows + 40) * tiling_.keys * (widths + 64.0) / 2e6;
    constexpr double cycles_per_microsecond = 1600;
    const int warpgroups = tiling_.rows / tile::wgmma_rows;
    const double products = tiling_.keys * widths / 32.0;
    const double softmax = tiling_.keys * 4.5;
    const double widening = config_.has_float8_cache ? 3 * products : 0;
    // The bound is the tensor cores, the exponential units, the loaders or one warpgroup's latency.
    return std::max({warpgroups * products, warpgroups * softmax, widening,
                     products + softmax + (100 * warpgroups)}) /
           cycles_per_microsecond;
  }

  /// The time of the products and the softmax, for this many sequences of one length.
  [[nodiscard]] double microseconds(i64 sequences, double q_len) const {
    const double kv_len = std::max(mean_kv_len(batch_), batch_.indexing.is_dense() ? 0 : q_len);
    const double most_keys = std::min(kv_len, real(batch_.window) + tokens());
    const auto blocks_of_tile = [&](double later_queries) {
      const double keys = std::clamp(kv_len - (batch_.causal ? later_queries : 0), 0.0, most_keys);
      return (keys / tiling_.keys) + 1;
    };
    const i64 packs = batch_.heads / config_.pack();
    const double tiles = real(sequences * packs) * std::ceil(q_len / tokens());
    const int sms = job_.target.sm_count;
    // Short causal tiles fill the idle SMs of the last wave, but tiles of equal length do not.
    return block_microseconds() *
           std::max({blocks_of_tile(0), tiles * blocks_of_tile(q_len / 2) / sms,
                     std::ceil(tiles / sms) * blocks_of_tile(q_len)});
  }

  [[nodiscard]] Status wgmma_accepts() const {
    const auto [d, dv] = std::pair(config_.d, config_.dv);
    const bool is_float8 = config_.has_float8_cache;
    // TMA pads a head's last panel of 64 columns with zeros.
    const auto fits = [&](int width) {
      const bool ends_in_second_panel = width > 64 && width < 128 && width % tile::wgmma_depth == 0;
      return width % tile::tile_depth == 0 || (ends_in_second_panel && !is_float8);
    };
    if (!fits(d) || !fits(dv)) {
      return decline("d is {} and dv is {}, each needs to be a multiple of 64{}", d, dv,
                     is_float8 ? " with an fp8 cache" : ", or 80, 96 or 112");
    }
    if (tiling_.rows > 128) {
      if (std::max(d, dv) > 64) {
        return decline("d is {} and dv is {}, needs at most 64 for three warpgroups", d, dv);
      }
      if (is_float8) return decline("needs a 16-bit cache for three warpgroups");
      if (tiling_.box_keys(config_) == 0) {
        return decline("page_size is {}, needs a multiple of 8 for three warpgroups",
                       config_.page_size);
      }
    }
    if (shared_bytes() > tile::hopper_shared_bytes) {
      return decline("d is {} and dv is {}, too wide for {} rows", d, dv, tiling_.rows);
    }
    return is_float8 ? job_.can_map({job_.call.q})
                     : job_.can_map({job_.call.q, job_.call.k, job_.call.v});
  }

  [[nodiscard]] Status mma_accepts() const {
    if (tiling_.rows == 64) return {};
    if (hopper.contains(job_.target) && config_.dv > 64 &&
        !std::has_single_bit(static_cast<unsigned>(config_.pack()))) {
      return decline("a head ratio of {} would spill registers on Hopper", config_.group);
    }
    if (std::max(config_.d, config_.dv) <= 128) return {};
    return decline("d is {} and dv is {}, needs at most 128 for 32 rows to a warp", config_.d,
                   config_.dv);
  }

  const Job& job_;
  const Batch& batch_;
  const Config& config_;
  Variant variant_;
  Tiling tiling_;
  SplitKeys decode_;
};

}  // namespace

void provide_prefill_kernels(const Op& op, const Target& target, KernelList& kernels) {
  const auto add = [&](const Variant& variant) {
    const auto [is_wgmma, rows, is_mixed] = variant;
    // Kernels agree bit for bit if they take the same blocks of keys, as all the wgmma ones do.
    const KernelMetadata metadata{
        .name = fmt::format("{}_{}{}", is_wgmma ? "wgmma" : "mma", rows, is_mixed ? "_mixed" : ""),
        .targets = is_wgmma ? hopper : any_gpu,
        .design = {{"tile_rows", rows}},
        .batch_invariant = !is_mixed && (is_wgmma || (rows == 64 && !hopper.contains(target)))};
    kernels.push_back(std::make_unique<TensorCoreKernel<Prefill, Variant>>(op, metadata, variant));
  };
  for (const bool is_mixed : {false, true}) {
    if (is_mixed && !CallView(op).has_q_offsets) break;
    for (const int rows : {64, 128, 192}) add({true, rows, is_mixed});
    for (const int rows : {64, 128}) add({false, rows, is_mixed});
  }
}

}  // namespace opkiln::attention

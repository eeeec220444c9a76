// The host side of the prefill kernels: on wgmma, for wide heads on wgmma, and on mma.sync.
#include <algorithm>
#include <bit>
#include <cmath>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "ops/attention/cuda/decode.hpp"

namespace opkiln::attention {
namespace {

enum class Kind : std::uint8_t { wgmma, wide, mma };

struct Variant {
  [[nodiscard]] std::string_view kind_name() const {
    if (kind == Kind::mma) return "mma";
    return kind == Kind::wide ? "wide" : "wgmma";
  }

  Kind kind;
  int rows;  ///< Of a block, or of the wide kernel's cluster.
  /// Whether a decode kernel runs first, and takes the short sequences of a call with offsets.
  bool is_mixed;
};

/// Whether three warpgroups fit the registers. They pay where the softmax takes longer than the
/// products: with narrow heads, or with fp8 queries.
bool suits_three_warpgroups(const Config& config) {
  return std::max(config.d, config.dv) <= (config.has_float8_queries ? 128 : 80) &&
         !config.has_mask();
}

/// As many as the registers hold. It does not depend on the rows, so that all tiles agree bit for
/// bit.
int wgmma_keys(const Config& config) {
  const int widest = std::max(config.d, config.dv);
  if (suits_three_warpgroups(config) && widest > 64) return widest > 80 ? 80 : 96;
  if (config.dv <= 128) return 128;
  return config.has_mask() ? 64 : 80;
}

Tiling wgmma_tiling(const Config& config, int rows) {
  Tiling tiling{.rows = rows,
                .keys = wgmma_keys(config),
                .stages = 3,
                .q_in_registers = config.d <= 128 && config.dv <= 192 && rows <= 128};
  const auto fits = [&] {
    return tiling.wgmma_bytes(config) + bookkeeping_bytes <= tile::hopper_shared_bytes;
  };
  if (!fits()) tiling.stages = 2;
  if (!tiling.q_in_registers && !config.has_float8_queries) tiling.q_stages = 2;
  if (!fits()) tiling.q_stages = 1;
  const bool has_spare_registers = rows == 128 && !config.has_softcap && !config.has_mask();
  if (has_spare_registers) tiling.early_weights = config.dv <= 96 ? 2 : 1;
  // With fp8 queries the products are short, and waiting for a turn costs more than it hides.
  tiling.takes_turns = rows > 64 && !(rows > 128 && config.has_float8_queries);
  return tiling;
}

/// As many keys as the registers hold, and two blocks to an SM where they fit.
Tiling mma_tiling(const Config& config, int rows) {
  if (rows < 64) return {.rows = rows, .keys = 16, .slices = mma_warps};
  const int keys = rows > 64 && config.dv > 64 ? 48 : 64;
  return {.rows = rows, .keys = config.d > 192 ? 32 : keys};
}

Tiling tiling_of(const Config& config, const Variant& variant) {
  if (variant.kind == Kind::wide) return wide_tiling(config);
  return (variant.kind == Kind::wgmma ? wgmma_tiling : mma_tiling)(config, variant.rows);
}

/// `Decode` is the kernel for short sequences.
template <class Decode>
class Prefill {
 public:
  Prefill(const Job& job, const Variant& variant)
      : job_(job),
        batch_(job.batch),
        config_(job.config),
        variant_(variant),
        tiling_(tiling_of(config_, variant)),
        decode_(job, max_split_queries) {}

  [[nodiscard]] Status accepts() const {
    if (variant_.is_mixed && !batch_.indexing.has_q_offsets) return decline("needs q_offsets");
    const Status status = own_kernel_accepts();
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
    if (batch_.indexing.is_uniform()) return time;
    // Among batches that look like decoding, still prefer the kernel with the better prefill.
    const double mixed = 3 + (q_len > max_split_queries ? time : decode_.estimate() + (time / 100));
    if (variant_.is_mixed) return mixed;
    // Only the decode kernel load-balances short sequences, so prefer the mixed variant for them.
    const bool is_one_prompt = batch_.sequences <= 1 && batch_.indexing.has_q_offsets;
    return is_one_prompt ? time : std::max(time, mixed) + 1;
  }

  [[nodiscard]] KernelSource source() const {
    const std::string kind(variant_.kind_name());
    const std::string name = fmt::format("{}_{}x{}", kind, variant_.rows, tiling_.keys);
    const std::string header = is(Kind::wide) ? kind : "prefill_" + kind;
    KernelSource source = variant_.is_mixed ? decode_.source() : KernelSource{};
    source.module += cuda::instantiate("ops/attention/cuda/" + header + ".cuh", {}).module;
    if (is(Kind::wide)) {
      cuda::add_entry(source, wide().entry(name));
    } else {
      cuda::add_entry(source, {job_.entry_name(name), job_.function(header, source_of(tiling_)),
                               is(Kind::wgmma) ? "WgmmaParameters" : "PrefillParameters", threads(),
                               is(Kind::wgmma) ? 1 : 2});
    }
    return source;
  }

  [[nodiscard]] WorkspaceNeed workspace() const {
    return variant_.is_mixed ? decode_.workspace() : WorkspaceNeed{};
  }

  void describe(LaunchList& launches) const {
    if (variant_.is_mixed) decode_.describe(launches);
    const i64 most_tiles =
        batch_.indexing.is_uniform()
            ? batch_.sequences * tiles_of(batch_.indexing.is_sparse ? 1 : batch_.q_rows)
            : tiles_of(batch_.q_rows) + (batch_.padded_sequences() * tiles_of(1));
    const bool two_fit = is(Kind::mma) && 2 * shared_bytes() < job_.target.shared_memory_per_block;
    const i64 resident = i64{two_fit ? 2 : 1} * job_.target.sm_count / cluster_size();
    Launch& launch = cuda::add_launch(launches, std::min(most_tiles, resident) * cluster_size(),
                                      threads(), cluster_size());
    launch.entry = variant_.is_mixed ? 2 : 0;
    const int split_queries = variant_.is_mixed ? max_split_queries : 0;
    if (is(Kind::wide)) {
      SplitParameters& p = wide().bind(launch);
      job_.bind_batch(launch, p.batch);
      p.max_queries = split_queries;
      return;
    }
    launch.shared_bytes = static_cast<std::size_t>(shared_bytes());
    auto& p = is(Kind::wgmma) ? bind_maps(launch) : launch.parameters<PrefillParameters>();
    job_.bind_batch(launch, p.batch);
    p.split_queries = split_queries;
  }

 private:
  [[nodiscard]] bool is(Kind kind) const { return variant_.kind == kind; }
  [[nodiscard]] int cluster_size() const { return variant_.rows / tiling_.rows; }
  [[nodiscard]] WideKernel wide() const {
    return {job_, {.cluster_size = cluster_size(), .splits_keys = false}};
  }
  [[nodiscard]] int tokens() const { return variant_.rows / config_.pack(); }
  /// The tiles of a sequence with this many queries.
  [[nodiscard]] i64 tiles_of(i64 queries) const {
    return is(Kind::wide) ? batch_.kv_heads * ceil_div(queries * config_.group, variant_.rows)
                          : batch_.heads / config_.pack() * ceil_div(queries, tokens());
  }
  [[nodiscard]] int threads() const {
    if (is(Kind::wide)) return wide_threads;
    return is(Kind::wgmma) ? tiling_.wgmma_threads() : mma_warps * tile::warp_size;
  }
  [[nodiscard]] int shared_bytes() const {
    return bookkeeping_bytes +
           (is(Kind::wgmma) ? tiling_.wgmma_bytes(config_) : tiling_.mma_bytes(config_));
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
    if (is(Kind::mma)) return (tiling_.rows + 40) * tiling_.keys * (widths + 64.0) / 2e6;
    // At the power limit, a cluster's waits for each other cost more than its multicast saves.
    if (is(Kind::wide)) return wide().block_microseconds() * (cluster_size() > 1 ? 1.04 : 1);
    constexpr double cycles_per_microsecond = 1600;
    const int warpgroups = tiling_.rows / tile::wgmma_rows;
    const int widened = config_.has_float8_queries ? config_.dv : widths;
    const double products = tiling_.keys * (widths + widened) / 64.0;
    const double softmax = tiling_.keys * 4.5;
    const bool is_slow_to_load = config_.has_float8_cache || tiling_.box_keys(config_) == 0;
    const double loading = is_slow_to_load ? tiling_.keys * widened / (4.0 * tiling_.stages) : 0;
    // The bound is the tensor cores, the exponential units, the loaders or one warpgroup's latency.
    return std::max({warpgroups * products, warpgroups * softmax, loading,
                     products + softmax + (100 * warpgroups)}) /
           cycles_per_microsecond;
  }

  /// The time of the products and the softmax, for this many sequences of one length.
  [[nodiscard]] double microseconds(i64 sequences, double q_len) const {
    const double kv_len = std::max(mean_kv_len(batch_), batch_.indexing.is_dense() ? 0 : q_len);
    const double reach = real(batch_.window) * (batch_.masking.is_two_sided ? 2 : 1);
    const double most_keys = std::min(kv_len, reach + tokens());
    const auto blocks_of_tile = [&](double later_queries) {
      const double keys = std::clamp(kv_len - (batch_.causal ? later_queries : 0), 0.0, most_keys);
      return (keys / tiling_.keys) + 1;
    };
    const double tiles = real(sequences * tiles_of(static_cast<i64>(std::ceil(q_len))));
    const int sms = job_.target.sm_count / cluster_size();
    // Short causal tiles fill the idle SMs of the last wave, but tiles of equal length do not.
    return block_microseconds() *
           std::max({blocks_of_tile(0), tiles * blocks_of_tile(q_len / 2) / sms,
                     std::ceil(tiles / sms) * blocks_of_tile(q_len)});
  }

  [[nodiscard]] Status own_kernel_accepts() const {
    if (is(Kind::wide)) return wide().accepts();
    return is(Kind::wgmma) ? wgmma_accepts() : mma_accepts();
  }

  [[nodiscard]] Status wgmma_accepts() const {
    const auto [d, dv] = std::pair(config_.d, config_.dv);
    if (config_.is_wide()) return decline("d is {} and dv is {}, needs at most 256", d, dv);
    if (config_.d_rope > 0) return decline("takes no k_rope_cache");
    if (tiling_.rows > 128) {
      if (config_.has_mask()) return decline("takes no mask with three warpgroups");
      if (!suits_three_warpgroups(config_)) {
        return decline("d is {} and dv is {}, too wide for three warpgroups", d, dv);
      }
      if (tiling_.box_keys(config_) == 0) {
        return decline("needs pages of a multiple of 8 keys for three warpgroups");
      }
    }
    const Status status = job_.fits(shared_bytes());
    return status ? job_.can_map({job_.call.q, job_.call.k, job_.call.v}) : status;
  }

  [[nodiscard]] Status mma_accepts() const {
    if (config_.is_wide() != (tiling_.slices > 1)) {
      return decline("d is {} and dv is {}, needs {} 256 for {} rows", config_.d, config_.dv,
                     config_.is_wide() ? "at most" : "one over", tiling_.rows);
    }
    if (tiling_.rows <= 64) return job_.can_slice(tiling_.slices);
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
  Decode decode_;
};

}  // namespace

void provide_prefill_kernels(const Op& op, const Target& target, KernelList& kernels) {
  const auto add = [&](const Variant& variant) {
    const auto [kind, rows, is_mixed] = variant;
    if (rows > 64 && CallView(op).has_slots) return;  // A sparse tile has only one query.
    // Kernels agree bit for bit if they take the same blocks of keys, as all the wgmma ones do.
    const KernelMetadata metadata{
        .name = fmt::format("{}_{}{}", variant.kind_name(), rows, is_mixed ? "_mixed" : ""),
        .targets = kind == Kind::mma ? any_gpu : hopper,
        .design = {{"tile_rows", rows}},
        .batch_invariant =
            !is_mixed && (kind != Kind::mma || (rows <= 64 && !hopper.contains(target)))};
    if (kind == Kind::wide) {
      kernels.push_back(
          std::make_unique<TensorCoreKernel<Prefill<WideDecode>, Variant>>(op, metadata, variant));
    } else {
      kernels.push_back(
          std::make_unique<TensorCoreKernel<Prefill<SplitKeys>, Variant>>(op, metadata, variant));
    }
  };
  for (const bool is_mixed : {false, true}) {
    if (is_mixed && !CallView(op).has_q_offsets) break;
    for (const int rows : {64, 128, 192}) add({Kind::wgmma, rows, is_mixed});
    for (const int rows : {64, 128}) add({Kind::wide, rows, is_mixed});
    for (const int rows : {32, 64, 128}) add({Kind::mma, rows, is_mixed});
  }
}

}  // namespace opkiln::attention

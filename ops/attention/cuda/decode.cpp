// The host side of the two stream-k kernels: split_keys, and wgmma_latent for DeepSeek's head.
#include <algorithm>
#include <bit>
#include <cmath>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/general.hpp"
#include "ops/attention/cuda/support.hpp"

namespace opkiln::attention {
namespace {

/// A warp takes two m16 tiles if it may have over 16 rows and both fit in registers. They do not
/// fit with wide heads, or if it has to widen an fp8 cache on a GPU before Hopper.
int m_tiles_of(const Job& job) {
  const Config& config = job.config;
  const bool one_is_enough = job.has_single_queries() && config.group <= 16;
  const bool two_fit = config.d + config.dv <= 256 && config.dv <= 128 &&
                       (!config.has_float8_cache || job.target.architecture >= 90);
  return two_fit && !one_is_enough ? 2 : 1;
}

/// Pairs of blocks multicast their keys if a KV head's rows always fill an even number of tiles.
int cluster_size_of(const Job& job) {
  return job.config.group % (2 * latent_tiling.rows) == 0 ? 2 : 1;
}

class Latent : public StreamK {
 public:
  static constexpr int widest_head = latent_d;

  Latent(const Job& job, int max_queries)
      : StreamK(job, max_queries, latent_tiling,
                job.target.sm_count / cluster_size_of(job) * cluster_size_of(job),
                cluster_size_of(job)) {}

  [[nodiscard]] Status accepts() const {
    if (job_.config.d != latent_d || job_.config.dv != latent_dv) {
      return decline("d is {} and dv is {}, needs {} and {}", job_.config.d, job_.config.dv,
                     latent_d, latent_dv);
    }
    if (members_ == 0) return decline("needs two SMs");
    const Status status = job_.can_map({job_.call.q, job_.call.k, job_.call.v});
    return status ? can_count_steps() : status;
  }

  [[nodiscard]] double estimate() const {
    constexpr double launch_and_combine = 8;
    constexpr double step_microseconds = 1.6;  // On one SM. Below two row tiles, DRAM is the limit.
    const Batch& batch = job_.batch;
    const double keys = std::min(mean_kv_len(batch), real(batch.window));
    const double steps = real(batch.sequences * batch.kv_heads) * keys / tiling_.keys;
    const double tiles = std::ceil(mean_q_len(batch) * job_.config.group / tiling_.rows);
    return launch_and_combine +
           (steps * std::max(tiles, 2.0) * step_microseconds / job_.target.sm_count);
  }

  [[nodiscard]] KernelSource source() const {
    const cuda::Entry entry{job_.entry_name("wgmma_latent"),
                            job_.function("attend_latent", cluster_size_of(job_)),
                            "LatentParameters", latent_threads, 1};
    return cuda::instantiate("ops/attention/cuda/latent.cuh", {entry, combine_entry()});
  }

  void describe(LaunchList& launches) const {
    Launch& launch = cuda::add_launch(launches, members_, latent_threads, cluster_size_of(job_));
    auto& p = launch.parameters<LatentParameters>();
    bind(launch, p.split);
    job_.bind_map(launch, p.q, job_.call.q, latent_box_rows(job_.config.group), 1);
    job_.bind_map(launch, p.k, job_.call.k, 1, latent_box_rows(job_.config.page_size));
    job_.bind_map(launch, p.v, job_.call.v, 1, latent_box_rows(job_.config.page_size));
    launch.shared_bytes = latent_bytes;
    describe_combine(launches);
  }
};

}  // namespace

StreamK::StreamK(const Job& job, int max_queries, const Tiling& tiling, int members,
                 int largest_team)
    : job_(job),
      tiling_(tiling),
      members_(members),
      max_queries_(max_queries),
      // The largest team whose size divides one query's tiles, so that no member idles.
      team_shift_(std::countr_zero(static_cast<std::uint64_t>(row_tiles(1) | largest_team))),
      partial_rows_(
          static_cast<int>(std::min<i64>(tiling.rows, job.batch.q_rows * job.config.group))) {}

i64 StreamK::row_tiles(i64 queries) const {
  return job_.batch.kv_heads * ceil_div(queries * job_.config.group, tiling_.rows);
}

Status StreamK::can_count_steps() const {
  const Batch& batch = job_.batch;
  const i64 queries = job_.has_single_queries() ? batch.q_rows - batch.sequences + 1 : batch.q_rows;
  const i64 passes = ceil_div(row_tiles(std::min<i64>(queries, max_queries_)), 1 << team_shift_);
  const i64 keys = std::min(batch.kv_rows * batch.page_size, batch.window + queries);
  const double steps = real(batch.padded_sequences()) * real(passes) *
                       real(start_cost(job_.config) + 2 + ceil_div(keys, tiling_.keys));
  return steps < 0x1p31 - 0x1p16 ? Status() : decline("its sequences could take 2^31 steps");
}

WorkspaceNeed StreamK::workspace() const {
  const auto floats = static_cast<std::size_t>(partial_rows_) * partial_row_floats(job_.config);
  return {.bytes = (sizeof(Partial) + (floats * sizeof(float))) * 2 * members_};
}

void StreamK::bind(Launch& launch, SplitParameters& p) const {
  job_.bind_batch(launch, p.batch);
  launch.bind_workspace(p.partials);
  launch.bind_workspace(p.sums, i64{sizeof(Partial)} * 2 * members_);
  p.partial_rows = partial_rows_;
  p.team_shift = team_shift_;
  p.workers = tile::Divisor::of(members_ >> team_shift_);
  p.max_queries = max_queries_;
  p.constant_indices = job_.call.constant_indices;
}

cuda::Entry StreamK::combine_entry() const {
  return {job_.entry_name("combine_parts"), job_.function("combine_partials"), "SplitParameters",
          combine_threads, 2};
}

void StreamK::describe_combine(LaunchList& launches) const {
  const int warps = 2 * members_ * combine_warps_per_partial(job_.config);
  Launch& launch =
      cuda::add_launch(launches, warps * tile::warp_size / combine_threads, combine_threads);
  bind(launch, launch.parameters<SplitParameters>());
  launch.entry = 1;
}

SplitKeys::SplitKeys(const Job& job, int max_queries)
    : StreamK(job, max_queries, split_tiling(job.config, m_tiles_of(job)),
              job.target.sm_count * split_warps, split_warps) {}

Status SplitKeys::accepts() const {
  if (split_warps * tiling_.tile_bytes(job_.config) > job_.target.shared_memory_per_block) {
    return decline("d is {} and dv is {}, too wide for the shared memory of {}", job_.config.d,
                   job_.config.dv, to_string(job_.target));
  }
  return can_count_steps();
}

double SplitKeys::reading_microseconds() const {
  constexpr double sm_bytes_per_microsecond = 2.35e4;
  const Batch& batch = job_.batch;
  const double keys = std::min(mean_kv_len(batch), real(batch.window) + mean_q_len(batch));
  return real(batch.sequences * batch.kv_heads) *
         (keys + (start_cost(job_.config) * tiling_.keys)) * job_.config.key_and_value_bytes() /
         (sm_bytes_per_microsecond * job_.target.sm_count);
}

double SplitKeys::estimate() const {
  constexpr double launch_and_combine = 5;
  constexpr double rows_at_dram_rate = 24;
  const Batch& batch = job_.batch;
  const double rows = std::ceil(mean_q_len(batch) * job_.config.group / 16) * 16;
  // The offsets may hold a sequence with many queries, which only a prefill kernel runs well.
  const bool risks_long_sequence = max_queries_ == any_queries && batch.indexing.has_q_offsets &&
                                   batch.sequences > 1 &&
                                   batch.q_rows > batch.sequences + max_split_queries;
  return (launch_and_combine + (reading_microseconds() * std::max(1.0, rows / rows_at_dram_rate))) *
         (risks_long_sequence ? 4 : 1);
}

KernelSource SplitKeys::source() const {
  const cuda::Entry entry{job_.entry_name("split_keys"),
                          job_.function("attend_split", m_tiles_of(job_)), "SplitParameters",
                          split_warps * tile::warp_size, 1};
  return cuda::instantiate("ops/attention/cuda/split_keys.cuh", {entry, combine_entry()});
}

void SplitKeys::describe(LaunchList& launches) const {
  Launch& launch = cuda::add_launch(launches, job_.target.sm_count, split_warps * tile::warp_size);
  bind(launch, launch.parameters<SplitParameters>());
  // With PDL this kernel starts as the projection before it ends, and two blocks would land on each
  // SM that frees up first. With several queries each, they would also contend for its tensor
  // cores. So unless the work is short, a block asks for over half of an SM's shared memory.
  const bool takes_whole_sm =
      (job_.call.constant_indices || !job_.has_single_queries()) && reading_microseconds() > 8;
  launch.shared_bytes =
      static_cast<std::size_t>(std::max(split_warps * tiling_.tile_bytes(job_.config),
                                        takes_whole_sm ? cuda::over_half_an_sm(job_.target) : 0));
  describe_combine(launches);
}

void provide_decode_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  const KernelMetadata split{
      .name = "split_keys", .targets = any_gpu, .design = {{"block_warps", split_warps}}};
  kernels.push_back(std::make_unique<TensorCoreKernel<SplitKeys>>(op, split, any_queries));
  if (!CallView(op).has_page_table) return;
  const KernelMetadata latent{
      .name = "wgmma_latent", .targets = hopper, .design = {{"tile_rows", latent_tiling.rows}}};
  kernels.push_back(std::make_unique<TensorCoreKernel<Latent>>(op, latent, any_queries));
}

}  // namespace opkiln::attention

#include "ops/attention/cuda/decode.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/general.hpp"

namespace opkiln::attention {
namespace {

int block_bytes(const Config& config, const Tiling& tiling) {
  return split_warps / tiling.slices * tiling.mma_bytes(config);
}

/// A warp's step is about 8 KiB. More than two in flight for each only lengthen DRAM's queues.
Tiling split_tiling(const Job& job) {
  const Config& config = job.config;
  const auto fits = [&](const Tiling& tiling) { return job.fits(block_bytes(config, tiling)); };
  Tiling tiling{.rows = 16,
                .keys = config.key_and_value_bytes() <= 256 ? 32 : 16,
                .stages = 2,
                .slices = config.is_wide() ? split_warps : 1};
  // Two warps share a head whose steps would not fit the shared memory that every GPU has.
  if (!config.is_wide() && block_bytes(config, tiling) > tile::portable_shared_bytes &&
      job.can_slice(2))
    tiling.slices = 2;
  Tiling deeper = tiling;
  deeper.keys = 32;
  if (config.is_wide() && config.key_and_value_bytes() <= 1280 && fits(deeper)) tiling = deeper;

  // A warp takes two m16 tiles if it may have over 16 rows and both fit in registers. They do not
  // fit with many columns or spans, or if it has to widen an fp8 cache on a GPU before Hopper.
  Tiling taller = tiling;
  taller.rows = 32;
  const bool one_is_enough = job.has_single_queries() && config.group <= 16;
  const bool two_fit =
      (config.is_wide() ? config.dv <= 256 : config.d + config.dv <= 256 && config.dv <= 128) &&
      fits(taller) && !config.masking.has_spans &&
      (!config.has_float8_cache || job.target.architecture >= 90);
  return two_fit && !one_is_enough ? taller : tiling;
}

/// Blocks work in pairs on the same keys if a KV head's rows always fill an even number of tiles.
int team_of(const Config& config) {
  return config.group % (2 * wide_tiling(config).rows) == 0 ? 2 : 1;
}

int cluster_size_of(const Config& config) {
  return WideKernel::has_boxes(config) ? team_of(config) : 1;
}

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
  const i64 keys = std::min(batch.most_keys(), batch.window + queries);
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

double StreamK::reading_microseconds() const {
  constexpr double sm_bytes_per_microsecond = 2.35e4;
  const Batch& batch = job_.batch;
  const double keys = std::min(mean_kv_len(batch), real(batch.window) + mean_q_len(batch));
  const Config& config = job_.config;
  const int key_bytes = config.is_latent() ? row_bytes(config.d, config.has_float8_cache)
                                           : config.key_and_value_bytes();
  return real(batch.sequences * batch.kv_heads) * (keys + (start_cost(config) * tiling_.keys)) *
         key_bytes / (sm_bytes_per_microsecond * job_.target.sm_count);
}

double StreamK::risk() const {
  const Batch& batch = job_.batch;
  const bool may_be_long = max_queries_ == any_queries && batch.indexing.has_q_offsets &&
                           batch.sequences > 1 &&
                           batch.q_rows > batch.sequences + max_split_queries;
  return may_be_long ? 4 : 1;
}

SplitKeys::SplitKeys(const Job& job, int max_queries)
    : SplitKeys(job, max_queries, split_tiling(job)) {}

SplitKeys::SplitKeys(const Job& job, int max_queries, const Tiling& tiling)
    : StreamK(job, max_queries, tiling, job.target.sm_count * split_warps / tiling.slices,
              split_warps / tiling.slices) {}

Status SplitKeys::accepts() const {
  Status status = job_.fits(block_bytes(job_.config, tiling_));
  if (status) status = job_.can_slice(tiling_.slices);
  return status ? can_count_steps() : status;
}

double SplitKeys::estimate() const {
  constexpr double launch_and_combine = 5;
  const double rows_at_dram_rate = job_.config.is_latent() ? 10 : 24;
  const double rows = std::ceil(mean_q_len(job_.batch) * job_.config.group / 16) * 16;
  return (launch_and_combine + (reading_microseconds() * std::max(1.0, rows / rows_at_dram_rate))) *
         risk();
}

KernelSource SplitKeys::source() const {
  const cuda::Entry entry{job_.entry_name("split_keys"),
                          job_.function("attend_split", source_of(tiling_)), "SplitParameters",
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
  launch.shared_bytes = static_cast<std::size_t>(std::max(
      block_bytes(job_.config, tiling_), takes_whole_sm ? cuda::over_half_an_sm(job_.target) : 0));
  describe_combine(launches);
}

WideDecode::WideDecode(const Job& job, int max_queries)
    : StreamK(job, max_queries, wide_tiling(job.config),
              std::max(job.target.sm_count / team_of(job.config), 1) * team_of(job.config),
              team_of(job.config)),
      kernel_(job, {.cluster_size = cluster_size_of(job.config), .splits_keys = true}) {}

Status WideDecode::accepts() const {
  const Status status = kernel_.accepts();
  return status ? can_count_steps() : status;
}

double WideDecode::estimate() const {
  constexpr double launch_and_combine = 8;
  const Batch& batch = job_.batch;
  const double keys = std::min(mean_kv_len(batch), real(batch.window) + mean_q_len(batch));
  const double tiles = std::ceil(mean_q_len(batch) * job_.config.group / tiling_.rows);
  const double steps = real(batch.sequences * batch.kv_heads) * tiles * keys / tiling_.keys;
  const double working = steps * kernel_.block_microseconds() / job_.target.sm_count;
  return (launch_and_combine + std::max(working, reading_microseconds())) * risk();
}

KernelSource WideDecode::source() const {
  return cuda::instantiate("ops/attention/cuda/wide.cuh",
                           {kernel_.entry("wgmma_latent"), combine_entry()});
}

void WideDecode::describe(LaunchList& launches) const {
  Launch& launch = cuda::add_launch(launches, members_, wide_threads, cluster_size_of(job_.config));
  bind(launch, kernel_.bind(launch));
  describe_combine(launches);
}

void provide_decode_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  const KernelMetadata split{
      .name = "split_keys", .targets = any_gpu, .design = {{"block_warps", split_warps}}};
  kernels.push_back(std::make_unique<TensorCoreKernel<SplitKeys>>(op, split, any_queries));
  const KernelMetadata wide{
      .name = "wgmma_latent", .targets = hopper, .design = {{"tile_rows", tile::wgmma_rows}}};
  kernels.push_back(std::make_unique<TensorCoreKernel<WideDecode>>(op, wide, any_queries));
}

}  // namespace opkiln::attention

// The shared memory of the latent kernel, its schedule, and how its stages are filled.
#pragma once

#include "ops/attention/cuda/kv_loads.cuh"
#include "ops/attention/cuda/stream_k.cuh"
#include "tile/stages.cuh"

namespace opkiln::attention {

inline constexpr int latent_stages = latent_tiling.stages;
inline constexpr int score_warps = 4;
inline constexpr int value_warps = 8;

template <class T, Config config>
struct LatentShared {
  static constexpr int rows = latent_tiling.rows;
  static constexpr int keys = latent_tiling.keys;
  /// The scheduler runs this many segments ahead of the score warpgroup. A segment takes at least
  /// two stages, so the loader never overtakes the scheduler.
  static constexpr int lead = tile::ceil_div(latent_stages, 2);
  static constexpr int work_slots = 8;  ///< Room for that lead, and for P V to lag as far behind.

  struct Stage {
    tile::SharedTile<T, keys, config.dv> values;
    /// The keys' last columns. After Q K^T, the softmax weights P overwrite them.
    tile::SharedTile<T, keys, config.d - config.dv> tail;
  };
  struct Work {
    Segment<config, latent_tiling> segment;
    Range<int> unmasked;  ///< The keys that every query of the sequence sees.
    int first_key;
    int blocks;  ///< Blocks of keys. 0 marks the end of the work.
  };
  /// The scheduler's state, for each lane of the warp that runs it.
  struct Progress {
    ScanState scan_state;
    u32 at;
    u32 share;
  };

  TILE_DEVICE void initialize(int cluster_size) {
#pragma unroll
    for (tile::Barrier& barrier : weights_ready) barrier.initialize(score_warps * tile::warp_size);
#pragma unroll
    for (tile::Barrier& barrier : widened) barrier.initialize(value_warps * tile::warp_size);
    ring.initialize(1, value_warps, cluster_size);
  }
  /// Waits until a stage is loaded and, with an fp8 cache, widened.
  TILE_DEVICE void wait_until_ready(const tile::PipelineState<latent_stages>& at) {
    config.has_float8_cache ? widened[at.stage].wait(at.phase) : ring.wait(at);
  }
  TILE_DEVICE Work& work(u32 index) { return works[index % work_slots]; }

  Stage stages[latent_stages];
  tile::SharedTile<T, rows, config.d - config.dv> q_tail;
  float corrections[latent_stages][rows];  ///< Rescale the sums before a stage's P V.
  float factors[latent_stages][rows];      ///< Normalise the sums at a segment's end.
  Work works[work_slots];
  Progress progress[tile::warp_size];
  tile::StageBarriers<latent_stages> ring;
  tile::Barrier widened[latent_stages];
  tile::Barrier weights_ready[latent_stages];
};

/// Whether v_cache is separate memory, and not the first columns of k_cache. The host plans without
/// pointers, so only the device can tell. If so, a block of keys takes a second stage for values.
TILE_DEVICE bool has_own_values(const Batch& batch) {
  const HeadTensor& k = batch.k;
  const HeadTensor& v = batch.v;
  return (k.data != v.data) | (k.outer != v.outer) | (k.row != v.row) | (k.head != v.head);
}

/// A worker's share of `total` steps. Partial results are large here, so the share is rounded up a
/// little if that splits fewer tiles, assuming sequences of equal length.
TILE_DEVICE u32 latent_share(const SplitParameters& p, u32 total) {
  const u32 even = tile::max(p.workers.quotient(total + p.workers.value - 1), 1U);
  const u32 per_sequence =
      tile::max(total / tile::max(static_cast<u32>(p.batch.sequences), 1U), 1U);
  const u32 aligned = even > per_sequence ? tile::ceil_div(even, per_sequence) * per_sequence
                                          : tile::ceil_div(per_sequence, per_sequence / even);
  return aligned - even <= tile::min(even / 16, 4U) ? aligned : even;
}

template <class T, Config config>
TILE_DEVICE void start_schedule(const SplitParameters& p, LatentShared<T, config>& shared) {
  ScanState scan_state;
  const u32 share =
      latent_share(p, SequenceWork<config, latent_tiling>::scan(p, scan_state).total());
  shared.progress[tile::lane_index()] = {scan_state, (blockIdx.x >> p.team_shift) * share, share};
}

/// By one warp: finds the block's next segment, and publishes it as work(index).
template <class T, Config config>
TILE_DEVICE void schedule_segment(const SplitParameters& p, LatentShared<T, config>& shared,
                                  u32 index) {
  using Work = SequenceWork<config, latent_tiling>;
  auto& progress = shared.progress[tile::lane_index()];
  u32 at = tile::uniform(progress.at);
  const u32 share = tile::uniform(progress.share);
  ScanState scan_state = progress.scan_state;
  scan_state.first = tile::uniform(scan_state.first);
  const u32 worker = blockIdx.x >> p.team_shift;
  const u32 member = blockIdx.x - (worker << p.team_shift);
  auto scan = Work::scan(p, scan_state);
  Segment<config, latent_tiling> segment{};
  bool is_found = false;
  u32 offset;
  while (__all_sync(tile::all_lanes, !is_found && at < (worker + 1) * share) &&
         scan.seek(at, segment.sequence, offset)) {
    is_found = Work(p, segment.sequence).take(p, at, offset, share, worker, member, segment);
  }
  progress = {scan_state, at, share};
  const Range<int> unmasked = p.batch.visible_keys(segment.sequence, segment.sequence.q_len - 1, 0);
  const int blocks = is_found ? segment.steps.own_end() - segment.steps.own_begin() : 0;
  if (tile::lane_index() == 0)
    shared.work(index) = {segment, unmasked, segment.first_key(), blocks};
}

/// The P V warps also issue the TMA loads, a full ring of stages ahead, even into later segments.
/// Each warp takes a panel of columns, and each lane a box of keys. The blocks of a cluster
/// multicast to each other.
template <class T, Config config, int cluster_size>
class LatentLoader {
 public:
  TILE_DEVICE LatentLoader(const LatentParameters& p, LatentShared<T, config>& shared, int warp)
      : has_own_values(attention::has_own_values(p.split.batch)),
        p_(p),
        shared_(shared),
        warp_(warp) {}

  /// Starts reading the page table for the next load.
  TILE_DEVICE void look_up() {
    if (done_ > work().blocks << has_own_values) {
      ++index_;
      done_ = 0;
    }
    if (done_ == 0) return;
#pragma unroll
    for (int i = 0; i < rounds; ++i) entries_[i] = source().entry_of(first_key() + row_of(i));
  }

  /// Starts the next load. A segment's first stage takes its queries, and the rest its keys.
  TILE_DEVICE void load(int stage) {
    contents_ &= ~((loaded | of_cache) << stage);
    if (work().blocks == 0) return;
    contents_ |= (done_ == 0 ? loaded : loaded | of_cache) << stage;
    done_ == 0 ? load_queries(stage) : load_keys(stage);
    ++done_;
  }

  /// With an fp8 cache, each warp widens some rows of a stage before it is scored.
  TILE_DEVICE void widen(const tile::PipelineState<latent_stages>& at) const {
    if (!config.has_float8_cache || (contents_ >> at.stage & loaded) == 0) return;
    constexpr int own_rows = keys / value_warps;
    shared_.ring.wait(at);
    if ((contents_ >> at.stage & of_cache) != 0) {
      widen_in_place(whole(at.stage), warp_ * own_rows, own_rows);
      tile::fence_async_proxy();
    }
    shared_.widened[at.stage].arrive();
  }

  const bool has_own_values;

 private:
  static constexpr int keys = latent_tiling.keys;
  // Bits of `contents_`, each shifted by its stage.
  static constexpr u32 loaded = 1;
  static constexpr u32 of_cache = 1 << latent_stages;

  TILE_DEVICE void expect(int stage, int bytes) const {
    if (warp_ == value_warps - 1 && tile::lane_index() == 0) {
      shared_.ring.full(stage).arrive_expecting(bytes);
    }
  }
  TILE_DEVICE tile::SharedTile<T, keys, config.d>& whole(int stage) const {
    return reinterpret_cast<tile::SharedTile<T, keys, config.d>&>(shared_.stages[stage]);
  }

  TILE_DEVICE void load_queries(int stage) const {
    constexpr int box_rows = latent_box_rows(config.group);
    constexpr int panels = config.d / tile::tile_depth;
    const auto& segment = work().segment;
    expect(stage, segment.live_rows() * config.q_row_bytes());
#pragma unroll 1
    for (int box = warp_ + value_warps * tile::lane_index();
         box < segment.live_rows() / box_rows * panels; box += value_warps * tile::warp_size) {
      const int row = box / panels * box_rows;
      const u32 place_in_head = segment.first_row + row;
      tile::load_box(
          whole(stage).panels[box % panels].from_row(row), p_.q,
          {box % panels * tile::tile_depth,
           static_cast<int>(segment.kv_head * config.group + place_in_head % config.group),
           static_cast<int>(segment.sequence.q_begin + place_in_head / config.group), 0},
          shared_.ring.full(stage));
    }
    __syncwarp();
  }

  /// Dead keys, which no query sees, are loaded too, from any valid page. The score warpgroup
  /// zeroes their values.
  TILE_DEVICE void load_keys(int stage) const {
    const bool is_values = has_own_values && done_ % 2 == 0;
    constexpr int width = tile::line_bytes / sizeof(typename KvLocator<T, config>::Element);
    constexpr int first_panel = config.d / tile::tile_depth - tile::ceil_div(config.d, width);
    const int panels = tile::ceil_div(is_values ? config.dv : config.d, width);
    const tile::TensorMap& map = is_values ? p_.v : p_.k;
    tile::Barrier& full = shared_.ring.full(stage);
    expect(stage, panels * keys * tile::line_bytes);
#pragma unroll 1
    for (int panel = warp_ * cluster_size + blockIdx.x % cluster_size; panel < panels;
         panel += value_warps * cluster_size) {
#pragma unroll
      for (int i = 0; i < rounds; ++i) {
        if (row_of(i) >= keys) break;
        T* to = whole(stage).panels[first_panel + panel].from_row(row_of(i));
        const tile::Coordinates from =
            source().coordinates(first_key() + row_of(i), entries_[i], panel * width);
        if constexpr (cluster_size > 1) {
          tile::multicast_box_once(to, map, from, full, (1 << cluster_size) - 1);
        } else {
          tile::load_box_once(to, map, from, full);
        }
      }
    }
    __syncwarp();
  }

  static constexpr int box_keys = latent_box_rows(config.page_size);
  static constexpr int rounds = tile::ceil_div(keys / box_keys, tile::warp_size);

  static TILE_DEVICE int row_of(int round) {
    return (round * tile::warp_size + tile::lane_index()) * box_keys;
  }
  // These are read from shared memory at each use, as the sums leave few registers.
  TILE_DEVICE const auto& work() const { return shared_.work(index_); }
  TILE_DEVICE KvLocator<T, config> source() const {
    return {p_.split.batch, work().segment.sequence, work().segment.kv_head};
  }
  TILE_DEVICE int first_key() const {
    return work().first_key + ((done_ - 1) >> has_own_values) * keys;
  }

  const LatentParameters& p_;
  LatentShared<T, config>& shared_;
  const int warp_;
  u32 index_ = 0;  ///< The segment being loaded.
  int done_ = 0;   ///< How many of its stages have been issued.
  int entries_[rounds];
  u32 contents_ = 0;
};

}  // namespace opkiln::attention

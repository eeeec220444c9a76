// The shared memory of the wide kernel, and how its stages are filled.
#pragma once

#include "ops/attention/cuda/wide_schedule.cuh"
#include "tile/stages.cuh"

namespace opkiln::attention {

inline constexpr int score_warps = 4;
inline constexpr int value_warps = 8;

template <class T, Config config, WidePlan plan>
struct WideShared {
  static constexpr Tiling tiling = wide_tiling(config);
  static constexpr int rows = tiling.rows;
  static constexpr int keys = tiling.keys;
  /// Whether loads use cp.async. TMA is slow with a box for each few keys.
  static constexpr bool gathers = tiling.box_keys(config) == 0;
  using At = tile::PipelineState<tiling.stages>;
  using Work = typename WideSchedule<config, plan>::Work;

  struct Stage {
    TILE_DEVICE auto& whole() {
      return reinterpret_cast<tile::SharedTile<T, keys, config.d>&>(*this);
    }

    tile::SharedTile<T, keys, config.dv> values;
    /// The keys' last columns, if they have more. After Q K^T, the softmax weights P go here.
    tile::SharedTile<T, keys, tile::tile_depth> tail;
  };

  TILE_DEVICE void initialize() {
    constexpr int value_threads = value_warps * tile::warp_size;
#pragma unroll
    for (tile::Barrier& barrier : weights_ready) barrier.initialize(score_warps * tile::warp_size);
#pragma unroll
    for (tile::Barrier& barrier : widened) barrier.initialize(value_threads);
    ring.initialize(gathers ? value_threads : 1, value_warps, plan.cluster_size);
  }
  /// Waits until a stage is loaded and, with an fp8 cache, widened.
  TILE_DEVICE void wait_until_ready(const At& at) {
    config.has_float8_cache ? widened[at.stage].wait(at.phase) : ring.wait(at);
    if constexpr (gathers && !config.has_float8_cache) tile::fence_async_proxy();
  }

  Stage stages[tiling.stages];
  tile::SharedTile<T, rows, tile::tile_depth> q_tail;
  float corrections[tiling.stages][rows];  ///< Rescale the sums before a stage's P V.
  float factors[tiling.stages][rows];      ///< Normalise the sums at a segment's end.
  WideSchedule<config, plan> schedule;
  tile::StageBarriers<tiling.stages> ring;
  tile::Barrier widened[tiling.stages];
  tile::Barrier weights_ready[tiling.stages];
};

/// The P V warps also issue the loads, a full ring of stages ahead, even into later segments. With
/// TMA each warp takes a panel of columns and each lane a box of keys, and the blocks of a cluster
/// multicast to each other. Without, each warp takes some rows.
template <class T, Config config, WidePlan plan>
class WideLoader {
 public:
  using Shared = WideShared<T, config, plan>;

  TILE_DEVICE WideLoader(const WideParameters& p, Shared& shared, int warp)
      : has_own_values(attention::has_own_values<config>(p.split.batch)),
        p_(p),
        shared_(shared),
        warp_(warp) {}

  /// Starts the next load. A segment's first stage takes its queries, and the rest its keys. Values
  /// of their own take a stage after each.
  TILE_DEVICE void load(int stage) {
    if (done_ > work().blocks << has_own_values) {
      ++index_;
      done_ = 0;
    }
    contents_ &= ~((loaded | of_bytes) << stage);
    if (work().blocks == 0) return;
    contents_ |= (done_ > 0 || config.has_float8_queries ? loaded | of_bytes : loaded) << stage;
    const bool is_values = has_own_values && done_ % 2 == 0;
    // The page table is read a load ahead. That read would queue behind the copies of a gather.
    const int entry = entry_;
    const auto look_up = [&] { entry_ = source().entry_of(own_key(done_ + 1)); };
    if constexpr (Shared::gathers) {
      look_up();
      done_ == 0 ? gather_queries(stage) : gather_keys(stage, is_values, entry);
      shared_.ring.full(stage).arrive_after_copies();
    } else {
      done_ == 0 ? load_queries(stage) : load_keys(stage, is_values, entry);
      __syncwarp();
      look_up();
    }
    ++done_;
  }

  /// With an fp8 cache, each warp widens some rows of a stage before it is scored.
  TILE_DEVICE void widen(const typename Shared::At& at) const {
    if (!config.has_float8_cache || (contents_ >> at.stage & loaded) == 0) return;
    shared_.ring.wait(at);
    if ((contents_ >> at.stage & of_bytes) != 0) {
      widen_in_place(whole(at.stage), warp_ * own_rows, own_rows);
      tile::fence_async_proxy();
    }
    shared_.widened[at.stage].arrive();
  }

  const bool has_own_values;

 private:
  using Element = typename KvLocator<T, config>::Element;
  using Query = typename Cache<T, config.has_float8_queries>::Element;
  static constexpr int keys = Shared::keys;
  static constexpr int own_rows = keys / value_warps;
  static constexpr int box_keys = Shared::tiling.box_keys(config);
  // Bits of `contents_`, each shifted by its stage.
  static constexpr u32 loaded = 1;
  static constexpr u32 of_bytes = 1 << Shared::tiling.stages;

  TILE_DEVICE tile::SharedTile<T, keys, config.d>& whole(int stage) const {
    return shared_.stages[stage].whole();
  }
  /// Where a row of a panel of `Loaded` elements lands.
  template <class Loaded>
  TILE_DEVICE void* landing(int stage, int panel, int row) const {
    return reinterpret_cast<tile::u8*>(&landing_in<Loaded>(whole(stage))) +
           (panel * keys + row) * tile::line_bytes;
  }
  TILE_DEVICE void expect(int stage, int bytes) const {
    if (warp_ == value_warps - 1 && tile::lane_index() == 0) {
      shared_.ring.full(stage).arrive_expecting(bytes);
    }
  }

  TILE_DEVICE void load_queries(int stage) const {
    constexpr int box_rows = wide_box_heads(config);
    constexpr int width = tile::line_bytes / sizeof(Query);
    constexpr int panels = tile::ceil_div(config.d, width);
    const auto& segment = work().segment;
    const int rows = tile::max(segment.live_rows(), 0);
    expect(stage, rows * panels * tile::line_bytes);
#pragma unroll 1
    for (int box = warp_ + value_warps * tile::lane_index(); box < rows / box_rows * panels;
         box += value_warps * tile::warp_size) {
      const int row = box / panels * box_rows;
      const u32 place_in_head = segment.first_row + row;
      tile::load_box(
          landing<Query>(stage, box % panels, row), p_.q,
          {box % panels * width,
           static_cast<int>(segment.kv_head * config.group + place_in_head % config.group),
           static_cast<int>(segment.sequence.q_begin + place_in_head / config.group),
           config.indexing.is_dense() ? segment.sequence.index : 0},
          shared_.ring.full(stage));
    }
  }

  /// Dead keys, which no query sees, are loaded too, from any valid page. The score warpgroup
  /// zeroes their values.
  TILE_DEVICE void load_keys(int stage, bool is_values, int entry) const {
    constexpr int width = tile::line_bytes / sizeof(Element);
    constexpr int cluster_size = plan.cluster_size;
    const int panels = tile::ceil_div(is_values ? config.dv : config.d, width);
    tile::Barrier& full = shared_.ring.full(stage);
    expect(stage, panels * keys * tile::line_bytes);
#pragma unroll 1
    for (int panel = warp_ * cluster_size + blockIdx.x % cluster_size; panel < panels;
         panel += value_warps * cluster_size) {
      if (own_row() >= keys) continue;
      const bool is_rope = config.d_rope > 0 && panel * width == config.dv;
      const tile::TensorMap& map = is_rope ? p_.k_rope : is_values ? p_.v : p_.k;
      void* to = landing<Element>(stage, panel, own_row());
      const tile::Coordinates from =
          source().coordinates(own_key(done_), entry, is_rope ? 0 : panel * width);
      // Whole tiles are those of a prefill, whose other blocks read the same keys.
      if constexpr (cluster_size > 1) {
        (plan.splits_keys ? tile::multicast_box_once : tile::multicast_box)(
            to, map, from, full, (1 << cluster_size) - 1);
      } else {
        (plan.splits_keys ? tile::load_box_once : tile::load_box)(to, map, from, full);
      }
    }
  }

  TILE_DEVICE void gather_queries(int stage) const {
    const auto& segment = work().segment;
    copy_rows(landing_in<Query>(whole(stage)), warp_ * own_rows,
              query_at<T, config>(p_.split.batch, segment.sequence, segment.rows(), own_row()), 0,
              own_rows);
  }

  TILE_DEVICE void gather_keys(int stage, bool is_values, int entry) const {
    auto& to = landing_in<Element>(whole(stage));
    if (is_values) {
      using Values = typename Cache<T, config.has_float8_cache>::template Tile<keys, config.dv>;
      copy_rows(reinterpret_cast<Values&>(to), warp_ * own_rows,
                source().locate(p_.split.batch.v, own_key(done_), entry), 0, own_rows);
    } else {
      source().copy_keys(to, warp_ * own_rows, own_key(done_), entry, 0, own_rows);
    }
  }

  /// The row of a stage that this lane finds.
  TILE_DEVICE int own_row() const {
    const int lane = tile::lane_index();
    return Shared::gathers ? warp_ * own_rows + lane % own_rows : lane * box_keys;
  }
  // These are read from shared memory at each use, as the sums leave few registers.
  TILE_DEVICE const auto& work() const { return shared_.schedule[index_]; }
  TILE_DEVICE auto source() const { return work().template source<T>(p_.split.batch); }
  TILE_DEVICE int own_key(int load) const {
    return work().first_key + ((load - 1) >> has_own_values) * keys + own_row();
  }

  const WideParameters& p_;
  Shared& shared_;
  const int warp_;
  u32 index_ = 0;  ///< The segment being loaded.
  int done_ = 0;   ///< How many of its stages have been issued.
  int entry_ = 0;
  u32 contents_ = 0;
};

}  // namespace opkiln::attention

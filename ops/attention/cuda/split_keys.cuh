// The decode kernel, whose time goes into reading the keys and values once.
//
// A stream-k worker is a team of warps with neighbouring KV heads, so that together they read long
// runs of memory. Each warp has a cp.async pipeline of its own and never waits for another.
#pragma once

#include "ops/attention/cuda/combine.cuh"
#include "ops/attention/cuda/stream_k.cuh"
#include "ops/attention/cuda/warp_attention.cuh"
#include "tile/stages.cuh"

namespace opkiln::attention {

template <class T, Config config, int m_tiles>
class SplitWarp {
 public:
  TILE_DEVICE explicit SplitWarp(const SplitParameters& p)
      : p_(p), batch_(p.batch), warp_(blockIdx.x * split_warps + tile::warp_index()) {}

  TILE_DEVICE void run() {
    ScanState scan_state;
    auto scan = SequenceWork<config, tiling>::scan(p_, scan_state);
    const u32 worker = warp_ >> p_.team_shift;
    const u32 member = warp_ - (worker << p_.team_shift);

    if (!p_.constant_indices) wait();

    const u32 share = p_.workers.quotient(scan.total() + p_.workers.value - 1);
    const u32 end = (worker + 1) * share;

    Segment<config, tiling> segment;
    u32 offset;
    for (u32 at = worker * share; at < end && scan.seek(at, segment.sequence, offset);) {
      const SequenceWork<config, tiling> work(p_, segment.sequence);
      if (work.take(p_, at, offset, share, worker, member, segment)) attend(segment);
    }
    if (!has_waited_) wait();
    // Mark the partial results that this warp did not write as unused.
    const int lane = tile::lane_index();
    if (lane < 2 && (saved_ >> lane & 1) == 0) p_.partials[2 * warp_ + lane] = {};
  }

 private:
  static constexpr int tile_rows = 16 * m_tiles;
  static constexpr Tiling tiling = split_tiling(config, m_tiles);
  static constexpr int step_keys = tiling.keys;
  static constexpr int early_steps = 4;  ///< Prefetched before the PDL wait: a third of L2 overall.
  static constexpr int stages = tiling.stages;
  using Attention = WarpAttention<T, config, config.group, m_tiles, step_keys>;

  struct Stage {
    typename Attention::KeyTile k;
    typename Attention::ValueTile v;
  };
  struct WarpShared {
    tile::SharedTile<T, tile_rows, config.d> q;
    Stage ring[stages];
  };
  static_assert(sizeof(WarpShared) == tiling.tile_bytes(config));

  TILE_DEVICE WarpShared& own() const {
    return tile::shared_memory<WarpShared[split_warps]>()[warp_ % split_warps];
  }

  TILE_DEVICE void attend(const Segment<config, tiling>& segment) {
    const Sequence<int>& sequence = segment.sequence;
    const RowMap<config.group> rows = segment.rows();
    const int first_key = segment.first_key();
    const int end_key = segment.end_key();
    const KvLocator<T, config> source(batch_, sequence, segment.kv_head);
    int entry = source.entry_of(first_key + tile::lane_index() % step_keys);
    if (!has_waited_) {
      prefetch(source, first_key, tile::min(first_key + early_steps * step_keys, end_key));
      wait();
    }
    Attention::copy_queries(own().q, 0, batch_, sequence, rows);
    if constexpr (config.has_float8_cache) tile::commit_copies();
#pragma unroll 1
    for (int i = 0; i < stages; ++i) load(source, i, first_key + i * step_keys, end_key, entry);

    // The rest of the setup runs while the first keys load.
    const ScoreScale<config.has_softcap> scaling(batch_);
    if (scaling.negates_q) Attention::negate_queries(own().q, 0);
    const int live_rows = segment.live_rows();
    const bool is_split = segment.steps.is_split();
    const int which = segment.steps.partial();
    if (is_split) {
      segment.describe_partial(p_.partials[2 * warp_ + which], tile::lane_index() == 0);
      saved_ |= 1 << which;
    }

    Attention attention(batch_, sequence, rows, tile::ceil_div(live_rows, 16));
    attention.template convert_queries<stages>(own().q, 0);
    tile::PipelineState<stages> at;
    // The outer loop promotes long sums (see promoted_sums.cuh). The total is kept in the warp's
    // second partial result, which is unused until the worker's last segment ends.
#pragma unroll 1
    for (int key = first_key;;) {
      const int promotion_key = tile::min(key + tile::promotion_interval<T>, end_key);
#pragma unroll 1
      for (; key < promotion_key; key += step_keys) {
        tile::wait_for_copies<stages - 1>();
        __syncwarp();
        // In these variants, keeping the addresses of 32 rows of q in registers would spill.
        constexpr bool would_spill =
            m_tiles > 1 && !config.has_float8_cache && (config.has_softcap || !tile::is_hopper);
        const auto& q = would_spill ? at.rematerialize(own().q) : own().q;
        attention.score(q, 0, own().ring[at.stage].k, scaling, key);
        attention.add_values(own().ring[at.stage].v);
        __syncwarp();
        load(source, at.stage, key + stages * step_keys, end_key, entry);
        at.advance();
      }
      if (key - first_key > tile::promotion_interval<T>)
        add_partial(attention, 2 * warp_ + 1, live_rows);
      const bool has_more = key < end_key;
      if (!has_more && !is_split) return attention.store(batch_, sequence, rows);
      save_partial(attention, 2 * warp_ + (has_more ? 1 : which), live_rows);
      if (!has_more) return;
      attention.clear_sums();
    }
  }

  TILE_DEVICE void wait() {
    tile::wait_for_predecessor();
    has_waited_ = true;
  }

  /// The previous kernel may still be writing the cache, so keys can only be prefetched to L2.
  TILE_DEVICE void prefetch(const KvLocator<T, config>& source, int first_key, int end_key) const {
#pragma unroll 1
    for (int key = first_key + tile::lane_index(); key < end_key; key += tile::warp_size) {
      if (!source.are_live(key)) continue;
      const int entry = source.entry_of(key);
      const auto prefetch_row = [&](const HeadTensor& cache, int width) {
        const auto* row = source.locate(cache, key, entry);
#pragma unroll
        for (int column = 0; column < width; column += tile::line_bytes / int{sizeof(*row)})
          tile::prefetch_to_l2(row + column);
      };
      prefetch_row(batch_.k, config.d);
      prefetch_row(batch_.v, config.dv);
    }
    __syncwarp();
  }

  /// Starts loading the step at `key`, if it is before the end. `entry` is the page table's entry
  /// for this lane's key, and is read one step ahead.
  TILE_DEVICE void load(const KvLocator<T, config>& source, int stage, int key, int end_key,
                        int& entry) const {
    if (key < end_key) {
      Stage& to = own().ring[stage];
      const int own_key = key + tile::lane_index() % step_keys;
      const auto* k = source.locate(batch_.k, own_key, entry);
      const auto* v = source.locate(batch_.v, own_key, entry);
      entry = source.entry_of(own_key + step_keys);
#pragma unroll
      for (int row = 0; row < step_keys; row += copied_rows) {
        copy_rows<true>(to.k, row, k, row);
        copy_rows<true>(to.v, row, v, row);
      }
    }
    tile::commit_copies();
  }

  TILE_DEVICE void save_partial(const Attention& attention, int slot, int live_rows) const {
    const int lane = tile::lane_index();
#pragma unroll
    for (int half = 0; half < 2 * m_tiles; ++half) {
      if (8 * half >= live_rows) break;
      const tile::SoftmaxState state = attention.softmax[half / 2].state(half % 2);
      const int row = 8 * half + lane / 4;
      if (row >= live_rows) continue;
      float* sums = partial_row<config>(p_, slot, row);
      if (lane % 4 == 0) *reinterpret_cast<tile::SoftmaxState*>(sums + config.dv) = state;
      tile::save_row<config.dv, Attention::order>(sums, attention.sums[half / 2], half % 2);
    }
  }

  /// Adds back the sums that save_partial() stored, corrected for any rise of the maxima since.
  TILE_DEVICE void add_partial(Attention& attention, int slot, int live_rows) const {
#pragma unroll
    for (int half = 0; half < 2 * m_tiles; ++half) {
      const int row = 8 * half + tile::fresh_lane_index() / 4;
      if (row >= live_rows) continue;
      const float* sums = partial_row<config>(p_, slot, row);
      tile::SoftmaxState state = *reinterpret_cast<const tile::SoftmaxState*>(sums + config.dv);
      tile::add_saved_row<config.dv, Attention::order>(
          attention.sums[half / 2], half % 2, sums,
          state.raise_max(attention.softmax[half / 2].max(half % 2)));
    }
    __syncwarp();
  }

  const SplitParameters& p_;
  const Batch& batch_;
  int warp_;
  bool has_waited_ = false;
  u32 saved_ = 0;  ///< A bit for each of the warp's two partial results that it has written.
};

template <class T, Config config, int m_tiles>
TILE_DEVICE void attend_split(const SplitParameters& p) {
  tile::release_successor();
  SplitWarp<T, config, m_tiles>(p).run();
}

}  // namespace opkiln::attention

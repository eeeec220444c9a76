// The decode kernel, whose time goes into reading the keys and values once.
//
// A stream-k worker is a team of members with neighbouring KV heads, so that together they read
// long runs of memory. A member is a warp, or the slices of a wide head. Each has a cp.async
// pipeline of its own and never waits for another.
#pragma once

#include "ops/attention/cuda/combine.cuh"
#include "ops/attention/cuda/stream_k.cuh"
#include "ops/attention/cuda/warp_attention.cuh"
#include "tile/stages.cuh"

namespace opkiln::attention {

template <class T, Config config, Tiling tiling>
class SplitWarp {
 public:
  TILE_DEVICE explicit SplitWarp(const SplitParameters& p)
      : p_(p),
        batch_(p.batch),
        member_(blockIdx.x * block_members + static_cast<u32>(tile::warp_index()) / slices) {}

  TILE_DEVICE void run() {
    // Unless the schedule is constant, the one made before the PDL wait is only a hint. Then the
    // work is found a second time, by instructions that are already cached. Slots come from the
    // kernel before, so they give no hint.
    if (config.indexing.is_sparse) wait();
#pragma unroll 1
    while (!take_segments()) {
    }
    // Mark the partial results that this member did not write as unused.
    const int lane = tile::lane_index();
    if (lane < 2 && Attention::slice() == 0 && (flags_ >> lane & 1) == 0)
      p_.partials[2 * member_ + lane] = {};
  }

 private:
  static constexpr int m_tiles = tiling.rows / 16;
  static constexpr int slices = tiling.slices;
  static constexpr int block_members = split_warps / slices;
  static constexpr int member_threads = slices * tile::warp_size;
  static constexpr int step_keys = tiling.keys;
  static constexpr int early_steps = 4;  ///< Prefetched before the PDL wait: a third of L2 overall.
  static constexpr u32 waited = 4;
  static constexpr int stages = tiling.stages;
  /// Otherwise several tiles of one query, or several queries, name the same keys.
  static constexpr bool is_read_once = config.group <= tiling.rows && !config.indexing.is_sparse;
  using Attention = WarpAttention<T, config, config.group, m_tiles, step_keys, slices>;

  struct Stage {
    typename Attention::KeyTile k;
    typename Attention::ValueTile v;
  };
  struct MemberShared : Attention::Exchange {
    tile::SharedTile<T, tiling.rows, config.d> q;
    Stage ring[stages];
  };
  static_assert(sizeof(MemberShared) == tiling.mma_bytes(config));

  TILE_DEVICE MemberShared& own() const {
    return tile::shared_memory<MemberShared[block_members]>()[member_ % block_members];
  }

  /// Returns after the PDL wait, and says whether it did the work or had only a hint.
  TILE_DEVICE bool take_segments() {
    ScanState scan_state;
    auto scan = SequenceWork<config, tiling>::scan(p_, scan_state);
    const u32 worker = member_ >> p_.team_shift;
    const u32 rank = member_ - (worker << p_.team_shift);
    const u32 share = p_.workers.quotient(scan.total() + p_.workers.value - 1);
    const u32 end = (worker + 1) * share;

    Segment<config, tiling> segment;
    u32 offset;
    for (u32 at = worker * share; at < end && scan.seek(at, segment.sequence, offset);) {
      const SequenceWork<config, tiling> work(p_, segment.sequence);
      if (!work.take(p_, at, offset, share, worker, rank, segment)) continue;
      const KvLocator<T, config> source(batch_, segment.sequence, segment.kv_head, segment.keys);
      const int first_key = segment.first_key();
      const int entry = source.entry_of(first_key + tile::lane_index() % step_keys);
      if ((flags_ & waited) == 0) {
        source.prefetch(first_key + threadIdx.x % member_threads,
                        tile::min(first_key + early_steps * step_keys, segment.end_key()),
                        member_threads);
        if (!has_constant_schedule<config>(p_)) break;
        wait();
      }
      attend(segment, source, entry);
    }
    if ((flags_ & waited) != 0) return true;
    wait();
    return has_constant_schedule<config>(p_);
  }

  TILE_DEVICE void attend(const Segment<config, tiling>& segment,
                          const KvLocator<T, config>& source, int entry) {
    const Sequence<int>& sequence = segment.sequence;
    const RowMap<config.group> rows = segment.rows();
    const int first_key = segment.first_key();
    const int end_key = segment.end_key();
    Attention::copy_queries(own().q, 0, batch_, sequence, rows);
    if constexpr (config.has_float8_cache) tile::commit_copies();
#pragma unroll 1
    for (int i = 0; i < stages; ++i) load(source, i, first_key + i * step_keys, end_key, entry);

    // The rest of the setup runs while the first keys load.
    const int live_rows = segment.live_rows();
    const bool is_split = segment.steps.is_split();
    const int which = segment.steps.partial();
    if (is_split) {
      segment.describe_partial(p_.partials[2 * member_ + which], threadIdx.x % member_threads == 0);
      flags_ |= 1 << which;
    }

    Attention attention(batch_, sequence, rows, own(), tile::ceil_div(live_rows, 16));
    attention.template prepare_queries<stages>(own().q, 0);
    tile::PipelineState<stages> at;
    // The outer loop promotes long sums (see promoted_sums.cuh). The total is kept in the member's
    // second partial result, which is unused until the worker's last segment ends.
#pragma unroll 1
    for (int key = first_key;;) {
      const int promotion_key = tile::min(key + tile::promotion_interval<T>, end_key);
#pragma unroll 1
      for (; key < promotion_key; key += step_keys) {
        tile::wait_for_copies<stages - 1>();
        Attention::sync();
        // Only the plainest variants have registers to keep the addresses of a large q.
        constexpr bool is_plain = tile::is_hopper && !config.has_float8_cache &&
                                  !config.has_softcap && !config.has_mask() &&
                                  !config.indexing.has_packed_keys();
        const auto& q = (m_tiles > 1 || config.d > 128 * slices) && !is_plain
                            ? at.rematerialize(own().q)
                            : own().q;
        const Stage& stage = own().ring[at.stage];
        attention.score(q, 0, stage.k, key);
        attention.add_values(has_own_values<config>(batch_)
                                 ? stage.v
                                 : reinterpret_cast<const decltype(stage.v)&>(stage.k));
        Attention::sync();
        load(source, at.stage, key + stages * step_keys, end_key, entry);
        at.advance();
      }
      if (key - first_key > tile::promotion_interval<T>)
        add_partial(attention, 2 * member_ + 1, live_rows);
      const bool has_more = key < end_key;
      if (!has_more && !is_split) return attention.store(batch_, sequence, rows);
      save_partial(attention, 2 * member_ + (has_more ? 1 : which), live_rows);
      if (!has_more) return;
      attention.clear_sums();
    }
  }

  TILE_DEVICE void wait() {
    tile::wait_for_predecessor();
    flags_ |= waited;
  }

  /// Starts loading the step at `key`, if it is before the end. `entry` is the page table's entry
  /// for this lane's key, and is read one step ahead.
  TILE_DEVICE void load(const KvLocator<T, config>& source, int stage, int key, int end_key,
                        int& entry) const {
    if (key < end_key) {
      Stage& to = own().ring[stage];
      const int own_key = key + tile::lane_index() % step_keys;
      const int own_entry = entry;
      entry = source.entry_of(own_key + step_keys);
      constexpr int count = tile::min(step_keys / slices, copied_rows);
#pragma unroll
      for (int first = 0; first < step_keys; first += slices * count) {
        const int row = first + Attention::slice() * count;
        source.template copy_keys<is_read_once>(to.k, row, own_key, own_entry, row, count);
        if (!has_own_values<config>(batch_)) continue;
        copy_rows<is_read_once>(to.v, row, source.locate(batch_.v, own_key, own_entry), row, count);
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
      if (lane % 4 == 0 && Attention::slice() == 0)
        *reinterpret_cast<tile::SoftmaxState*>(sums + config.dv) = state;
      tile::save_row<Attention::width, Attention::order>(sums + Attention::first_column(),
                                                         attention.sums[half / 2], half % 2);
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
      tile::add_saved_row<Attention::width, Attention::order>(
          attention.sums[half / 2], half % 2, sums + Attention::first_column(),
          state.raise_max(attention.softmax[half / 2].max(half % 2)));
    }
    Attention::sync();
  }

  const SplitParameters& p_;
  const Batch& batch_;
  u32 member_;
  /// A bit for each of the member's two partial results that it has written, and `waited`.
  u32 flags_ = 0;
};

template <class T, Config config, Tiling tiling>
TILE_DEVICE void attend_split(const SplitParameters& p) {
  tile::release_successor();
  SplitWarp<T, config, tiling>(p).run();
}

}  // namespace opkiln::attention

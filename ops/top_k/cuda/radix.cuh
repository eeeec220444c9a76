// top_k in the order of the row, for a few rows. A cluster finds the kth key a byte at a time, by
// counting. Each warp has one stretch of the row, so its results are one stretch too.
#pragma once

#include "ops/top_k/cuda/row.cuh"
#include "tile/message.cuh"

namespace opkiln::top_k {

inline constexpr int digit_bits = 8;
inline constexpr int digits = 1 << digit_bits;
inline constexpr int passes = 32 / digit_bits;
inline constexpr int lane_keys = 16;

/// Neighbouring elements of a row, as keys of which the least is the best.
struct Keys {
  u32 of[lane_keys];
};

/// A warp's stretch of a row.
template <class T>
class Stretch {
 public:
  static constexpr u32 step = lane_keys * tile::warp_size;
  /// That of a place past the row's length, and of no element.
  static constexpr u32 no_key = ~0U;

  TILE_DEVICE Stretch(const Row<T, false>& row, u32 length, u32 block, u32 blocks, u32 warps)
      : row_(row), end_(length) {
    // Blocks come first, so that a short row still spreads over all their SMs.
    take_part(block, blocks);
    take_part(tile::warp_index(), warps);
    if (begin_ < end_) held_ = load(begin_);
  }

  /// Calls `visit(keys, id of the first)` for each step. The first stays in registers.
  TILE_DEVICE void for_each_step(auto visit) const {
    if (begin_ == end_) return;
    visit(held_, own(begin_));
#pragma unroll 1
    for (u32 first = begin_ + step; first < end_; first += step) visit(load(first), own(first));
  }

 private:
  /// Keeps one of `count` parts of whole steps. `count` is a power of two.
  TILE_DEVICE void take_part(u32 index, u32 count) {
    const u32 size =
        ((tile::ceil_div(end_ - begin_, step) + count - 1) >> (__ffs(count) - 1)) * step;
    begin_ = tile::min(begin_ + index * size, end_);
    end_ = tile::min(begin_ + size, end_);
  }

  static TILE_DEVICE u32 own(u32 first) { return first + tile::lane_index() * lane_keys; }

  TILE_DEVICE Keys load(u32 first) const {
    constexpr int width = 16 / sizeof(T);
    const int count = end_ - own(first);
    tile::Vector<T, width> values[lane_keys / width] = {};
#pragma unroll
    for (int i = 0; i < lane_keys; i += width) {
      if (i < count) values[i / width] = tile::load_vector<width>(row_.at(own(first)) + i);
    }
    Keys keys;
#pragma unroll
    for (int i = 0; i < lane_keys; ++i) {
      // NaN becomes -inf, and -0 becomes 0.
      const int bits = __float_as_int(fmaxf(values[i / width][i % width], -tile::infinity) + 0.0F);
      keys.of[i] = bits ^ (~(bits >> 31) & 0x7fffffff);
    }
    if (first + step > end_) {
#pragma unroll
      for (int i = 0; i < lane_keys; ++i) keys.of[i] = i < count ? keys.of[i] : no_key;
    }
    return keys;
  }

  const Row<T, false>& row_;
  u32 begin_ = 0;
  u32 end_;
  Keys held_{};
};

/// Pairs of words that each block of a cluster sends to all of them, once.
template <int block_pairs>
struct AllGather {
  TILE_DEVICE void initialize(u32 blocks) {
#if __CUDA_ARCH__ >= 900
    barrier.initialize(1);
    barrier.arrive_expecting(blocks * sizeof(pairs[0]));
#endif
  }
  TILE_DEVICE void send(u32 blocks, u32 from, u32 to, u32 index, uint2 pair) {
    if (blocks == 1) return static_cast<void>(pairs[0][index] = pair);
#if __CUDA_ARCH__ >= 900
    using Message = tile::detail::Message<2>;
    tile::bit_cast<Message>(pair).send(reinterpret_cast<Message&>(pairs[from][index]), barrier, to);
#endif
  }
  TILE_DEVICE void wait(u32 blocks) { blocks == 1 ? __syncthreads() : barrier.wait(0); }

  alignas(16) uint2 pairs[most_row_blocks][block_pairs];
  tile::Barrier barrier;
};

/// Of the keys that are better than a cut's ties, and of those ties: a count, or a lane's mask.
struct Tally {
  TILE_DEVICE Tally operator+(Tally other) const {
    return {better + other.better, ties + other.ties};
  }
  TILE_DEVICE Tally counted() const { return {u32(__popc(better)), u32(__popc(ties))}; }
  TILE_DEVICE Tally summed_over_warp() const {
    return {__reduce_add_sync(tile::all_lanes, better), __reduce_add_sync(tile::all_lanes, ties)};
  }

  u32 better;
  u32 ties;
};

/// Keeps the keys below `least`, and the first `wanted` ties. Those are the 2^shift keys from
/// there.
struct alignas(16) Cut {
  TILE_DEVICE u32 digit_of(u32 key) const { return (key - least) >> shift; }
  /// A bit for each of a lane's keys.
  TILE_DEVICE Tally masks_of(const Keys& keys) const {
    const auto below = [&](u32 bound) {
      u32 mask = 0;
#pragma unroll
      for (int i = 0; i < lane_keys; ++i) {
        if (keys.of[i] < bound) mask |= 1 << i;
      }
      return mask;
    };
    const u32 better = below(least);
    return {better, wanted > 0 ? below(least + (1 << shift)) ^ better : 0};
  }
  TILE_DEVICE u32 kept_of(Tally tally) const { return tally.better + min(tally.ties, wanted); }

  u32 least;
  u32 shift;
  u32 wanted;
};

template <int warps>
struct RadixShared {
  /// The keys that a pass leaves out count past its digits, which takes no branch.
  alignas(16) u32 counts[passes][digits + 4];
  AllGather<digits / 4> histograms[passes];  ///< In 16 bits each.
  AllGather<warps> tallies;                  ///< Each warp's Tally.
  Cut cut;
  RowOffsets offsets;
  u32 ids[max_k];
};

/// One warp narrows a cut to the digit that holds its last wanted key.
TILE_DEVICE void narrow_cut(const AllGather<digits / 4>& histograms, Cut cut, Cut& to) {
  constexpr int own_digits = digits / tile::warp_size;
  const int lane = tile::lane_index();
  u32 sums[own_digits / 2] = {};
#pragma unroll
  for (const auto& histogram : histograms.pairs) {
    const uint4 pairs = reinterpret_cast<const uint4*>(histogram)[lane];
    sums[0] += pairs.x, sums[1] += pairs.y, sums[2] += pairs.z, sums[3] += pairs.w;
  }
  u32 through[own_digits + 1] = {};
#pragma unroll
  for (int i = 0; i < own_digits; ++i) {
    through[i + 1] = through[i] + (sums[i / 2] >> i % 2 * 16 & 0xffff);
  }
  const u32 own = through[own_digits];
  // What the lanes before this one leave to be found. It wraps around once they hold enough.
  const u32 wanted =
      cut.wanted + own - tile::scan_lanes(own, [](u32 a, u32 b) { return a + b; }, lane);
  u32 digit = lane * own_digits;
  u32 begin = 0;
  u32 end = through[1];
#pragma unroll
  for (int i = 1; i < own_digits; ++i) {
    if (through[i] < wanted) ++digit, begin = through[i], end = through[i + 1];
  }
  if (wanted - 1 >= own) return;
  // Once all ties are wanted, they count as better, and the search is over.
  const bool takes_all = end == wanted;
  const u32 least = cut.least + ((digit + takes_all) << cut.shift);
  to = {least, cut.shift, takes_all ? 0 : wanted - begin};
}

/// The whole cluster finds the cut after the best k keys.
template <int warps>
TILE_DEVICE Cut find_cut(const auto& stretch, RadixShared<warps>& shared, u32 k, u32 block,
                         u32 blocks) {
  Cut cut{0, 32, k};
#pragma unroll 1
  for (int pass = 0; pass < passes && cut.wanted > 0; ++pass) {
    cut.shift -= digit_bits;
    u32* counts = shared.counts[pass];
    stretch.for_each_step([&](const Keys& keys, u32) {
#pragma unroll
      for (const u32 key : keys.of) atomicAdd(&counts[min(cut.digit_of(key), digits)], 1);
    });
    __syncthreads();
    // Counts past k are all alike, so they saturate where a cluster's sum still fits in 16 bits.
    constexpr u32 most = 0xffff / most_row_blocks;
    static_assert(most > max_k);
    const auto pack = [](u32 a, u32 b) { return min(a, most) | min(b, most) << 16; };
    auto& histograms = shared.histograms[pass];
#pragma unroll 1
    for (u32 i = threadIdx.x; i < blocks * (digits / 4); i += warps * tile::warp_size) {
      const u32 index = i % (digits / 4);
      const auto [a, b, c, d] = reinterpret_cast<const uint4*>(counts)[index];
      histograms.send(blocks, block, i / (digits / 4), index, {pack(a, b), pack(c, d)});
    }
    histograms.wait(blocks);
    if (threadIdx.x < tile::warp_size) narrow_cut(histograms, cut, shared.cut);
    __syncthreads();
    cut = shared.cut;
  }
  return cut;
}

/// Puts the ids of a warp's kept keys in their places, given the tally of the warps before it.
TILE_DEVICE void gather_ids(const auto& stretch, const Cut& cut, Tally passed, u32* ids) {
  stretch.for_each_step([&](const Keys& keys, u32 first_id) {
    const Tally masks = cut.masks_of(keys);
    // Both counts of a step fit in one word, and so in one scan.
    const u32 own = __popc(masks.better) | __popc(masks.ties) << 16;
    const u32 through = tile::scan_lanes(own, [](u32 a, u32 b) { return a + b; });
    const auto unpacked = [](u32 counts) { return Tally{counts & 0xffff, counts >> 16}; };
    const Tally before = passed + unpacked(through - own);
    passed = passed + unpacked(__shfl_sync(tile::all_lanes, through, tile::warp_size - 1));
    u32 unwanted = masks.ties;
#pragma unroll 1
    for (u32 tie = before.ties; tie < cut.wanted && unwanted != 0; ++tie) unwanted &= unwanted - 1;
    u32* next = ids + cut.kept_of(before);
#pragma unroll 1
    for (u32 kept = masks.better | (masks.ties ^ unwanted); kept != 0; kept &= kept - 1) {
      *next++ = first_id + __ffs(kept) - 1;
    }
  });
  __syncwarp();
}

template <class T, int threads>
TILE_DEVICE void radix_select(const Parameters& p) {
  constexpr int warps = threads / tile::warp_size;
  __shared__ RadixShared<warps> shared;
  if (row_index(p) >= p.rows) return tile::wait_for_predecessor();

  const u32 block = row_block(p);
  if (threadIdx.x < digits) {
    for (auto& counts : shared.counts) counts[threadIdx.x] = 0;
    // The blocks that a smaller cluster lacks count nothing.
    for (auto& histograms : shared.histograms) {
      reinterpret_cast<uint4*>(histograms.pairs)[threadIdx.x] = {};
    }
  }
  if (threadIdx.x == 0) {
    shared.offsets = p.axes.locate(row_index(p));
    for (auto& histograms : shared.histograms) histograms.initialize(p.blocks);
    shared.tallies.initialize(p.blocks);
    tile::fence_barrier_init();
  }
  __syncthreads();
#if __CUDA_ARCH__ >= 900
  if (p.blocks > 1) tile::cluster_sync_shared();  // A block may send only to one that is ready.
#endif
  const Row<T, false> row(p, shared.offsets);
  tile::wait_for_predecessor();
  tile::release_successor();

  const u32 length = row.read_length();
  const Stretch<T> stretch(row, length, block, p.blocks, warps);
  const Cut all{stretch.no_key, 0, 0};
  const Cut cut = length <= p.k ? all : find_cut(stretch, shared, p.k, block, p.blocks);

  const u32 warp = block * warps + tile::warp_index();
  const u32 lane = tile::fresh_lane_index();
  Tally own{};
  stretch.for_each_step([&](const Keys& keys, u32) { own = own + cut.masks_of(keys).counted(); });
  own = own.summed_over_warp();
  if (lane < p.blocks) {
    shared.tallies.send(p.blocks, block, lane, warp % warps, {own.better, own.ties});
  }
  const i64 sequence = row.read_sequence();
  shared.tallies.wait(p.blocks);
  Tally before{};
#pragma unroll
  for (u32 first = 0; first < most_row_blocks * warps; first += tile::warp_size) {
    const u32 other = first + lane;
    if (other >= warp) continue;
    before = before + tile::bit_cast<Tally>(shared.tallies.pairs[other / warps][other % warps]);
  }
  before = before.summed_over_warp();

  // With the ids gathered first, whole warps look up pages and store.
  gather_ids(stretch, cut, before, shared.ids);
#pragma unroll 1
  for (u32 place = cut.kept_of(before) + lane; place < cut.kept_of(before + own);
       place += tile::warp_size) {
    const u32 id = shared.ids[place];
    row.write(place, *row.at(id), row.id_or_slot(id, sequence));
  }
  if (block == 0) row.pad(length);
}

}  // namespace opkiln::top_k

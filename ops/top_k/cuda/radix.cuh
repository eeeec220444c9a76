// top_k in the order of the row, for a few rows. A cluster finds the kth key a byte at a time, by
// counting. Each warp has one stretch of the row, so its results are one stretch too.
#pragma once

#include "ops/top_k/cuda/row.cuh"
#include "tile/message.cuh"

namespace opkiln::top_k {

inline constexpr int digit_bits = 8;
inline constexpr int digits = 1 << digit_bits;
inline constexpr int passes = 32 / digit_bits;

inline constexpr int lane_keys = 8;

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

  TILE_DEVICE Stretch(const Row<T, false>& row, u32 length, u32 warp, u32 warps) : row_(row) {
    const u32 share = ((tile::ceil_div(length, step) + warps - 1) >> (__ffs(warps) - 1)) * step;
    begin_ = tile::min(warp * share, length);
    end_ = tile::min(begin_ + share, length);
    held_ = keys_of(load(begin_), begin_);
  }

  /// Calls `visit(keys, id of the first)` for each step. The first stays in registers.
  TILE_DEVICE void for_each_step(auto visit) const {
    Keys keys = held_;
#pragma unroll 1
    for (u32 first = begin_;; first += step) {
      const Values next = load(first + step);
      visit(keys, own(first));
      if (first + step >= end_) return;
      keys = keys_of(next, first + step);
    }
  }

 private:
  static constexpr int width = 16 / sizeof(T);
  struct Values {
    tile::Vector<T, width> vectors[lane_keys / width];
  };

  static TILE_DEVICE u32 own(u32 first) { return first + tile::lane_index() * lane_keys; }

  TILE_DEVICE Values load(u32 first) const {
    Values values{};
#pragma unroll
    for (int i = 0; i < lane_keys; i += width) {
      if (own(first) + i >= end_) break;
      values.vectors[i / width] = tile::load_vector<width>(row_.at(own(first)) + i);
    }
    return values;
  }

  TILE_DEVICE Keys keys_of(const Values& values, u32 first) const {
    Keys keys;
#pragma unroll
    for (int i = 0; i < lane_keys; ++i) {
      // NaN becomes -inf, and -0 becomes 0.
      const int bits =
          __float_as_int(fmaxf(values.vectors[i / width][i % width], -tile::infinity) + 0.0F);
      const u32 key = bits ^ (~(bits >> 31) & 0x7fffffff);
      keys.of[i] = own(first) + i < end_ ? key : no_key;
    }
    return keys;
  }

  const Row<T, false>& row_;
  u32 begin_;
  u32 end_;
  Keys held_;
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

/// The keys that are better than a cut's ties, and those ties.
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

/// The keys below `least` are kept, and the first `wanted` of the ties: the 2^shift keys from there
/// on.
struct alignas(16) Cut {
  TILE_DEVICE u32 digit_of(u32 key) const { return (key - least) >> shift; }
  /// A bit for each of a lane's keys.
  TILE_DEVICE Tally masks_of(const Keys& keys) const {
    Tally masks{};
#pragma unroll
    for (int i = 0; i < lane_keys; ++i) {
      if (keys.of[i] < least) masks.better |= 1 << i;
      if (keys.of[i] - least < 1U << shift) masks.ties |= 1 << i;
    }
    return masks;
  }
  TILE_DEVICE u32 kept_of(Tally tally) const { return tally.better + min(tally.ties, wanted); }

  u32 least;
  u32 shift;
  u32 wanted;
  u32 ties;
};

template <int warps>
struct RadixShared {
  /// The keys that a pass leaves out count past its digits, which takes no branch.
  alignas(16) u32 counts[passes][digits + 4];
  AllGather<digits / 4> histograms[passes];  ///< In 16 bits each.
  AllGather<warps> tallies;                  ///< Each warp's Tally.
  Cut cut;
  u32 ids[max_k];
};

/// One warp narrows a cut to the digit that holds its last wanted key.
TILE_DEVICE void narrow_cut(const AllGather<digits / 4>& histograms, u32 blocks, Cut cut, Cut& to) {
  constexpr int own_digits = digits / tile::warp_size;
  const int lane = tile::lane_index();
  u32 sums[own_digits / 2] = {};
#pragma unroll
  for (int block = 0; block < most_row_blocks; ++block) {
    const uint4 pairs =
        block < blocks ? reinterpret_cast<const uint4*>(histograms.pairs[block])[lane] : uint4{};
    sums[0] += pairs.x, sums[1] += pairs.y, sums[2] += pairs.z, sums[3] += pairs.w;
  }
  const auto size_of = [&](int i) { return sums[i / 2] >> i % 2 * 16 & 0xffff; };
  u32 own = 0;
#pragma unroll
  for (int i = 0; i < own_digits; ++i) own += size_of(i);
  u32 before = tile::scan_lanes(own, [](u32 a, u32 b) { return a + b; }) - own;
#pragma unroll
  for (int i = 0; i < own_digits; before += size_of(i++)) {
    if (cut.wanted - before - 1 >= size_of(i)) continue;
    const u32 digit = lane * own_digits + i;
    to = {cut.least + (digit << cut.shift), cut.shift, cut.wanted - before, size_of(i)};
  }
}

/// The whole cluster finds the cut after the best k keys.
template <int warps>
TILE_DEVICE Cut find_cut(const auto& stretch, RadixShared<warps>& shared, u32 k, u32 block,
                         u32 blocks) {
  Cut cut{0, 32, k, 0};
#pragma unroll 1
  for (int pass = 0; pass < passes && cut.ties != cut.wanted; ++pass) {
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
    if (threadIdx.x < tile::warp_size) narrow_cut(histograms, blocks, cut, shared.cut);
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
    Tally before = passed + unpacked(through - own);
    passed = passed + unpacked(__shfl_sync(tile::all_lanes, through, tile::warp_size - 1));
#pragma unroll 1
    for (u32 left = masks.better | (before.ties < cut.wanted ? masks.ties : 0); left != 0;
         left &= left - 1) {
      const u32 bit = __ffs(left) - 1;
      const u32 is_tie = masks.ties >> bit & 1;
      if (!is_tie || before.ties < cut.wanted) ids[cut.kept_of(before)] = first_id + bit;
      before = before + Tally{1 - is_tie, is_tie};
    }
  });
  __syncwarp();
}

template <class T, int threads>
TILE_DEVICE void radix_select(const Parameters& p) {
  constexpr int warps = threads / tile::warp_size;
  __shared__ RadixShared<warps> shared;
  if (row_index(p) >= p.rows) return tile::wait_for_predecessor();
  const Row<T, false> row(p);
  const u32 block = row_block(p);
  const u32 warp = block * warps + tile::warp_index();
  const u32 lane = tile::lane_index();
  if (threadIdx.x < digits) {
    for (auto& counts : shared.counts) counts[threadIdx.x] = 0;
  }
  if (threadIdx.x == 0) {
    for (auto& histograms : shared.histograms) histograms.initialize(p.blocks);
    shared.tallies.initialize(p.blocks);
    tile::fence_barrier_init();
  }
  __syncthreads();
#if __CUDA_ARCH__ >= 900
  if (p.blocks > 1) {
    // A block may send only to one whose barriers are ready.
    tile::cluster_arrive_relaxed();
    tile::cluster_wait();
  }
#endif
  tile::wait_for_predecessor();
  tile::release_successor();

  const u32 length = row.read_length();
  const Stretch<T> stretch(row, length, warp, p.blocks * warps);
  const Cut all{stretch.no_key, 0, 0, 0};
  const Cut cut = length <= p.k ? all : find_cut(stretch, shared, p.k, block, p.blocks);

  const Results<T> results(p);
  Tally own{};
  stretch.for_each_step([&](const Keys& keys, u32) { own = own + cut.masks_of(keys).counted(); });
  own = own.summed_over_warp();
  if (lane < p.blocks)
    shared.tallies.send(p.blocks, block, lane, warp % warps, {own.better, own.ties});
  shared.tallies.wait(p.blocks);
  Tally before{};
#pragma unroll
  for (u32 first = 0; first < most_row_blocks * warps; first += tile::warp_size) {
    const u32 other = first + lane;
    if (other < warp)
      before = before + tile::bit_cast<Tally>(shared.tallies.pairs[other / warps][other % warps]);
  }
  before = before.summed_over_warp();

  // With the ids gathered first, whole warps look up pages and store.
  gather_ids(stretch, cut, before, shared.ids);
#pragma unroll 1
  for (u32 place = cut.kept_of(before) + lane; place < cut.kept_of(before + own);
       place += tile::warp_size) {
    results.write(place, *row.at(shared.ids[place]), shared.ids[place]);
  }
  if (block == 0) results.pad(length);
}

}  // namespace opkiln::top_k

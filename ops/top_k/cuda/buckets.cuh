// Ranking keys by counting them into buckets. The whole block calls these together.
#pragma once

#include "ops/top_k/cuda/parameters.cuh"
#include "tile/grid.cuh"

namespace opkiln::top_k {

struct Range {
  i64 highest;
  i64 lowest;
};

/// A range that holds the best `rank` of `count` keys, of which thread t has t, t + threads and so
/// on. Their ids are below n. The narrower it is, the fewer keys share a bucket.
template <int threads, int each>
TILE_DEVICE Range range_of_best(Extremes& shared, const i64 (&keys)[each], u32 count, u32 rank,
                                u32 n) {
  int highest = -tile::infinite_ordinal;
  int lowest = tile::infinite_ordinal;
  u32 bits = 0;
#pragma unroll
  for (int i = 0; i < each; ++i) {
    if (i * threads + threadIdx.x >= count) break;
    highest = tile::max(highest, ordinal_in(keys[i]));
    lowest = tile::min(lowest, ordinal_in(keys[i]));
    bits |= ordinal_in(keys[i]);
  }
  // If there are `rank` groups, that many keys reach the lowest of their best.
#pragma unroll
  for (int size = 1; size < tile::warp_size; size *= 2) {
    const int other = __shfl_xor_sync(tile::all_lanes, highest, size);
    if (2 * size * rank <= threads) highest = tile::max(highest, other);
  }
  const int reached = __reduce_min_sync(tile::all_lanes, highest);
  highest = __reduce_max_sync(tile::all_lanes, highest);
  lowest = __reduce_min_sync(tile::all_lanes, lowest);
  bits = __reduce_or_sync(tile::all_lanes, bits);
  if (tile::lane_index() == 0) {
    atomicOr(&shared.bits, bits);
    atomicMax(&shared.highest, highest);
    atomicMin(&shared.lowest, lowest);
    atomicMin(&shared.reached, rank <= threads ? reached : -tile::infinite_ordinal);
  }
  __syncthreads();
  return {tile::rank_key(shared.highest, 0),
          tile::rank_key(tile::max(shared.lowest, shared.reached), n)};
}

/// Cuts a range of keys into equal buckets, the best first.
template <int threads>
struct Buckets {
  static constexpr int count = thread_buckets * threads;

  TILE_DEVICE Buckets(Shared<threads>& shared, Range range)
      : shared(shared),
        highest(range.highest),
        span(static_cast<u64>(highest) - range.lowest),
        shift(tile::max(__clzll(count - 1) - __clzll(span), 0)) {
    reinterpret_cast<uint4*>(shared.buckets)[threadIdx.x] = {};
    __syncthreads();
  }

  TILE_DEVICE bool holds(i64 key) const { return static_cast<u64>(highest) - key <= span; }
  TILE_DEVICE u32 of(i64 key) const { return (static_cast<u64>(highest) - key) >> shift; }
  /// Returns how many keys were in the bucket before.
  TILE_DEVICE u32 add(i64 key) const { return atomicAdd(&shared.buckets[of(key)], 1); }

  /// Turns each count into the number of keys before its bucket, and finds the bucket of the
  /// `rank`th key, from 1. Returns the most keys in one of this thread's buckets up to that one.
  TILE_DEVICE u32 scan(u32 rank) const {
    __syncthreads();
    const uint4 own = reinterpret_cast<uint4*>(shared.buckets)[threadIdx.x];
    const u32 sizes[] = {own.x, own.y, own.z, own.w};
    const u32 size = own.x + own.y + own.z + own.w;
    const u32 through = tile::scan_lanes(size, [](u32 a, u32 b) { return a + b; });
    const int warp = threadIdx.x / tile::warp_size;
    const int lane = tile::lane_index();
    u32 begin = through - size;
    if constexpr (threads > tile::warp_size) {
      if (lane == tile::warp_size - 1) shared.warp_sums[warp] = through;
      __syncthreads();
      begin += __reduce_add_sync(tile::all_lanes, lane < warp ? shared.warp_sums[lane] : 0);
    }
    u32 begins[thread_buckets];
    u32 fullest = 0;
#pragma unroll
    for (int i = 0; i < thread_buckets; ++i) {
      begins[i] = begin;
      if (begin < rank) fullest = tile::max(fullest, sizes[i]);
      if (begin < rank && rank <= begin + sizes[i]) {
        shared.cut = {threadIdx.x * thread_buckets + i, begin, begin + sizes[i]};
      }
      begin += sizes[i];
    }
    reinterpret_cast<uint4*>(shared.buckets)[threadIdx.x] = {begins[0], begins[1], begins[2],
                                                             begins[3]};
    if (threadIdx.x == threads - 1) shared.buckets[count] = begin;
    return fullest;
  }

  Shared<threads>& shared;
  i64 highest;
  u64 span;
  int shift;
};

/// A key that `rank` keys reach, or up to `slack` more. `visit(take)` shows it this thread's keys.
template <int threads>
TILE_DEVICE i64 find_bound(Shared<threads>& shared, Range range, u32 rank, u32 slack, auto visit) {
#pragma unroll 1
  while (true) {
    const Buckets buckets(shared, range);
    visit([&](i64 key) {
      if (buckets.holds(key)) buckets.add(key);
    });
    buckets.scan(rank);
    __syncthreads();
    const auto [index, begin, end] = shared.cut;
    const u64 above = u64{index} << buckets.shift;
    range.highest = static_cast<u64>(range.highest) - above;
    range.lowest = static_cast<u64>(range.highest) -
                   tile::min(buckets.span - above, (1ULL << buckets.shift) - 1);
    if (end - rank <= slack || buckets.shift == 0) return range.lowest;
    rank -= begin;
  }
}

/// A bitonic network whose comparators all point one way, so that it takes any count.
template <int threads>
TILE_DEVICE void sort_network(i64* keys, u32 count) {
#pragma unroll 1
  for (u32 size = 2; size < 2 * count; size *= 2) {
#pragma unroll 1
    for (u32 step = size / 2; step > 0; step /= 2) {
#pragma unroll 1
      for (u32 pair = threadIdx.x;; pair += threads) {
        const u32 first = 2 * pair - (pair & (step - 1));
        const u32 second = first ^ (step == size / 2 ? size - 1 : step);
        if (first >= count) break;
        if (second >= count) continue;
        const i64 a = keys[first];
        const i64 b = keys[second];
        keys[first] = tile::max(a, b);
        keys[second] = tile::min(a, b);
      }
      __syncthreads();
    }
  }
}

/// Calls `take(rank, key)` for the best k of `count` keys, of which thread t has t, t + threads and
/// so on. They are scattered by bucket, and then each counts the better ones in its own.
template <int threads>
TILE_DEVICE void rank_keys(Shared<threads>& shared, const i64 (&keys)[thread_candidates], u32 count,
                           u32 n, u32 k, auto take) {
  // Past this many keys in a bucket, as many ties give, counting costs more than a network.
  constexpr u32 crowd = 256;
  const Range range = range_of_best<threads>(shared.extremes[1], keys, count, k, n);
  // Without the bits that no key uses, as those of 16-bit values, ties spread over buckets by id.
  const int low_zeros = __ffs(shared.extremes[1].bits | tile::infinite_ordinal) - 1;
  const int id_bits = 32 - __clz(n);
  const auto dense = [&](i64 key) {
    return i64{ordinal_in(key) >> low_zeros} * (i64{1} << id_bits) - id_in(key);
  };
  const Buckets buckets(shared, {dense(range.highest), dense(range.lowest)});
  const auto each_key = [&](auto action) {
#pragma unroll
    for (int i = 0; i < thread_candidates; ++i) {
      if (i * threads + threadIdx.x >= count) break;
      if (buckets.holds(dense(keys[i]))) action(i);
    }
  };
  u32 places[thread_candidates];
  each_key([&](int i) { places[i] = buckets.add(dense(keys[i])); });
  const bool is_crowded = __syncthreads_or(buckets.scan(k) > crowd);
  each_key([&](int i) {
    const u32 begin = shared.buckets[buckets.of(dense(keys[i]))];
    if (begin < k) shared.candidates[begin + places[i]] = keys[i];
  });
  __syncthreads();

  const u32 kept = shared.cut.end;
  if (is_crowded) sort_network<threads>(shared.candidates, kept);
#pragma unroll 1
  for (u32 place = threadIdx.x; place < kept; place += threads) {
    const i64 key = shared.candidates[place];
    u32 rank = place;
    if (!is_crowded) {
      const u32 end = shared.buckets[buckets.of(dense(key)) + 1];
      rank = shared.buckets[buckets.of(dense(key))];
#pragma unroll 2
      for (u32 other = rank; other < end; ++other) rank += shared.candidates[other] > key;
    }
    if (rank < k) take(rank, key);
  }
}

}  // namespace opkiln::top_k

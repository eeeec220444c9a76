// top_k on the GPU, in one pass over a row. A sample of it gives a bound that somewhat more than k
// elements should reach. Those become candidates in shared memory, where one block ranks them. If
// the sample misled, that block searches the whole row for a bound and passes over it again.
#pragma once

#include "ops/top_k/cuda/buckets.cuh"
#include "ops/top_k/cuda/row.cuh"

namespace opkiln::top_k {

template <class T, int threads, int width, bool is_strided>
class Candidates {
 public:
  static constexpr u32 capacity = thread_candidates * threads;

  TILE_DEVICE Candidates(const Row<T, is_strided>& row, u32 length, Shared<threads>& shared)
      : row_(row), n_(length), shared_(shared) {}

  TILE_DEVICE const T* at(u32 id) const { return row_.at(id); }
  TILE_DEVICE i64 key_at(u32 id) const { return key_of(tile::to_float(*at(id)), id); }

  TILE_DEVICE Range all_keys() const {
    return {key_of(tile::infinity, 0), key_of(-tile::infinity, n_)};
  }

  /// Keys from all over the row, in short runs at irregular places.
  TILE_DEVICE void sample(i64 (&keys)[thread_samples]) const {
    constexpr int run = 4;
    constexpr int runs = thread_samples / run * threads;
    const u32 whole_runs = n_ / run;
#pragma unroll
    for (int r = 0; r < thread_samples / run; ++r) {
      const u32 own = r * threads + threadIdx.x;
      const u32 begin = u64{own} * whole_runs / runs;
      const u32 length = u64{own + 1} * whole_runs / runs - begin;
      const u32 first = (begin + __umulhi(own * 0x9E3779B9U, length)) * run;
      tile::ScalarVector<T, run> values;
      if constexpr (width > 1) values.load(at(first));
#pragma unroll
      for (int i = 0; i < run; ++i) {
        keys[r * run + i] = width > 1 ? key_of(values[i].real, first + i) : key_at(first + i);
      }
    }
  }

  /// Starts the first of these columns on their way to L2.
  TILE_DEVICE void prefetch(u32 begin, u32 end) const {
    const u32 id = begin + threadIdx.x * (tile::line_bytes / sizeof(T));
    if (id < end) tile::prefetch_to_l2(at(id));
  }

  /// Appends the elements of these columns that reach the bound. Up to a vector of ties below it
  /// may come along, but never without all that rank before them.
  TILE_DEVICE void filter(i64 bound, u32 begin, u32 end) const {
    constexpr int vectors = width > 1 ? 4 : is_strided ? 8 : 12;
    constexpr int together = tile::min(vectors, 16 / width);
    const float least_early = tile::from_ordinal(ordinal_in(bound));
    const float least_late = tile::from_ordinal(ordinal_in(bound) + 1);
    // A length may end within a vector.
    const u32 rest = (end - begin) % width;
    end -= rest;
    if (threadIdx.x < rest && key_at(end + threadIdx.x) >= bound) append(end + threadIdx.x);
#pragma unroll 1
    for (u32 first = begin + tile::opaque(int(threadIdx.x)) * width; first < end;
         first += vectors * threads * width) {
      const auto id_of = [&](int v) { return first + v * threads * width; };
      tile::ScalarVector<T, width> values[vectors] = {};
#pragma unroll
      for (int v = 0; v < vectors; ++v) {
        if (id_of(v) < end) values[v].load(at(first) + v * threads * width * row_.stride());
      }
      // A thread claims room for several vectors at once.
#pragma unroll
      for (int base = 0; base < vectors; base += together) {
        float best = -tile::infinity;
#pragma unroll
        for (int i = 0; i < together * width; ++i) {
          best = fmaxf(best, values[base + i / width][i % width].real);
        }
        if (best < least_early) continue;
        u32 passed = 0;
#pragma unroll
        for (int bit = 0; bit < together * width; ++bit) {
          const int v = base + bit / width;
          const float least = id_of(v) <= id_in(bound) ? least_early : least_late;
          const float value = fmaxf(values[v][bit % width].real, -tile::infinity);
          if (id_of(v) < end && value >= least) passed |= 1U << bit;
        }
        if (passed == 0) continue;
        const u32 place = atomicAdd(&shared_.count, __popc(passed));
        if (place + __popc(passed) > capacity) continue;
        auto* next = reinterpret_cast<uint2*>(shared_.candidates + place);
#pragma unroll
        for (int bit = 0; bit < together * width; ++bit) {
          const int v = base + bit / width;
          if ((passed >> bit & 1) == 0) continue;
          *next++ = {__float_as_uint(values[v][bit % width].real), id_of(v) + bit % width};
        }
      }
    }
  }

  TILE_DEVICE i64 candidate_key(u32 place) const {
    const uint2 candidate = reinterpret_cast<const uint2*>(shared_.candidates)[place];
    return key_of(__uint_as_float(candidate.x), candidate.y);
  }

  /// Leaves at least k candidates with the cluster's first block. Returns false in the others.
  TILE_DEVICE bool find(const Parameters& p) const {
    const u32 rank = row_block(p);
    const u32 share = tile::ceil_div(n_, p.blocks * tile::line_bytes) * tile::line_bytes;
    const u32 begin = tile::min(rank * share, n_);
    const u32 end = tile::min(begin + share, n_);
    i64 samples[thread_samples];
    sample(samples);
    prefetch(begin, end);
    // The samples of a shorter row lie closer together.
    const u32 sample_rank =
        fminf(ceilf(p.sample_rank * __fdividef(p.n, n_) - 0.01F), thread_samples * threads);
    const Range sampled =
        range_of_best<threads>(shared_.extremes[0], samples, ~0U, sample_rank, n_);
    const i64 bound =
        find_bound(shared_, sampled, sample_rank, sample_rank / 8 + 1, [&](auto take) {
#pragma unroll
          for (int i = 0; i < thread_samples; ++i) take(samples[i]);
        });
    filter(bound, begin, end);
    __syncthreads();
    if (p.blocks > 1 && !hand_over(rank)) return false;
    if (shared_.count < p.k || shared_.count > capacity) search_whole_row(p.k);
    return true;
  }

 private:
  TILE_DEVICE void append(u32 id) const {
    const u32 place = atomicAdd(&shared_.count, 1);
    if (place >= capacity) return;
    reinterpret_cast<uint2*>(shared_.candidates)[place] = {__float_as_uint(tile::to_float(*at(id))),
                                                           id};
  }

  /// Finds a bound by counting every element, so that the candidates are sure to fit.
  TILE_DEVICE void search_whole_row(u32 k) const {
    const i64 bound =
        find_bound(shared_, all_keys(), k, tile::min(capacity - width - k, k), [&](auto take) {
#pragma unroll 8
          for (u32 id = threadIdx.x; id < n_; id += threads) take(key_at(id));
        });
    if (threadIdx.x == 0) shared_.count = 0;
    __syncthreads();
    filter(bound, 0, n_);
    __syncthreads();
  }

  /// Moves the cluster's candidates to its first block, and returns whether this is that one.
  TILE_DEVICE bool hand_over(u32 rank) const {
#if __CUDA_ARCH__ >= 900
    tile::cluster_wait();  // Now the first block has started, and has cleared its count.
    if (rank > 0) {
      Shared<threads>& first = *tile::in_block(&shared_, 0);
      const u32 count = shared_.count;
      if (threadIdx.x == 0) shared_.base = atomicAdd(&first.count, count);
      __syncthreads();
      const u32 base = shared_.base;
      for (u32 i = threadIdx.x; i < count && base + count <= capacity; i += threads) {
        first.candidates[base + i] = shared_.candidates[i];
      }
    }
    tile::cluster_sync();
#endif
    return rank == 0;
  }

  const Row<T, is_strided>& row_;
  u32 n_;
  Shared<threads>& shared_;
};

template <class T, int threads, int width, bool is_strided, bool is_sorted>
TILE_DEVICE void select(const Parameters& p) {
  static_assert(sizeof(Shared<threads>) == shared_bytes(threads));
  extern __shared__ __align__(16) tile::u8 memory[];
  auto& shared = *reinterpret_cast<Shared<threads>*>(memory);

  if (row_index(p) >= p.rows) return tile::wait_for_predecessor();
  if (threadIdx.x == 0) {
    shared.offsets = p.axes.locate(row_index(p));
    shared.count = 0;
    constexpr int most = tile::infinite_ordinal;
    shared.extremes[0] = shared.extremes[1] = {-most, most, 0, most};
  }
#if __CUDA_ARCH__ >= 900
  if (p.blocks > 1) tile::cluster_arrive();
#endif
  __syncthreads();
  const Row<T, is_strided> row(p, shared.offsets);
  tile::wait_for_predecessor();
  tile::release_successor();

  const u32 n = row.read_length();
  const u32 k = tile::min(p.k, n);
  const Candidates<T, threads, width, is_strided> candidates(row, n, shared);
  // A short row is its own candidates.
  const bool is_short = n <= candidates.capacity;
  if (is_short ? row_block(p) > 0 : !candidates.find(p)) return;
  row.pad(n);
  if (n == 0) return;
  const u32 count = is_short ? n : shared.count;
  const auto key_at = [&](u32 place) {
    return is_short ? candidates.key_at(place) : candidates.candidate_key(place);
  };
  i64 kth = 0;
  if constexpr (!is_sorted) {
    kth = find_bound(shared, candidates.all_keys(), k, 0, [&](auto take) {
#pragma unroll 2
      for (u32 place = threadIdx.x; place < count; place += threads) take(key_at(place));
    });
  }
  i64 keys[thread_candidates];
#pragma unroll
  for (int i = 0; i < thread_candidates; ++i) {
    if (i * threads >= count) break;
    keys[i] = key_at(tile::min(i * threads + threadIdx.x, count - 1));
    // With one ordinal for all that are kept, they rank by id.
    if constexpr (!is_sorted) keys[i] = tile::rank_key(keys[i] >= kth ? 0 : -1, id_in(keys[i]));
  }
  rank_keys(shared, keys, count, n, k, [&](u32 rank, i64 key) {
    // A key does not tell the two zeros apart, or NaN from -inf.
    const int ordinal = ordinal_in(key);
    const T value = ordinal == 0 || ordinal == -tile::infinite_ordinal
                        ? *row.at(id_in(key))
                        : tile::from_float<T>(tile::from_ordinal(ordinal));
    row.write(rank, value, row.id_or_slot(id_in(key), row.read_sequence()));
  });
}

}  // namespace opkiln::top_k

// The passes over a row that draw() asks for, on the GPU. The row is cut into chunks of four
// tokens. Each warp owns consecutive chunks, and takes one for each lane at a step.
#pragma once

#include "ops/sample/cuda/row_threads.cuh"
#include "tile/functions.cuh"
#include "tile/mma.cuh"

namespace opkiln::sample {

/// The type of a token count: u32 for 32-bit ids, and otherwise i64.
template <class Id>
using Count = decltype(Id{} + 0U);

/// The weight of a token, or zero outside a prefix.
template <class Id>
struct PrefixWeight {
  Token<Id> prefix;
  float peak;
  float scale;
  float fixed_one;

  TILE_DEVICE float operator()(float logit, Id id) const {
    const float weight = tile::fn::quick_exp2((logit - peak) * scale);
    // No short circuits: they would compile to a branch for each token.
    const bool wins_ties = static_cast<Count<Id>>(id) < static_cast<Count<Id>>(prefix.id);
    return (logit > prefix.logit) | ((logit == prefix.logit) & wins_ties) ? weight : 0;
  }
};

/// A weight of 1 for the tokens with one logit, so that a sum counts them.
struct MatchWeight {
  static constexpr float fixed_one = 1;
  float wanted;

  TILE_DEVICE float operator()(float logit, i64 /*id*/) const { return logit == wanted ? 1 : 0; }
};

template <class Id, Link link>
struct Scratch {
  ReductionScratch<link> reduction;
  Count<Id> bins[2][bin_count];  ///< Double-buffered, as ReductionScratch::of_blocks is.
  Bin<Id> bin;
  Token<Id> token;
};

template <class T, class Id, int threads, bool is_staged, Link link>
class Passes {
 public:
  using Chunk = tile::Vector<T, chunk_size>;
  static_assert(!is_staged || sizeof(Scratch<Id, link>) <= scratch_bytes);

  TILE_DEVICE Passes(const Parameters& p, i64 row, const RowShare& share,
                     Scratch<Id, link>& scratch, void* shared = nullptr)
      : p_(p),
        logits_(static_cast<const T*>(p.logits.data) + row * p.logits.stride),
        result_(static_cast<i64*>(p.tokens.data) + row * p.tokens.stride),
        scratch_(scratch),
        stage_(static_cast<Staged*>(shared)),
        threads_(scratch.reduction, share),
        steps_(static_cast<Id>(share.thread_chunks)),
        first_index_(warp_start(threads_.warp()) + tile::lane_index()),
        first_id_(steps() * threads * chunk_size * threads_.rank()) {}

  TILE_DEVICE Id vocabulary() const { return static_cast<Id>(p_.vocabulary); }
  TILE_DEVICE float fixed_one() const { return p_.fixed_one; }
  static TILE_DEVICE int zero_bits() {
    return sizeof(T) == 4 ? 0 : tile::is_same<T, tile::bfloat16> ? 16 : 13;
  }

  TILE_DEVICE bool gave_up() const { return threads_.gave_up(); }

  TILE_DEVICE void prefetch() const {
    if (p_.column_stride != 1) return;
    constexpr int spacing = 64 / sizeof(T);
    const Id ahead = is_staged ? steps() : tile::min<Id>(steps(), most_prefetched_steps);
    const Id end =
        tile::min(id_of(warp_start(threads_.warp()) + ahead * tile::warp_size), vocabulary());
#pragma unroll 1
    for (Id id = id_of(warp_start(threads_.warp())) + tile::lane_index() * spacing; id < end;
         id += tile::warp_size * spacing) {
      tile::prefetch_to_l2(logits_ + id);
    }
  }

  /// The half of best() that is a launch of its own, for blocks that meet in the workspace.
  TILE_DEVICE void start_exchange(bool needs_bins) const {
    threads_.start_exchange(key_of(own_best()), needs_bins);
  }

  TILE_DEVICE Token<Id> best() {
    if (threads_.uses_workspace()) return token_of(threads_.exchanged_peak());
    if constexpr (is_staged) stage();
    const Token<Id> own = own_best();
    const auto maximum = [](u64 value) { return warp_max(value); };
    threads_.await_start();
    if constexpr (sizeof(Id) == 4) {
      return token_of(threads_.reduce(key_of(own), maximum));
    } else {
      const u64 order = key_of(own) >> 32;
      const u64 peak = threads_.reduce(order, maximum);
      const u64 key = threads_.reduce(order == peak ? ~static_cast<u64>(own.id) : 0, maximum);
      return {token_of(peak << 32).logit, static_cast<Id>(~key)};
    }
  }

  TILE_DEVICE Bin<Id> find_bin(const RadixBins& radix, Id n) {
    bins_phase_ ^= 1;
    auto* bins = scratch_.bins[bins_phase_];
    for (int bin = threadIdx.x; bin < bin_count; bin += threads) bins[bin] = 0;
    __syncthreads();
    const float least = radix.least();
    for_each_chunk<1>([&](const Chunk& chunk, Id /*step*/) {
      if (peak_of(chunk) < least) return;
#pragma unroll
      for (int i = 0; i < chunk_size; ++i) {
        const u32 bin = radix.bin_of(fmaxf(chunk[i], minus_infinity()));
        if (bin < bin_count) count_one(&bins[bin]);
      }
    });
    threads_.share_bins(bins);
    // This ends the search, as a sum of zero ends the draw.
    if (gave_up()) return {0, 0, n};

    // Every block sums all blocks' histograms. A later pass always syncs, so none exits meanwhile.
    const auto size_of = [&](int bin) -> u64 { return threads_.sum_of_blocks(&bins[bin]); };
    const bool is_found =
        threads_.search(bin_count, n - 1, size_of, [&](int bin, u64 rest, u64 size) {
          scratch_.bin = {bin, static_cast<Id>(n - 1 - rest), static_cast<Id>(size)};
        });
    return is_found ? scratch_.bin : Bin<Id>{bin_count, 0, 0};
  }

  TILE_DEVICE Id find_equal(float logit, Id n) {
    sum(MatchWeight{logit});
    return broadcast(MatchWeight{logit}, n).id;
  }

  TILE_DEVICE u64 sum_weights(const Softmax& softmax, const Token<Id>& prefix) {
    weight_ = {prefix, softmax.peak, softmax.inverse_temperature * tile::fn::log2_e,
               softmax.fixed_one};
    return sum(weight_);
  }

  TILE_DEVICE Token<Id> locate(u64 target) { return broadcast(weight_, target); }

  TILE_DEVICE void emit(Id id) const {
    if (threads_.rank() == 0 && threadIdx.x == 0 && !gave_up()) *result_ = id;
  }
  TILE_DEVICE void emit_located(u64 target) const {
    find(weight_, target, [&](Token<Id> token) { *result_ = token.id; });
  }

 private:
  static constexpr int log2_step_tokens = 7;
  static_assert(1 << log2_step_tokens == tile::warp_size * chunk_size);
  /// Whole rows of a large batch would push each other out of L2.
  static constexpr int most_prefetched_steps = 16;
  static constexpr int batch_steps = 16 / sizeof(T);

  struct alignas(sizeof(Chunk)) Staged {
    Chunk chunk;
  };

  static TILE_DEVICE void count_one(u32* count) { atomicAdd(count, 1U); }
  static TILE_DEVICE void count_one(i64* count) { atomicAdd(reinterpret_cast<u64*>(count), 1ULL); }

  /// The largest key has the best logit, and among ties the lowest id. It keeps 32 bits of the id.
  static TILE_DEVICE u64 key_of(Token<Id> token) {
    const u32 order = static_cast<u32>(ordinal_of(token.logit)) ^ 0x80000000U;
    return u64{order} << 32 | ~static_cast<u32>(token.id);
  }
  static TILE_DEVICE Token<Id> token_of(u64 key) {
    return {from_ordinal(static_cast<u32>(key >> 32) ^ 0x80000000U),
            static_cast<Id>(~static_cast<u32>(key))};
  }

  /// Skips NaN, unless there is nothing else.
  static TILE_DEVICE float peak_of(const Chunk& chunk) {
    return fmaxf(fmaxf(chunk[0], chunk[1]), fmaxf(chunk[2], chunk[3]));
  }

  // Chunks are indexed from the first of this block.
  TILE_DEVICE Id steps() const { return steps_; }
  TILE_DEVICE Id warp_start(int warp) const { return steps() * tile::warp_size * warp; }
  TILE_DEVICE Id own_index(Id step) const { return first_index_ + step * tile::warp_size; }
  TILE_DEVICE Id id_of(Id index) const { return first_id_ + index * chunk_size; }

  /// Loads a chunk from global memory. Past the row's end it gives all-one bits, which are NaN.
  TILE_DEVICE Chunk fetch(Id id) const {
    u32 bits[chunk_size];
#pragma unroll
    for (int i = 0; i < chunk_size; ++i) {
      // A load that needs no branch can be in flight with the others.
      const T* element = logits_ + tile::min<Id>(id + i, vocabulary() - 1) * p_.column_stride;
      if constexpr (sizeof(T) == 4) {
        bits[i] = bits_of(*element) | (id + i < vocabulary() ? 0 : ~0U);
      } else {
        bits[i] = element->bits | (id + i < vocabulary() ? 0 : 0xffffU);
      }
    }
    if constexpr (sizeof(T) == 4) {
      return {{bits[0], bits[1], bits[2], bits[3]}};
    } else {
      return {{bits[0] | bits[1] << 16, bits[2] | bits[3] << 16}};
    }
  }

  /// How many of this thread's chunks have at least `count` tokens in the row. It may be negative.
  TILE_DEVICE Id steps_with(int count) const {
    const Id room = vocabulary() - count - id_of(first_index_);
    return tile::min<Id>((room >> log2_step_tokens) + 1, steps());
  }

  TILE_DEVICE bool is_aligned() const {
    return p_.column_stride == 1 && reinterpret_cast<u64>(logits_) % sizeof(Chunk) == 0;
  }

  /// Copies this thread's chunks to shared memory.
  TILE_DEVICE void stage() const {
    Id step = 0;
    if (is_aligned()) {
      const T* from = logits_ + id_of(first_index_);
#pragma unroll 4
      for (const Id end = steps_with(chunk_size); step < end; ++step) {
        tile::copy_word_async(&stage_[own_index(step)], reinterpret_cast<const Staged*>(from));
        from += 1 << log2_step_tokens;
      }
    }
    const Id end = steps_with(1);
#pragma unroll 1
    for (; step < end; step += 4) {
      Chunk chunks[4];
#pragma unroll
      for (int c = 0; c < 4; ++c) chunks[c] = fetch(id_of(own_index(step + c)));
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        if (step + c < steps()) stage_[own_index(step + c)] = {chunks[c]};
      }
    }
#pragma unroll 1
    for (; step < steps(); ++step) {
      Chunk padding;
#pragma unroll
      for (u32& word : padding.words) word = ~0U;
      stage_[own_index(step)] = {padding};
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  TILE_DEVICE Chunk read(Id index) const {
    if constexpr (is_staged) {
      const Staged staged = stage_[index];
      return staged.chunk;
    } else {
      return fetch(id_of(index));
    }
  }

  /// Calls `visit(chunk, step)` for this thread's chunks. Those past the row's end may be left out.
  template <int unrolled, class Visit>
  TILE_DEVICE void for_each_chunk(Visit visit) const {
    if constexpr (link == Link::workspace) {
      // Nothing hides the latency of these loads but having several in flight.
      const auto load =
          [&, first = reinterpret_cast<const Staged*>(logits_ + id_of(first_index_))](Id step) {
            const Staged loaded = first[i64{step} * tile::warp_size];
            return loaded.chunk;
          };
      const Id whole_steps = is_aligned() ? steps_with(chunk_size) : 0;
      Id step = 0;
      visit_together<batch_steps>(step, whole_steps, load, visit);
      visit_together<2>(step, whole_steps, load, visit);
      const auto fetch_step = [&](Id at) { return fetch(id_of(own_index(at))); };
      // A thread has an even number of steps, so the last pair is its own.
      visit_together<2>(step, steps_with(1) + 1, fetch_step, visit);
    } else {
#pragma unroll unrolled
      for (Id step = 0; step < steps(); ++step) visit(read(own_index(step)), step);
    }
  }

  /// Moves `step` towards `end`, `count` at a time.
  template <int count, class Load, class Visit>
  static TILE_DEVICE void visit_together(Id& step, Id end, Load load, Visit visit) {
#pragma unroll 1
    for (; step + count <= end; step += count) {
      Chunk chunks[count];
#pragma unroll
      for (int c = 0; c < count; ++c) chunks[c] = load(step + c);
#pragma unroll
      for (int c = 0; c < count; ++c) visit(chunks[c], step + c);
    }
  }

  TILE_DEVICE Token<Id> own_best() const {
    float peak = minus_infinity();
    Id best_step = 0;
    for_each_chunk<4>([&](const Chunk& chunk, Id step) {
      const float other = peak_of(chunk);
      best_step = other > peak ? step : best_step;
      peak = fmaxf(peak, other);
    });
    const Chunk chunk = read(own_index(best_step));
    int first = chunk_size - 1;
#pragma unroll
    for (int i = chunk_size - 2; i >= 0; --i) first = chunk[i] == peak ? i : first;
    return {peak, peak == minus_infinity() ? 0 : id_of(own_index(best_step)) + first};
  }

  /// The weights of the first `count` tokens of a chunk, in fixed point.
  template <class Weight>
  static TILE_DEVICE u64 chunk_sum(const Weight& weight, const Chunk& chunk, Id id,
                                   int count = chunk_size) {
    float partial = weight(chunk[0], id);
#pragma unroll
    for (int i = 1; i < chunk_size; ++i) {
      if (i < count) partial += weight(chunk[i], id + i);
    }
    return static_cast<u64>(partial * weight.fixed_one);
  }

  template <class Weight>
  TILE_DEVICE u64 sum(const Weight& weight) {
    u64 total = 0;
    for_each_chunk<4>([&](const Chunk& chunk, Id step) {
      total += chunk_sum(weight, chunk, id_of(own_index(step)));
    });
    return threads_.reduce(total, [](u64 value) { return warp_sum(value); });
  }

  /// One thread calls `found` with the token at which the last sum() passes `target`. The whole
  /// block re-sums the chunks of the warp where that happens, which is faster than that warp alone.
  template <class Weight, class Found>
  TILE_DEVICE void find(const Weight& weight, u64 target, Found found) const {
    const Crossing warp = threads_.crossing_warp(target);
    if (warp.index < 0) return;
    const Id start = warp_start(warp.index);
    Chunk chunk{};
    const auto sum_at = [&](Id i) {
      chunk = read(start + i);
      return chunk_sum(weight, chunk, id_of(start + i));
    };
    threads_.search(warp_start(1), warp.rest, sum_at, [&](Id i, u64 rest, u64 /*whole*/) {
      const Id id = id_of(start + i);
      Token<Id> token{chunk[0], id};
#pragma unroll
      for (int passed = 1; passed < chunk_size; ++passed) {
        if (chunk_sum(weight, chunk, id, passed) <= rest) token = {chunk[passed], id + passed};
      }
      found(token);
    });
  }

  /// Gives every thread of the row the token that find() selects.
  template <class Weight>
  TILE_DEVICE Token<Id> broadcast(const Weight& weight, u64 target) {
    find(weight, target, [&](Token<Id> token) { threads_.send_token(&scratch_.token, token); });
    return threads_.receive_token(&scratch_.token);
  }

  const Parameters& p_;
  const T* logits_;
  i64* result_;
  Scratch<Id, link>& scratch_;
  Staged* stage_;
  RowThreads<threads, link> threads_;
  Id steps_;
  Id first_index_;  ///< The index of this thread's first chunk.
  Id first_id_;     ///< Of this block's first token.
  PrefixWeight<Id> weight_{};
  int bins_phase_ = 0;
};

}  // namespace opkiln::sample

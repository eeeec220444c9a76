// sample on the GPU. Each warp takes a run of the row. A staged kernel reads it once into shared
// memory, over a cluster if need be; the general one reads it again in each pass.
#pragma once

#include "ops/sample/draw.cuh"
#include "ops/sample/team.cuh"
#include "tile/functions.cuh"

namespace opkiln::sample {

template <int bytes>
TILE_DEVICE void start_copy(void* shared, const void* global) {
  const u32 to = tile::shared_address(shared);
  if constexpr (bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(global) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(to), "l"(global) : "memory");
  }
}

TILE_DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// u32 for ids of 32 bits.
template <class Id>
using Count = decltype(Id{} + 0U);

/// Weighs the tokens of a prefix.
template <class Id>
struct Likelihood {
  Token<Id> prefix;
  float peak;
  float scale;
  float unit;

  TILE_DEVICE float operator()(float logit, Id id) const {
    const float weight = tile::fn::quick_exp2((logit - peak) * scale);
    // No short circuits: they would compile to a branch for each token.
    const bool wins_ties = static_cast<Count<Id>>(id) < static_cast<Count<Id>>(prefix.id);
    return (logit > prefix.logit) | ((logit == prefix.logit) & wins_ties) ? weight : 0;
  }
};

/// Counts the tokens with one logit.
struct Equality {
  static constexpr float unit = 1;
  float wanted;

  TILE_DEVICE float operator()(float logit, i64 /*id*/) const { return logit == wanted ? 1 : 0; }
};

template <class Id>
struct Scratch {
  TeamScratch team;
  Count<Id> bins[2][bin_count];  ///< Used in turn, as TeamScratch::of_blocks is.
  Bin<Id> bin;
  Token<Id> token;
};

/// The passes that draw() asks for.
template <class T, class Id, int threads, bool is_staged, bool may_cluster>
class Row {
 public:
  using Chunk = tile::Vector<T, chunk_size>;
  static_assert(!is_staged || sizeof(Scratch<Id>) <= scratch_bytes);

  TILE_DEVICE Row(const Parameters& p, i64 index, Scratch<Id>& scratch, void* shared)
      : p_(p),
        logits_(static_cast<const T*>(p.logits.data) + index * p.logits.stride),
        result_(p.tokens.data + index * p.tokens.stride),
        scratch_(scratch),
        stage_(static_cast<Staged*>(shared)),
        team_(scratch.team, 1 << p.log2_row_blocks),
        first_place_(run_of(team_.warp()) + tile::lane_index()),
        first_id_(steps() * threads * chunk_size * team_.rank()) {}

  TILE_DEVICE Id vocabulary() const { return static_cast<Id>(p_.vocabulary); }
  TILE_DEVICE float unit() const { return p_.unit; }
  static TILE_DEVICE int zero_bits() {
    return sizeof(T) == 4 ? 0 : tile::is_same<T, tile::bfloat16> ? 16 : 13;
  }

  TILE_DEVICE void prefetch() const {
    if (p_.column_stride != 1) return;
    constexpr int spacing = 64 / sizeof(T);
    const Id end = tile::min(id_of(run_of(team_.warp() + 1)), vocabulary());
#pragma unroll 1
    for (Id id = id_of(run_of(team_.warp())) + tile::lane_index() * spacing; id < end;
         id += tile::warp_size * spacing) {
      tile::prefetch_to_l2(logits_ + id);
    }
  }

  TILE_DEVICE Token<Id> best() {
    if constexpr (is_staged) stage();
    const Token<Id> own = own_best();
    const u32 order = static_cast<u32>(ordinal_of(own.logit)) ^ 0x80000000U;
    const auto logit_of = [](u64 key) { return value_of(static_cast<u32>(key) ^ 0x80000000U); };
    const auto maximum = [](u64 value) { return warp_max(value); };
    team_.await_start();
    if constexpr (sizeof(Id) == 4) {
      const u64 key = team_.reduce(u64{order} << 32 | ~static_cast<u32>(own.id), maximum);
      return {logit_of(key >> 32), static_cast<Id>(~static_cast<u32>(key))};
    } else {
      const u64 peak = team_.reduce(order, maximum);
      const u64 key = team_.reduce(order == peak ? ~static_cast<u64>(own.id) : 0, maximum);
      return {logit_of(peak), static_cast<Id>(~key)};
    }
  }

  TILE_DEVICE Bin<Id> find_bin(const Window& window, Id n) {
    bins_turn_ ^= 1;
    auto* bins = scratch_.bins[bins_turn_];
    for (int bin = threadIdx.x; bin < bin_count; bin += threads) bins[bin] = 0;
    __syncthreads();
    const float least = window.least();
#pragma unroll 1
    for (Id step = 0; step < steps(); ++step) {
      const Chunk chunk = read(own_place(step));
      if (peak_of(chunk) < least) continue;
#pragma unroll
      for (int i = 0; i < chunk_size; ++i) {
        const u32 bin = window.bin_of(fmaxf(chunk[i], minus_infinity()));
        if (bin < bin_count) count_one(&bins[bin]);
      }
    }
    team_.sync();

    // Every block sums the bins of all. The weighing that follows keeps each of them alive.
    const auto size_of = [&](int bin) -> u64 { return team_.sum_of_blocks(&bins[bin]); };
    const bool is_found = team_.search(bin_count, n - 1, size_of, [&](int bin, u64 rest, u64 size) {
      scratch_.bin = {bin, static_cast<Id>(n - 1 - rest), static_cast<Id>(size)};
    });
    return is_found ? scratch_.bin : Bin<Id>{bin_count, 0, 0};
  }

  TILE_DEVICE Id find_equal(float logit, Id n) {
    sum(Equality{logit});
    return announce(Equality{logit}, n).id;
  }

  TILE_DEVICE u64 weigh(const Weighing& weighing, const Token<Id>& prefix) {
    likelihood_ = {prefix, weighing.peak, weighing.coldness * tile::fn::log2_e, weighing.unit};
    return sum(likelihood_);
  }

  TILE_DEVICE Token<Id> locate(u64 mass) { return announce(likelihood_, mass); }

  TILE_DEVICE void emit(Id id) const {
    if (team_.rank() == 0 && threadIdx.x == 0) *result_ = id;
  }
  TILE_DEVICE void emit_located(u64 mass) const {
    find(likelihood_, mass, [&](Token<Id> token) { *result_ = token.id; });
  }

 private:
  static constexpr int log2_step_tokens = 7;
  static_assert(1 << log2_step_tokens == tile::warp_size * chunk_size);

  struct alignas(sizeof(Chunk)) Staged {
    Chunk chunk;
  };

  static TILE_DEVICE void count_one(u32* count) { atomicAdd(count, 1U); }
  static TILE_DEVICE void count_one(i64* count) { atomicAdd(reinterpret_cast<u64*>(count), 1ULL); }

  /// It passes over NaN, unless there is nothing else.
  static TILE_DEVICE float peak_of(const Chunk& chunk) {
    return fmaxf(fmaxf(chunk[0], chunk[1]), fmaxf(chunk[2], chunk[3]));
  }

  // A place counts chunks from the first of this block.
  TILE_DEVICE Id steps() const { return static_cast<Id>(p_.thread_chunks); }
  TILE_DEVICE Id run_of(int warp) const { return steps() * tile::warp_size * warp; }
  TILE_DEVICE Id own_place(Id step) const { return first_place_ + step * tile::warp_size; }
  TILE_DEVICE Id id_of(Id place) const { return first_id_ + place * chunk_size; }

  /// From global memory. Past the end of the row it gives all-one bits, which are NaN.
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
    const Id room = vocabulary() - count - id_of(first_place_);
    return tile::min<Id>((room >> log2_step_tokens) + 1, steps());
  }

  /// Copies this thread's chunks to shared memory.
  TILE_DEVICE void stage() const {
    Id step = 0;
    if (p_.column_stride == 1 && reinterpret_cast<u64>(logits_) % sizeof(Chunk) == 0) {
      const T* from = logits_ + id_of(first_place_);
#pragma unroll 4
      for (const Id end = steps_with(chunk_size); step < end; ++step) {
        start_copy<sizeof(Chunk)>(&stage_[own_place(step)], from);
        from += 1 << log2_step_tokens;
      }
    }
    const Id end = steps_with(1);
#pragma unroll 1
    for (; step < end; step += 4) {
      Chunk chunks[4];
#pragma unroll
      for (int c = 0; c < 4; ++c) chunks[c] = fetch(id_of(own_place(step + c)));
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        if (step + c < steps()) stage_[own_place(step + c)] = {chunks[c]};
      }
    }
#pragma unroll 1
    for (; step < steps(); ++step) {
      Chunk padding;
#pragma unroll
      for (u32& word : padding.words) word = ~0U;
      stage_[own_place(step)] = {padding};
    }
    finish_copies();
  }

  TILE_DEVICE Chunk read(Id place) const {
    if constexpr (is_staged) {
      const Staged staged = stage_[place];
      return staged.chunk;
    } else {
      return fetch(id_of(place));
    }
  }

  TILE_DEVICE Token<Id> own_best() const {
    float peak = minus_infinity();
    Id best_step = 0;
#pragma unroll 4
    for (Id step = 0; step < steps(); ++step) {
      const float other = peak_of(read(own_place(step)));
      best_step = other > peak ? step : best_step;
      peak = fmaxf(peak, other);
    }
    const Chunk chunk = read(own_place(best_step));
    int first = chunk_size - 1;
#pragma unroll
    for (int i = chunk_size - 2; i >= 0; --i) first = chunk[i] == peak ? i : first;
    return {peak, peak == minus_infinity() ? 0 : id_of(own_place(best_step)) + first};
  }

  /// The mass of the first `count` tokens of a chunk.
  template <class Measure>
  static TILE_DEVICE u64 mass_of(const Measure& measure, const Chunk& chunk, Id id,
                                 int count = chunk_size) {
    float weight = measure(chunk[0], id);
#pragma unroll
    for (int i = 1; i < chunk_size; ++i) {
      if (i < count) weight += measure(chunk[i], id + i);
    }
    return static_cast<u64>(weight * measure.unit);
  }

  template <class Measure>
  TILE_DEVICE u64 sum(const Measure& measure) {
    u64 mass = 0;
#pragma unroll 4
    for (Id step = 0; step < steps(); ++step) {
      mass += mass_of(measure, read(own_place(step)), id_of(own_place(step)));
    }
    return team_.reduce(mass, [](u64 value) { return warp_sum(value); });
  }

  /// One thread calls `found` with the token at which the last sum() passes `mass`. Its whole block
  /// weighs the one warp's run again, which is quicker than that warp alone would be.
  template <class Measure, class Found>
  TILE_DEVICE void find(const Measure& measure, u64 mass, Found found) const {
    const Crossing warp = team_.crossing_warp(mass);
    if (warp.index < 0) return;
    const Id run = run_of(warp.index);
    Chunk chunk{};
    const auto mass_at = [&](Id i) {
      chunk = read(run + i);
      return mass_of(measure, chunk, id_of(run + i));
    };
    team_.search(run_of(1), warp.rest, mass_at, [&](Id i, u64 rest, u64 /*whole*/) {
      const Id id = id_of(run + i);
      Token<Id> token{chunk[0], id};
#pragma unroll
      for (int passed = 1; passed < chunk_size; ++passed) {
        if (mass_of(measure, chunk, id, passed) <= rest) token = {chunk[passed], id + passed};
      }
      found(token);
    });
  }

  /// find(), for every thread.
  template <class Measure>
  TILE_DEVICE Token<Id> announce(const Measure& measure, u64 mass) const {
    find(measure, mass, [&](Token<Id> token) {
#pragma unroll 1
      for (int rank = 0; rank < team_.blocks(); ++rank) {
        *team_.in_block(&scratch_.token, rank) = token;
      }
    });
    team_.sync();
    return scratch_.token;
  }

  const Parameters& p_;
  const T* logits_;
  i64* result_;
  Scratch<Id>& scratch_;
  Staged* stage_;
  Team<threads, may_cluster> team_;
  Id first_place_;  ///< Of this thread.
  Id first_id_;     ///< Of this block.
  Likelihood<Id> likelihood_{};
  int bins_turn_ = 0;
};

/// One row's element of a tensor. `void` stands for a tensor that the call leaves out.
template <class T>
struct Setting {
  const T* address;

  TILE_DEVICE Setting(const PerRow<const void*>& tensor, i64 row)
      : address(static_cast<const T*>(tensor.data) + row * tensor.stride) {
    tile::prefetch_to_l2(address);
  }
  TILE_DEVICE void read(float& value) const { value = tile::to_float(*address); }
  template <class Integer>
  TILE_DEVICE void read(Integer& value) const {
    value = static_cast<Integer>(*address);
  }
};

template <>
struct Setting<void> {
  TILE_DEVICE Setting(const PerRow<const void*>&, i64) {}
  template <class Value>
  TILE_DEVICE void read(Value&) const {}
};

/// Finds and prefetches a row's settings, which is safe before the wait.
template <class Seed, class Offset, class Temperature, class TopK, class TopP, class MinP>
struct RowSettings {
  Setting<Seed> seed;
  Setting<Offset> offset;
  Setting<Temperature> temperature;
  Setting<TopK> top_k;
  Setting<TopP> top_p;
  Setting<MinP> min_p;

  TILE_DEVICE RowSettings(const Parameters& p, i64 row)
      : seed(p.seeds, row),
        offset(p.offsets, row),
        temperature(p.temperature, row),
        top_k(p.top_k, row),
        top_p(p.top_p, row),
        min_p(p.min_p, row) {}

  TILE_DEVICE Settings load() const {
    Settings settings;
    seed.read(settings.seed);
    offset.read(settings.offset);
    temperature.read(settings.temperature);
    top_k.read(settings.top_k);
    top_p.read(settings.top_p);
    min_p.read(settings.min_p);
    return settings;
  }
};

template <class T, class SettingsOfRow, int threads, bool may_cluster>
TILE_DEVICE void sample_staged(const Parameters& p) {
  __shared__ Scratch<int> scratch;
  extern __shared__ __align__(16) tile::u8 stage[];
  const i64 index = blockIdx.x >> p.log2_row_blocks;
  Row<T, int, threads, true, may_cluster> row(p, index, scratch, stage);
  row.prefetch();
  // threadIdx.y is zero. Without it ptxas waits for the settings, to put them in uniform registers,
  // before it asks for the logits.
  const SettingsOfRow settings(p, index + threadIdx.y);
  tile::wait_for_predecessor();
  tile::release_successor();
  draw(row, settings.load());
}

template <class T, class SettingsOfRow, int threads, class Id>
TILE_DEVICE void sample_any(const Parameters& p) {
  __shared__ Scratch<Id> scratch;
  tile::wait_for_predecessor();
  tile::release_successor();
  for (i64 index = blockIdx.x; index < p.batch; index += gridDim.x) {
    Row<T, Id, threads, false, false> row(p, index, scratch, nullptr);
    draw(row, SettingsOfRow(p, index).load());
    __syncthreads();
  }
}

}  // namespace opkiln::sample

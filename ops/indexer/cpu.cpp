// The indexer on the CPU. A query's heads lie along the vectors, and meet a few keys at a time.
#include <algorithm>

#include "core/arithmetic.hpp"
#include "cpu/simd_targets.hpp"
#include "cpu/thread_pool.hpp"
#include "formula/arguments.hpp"
#include "ops/indexer/declared.hpp"
#include "ops/indexer/queries.cuh"
#include "tile/formula/team.cuh"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/indexer/cpu.cpp"
#include <hwy/foreach_target.h>

#include "cpu/float8-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::indexer::HWY_NAMESPACE {

using namespace cpu::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

/// The sums of a tile fill most of the registers.
constexpr i64 tile_keys = 6;
constexpr i64 tile_vectors = vector_registers / 8;
constexpr i64 task_keys = 64 * tile_keys;

/// One thread's operands, as floats in its part of the workspace.
class Scorer {
 public:
  /// Padded for the widest vectors, so that the size is that of every target.
  static i64 pitch_of(i64 size) { return round_up(size, 64); }
  static i64 floats(i64 heads, i64 d) {
    return ((d + 1) * pitch_of(heads)) + (tile_keys * pitch_of(d));
  }

  Scorer(const Arguments& p, float* memory)
      : p_(p),
        pitch_(pitch_of(p.heads)),
        weights_(memory),
        q_(weights_ + pitch_),
        keys_(q_ + (p.d * pitch_)) {
    std::fill_n(memory, floats(p.heads, p.d), 0.0F);
  }

  void load_query(i64 token) {
    for (i64 head = 0; head < p_.heads; ++head) {
      weights_[head] =
          p_.weights.get(token, head) * (p_.has_q_scales ? p_.q_scales.get(token, head) : 1);
      widen_row(p_.q.row(token, head), keys_);
      for (i64 i = 0; i < p_.d; ++i) q_[(i * pitch_) + head] = keys_[i];
    }
  }

  /// Scores `count` keys, at most `tile_keys`.
  void score(i64 token, i64 sequence, i64 first, i64 count) {
    float scales[tile_keys];
    for (i64 key = 0; key < count; ++key) {
      const i64 page = page_at(p_, sequence, (first + key) / p_.page_size);
      const i64 row = (first + key) % p_.page_size;
      widen_row(p_.k_cache.row(page, row), keys_ + (key * p_.d));
      scales[key] = p_.has_k_scales ? p_.k_scales.get(page, row) : 1;
    }
    Floats totals[tile_keys];
    std::fill_n(totals, tile_keys, hn::Zero(f32));
    i64 head = 0;
    for (; head + (tile_vectors * lanes) <= p_.heads; head += tile_vectors * lanes) {
      add_heads<tile_vectors>(head, totals);
    }
    for (; head < p_.heads; head += 2 * lanes) add_heads<2>(head, totals);
    const auto scores = p_.scores.row(token);
    for (i64 key = 0; key < count; ++key) {
      scores.set(sum_of_lanes(totals[key]) * scales[key], first + key);
    }
  }

 private:
  static void widen_row(const auto& row, float* to) {
    with_stored_type(dtype_of(*row.tensor), [&]<class T>(std::type_identity<T>) HWY_ATTR {
      widen(row.template pointer<const T>().first, row.stride(), row.size, to);
    });
  }

  template <int vectors>
  HWY_INLINE void add_heads(i64 first, Floats (&totals)[tile_keys]) const {
    Floats sums[tile_keys * vectors];
#pragma GCC unroll 32
    for (Floats& sum : sums) sum = hn::Zero(f32);
    for (i64 i = 0; i < p_.d; ++i) {
#pragma GCC unroll 32
      for (int at = 0; at < tile_keys * vectors; ++at) {
        const Floats q = load(q_ + (i * pitch_) + first + (at % vectors * lanes));
        sums[at] = hn::MulAdd(q, hn::Set(f32, keys_[(at / vectors * p_.d) + i]), sums[at]);
      }
    }
#pragma GCC unroll 32
    for (int at = 0; at < tile_keys * vectors; ++at) {
      const Floats positive = hn::IfThenZeroElse(hn::Lt(sums[at], hn::Zero(f32)), sums[at]);
      const Floats weight = load(weights_ + first + (at % vectors * lanes));
      totals[at / vectors] = hn::MulAdd(weight, positive, totals[at / vectors]);
    }
  }

  const Arguments& p_;
  i64 pitch_;
  float* weights_;
  float* q_;  ///< Transposed.
  float* keys_;
};

i64 scratch_floats(i64 heads, i64 d) { return Scorer::floats(heads, d); }

void score_all(const Arguments& p, float* workspace) {
  const i64 parts = std::max<i64>(ceil_div(p.keys, task_keys), 1);
  cpu::parallel_for(p.tokens * parts, 1, [&](i64 begin, i64 end, int worker) HWY_ATTR {
    Scorer scorer(p, workspace + (worker * Scorer::floats(p.heads, p.d)));
    for (i64 token = begin / parts; token * parts < end; ++token) {
      const Query query = find_query(p, token, p.causal, tile::Team<float, 1>{});
      const i64 first = std::max<i64>(begin - (token * parts), 0) * task_keys;
      const i64 last = std::min((end - (token * parts)) * task_keys, query.length);
      if (first == 0) {
        p.lengths.set(query.length, token);
        p.sequences.set(query.sequence, token);
      }
      if (first < last) scorer.load_query(token);
      for (i64 key = first; key < last; key += tile_keys) {
        scorer.score(token, query.sequence, key, std::min(last - key, tile_keys));
      }
    }
  });
}

}  // namespace opkiln::indexer::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::indexer {
namespace {

HWY_EXPORT(scratch_floats);
HWY_EXPORT(score_all);

class SimdKernel final : public CpuKernel {
 public:
  explicit SimdKernel(const Op& op)
      : CpuKernel({.name = "cpu_simd", .op = op.name, .batch_invariant = true}) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& /*target*/) const override {
    const Cost cost = roofline(problem);
    return std::max(cost.bytes / 1e4, cost.flops / 1e5);
  }

  [[nodiscard]] WorkspaceNeed workspace(const Problem& problem,
                                        const Target& /*target*/) const override {
    const CallView call(problem);
    const i64 floats = HWY_DYNAMIC_DISPATCH(scratch_floats)(call.heads, call.d);
    return {static_cast<std::size_t>(floats * cpu::thread_count()) * sizeof(float)};
  }

  void run(const Problem& problem, const Bindings& bindings) const override {
    const formula::HostArguments arguments(problem, bindings);
    auto* workspace = static_cast<float*>(bindings.workspace);
    HWY_DYNAMIC_DISPATCH(score_all)(arguments.as<Arguments>(), workspace);
  }
};

}  // namespace

void provide_cpu_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  kernels.push_back(std::make_unique<SimdKernel>(op));
}

}  // namespace opkiln::indexer
#endif

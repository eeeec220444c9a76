// sample on the CPU. Threads take whole rows, or share the segments of one when rows are few. Every
// layout and thread count goes through the same arithmetic.
#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "core/arithmetic.hpp"
#include "cpu/simd_targets.hpp"
#include "cpu/thread_pool.hpp"
#include "formula/arguments.hpp"
#include "ops/sample/declared.hpp"
#include "ops/sample/draw.cuh"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/sample/cpu.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd-inl.hpp"
#include "expression/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::sample::HWY_NAMESPACE {
namespace {

using namespace cpu::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)
using Id = std::int64_t;

/// Weights are summed in float32 within a block, and in fixed point across blocks.
constexpr Id block_size = 256;
/// A row has at most this many segments of whole blocks, each with its own peak and sum.
constexpr Id most_segments = 64;
/// The least work that pays for handing it to another thread.
constexpr Id elements_per_task = 32768;

/// One block of logits, from id `first` on, with -inf for NaN and past the end of the row.
struct Block {
  Id first;
  HWY_ALIGN float values[block_size];

  [[nodiscard]] float peak() const {
    Floats peaks = load(values);
    for (Id i = lanes; i < block_size; i += lanes) peaks = hn::Max(peaks, load(values + i));
    return hn::GetLane(hn::MaxOfLanes(f32, peaks));
  }

  /// Gives each token's weight, or zero outside `prefix`, and returns their sum in fixed point.
  u64 weigh(const Softmax& softmax, const Token<Id>& prefix, float* weights) const {
    const Floats edge = hn::Set(f32, prefix.logit);
    const auto ties =
        hn::Set(f32, static_cast<float>(std::clamp<Id>(prefix.id - first, 0, block_size)));
    const Floats indices = hn::Iota(f32, 0);
    Floats sums = hn::Zero(f32);
    for (Id i = 0; i < block_size; i += lanes) {
      const Floats x = load(values + i);
      const auto is_early = hn::Lt(hn::Add(indices, hn::Set(f32, static_cast<float>(i))), ties);
      const auto kept = hn::Or(hn::Gt(x, edge), hn::And(hn::Eq(x, edge), is_early));
      Floats weight = hn::Zero(f32);
      if (!hn::AllFalse(f32, kept)) {
        const Floats power = hn::Mul(hn::Sub(x, hn::Set(f32, softmax.peak)),
                                     hn::Set(f32, softmax.inverse_temperature));
        // A smaller weight is zero in fixed point, and might be a slow subnormal.
        const auto counts = hn::And(kept, hn::Gt(power, hn::Set(f32, -64)));
        weight = hn::IfThenElseZero(
            counts, expression::HWY_NAMESPACE::fn::exp(hn::IfThenElseZero(counts, power)));
      }
      store(weight, weights + i);
      sums = hn::Add(sums, weight);
    }
    return static_cast<u64>(sum_of_lanes(sums) * softmax.fixed_one);
  }
};

/// The passes that draw() asks for.
class Passes {
 public:
  Passes(const Arguments& p, Id row, bool is_shared)
      : p_(p),
        row_(row),
        logits_(p.logits.row(row)),
        segment_size_(round_up(ceil_div(p_.vocab, most_segments), block_size)),
        segments_(ceil_div(p_.vocab, segment_size_)),
        is_shared_(is_shared) {}

  [[nodiscard]] Id vocabulary() const { return p_.vocab; }
  [[nodiscard]] float fixed_one() const { return fixed_one_for(p_.vocab); }
  [[nodiscard]] int zero_bits() const {
    const DType dtype = dtype_of(p_.logits);
    return dtype == DType::bfloat16 ? 16 : dtype == DType::float16 ? 13 : 0;
  }

  Token<Id> best() {
    for_each_segment([&](Id segment) HWY_ATTR {
      float peak = minus_infinity();
      for (Id first = begin_of(segment); first < end_of(segment); first += block_size) {
        peak = std::max(peak, read(first).peak());
      }
      peaks_[segment] = peak;
    });
    const float peak = *std::max_element(peaks_.begin(), peaks_.begin() + segments_);
    return {peak, find_equal(peak, 0)};
  }

  [[nodiscard]] Bin<Id> find_bin(const RadixBins& radix, Id n) const {
    std::array<Id, bin_count> sizes{};
    const auto nth_so_far = [&] {
      Bin<Id> bin{};
      for (; bin.index < bin_count; ++bin.index) {
        bin.size = sizes[bin.index];
        if (bin.before + bin.size >= n) break;
        bin.before += bin.size;
      }
      return bin;
    };
    Floats least = hn::Set(f32, radix.least());
    const Floats most = hn::Set(f32, from_ordinal(radix.top));
    for (Id first = 0; first < p_.vocab; first += block_size) {
      // The nth token can only move to an earlier bin, so later bins need no more counting.
      if (std::has_single_bit(static_cast<u64>(first))) {
        least = hn::Set(f32, radix.least(std::min(nth_so_far().index + 1, bin_count)));
      }
      const Block block = read(first);
      for (Id i = 0; i < block_size; i += lanes) {
        const Floats x = load(block.values + i);
        float inside[lanes];
        const auto is_inside = hn::And(hn::Ge(x, least), hn::Le(x, most));
        if (hn::AllFalse(f32, is_inside)) continue;
        for (const float logit : std::span(inside, hn::CompressStore(x, is_inside, f32, inside))) {
          if (const u32 bin = radix.bin_of(logit); bin < bin_count) ++sizes[bin];
        }
      }
    }
    return nth_so_far();
  }

  [[nodiscard]] Id find_equal(float logit, Id n) const {
    for (Id first = 0; first < p_.vocab; first += block_size) {
      if (peaks_[first / segment_size_] < logit) continue;
      const Block block = read(first);
      if (block.peak() < logit) continue;
      for (Id i = 0; i < block_size; ++i) {
        if (block.values[i] == logit && n-- == 0) return first + i;
      }
    }
    return p_.vocab;
  }

  u64 sum_weights(const Softmax& softmax, const Token<Id>& prefix) {
    softmax_ = softmax;
    prefix_ = prefix;
    for_each_segment([&](Id segment) HWY_ATTR {
      sums_[segment] = 0;
      if (peaks_[segment] < prefix.logit) return;
      u64 sum = 0;
      float weights[block_size];
      for (Id first = begin_of(segment); first < end_of(segment); first += block_size) {
        sum += read(first).weigh(softmax, prefix, weights);
      }
      sums_[segment] = sum;
    });
    return std::accumulate(sums_.begin(), sums_.begin() + segments_, u64{0});
  }

  [[nodiscard]] Token<Id> locate(u64 target) const {
    Id segment = 0;
    while (target >= sums_[segment]) target -= sums_[segment++];
    for (Id first = begin_of(segment);; first += block_size) {
      const Block block = read(first);
      float weights[block_size];
      const u64 whole = block.weigh(softmax_, prefix_, weights);
      if (target >= whole) {
        target -= whole;
        continue;
      }
      // Should this sum round lower than the block's did, the last token takes the difference.
      double rest = static_cast<double>(target) / softmax_.fixed_one;
      Id found = 0;
      for (Id i = 0; i < block_size && rest >= 0; ++i) {
        rest -= weights[i];
        if (weights[i] > 0) found = i;
      }
      return {block.values[found], first + found};
    }
  }

  void emit(Id id) const { p_.tokens.set(id, row_); }
  void emit_located(u64 target) const { emit(locate(target).id); }

 private:
  [[nodiscard]] Id begin_of(Id segment) const { return segment * segment_size_; }
  [[nodiscard]] Id end_of(Id segment) const {
    return std::min<Id>(begin_of(segment + 1), p_.vocab);
  }

  template <class Body>
  void for_each_segment(const Body& body) const {
    const auto run = [&](Id begin, Id end, int /*worker*/) HWY_ATTR {
      for (Id segment = begin; segment < end; ++segment) body(segment);
    };
    if (!is_shared_) return run(0, segments_, 0);
    cpu::parallel_for(segments_, ceil_div(elements_per_task, segment_size_), run);
  }

  [[nodiscard]] Block read(Id first) const {
    Block block;
    block.first = first;
    const Id size = std::min<Id>(block_size, p_.vocab - first);
    with_element_type(dtype_of(p_.logits), [&]<class T>(std::type_identity<T>) HWY_ATTR {
      const auto logits = logits_.pointer<const T>();
      for_each_vector(size, [&](Id i, Id count) HWY_ATTR {
        const Floats x = load(logits.at(first + i), count, logits.stride);
        store(hn::IfThenElse(hn::Eq(x, x), x, hn::Set(f32, minus_infinity())), block.values + i);
      });
    });
    std::fill(block.values + size, block.values + block_size, minus_infinity());
    return block;
  }

  const Arguments& p_;
  Id row_;
  tile::Row<decltype(Arguments::logits)> logits_;
  Id segment_size_;
  Id segments_;
  bool is_shared_;  ///< Whether the pool's threads share the row.
  Softmax softmax_{};
  Token<Id> prefix_{};
  std::array<float, most_segments> peaks_{};
  std::array<u64, most_segments> sums_{};
};

}  // namespace

void sample_rows(const Arguments& p) {
  // Threads share one row at a time only if that keeps at least twice as many of them busy.
  const bool is_shared =
      2 * p.batch <= std::min<Id>(cpu::thread_count(), p.vocab / elements_per_task);
  const auto run = [&](Id begin, Id end, int /*worker*/) HWY_ATTR {
    for (Id row = begin; row < end; ++row) {
      Passes passes(p, row, is_shared);
      draw(passes, Settings(p, row));
    }
  };
  if (is_shared) return run(0, p.batch, 0);
  cpu::parallel_for(p.batch, ceil_div(elements_per_task, p.vocab), run);
}

}  // namespace opkiln::sample::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::sample {
namespace {

HWY_EXPORT(sample_rows);

class CpuSample final : public CpuKernel {
 public:
  using CpuKernel::CpuKernel;

  [[nodiscard]] double estimate(const Problem& problem, const Target& /*target*/) const override {
    return static_cast<double>(CallView(problem).logits->numel()) / 1000;
  }

  void run(const Problem& problem, const Bindings& bindings) const override {
    HWY_DYNAMIC_DISPATCH(sample_rows)(formula::HostArguments(problem, bindings).as<Arguments>());
  }
};

}  // namespace

void provide_cpu_kernels(const Op& op, const Target& target, KernelList& kernels) {
  if (target.backend != Backend::cpu) return;
  kernels.push_back(std::make_unique<CpuSample>(
      KernelMetadata{.name = "cpu_general", .op = op.name, .batch_invariant = true}));
}

}  // namespace opkiln::sample
#endif

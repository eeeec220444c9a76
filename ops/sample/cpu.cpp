// sample on the CPU. Threads take whole rows, or share the segments of one when rows are few. Every
// layout and thread count goes through the same arithmetic.
#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <memory>
#include <numeric>

#include "core/arithmetic.hpp"
#include "cpu/simd_targets.hpp"
#include "cpu/thread_pool.hpp"
#include "ops/sample/sample.hpp"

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

/// Weights are summed in float32 within a block, and as masses across blocks.
constexpr Id block_size = 256;
constexpr Id most_segments = 64;
/// The least work that pays for handing it to another thread.
constexpr Id elements_per_task = 32768;

/// The logits from `first` on, with -inf for NaN and past the end of the row.
struct Block {
  Id first;
  HWY_ALIGN float values[block_size];

  [[nodiscard]] float peak() const {
    Floats peaks = load(values);
    for (Id i = lanes; i < block_size; i += lanes) peaks = hn::Max(peaks, load(values + i));
    return hn::GetLane(hn::MaxOfLanes(f32, peaks));
  }

  /// Gives each token's weight, or zero outside `prefix`, and returns their mass.
  u64 weigh(const Weighing& weighing, const Token<Id>& prefix, float* weights) const {
    const Floats edge = hn::Set(f32, prefix.logit);
    const auto ties =
        hn::Set(f32, static_cast<float>(std::clamp<Id>(prefix.id - first, 0, block_size)));
    const Floats places = hn::Iota(f32, 0);
    Floats sums = hn::Zero(f32);
    for (Id i = 0; i < block_size; i += lanes) {
      const Floats x = load(values + i);
      const auto is_early = hn::Lt(hn::Add(places, hn::Set(f32, static_cast<float>(i))), ties);
      const auto kept = hn::Or(hn::Gt(x, edge), hn::And(hn::Eq(x, edge), is_early));
      Floats weight = hn::Zero(f32);
      if (!hn::AllFalse(f32, kept)) {
        const Floats power =
            hn::Mul(hn::Sub(x, hn::Set(f32, weighing.peak)), hn::Set(f32, weighing.coldness));
        // This far down a weight has no mass, and further down it would be a slow subnormal.
        const auto has_mass = hn::And(kept, hn::Gt(power, hn::Set(f32, -64)));
        weight = hn::IfThenElseZero(
            has_mass, expression::HWY_NAMESPACE::fn::exp(hn::IfThenElseZero(has_mass, power)));
      }
      store(weight, weights + i);
      sums = hn::Add(sums, weight);
    }
    return static_cast<u64>(sum_of_lanes(sums) * weighing.unit);
  }
};

/// The passes that draw() asks for.
class Row {
 public:
  Row(const Tensor& tensor, const void* data, Id* result, bool is_shared)
      : data_(data),
        result_(result),
        dtype_(tensor.dtype),
        stride_(tensor.stride(1)),
        vocabulary_(tensor.size(1)),
        segment_size_(round_up(ceil_div(vocabulary_, most_segments), block_size)),
        segments_(ceil_div(vocabulary_, segment_size_)),
        is_shared_(is_shared) {}

  [[nodiscard]] Id vocabulary() const { return vocabulary_; }
  [[nodiscard]] float unit() const { return mass_unit(vocabulary_); }
  [[nodiscard]] int zero_bits() const { return zero_bits_of(dtype_); }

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

  [[nodiscard]] Bin<Id> find_bin(const Window& window, Id n) const {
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
    Floats least = hn::Set(f32, window.least());
    const Floats most = hn::Set(f32, value_of(window.top));
    for (Id first = 0; first < vocabulary_; first += block_size) {
      // The answer can only move to an earlier bin, so later ones need no more counting.
      if (std::has_single_bit(static_cast<u64>(first))) {
        least = hn::Set(f32, window.least(std::min(nth_so_far().index + 1, bin_count)));
      }
      const Block block = read(first);
      for (Id i = 0; i < block_size; i += lanes) {
        const Floats x = load(block.values + i);
        float inside[lanes];
        const auto is_inside = hn::And(hn::Ge(x, least), hn::Le(x, most));
        if (hn::AllFalse(f32, is_inside)) continue;
        for (const float logit : std::span(inside, hn::CompressStore(x, is_inside, f32, inside))) {
          if (const u32 bin = window.bin_of(logit); bin < bin_count) ++sizes[bin];
        }
      }
    }
    return nth_so_far();
  }

  [[nodiscard]] Id find_equal(float logit, Id n) const {
    for (Id first = 0; first < vocabulary_; first += block_size) {
      if (peaks_[first / segment_size_] < logit) continue;
      const Block block = read(first);
      if (block.peak() < logit) continue;
      for (Id i = 0; i < block_size; ++i) {
        if (block.values[i] == logit && n-- == 0) return first + i;
      }
    }
    return vocabulary_;
  }

  u64 weigh(const Weighing& weighing, const Token<Id>& prefix) {
    weighing_ = weighing;
    prefix_ = prefix;
    for_each_segment([&](Id segment) HWY_ATTR {
      masses_[segment] = 0;
      if (peaks_[segment] < prefix.logit) return;
      u64 mass = 0;
      float weights[block_size];
      for (Id first = begin_of(segment); first < end_of(segment); first += block_size) {
        mass += read(first).weigh(weighing, prefix, weights);
      }
      masses_[segment] = mass;
    });
    return std::accumulate(masses_.begin(), masses_.begin() + segments_, u64{0});
  }

  [[nodiscard]] Token<Id> locate(u64 mass) const {
    Id segment = 0;
    while (mass >= masses_[segment]) mass -= masses_[segment++];
    for (Id first = begin_of(segment);; first += block_size) {
      const Block block = read(first);
      float weights[block_size];
      const u64 whole = block.weigh(weighing_, prefix_, weights);
      if (mass >= whole) {
        mass -= whole;
        continue;
      }
      // Should this sum round lower than the block's did, the last token takes the difference.
      double rest = static_cast<double>(mass) / weighing_.unit;
      Id found = 0;
      for (Id i = 0; i < block_size && rest >= 0; ++i) {
        rest -= weights[i];
        if (weights[i] > 0) found = i;
      }
      return {block.values[found], first + found};
    }
  }

  void emit(Id id) const { *result_ = id; }
  void emit_located(u64 mass) const { emit(locate(mass).id); }

 private:
  [[nodiscard]] Id begin_of(Id segment) const { return segment * segment_size_; }
  [[nodiscard]] Id end_of(Id segment) const { return std::min(begin_of(segment + 1), vocabulary_); }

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
    const Id size = std::min(block_size, vocabulary_ - first);
    with_element_type(dtype_, [&]<class T>(std::type_identity<T>) HWY_ATTR {
      const T* from = static_cast<const T*>(data_) + (first * stride_);
      const Id stride = stride_;
      for_each_vector(size, [&](Id i, Id count) HWY_ATTR {
        const Floats x = load(from + (i * stride), count, stride);
        store(hn::IfThenElse(hn::Eq(x, x), x, hn::Set(f32, minus_infinity())), block.values + i);
      });
    });
    std::fill(block.values + size, block.values + block_size, minus_infinity());
    return block;
  }

  const void* data_;
  Id* result_;
  DType dtype_;
  Id stride_;
  Id vocabulary_;
  Id segment_size_;
  Id segments_;
  bool is_shared_;  ///< Among the pool's threads.
  Weighing weighing_{};
  Token<Id> prefix_{};
  std::array<float, most_segments> peaks_{};
  std::array<u64, most_segments> masses_{};
};

}  // namespace

void sample_rows(const Problem& problem, const Bindings& bindings) {
  const Tensor& rows = problem.tensor(logits);
  // One row at a time pays only if it gives work to more threads than there are rows.
  const bool is_shared =
      2 * rows.size(0) <= std::min<Id>(cpu::thread_count(), rows.size(1) / elements_per_task);
  const auto run = [&](Id begin, Id end, int /*worker*/) HWY_ATTR {
    for (Id index = begin; index < end; ++index) {
      const std::byte* data = static_cast<const std::byte*>(bindings.pointer(logits)) +
                              (index * rows.stride(0) * size_of(rows.dtype));
      Id* result =
          static_cast<Id*>(bindings.pointer(tokens)) + (index * problem.tensor(tokens).stride(0));
      Row row(rows, data, result, is_shared);
      draw(row,
           settings_of(problem.call(), index, [&](Slot slot) { return bindings.pointer(slot); }));
    }
  };
  if (is_shared) return run(0, rows.size(0), 0);
  cpu::parallel_for(rows.size(0), ceil_div(elements_per_task, rows.size(1)), run);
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
    return static_cast<double>(problem.tensor(logits).numel()) / 1000;
  }

  void run(const Problem& problem, const Bindings& bindings) const override {
    HWY_DYNAMIC_DISPATCH(sample_rows)(problem, bindings);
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

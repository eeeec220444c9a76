// The norms on the CPU. One thread takes a whole row, a block at a time. Strided blocks are packed
// first, so every layout goes through the same arithmetic and gives the same bits.
#include <hwy/cache_control.h>

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "cpu/simd_targets.hpp"
#include "cpu/thread_pool.hpp"
#include "ops/norm/norm.hpp"
#include "ops/quantize/quantize.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/norm/cpu.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::norm::HWY_NAMESPACE {
namespace {

using namespace cpu::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

/// Elements in a block. Sums are float32 within one and float64 across them, so their error does
/// not grow with the row.
constexpr std::int64_t block_size = 4096;

struct Block {
  std::int64_t begin;
  std::int64_t size;
};

template <class Body>
HWY_INLINE void for_each_block(std::int64_t width, const Body& body) {
  for (std::int64_t begin = 0; begin < width; begin += block_size) {
    body(Block{begin, std::min(block_size, width - begin)});
  }
}

/// One row of a tensor, seen as contiguous blocks: in place if it can be, else through `scratch`.
template <class T>
struct Row {
  T* data;
  std::int64_t stride;

  const T* read(Block block, T* scratch) const {
    if (stride == 1) return data + block.begin;
    copy_strided(data + (block.begin * stride), stride, scratch, 1, block.size);
    return scratch;
  }
  /// `fill(to)` writes the block contiguously.
  template <class Fill>
  HWY_INLINE void write(Block block, T* scratch, const Fill& fill) const {
    fill(stride == 1 ? data + block.begin : scratch);
    if (stride != 1) copy_strided(scratch, 1, data + (block.begin * stride), stride, block.size);
  }
};

/// Reads a weight or bias plus `offset` as float32 blocks, or `absent` throughout if the call has
/// none. It caches the last block, so rows that fit in one block convert it only once.
class Coefficients {
 public:
  Coefficients(const Tensor* tensor, const void* data, float offset, float absent)
      : tensor_(tensor), data_(data), offset_(offset), absent_(absent) {}

  [[nodiscard]] bool is_at(const void* address) const { return address == data_; }
  const float* read(Block block) {
    if (block.begin != held_) convert(block);
    return values_;
  }

 private:
  void convert(Block block) {
    held_ = block.begin;
    if (tensor_ == nullptr) {
      std::fill_n(values_, block.size, absent_);
      return;
    }
    with_element_type(tensor_->dtype, [&]<class T>(std::type_identity<T>) HWY_ATTR {
      const std::int64_t stride = tensor_->stride(0);
      const T* from = static_cast<const T*>(data_) + (block.begin * stride);
      const Floats offset = hn::Set(f32, offset_);
      float* to = values_;
      for_each_vector(block.size, [&](std::int64_t i, std::int64_t count) HWY_ATTR {
        store(hn::Add(load(from + (i * stride), count, stride), offset), to + i);
      });
    });
  }

  const Tensor* tensor_;
  const void* data_;
  float offset_;
  float absent_;
  std::int64_t held_ = -1;
  HWY_ALIGN float values_[block_size];
};

/// The means of a row's deviations from some value, and of their squares.
struct Moments {
  double first = 0;
  double second = 0;
};

/// `read(block)` gives each block of the row. Once this is inlined, an unused moment costs nothing.
template <class Read>
[[gnu::always_inline]] inline HWY_FLATTEN Moments moments_about(Floats center, std::int64_t width,
                                                                const Read& read) {
  Moments total;
  for_each_block(width, [&](Block block) HWY_ATTR {
    const auto* x = read(block);
    // Four chains of sums hide the latency of an addition.
    const Floats zero = hn::Zero(f32);
    Floats sums[] = {zero, zero, zero, zero};
    Floats squares[] = {zero, zero, zero, zero};
    const auto add = [&](int chain, std::int64_t i, std::int64_t count) HWY_ATTR {
      const Floats deviation = keep_first(hn::Sub(load(x + i, count), center), count);
      sums[chain] = hn::Add(sums[chain], deviation);
      squares[chain] = hn::MulAdd(deviation, deviation, squares[chain]);
    };
    std::int64_t i = 0;
    for (; i + (4 * lanes) <= block.size; i += 4 * lanes) {
      add(0, i, lanes);
      add(1, i + lanes, lanes);
      add(2, i + (2 * lanes), lanes);
      add(3, i + (3 * lanes), lanes);
    }
    for_each_vector(block.size - i,
                    [&](std::int64_t j, std::int64_t count) HWY_ATTR { add(0, i + j, count); });
    const auto merged = [](const Floats* chains) HWY_ATTR {
      return sum_of_lanes(hn::Add(hn::Add(chains[0], chains[1]), hn::Add(chains[2], chains[3])));
    };
    total.first += merged(sums);
    total.second += merged(squares);
  });
  return {total.first / static_cast<double>(width), total.second / static_cast<double>(width)};
}

/// Normalises rows of one call, on one thread.
template <class T>
class Normalizer {
 public:
  Normalizer(const Problem& problem, const Bindings& bindings, const CallView& op)
      : op_(op),
        dtype_(problem.tensor(op.x.slot).dtype),
        width_(problem.tensor(op.x.slot).size(-1)),
        has_one_scale_(op.has_scales && problem.tensor(op.scales.slot).size(-1) == 1),
        eps_(bindings.number(op.eps.slot)),
        axes_(row_axes_of<tile::i64>(problem, op)),
        weight_(problem.call().find_tensor(op.weight.slot), bindings.pointer(op.weight.slot),
                bindings.number(op.weight_offset.slot), 1),
        bias_(problem.call().find_tensor(op.bias.slot), bindings.pointer(op.bias.slot), 0, 0) {
    for (const Slot slot : row_slots(op)) {
      first_rows_.push_back({bindings.pointer(slot), problem.tensor(slot).stride(-1)});
    }
  }

  void run(std::int64_t begin, std::int64_t end) {
    const bool is_even = axes_.inner_count == 0;
    const tile::Offsets<5> step = is_even ? axes_.outer_strides : axes_.inner[0].strides;
    const std::int64_t run = is_even ? end : axes_.inner[0].extent.value;
    for (std::int64_t index = begin, left = 0; index < end; ++index, --left) {
      // Only the first row along the innermost axis needs a search.
      if (left > 0) {
        start_.advance(1, step);
      } else {
        start_ = axes_.locate(index);
        left = run - (index % run);
      }
      const Row<T> x = row(of_x);
      next_ = x.data + (left > 1 ? step[of_x] : 0);
      const auto read = [&](Block block) HWY_ATTR { return x.read(block, scratch_[0]); };
      if (op_.centered) {
        layer_norm(read);
      } else if (op_.has_residual) {
        add_rms_norm(x, row(of_residual), row(of_sum));
      } else {
        rms_norm(read, read);
      }
    }
  }

 private:
  template <class Element = T>
  [[nodiscard]] Row<Element> row(RowTensor tensor) const {
    const auto [data, stride] = first_rows_[tensor];
    return {static_cast<Element*>(data) + start_[tensor], stride};
  }

  [[nodiscard]] Floats scale_for(double mean_square) const {
    return hn::Set(f32, 1 / std::sqrt(static_cast<float>(mean_square) + eps_));
  }

  void add_rms_norm(Row<T> x, Row<T> residual, Row<T> sum) {
    const auto add = [&](Block block, T* to) HWY_ATTR -> const T* {
      const T* a = x.read(block, scratch_[0]);
      const T* b = residual.read(block, scratch_[1]);
      for_each_vector(block.size, [&](std::int64_t i, std::int64_t count) HWY_ATTR {
        store(hn::Add(load(a + i, count), load(b + i, count)), to + i, count);
      });
      return to;
    };
    const auto write_sum = [&](Block block) HWY_ATTR {
      const T* written = nullptr;
      sum.write(block, scratch_[0], [&](T* to) HWY_ATTR { written = add(block, to); });
      return written;
    };
    // With a single row, `sum` may alias the weight. Then it is written only after that is read.
    const bool waits = weight_.is_at(sum.data);
    rms_norm([&](Block block)
                 HWY_ATTR { return waits ? add(block, scratch_[0]) : write_sum(block); },
             [&](Block block)
                 HWY_ATTR { return waits ? write_sum(block) : sum.read(block, scratch_[0]); });
  }

  /// `first` and `again` give a block of the input, for each of the two passes.
  template <class First, class Again>
  void rms_norm(const First& first, const Again& again) {
    const Floats scale = scale_for(moments_about(hn::Zero(f32), width_, first).second);
    const auto fill = [&](Block block, T* to) HWY_ATTR {
      const float* weight = weight_.read(block);
      const T* from = again(block);
      const Floats factor = scale;
      const T* ahead = next_ + block.begin;
      for_each_vector(block.size, [=](std::int64_t i, std::int64_t count) HWY_ATTR {
        hwy::Prefetch(ahead + i);
        const Floats normal = hn::Mul(load(from + i, count), factor);
        store(hn::Mul(normal, load(weight + i, count)), to + i, count);
      });
    };
    op_.has_scales ? write_codes(fill) : write_y(fill);
  }

  template <class Read>
  void layer_norm(const Read& read) {
    const Floats mean =
        hn::Set(f32, static_cast<float>(moments_about(hn::Zero(f32), width_, read).first));
    // The mean of the deviations is the rounding error of `mean`. Correcting for it matters when
    // the spread is small beside the mean, and makes a constant row exactly zero.
    const auto [error, mean_square] = moments_about(mean, width_, read);
    const Floats correction = hn::Set(f32, static_cast<float>(error));
    const Floats scale = scale_for(std::max(mean_square - (error * error), 0.0));
    write_y([&](Block block, T* to) HWY_ATTR {
      const T* from = read(block);
      const float* weight = weight_.read(block);
      const float* bias = bias_.read(block);
      const T* ahead = next_ + block.begin;
      for_each_vector(block.size, [=](std::int64_t i, std::int64_t count) HWY_ATTR {
        hwy::Prefetch(ahead + i);
        const Floats centered = hn::Sub(hn::Sub(load(from + i, count), mean), correction);
        const Floats normal = hn::Mul(centered, scale);
        store(hn::MulAdd(normal, load(weight + i, count), load(bias + i, count)), to + i, count);
      });
    });
  }

  /// `fill(block, to)` gives a block of the row's results, here and in write_codes().
  template <class Fill>
  HWY_INLINE void write_y(const Fill& fill) {
    const Row<T> y = row(of_y);
    for_each_block(width_, [&](Block block) HWY_ATTR {
      y.write(block, scratch_[0], [&](T* to) HWY_ATTR { fill(block, to); });
    });
  }

  template <class Fill>
  void write_codes(const Fill& fill) {
    const auto codes = row<std::uint8_t>(of_y);
    const auto scales = row<float>(of_scales);
    T* y = scratch_[0];
    if (has_one_scale_) {
      float peak = 0;
      for_each_block(width_, [&](Block block) HWY_ATTR {
        fill(block, y);
        peak = std::max(peak, quantize::finite_peak(y, dtype_, block.size));
      });
      *scales.data = tile::fp8::scale_for(peak);
    }
    const std::int64_t side = has_one_scale_ ? block_size : tile::fp8::block_side;
    for_each_block(width_, [&](Block block) HWY_ATTR {
      if (!has_one_scale_ || width_ > block_size) fill(block, y);
      for (std::int64_t i = 0; i < block.size; i += side) {
        const std::int64_t size = std::min(side, block.size - i);
        const std::int64_t column = block.begin + i;
        float& scale = scales.data[has_one_scale_ ? 0 : column / side * scales.stride];
        if (!has_one_scale_)
          scale = tile::fp8::scale_for(quantize::finite_peak(y + i, dtype_, size));
        quantize::encode(y + i, dtype_, size, scale, codes.data + (column * codes.stride),
                         codes.stride);
      }
    });
  }

  const CallView& op_;
  DType dtype_;
  std::int64_t width_;
  bool has_one_scale_;  ///< One scale covers a whole row.
  float eps_;
  RowAxes<tile::i64> axes_;
  InlineVector<Row<void>, 5> first_rows_;  ///< By RowTensor.
  tile::Offsets<5> start_;                 ///< The current row's offsets.
  /// The next row of x, which is fetched while this one is written, to keep memory busy during the
  /// arithmetic. A prefetch never faults, so a strided row merely wastes it.
  const T* next_;
  Coefficients weight_;
  Coefficients bias_;
  HWY_ALIGN T scratch_[2][block_size];
};

}  // namespace

void normalize_rows(const Problem& problem, const Bindings& bindings, const CallView& op,
                    std::int64_t begin, std::int64_t end) {
  with_element_type(problem.tensor(op.x.slot).dtype, [&]<class T>(std::type_identity<T>) HWY_ATTR {
    Normalizer<T>(problem, bindings, op).run(begin, end);
  });
}

}  // namespace opkiln::norm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::norm {
namespace {

HWY_EXPORT(normalize_rows);

/// The least work that pays for handing it to another thread.
constexpr std::int64_t elements_per_task = 16384;

class CpuNorm final : public CpuKernel {
 public:
  CpuNorm(const Op& op, const char* name, std::vector<OperandNeed> needs,
          double elements_per_microsecond)
      : CpuKernel(
            {.name = name, .op = op.name, .needs = std::move(needs), .batch_invariant = true}),
        op_(op),
        rate_(elements_per_microsecond) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& /*target*/) const override {
    return static_cast<double>(problem.tensor(op_.x.slot).numel()) / rate_;
  }

  void run(const Problem& problem, const Bindings& bindings) const override {
    const Tensor& x = problem.tensor(op_.x.slot);
    cpu::parallel_for(row_count(x), ceil_div(elements_per_task, x.size(-1)),
                      [&](std::int64_t begin, std::int64_t end, int /*worker*/) {
                        HWY_DYNAMIC_DISPATCH(normalize_rows)(problem, bindings, op_, begin, end);
                      });
  }

 private:
  CallView op_;
  double rate_;
};

}  // namespace

void provide_cpu_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  // cpu_rows is the same code, for the calls in which it never has to pack a block.
  const CallView view(op);
  std::vector<OperandNeed> contiguous;
  for (const auto& tensor : {view.x, view.residual, view.weight, view.bias, view.y, view.sum}) {
    if (tensor.slot != no_slot)
      contiguous.push_back({.slot = tensor.slot, .contiguous_rows = true});
  }
  kernels.push_back(std::make_unique<CpuNorm>(op, "cpu_rows", contiguous, 4000));
  kernels.push_back(std::make_unique<CpuNorm>(op, "cpu_general", std::vector<OperandNeed>(), 500));
}

}  // namespace opkiln::norm
#endif

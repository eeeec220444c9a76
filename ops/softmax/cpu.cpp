// softmax on the CPU. One thread takes a whole row: its max (peak), then its sum, then the results.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include "cpu/simd_targets.hpp"
#include "ops/softmax/declared.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/softmax/cpu.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::softmax::HWY_NAMESPACE {
namespace {

using namespace cpu::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

/// Elements in a block. Sums are float32 within one and float64 across them, so their error does
/// not grow with the row.
constexpr std::int64_t block_size = 2048;
/// The exponentials of this much of a row are kept on the stack. The rest are computed twice.
constexpr std::int64_t kept_size = 8 * block_size;

/// exp(x - peak) for x up to the peak, and zero below 2^-125. The general exp costs twice as much.
HWY_INLINE Floats exponential(Floats x, Floats peak) {
  // The Taylor series of 2^f, which is within 2^-22 for |f| <= 1/2.
  static constexpr std::array terms{1.540353039e-4F,
                                    1.333355815e-3F,
                                    9.618129108e-3F,
                                    5.550410866e-2F,
                                    0.2402265070F,
                                    std::numbers::ln2_v<float>,
                                    1.0F};
  // Adding this rounds to an integer, and leaves it in the low bits as a biased exponent.
  const Floats rounder = hn::Set(f32, 0x1.8P23F + 127);
  const Floats power = hn::Mul(hn::Sub(x, peak), hn::Set(f32, std::numbers::log2e_v<float>));
  const Floats rounded = hn::Add(power, rounder);
  const Floats fraction = hn::Sub(power, hn::Sub(rounded, rounder));
  Floats series = hn::Set(f32, terms[0]);
  for (std::size_t i = 1; i < terms.size(); ++i) {
    series = hn::MulAdd(series, fraction, hn::Set(f32, terms[i]));
  }
  const Floats whole = hn::BitCast(f32, hn::ShiftLeft<23>(hn::BitCast(u32, rounded)));
  return hn::IfThenZeroElse(hn::Lt(power, hn::Set(f32, -125)), hn::Mul(series, whole));
}

/// `Stride` is a constant for contiguous rows, so that their loops do not branch.
template <class T, class Stride>
class Rows {
 public:
  Rows(std::int64_t width, Stride x_stride, Stride y_stride)
      : width_(width), x_stride_(x_stride), y_stride_(y_stride) {}

  HWY_INLINE HWY_FLATTEN void probabilities(const T* x, T* y, float* kept) const {
    const Floats peak = peak_of(x);
    const double sum = sum_of(x, peak, kept, kept_size);
    const Floats scale = hn::Set(f32, static_cast<float>(1 / sum));
    write(y, 0, std::min(width_, kept_size), [=](std::int64_t i, std::int64_t /*count*/) HWY_ATTR {
      return hn::Mul(load(kept + i), scale);
    });
    write(y, kept_size, width_, [=, *this](std::int64_t i, std::int64_t count) HWY_ATTR {
      return hn::Mul(exponential(read(x, i, count), peak), scale);
    });
  }

  HWY_INLINE HWY_FLATTEN void log_probabilities(const T* x, T* y) const {
    const Floats peak = peak_of(x);
    const Floats log_sum = hn::Set(f32, static_cast<float>(std::log(sum_of(x, peak, nullptr, 0))));
    write(y, 0, width_, [=, *this](std::int64_t i, std::int64_t count) HWY_ATTR {
      return hn::Sub(hn::Sub(read(x, i, count), peak), log_sum);
    });
  }

 private:
  /// Lanes past `count` are -inf, which adds nothing to a row.
  HWY_INLINE Floats read(const T* x, std::int64_t i, std::int64_t count) const {
    const Floats values = load(x + (i * x_stride_), count, x_stride_);
    if (count == lanes) return values;
    return hn::IfThenElse(hn::FirstN(f32, count), values,
                          hn::Set(f32, -std::numeric_limits<float>::infinity()));
  }

  template <class Value>
  HWY_INLINE void write(T* y, std::int64_t begin, std::int64_t end, const Value& value) const {
    if (begin >= end) return;
    for_each_vector(end - begin,
                    [=, stride = y_stride_](std::int64_t i, std::int64_t count) HWY_ATTR {
                      store(value(begin + i, count), y + ((begin + i) * stride), count, stride);
                    });
  }

  /// The row's max, finite even if all are -inf. With a NaN it is arbitrary, as the sum is NaN.
  HWY_INLINE Floats peak_of(const T* x) const {
    Floats even = hn::Set(f32, std::numeric_limits<float>::lowest());
    Floats odd = even;
    std::int64_t i = 0;
    for (; i + (2 * lanes) <= width_; i += 2 * lanes) {
      even = hn::Max(even, read(x, i, lanes));
      odd = hn::Max(odd, read(x, i + lanes, lanes));
    }
    for_each_vector(width_ - i, [&](std::int64_t j, std::int64_t count)
                                    HWY_ATTR { even = hn::Max(even, read(x, i + j, count)); });
    return hn::MaxOfLanes(f32, hn::Max(even, odd));
  }

  /// Leaves the first `room` exponentials in `kept`. A row of only -inf counts as summing to 1.
  HWY_INLINE double sum_of(const T* x, Floats peak, float* kept, std::int64_t room) const {
    double sum = 0;
    for (std::int64_t begin = 0; begin < width_; begin += block_size) {
      Floats sums = hn::Zero(f32);
      for_each_vector(std::min(block_size, width_ - begin),
                      [&](std::int64_t i, std::int64_t count) HWY_ATTR {
                        const Floats terms = exponential(read(x, begin + i, count), peak);
                        if (begin < room) store(terms, kept + begin + i);
                        sums = hn::Add(sums, terms);
                      });
      sum += sum_of_lanes(sums);
    }
    return sum == 0 ? 1 : sum;
  }

  std::int64_t width_;
  Stride x_stride_;
  Stride y_stride_;
};

template <class T, class Stride>
void run_rows(const Arguments& p, Rows<T, Stride> rows, std::int64_t begin, std::int64_t end) {
  HWY_ALIGN float kept[kept_size];
  for (std::int64_t row = begin; row < end; ++row) {
    const T* x = p.x.row(row).pointer<const T>().first;
    T* y = p.y.row(row).pointer<T>().first;
    if (p.log) {
      rows.log_probabilities(x, y);
    } else {
      rows.probabilities(x, y, kept);
    }
  }
}

}  // namespace

void softmax_rows(const Arguments& p, std::int64_t begin, std::int64_t end) {
  using One = std::integral_constant<std::int64_t, 1>;
  with_element_type(dtype_of(p.x), [&]<class T>(std::type_identity<T>) HWY_ATTR {
    if (p.x.strides[1] == 1 && p.y.strides[1] == 1) {
      run_rows<T, One>(p, {p.n, {}, {}}, begin, end);
    } else {
      run_rows<T, std::int64_t>(p, {p.n, p.x.strides[1], p.y.strides[1]}, begin, end);
    }
  });
}

}  // namespace opkiln::softmax::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::softmax {

HWY_EXPORT(softmax_rows);

void softmax_on_cpu(const Arguments& p, std::int64_t begin, std::int64_t end) {
  HWY_DYNAMIC_DISPATCH(softmax_rows)(p, begin, end);
}

}  // namespace opkiln::softmax
#endif

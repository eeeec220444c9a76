#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>
#include <vector>

#include "cpu/processor.hpp"
#include "cpu/simd_targets.hpp"
#include "tests/each_simd_target.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tests/simd_test.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::cpu::HWY_NAMESPACE {

void load_all(DType dtype, const void* from, std::int64_t stride, float* to, std::int64_t size) {
  with_element_type(dtype, [&]<class T>(std::type_identity<T>) HWY_ATTR {
    for_each_vector(size, [&](std::int64_t i, std::int64_t count) HWY_ATTR {
      store(load(static_cast<const T*>(from) + (i * stride), count, stride), to + i, count);
    });
  });
}

void store_all(DType dtype, const float* from, void* to, std::int64_t stride, std::int64_t size) {
  with_element_type(dtype, [&]<class T>(std::type_identity<T>) HWY_ATTR {
    for_each_vector(size, [&](std::int64_t i, std::int64_t count) HWY_ATTR {
      store(load(from + i, count), static_cast<T*>(to) + (i * stride), count, stride);
    });
  });
}

/// Twice each element, plus one for each: right only if both paddings are zero.
float padded_sum(const float* from, std::int64_t size) {
  Floats sum = hn::Zero(f32);
  for_each_vector(size, [&](std::int64_t i, std::int64_t count) HWY_ATTR {
    const Floats x = load(from + i, count);
    sum = hn::Add(hn::Add(sum, x), keep_first(hn::Add(x, hn::Set(f32, 1)), count));
  });
  return sum_of_lanes(sum);
}

std::int64_t running_target() { return HWY_TARGET; }

}  // namespace opkiln::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::cpu {
namespace {

HWY_EXPORT(load_all);
HWY_EXPORT(store_all);
HWY_EXPORT(padded_sum);
HWY_EXPORT(running_target);

constexpr float infinity = std::numeric_limits<float>::infinity();

/// A 16-bit format, worked out from its definition.
struct Format {
  DType dtype;
  int fraction_bits;
  int bias;

  [[nodiscard]] int infinity_bits() const { return ((2 * bias) + 1) << fraction_bits; }
  [[nodiscard]] bool is_nan(int bits) const { return (bits & 0x7FFF) > infinity_bits(); }
  /// Of positive `bits`, with infinity as the next power of two.
  [[nodiscard]] double magnitude(int bits) const {
    const int exponent = bits >> fraction_bits;
    const int fraction = bits & ((1 << fraction_bits) - 1);
    if (exponent == 0) return std::ldexp(fraction, 1 - bias - fraction_bits);
    return std::ldexp(fraction + (1 << fraction_bits), exponent - bias - fraction_bits);
  }
};

constexpr Format formats[] = {{DType::bfloat16, 7, 127}, {DType::float16, 10, 15}};

std::vector<std::uint16_t> narrow(const Format& format, const std::vector<float>& values) {
  std::vector<std::uint16_t> bits(values.size());
  HWY_DYNAMIC_DISPATCH(store_all)(format.dtype, values.data(), bits.data(), 1, std::ssize(values));
  return bits;
}

using Simd = EachSimdTarget;
OPKILN_ON_EACH_SIMD_TARGET(Simd);

TEST_P(Simd, NamesTheTargetThatRuns) {
  EXPECT_EQ(HWY_DYNAMIC_DISPATCH(running_target)(), GetParam());
  EXPECT_EQ(simd_name(), hwy::TargetName(GetParam()));
}

TEST_P(Simd, EveryHalfValueLoadsExactlyAndStoresBack) {
  std::vector<std::uint16_t> all(65536);
  std::iota(all.begin(), all.end(), 0);
  for (const Format& format : formats) {
    std::vector<float> wide(all.size());
    HWY_DYNAMIC_DISPATCH(load_all)(format.dtype, all.data(), 1, wide.data(), std::ssize(all));
    const std::vector<std::uint16_t> back = narrow(format, wide);
    for (const int bits : all) {
      if (format.is_nan(bits)) {
        ASSERT_TRUE(std::isnan(wide[bits]) && format.is_nan(back[bits])) << bits;
        continue;
      }
      const int size = bits & 0x7FFF;
      ASSERT_EQ(std::abs(wide[bits]),
                size == format.infinity_bits() ? infinity : format.magnitude(size));
      ASSERT_EQ(std::signbit(wide[bits]), bits != size) << bits;
      ASSERT_EQ(back[bits], bits);
    }
  }
}

TEST_P(Simd, EveryTieRoundsToEvenAndItsNeighboursToNearest) {
  for (const Format& format : formats) {
    std::vector<float> values;
    std::vector<int> expected;
    for (int below = 0; below < format.infinity_bits(); ++below) {
      const auto tie =
          static_cast<float>((format.magnitude(below) + format.magnitude(below + 1)) / 2);
      for (const int sign : {0, 0x8000}) {
        for (const float value : {std::nextafter(tie, 0.0F), tie, std::nextafter(tie, infinity)}) {
          values.push_back(sign == 0 ? value : -value);
          expected.push_back(sign | (below + (value == tie ? below % 2 : int{value > tie})));
        }
      }
    }
    const std::vector<std::uint16_t> bits = narrow(format, values);
    for (std::size_t i = 0; i < values.size(); ++i) ASSERT_EQ(bits[i], expected[i]) << values[i];
  }
}

TEST_P(Simd, Float16OverflowsToInfinityAndUnderflowsToZero) {
  EXPECT_EQ(narrow(formats[1], {65536, 1e5F, -3e38F, 1e-9F, -1e-30F, 1e-44F}),
            (std::vector<std::uint16_t>{0x7C00, 0x7C00, 0xFC00, 0, 0x8000, 0}));
}

TEST_P(Simd, NoNanPayloadRoundsToANumber) {
  for (const Format& format : formats) {
    for (const std::uint32_t nan : {0x7F800001U, 0xFF800001U, 0x7FFFFFFFU, 0xFFFFFFFFU}) {
      EXPECT_TRUE(format.is_nan(narrow(format, {std::bit_cast<float>(nan)})[0])) << nan;
    }
  }
}

TEST_P(Simd, PartialAndStridedAccessTouchOnlyTheirElements) {
  for (const DType dtype : {DType::bfloat16, DType::float16, DType::float32}) {
    for (const int stride : {1, 3, -1, -2}) {
      for (int size = 1; size <= 35; ++size) {
        std::vector<float> values(size);
        std::iota(values.begin(), values.end(), 1.0F);
        // An odd start, so that nothing is aligned.
        constexpr int start = 501;
        std::vector<unsigned char> memory(1000, 0xAB);
        std::vector<unsigned char> expected = memory;
        for (int i = 0; i < size; ++i) {
          store_element(&expected[start + (i * stride * size_of(dtype))], dtype, values[i]);
        }
        HWY_DYNAMIC_DISPATCH(store_all)(dtype, values.data(), &memory[start], stride, size);
        ASSERT_EQ(memory, expected) << "stride " << stride << ", size " << size;

        std::vector<float> back(size);
        HWY_DYNAMIC_DISPATCH(load_all)(dtype, &memory[start], stride, back.data(), size);
        ASSERT_EQ(back, values) << "stride " << stride;
      }
    }
  }
}

TEST_P(Simd, LanesPastTheEndAreZero) {
  const std::vector<float> ones(64, 1);
  for (int size = 0; size <= 35; ++size) {
    EXPECT_EQ(HWY_DYNAMIC_DISPATCH(padded_sum)(ones.data(), size), 3 * size);
  }
}

}  // namespace
}  // namespace opkiln::cpu
#endif

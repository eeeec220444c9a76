#include "opkiln/dtype.hpp"

#include <cmath>
#include <cstdint>
#include <limits>

#include "tests/support/expect.hpp"

namespace opkiln {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

std::uint64_t encode(DType dtype, double value) {
  std::uint64_t bits = 0;
  store_element(&bits, dtype, value);
  return bits;
}

double decode(DType dtype, std::uint64_t bits) { return load_element(&bits, dtype); }
double rounded(DType dtype, double value) { return decode(dtype, encode(dtype, value)); }

struct Format {
  DType dtype;
  std::uint64_t one;
  std::uint64_t largest;
  double largest_value;
  double smallest_value;

  [[nodiscard]] std::uint64_t sign() const { return 1U << ((8 * size_of(dtype)) - 1); }
};

class NarrowFloat : public testing::TestWithParam<Format> {};

INSTANTIATE_TEST_SUITE_P(
    DType, NarrowFloat,
    testing::Values(Format{DType::bfloat16, 0x3f80, 0x7f7f, 0x1.fep127, 0x1p-133},
                    Format{DType::float16, 0x3c00, 0x7bff, 65504, 0x1p-24},
                    Format{DType::float8_e4m3fn, 0x38, 0x7e, 448, 0x1p-9},
                    Format{DType::float8_e5m2, 0x3c, 0x7b, 57344, 0x1p-16}),
    [](const auto& format) { return std::string(to_string(format.param.dtype)); });

TEST_P(NarrowFloat, DecodesItsLandmarks) {
  const Format& format = GetParam();
  EXPECT_EQ(decode(format.dtype, 0), 0);
  EXPECT_EQ(decode(format.dtype, 1), format.smallest_value);
  EXPECT_EQ(decode(format.dtype, format.one), 1);
  EXPECT_EQ(decode(format.dtype, format.one | format.sign()), -1);
  EXPECT_EQ(decode(format.dtype, format.largest), format.largest_value);
}

TEST_P(NarrowFloat, KeepsEveryFiniteValueAndItsSign) {
  const Format& format = GetParam();
  for (std::uint64_t bits = 0; bits <= format.largest; ++bits) {
    const double value = decode(format.dtype, bits);
    ASSERT_EQ(encode(format.dtype, value), bits);
    ASSERT_EQ(encode(format.dtype, -value), bits | format.sign());
  }
}

// Rounding through float32 would turn a double beside a tie into the tie itself.
TEST_P(NarrowFloat, RoundsOnceToNearestEvenBetweenAllNeighbours) {
  const DType dtype = GetParam().dtype;
  for (std::uint64_t low = 0; low < GetParam().largest; ++low) {
    const double tie = (decode(dtype, low) + decode(dtype, low + 1)) / 2;
    ASSERT_EQ(encode(dtype, tie), low + (low % 2));
    ASSERT_EQ(encode(dtype, std::nextafter(tie, 0.0)), low);
    ASSERT_EQ(encode(dtype, std::nextafter(tie, infinity)), low + 1);
  }
}

TEST_P(NarrowFloat, KeepsNanAndFlushesWhatIsTooSmall) {
  const Format& format = GetParam();
  EXPECT_TRUE(std::isnan(rounded(format.dtype, std::nan(""))));
  EXPECT_TRUE(std::isnan(decode(format.dtype, ~std::uint64_t{0})));
  EXPECT_EQ(encode(format.dtype, -std::numeric_limits<double>::denorm_min()), format.sign());
}

TEST(DType, OverflowsToInfinityFromHalfAStepPastTheLargestValue) {
  for (const auto& [dtype, limit] : {std::pair{DType::float16, 65520.0},
                                     {DType::float8_e5m2, 61440.0},
                                     {DType::bfloat16, 0x1.ffp127},
                                     {DType::float32, 0x1.ffffffp127}}) {
    EXPECT_TRUE(std::isfinite(rounded(dtype, std::nextafter(limit, 0.0))));
    EXPECT_EQ(rounded(dtype, limit), infinity);
    EXPECT_EQ(rounded(dtype, -1e300), -infinity);
    EXPECT_EQ(rounded(dtype, infinity), infinity);
  }
}

TEST(DType, Float8SaturatesSinceItHasNoInfinity) {
  EXPECT_EQ(rounded(DType::float8_e4m3fn, 465), 448);
  EXPECT_EQ(rounded(DType::float8_e4m3fn, -infinity), -448);
}

TEST(DType, APowerOfTwoRoundsOnceWithTiesUp) {
  EXPECT_EQ(rounded(DType::float8_e8m0fnu, std::nextafter(3.0, 0.0)), 2);
  EXPECT_EQ(rounded(DType::float8_e8m0fnu, -3), 4);
  EXPECT_EQ(rounded(DType::float8_e8m0fnu, 0), 0x1p-127);
  EXPECT_TRUE(std::isnan(rounded(DType::float8_e8m0fnu, 1e300)));
}

TEST(DType, HoldsIntegers) {
  EXPECT_EQ(rounded(DType::int32, -2147483648.0), -2147483648.0);
  EXPECT_EQ(rounded(DType::int64, 0x1p53), 0x1p53);
  EXPECT_EQ(encode(DType::uint8, 255), 255);
  EXPECT_EQ(rounded(DType::int8, -128), -128);
  EXPECT_EQ(rounded(DType::int16, -32768), -32768);
  EXPECT_EQ(encode(DType::boolean, 0.25), 1);
  EXPECT_EQ(decode(DType::boolean, 2), 1);
}

TEST(DType, RoundTripsThroughItsNameAndDLPack) {
  for (const DType dtype : all_dtypes) {
    EXPECT_EQ(parse_dtype(to_string(dtype)), dtype);
    EXPECT_EQ(from_dlpack(dlpack_code(dtype), 8 * size_of(dtype), 1), dtype);
    EXPECT_FALSE(from_dlpack(dlpack_code(dtype), 8 * size_of(dtype), 2));
  }
  EXPECT_FALSE(from_dlpack(dlpack_code(DType::float32), 64, 1));
  EXPECT_ERROR(parse_dtype("float64"), invalid_argument, "float64", "bfloat16");
  EXPECT_EQ(to_string(floating_dtypes), "bfloat16, float16 or float32");
  EXPECT_EQ(half_dtypes | DTypeSet{DType::float32}, floating_dtypes);
}

}  // namespace
}  // namespace opkiln

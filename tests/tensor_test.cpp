#include "opkiln/tensor.hpp"

#include <array>

#include "core/collapse.hpp"
#include "opkiln/device.hpp"
#include "tests/support/expect.hpp"

namespace opkiln {
namespace {

Tensor halves(const Extents& shape, const Extents& strides = {}, int alignment = max_alignment) {
  return Tensor::fake(shape, DType::bfloat16, strides, alignment);
}

TEST(Tensor, IsRowMajorUnlessToldOtherwise) {
  const Tensor tensor = halves({2, 3, 5});
  EXPECT_EQ(tensor.strides, (Extents{15, 5, 1}));
  EXPECT_EQ(tensor.numel(), 30);
  EXPECT_EQ(tensor.size(-1), 5);
  EXPECT_TRUE(tensor.is_contiguous());
  EXPECT_FALSE(tensor.transposed().is_contiguous());
  EXPECT_EQ(tensor.transposed().strides, (Extents{15, 1, 5}));
}

TEST(Tensor, IgnoresTheStrideOfAnAxisOfOne) {
  EXPECT_TRUE(halves({1, 8}, {3, 1}).is_contiguous());
  EXPECT_EQ(halves({1, 8}, {3, 1}).row_alignment(), 16);
}

TEST(Tensor, AlignsRowsByPointerAndStridesTogether) {
  EXPECT_EQ(halves({4, 8}).row_alignment(), 16);
  EXPECT_EQ(halves({4, 8}, {10, 1}).row_alignment(), 4);
  EXPECT_EQ(halves({4, 8}, {-12, 1}).row_alignment(), 8);
  EXPECT_EQ(halves({4, 8}, {0, 1}).row_alignment(), 16);
  EXPECT_EQ(halves({4, 8}, {}, 2).row_alignment(), 2);
}

TEST(Tensor, KeepsItsAlignmentAsAFake) {
  alignas(64) const std::array<float, 8> memory{};
  const Tensor tensor = Tensor::view(&memory[2], DType::float32, {4});
  EXPECT_FALSE(tensor.is_fake());
  EXPECT_EQ(tensor.as_fake().alignment(), 8);
  EXPECT_EQ(tensor.as_fake().data, nullptr);
  EXPECT_EQ(Tensor::view(memory.data(), DType::float32, {4}).alignment(), max_alignment);
}

TEST(Tensor, AddressesBackwardsAndPastTwoToThe32) {
  const Tensor reversed = halves({3, 4}, {-10, 1});
  EXPECT_EQ(reversed.byte_range().begin, -40);
  EXPECT_EQ(reversed.byte_range().end, 8);
  EXPECT_EQ(reversed.row_offset(2), -20);
  const Tensor huge = halves({1 << 20, 1 << 20});
  EXPECT_EQ(huge.byte_range().end, std::int64_t{1} << 41);
  EXPECT_EQ(huge.row_offset(1 << 19), std::int64_t{1} << 39);
  EXPECT_EQ(halves({0, 4}).byte_range().end, 0);
}

TEST(Tensor, PrintsOnlyWhatIsUnusual) {
  EXPECT_EQ(to_string(halves({64, 1536})), "bfloat16[64, 1536]");
  EXPECT_TRUE(test::mentions(to_string(halves({4, 8}, {10, 1}, 2)), {"[10, 1]", "align"}));
}

TEST(Tensor, RefusesAMalformedDescription) {
  EXPECT_ERROR(halves({4, 8}, {1}), invalid_argument, "strides");
  EXPECT_ERROR(halves({4, -8}), invalid_argument, "-8");
  EXPECT_ERROR(halves({4, 8}, {}, 3), invalid_argument, "align");
  EXPECT_ERROR(halves({1, 1, 1, 1, 1, 1, 1, 1, 1}), invalid_argument, "8");
}

TEST(CollapseAxes, MergesOnlyWhatEveryTensorAllows) {
  Extents shape{2, 1, 3, 4};
  std::array strides{Extents{12, 7, 4, 1}, Extents{100, 7, 8, 2}};
  collapse_axes(shape, strides);
  EXPECT_EQ(shape, (Extents{2, 12}));
  EXPECT_EQ(strides[0], (Extents{12, 1}));
  EXPECT_EQ(strides[1], (Extents{100, 2}));
}

TEST(Target, HasOneSpellingForEachArchitecture) {
  for (const char* text : {"90", "9.0", "SM_90", "sm_90", "sm_90a"}) {
    EXPECT_EQ(parse_target(text), Target::cuda(90)) << text;
  }
  EXPECT_EQ(to_string(Target::cuda(90)), "sm_90a");
  EXPECT_EQ(to_string(parse_target("8.0")), "sm_80");
  EXPECT_EQ(parse_target("cpu"), Target::cpu());
  EXPECT_TRUE(parse_target("sm_90").supports_pdl());
  EXPECT_FALSE(parse_target("sm_89").supports_pdl());
}

TEST(Target, RefusesWhatItDoesNotKnow) {
  for (const char* text : {"", "sm_", "sm_9", "sm_70", "sm_90x", "9.0.0", "hopper", "-90"}) {
    EXPECT_THROW(parse_target(text), Error) << text;
  }
  EXPECT_ERROR(parse_target("hopper"), invalid_argument, "hopper", "sm_");
  for (const char* text : {"gpu", "cuda:", "cuda:-1", "cuda:1x"}) {
    EXPECT_ERROR(parse_device(text), invalid_argument, text);
  }
}

}  // namespace
}  // namespace opkiln

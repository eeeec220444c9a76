#include "core/overlap.hpp"

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <set>
#include <vector>

#include "core/collapse.hpp"
#include "program/byte_set.hpp"

namespace opkiln {
namespace {

alignas(8) const std::array<std::byte, 4096> memory{};

std::int64_t any_in(std::int64_t least, std::int64_t most) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(least, most + 1));
}

/// Near the middle of `memory`, with zero and negative strides and now and then an empty axis.
Tensor any_view() {
  constexpr std::array dtypes{DType::uint8, DType::float16, DType::float32};
  Tensor view{.dtype = dtypes.at(any_in(0, 2))};
  view.data = const_cast<std::byte*>(&memory[2048 + (any_in(-12, 12) * size_of(view.dtype))]);
  for (std::int64_t axis = any_in(0, 4); axis > 0; --axis) {
    view.shape.push_back(any_in(0, 30) == 0 ? 0 : any_in(1, 4));
    view.strides.push_back(any_in(-13, 13));
  }
  RC_LOG() << to_string(view) << " at " << view.data << '\n';
  return view;
}

/// Every byte of every element, sorted, with repeats.
std::vector<std::int64_t> bytes_of(const Tensor& view) {
  std::vector<std::int64_t> bytes;
  const std::int64_t start = static_cast<const std::byte*>(view.data) - memory.data();
  const int size = size_of(view.dtype);
  for (std::int64_t index = 0; index < view.numel(); ++index) {
    const std::int64_t first = start + (offset_at(view.shape, view.strides, index) * size);
    for (int byte = 0; byte < size; ++byte) bytes.push_back(first + byte);
  }
  std::ranges::sort(bytes);
  return bytes;
}

// Each of RapidCheck's hundred cases tries this many views.
constexpr int tries = 30;

TEST(ByteSet, AgreesWithBruteForce) {
  EXPECT_TRUE(rc::check([] {
    const auto start = reinterpret_cast<std::intptr_t>(memory.data());
    program::ByteSet set;
    std::set<std::int64_t> members;
    for (int i = 0; i < tries; ++i) {
      const Tensor view = any_view();
      const std::vector<std::int64_t> bytes = bytes_of(view);
      const auto is_member = [&](std::int64_t byte) { return members.contains(byte); };
      RC_ASSERT(set.contains(view) == std::ranges::all_of(bytes, is_member));
      if (i % 2 == 0) continue;
      set.add(view);
      members.insert(bytes.begin(), bytes.end());
      std::set<std::int64_t> walked;
      for (ByteRange run = set.run_from(0); run.begin < run.end; run = set.run_from(run.end)) {
        for (std::int64_t byte = run.begin; byte < run.end; ++byte) walked.insert(byte - start);
      }
      RC_ASSERT(walked == members);
    }
  }));
}

TEST(Overlap, OfTwoViewsAgreesWithBruteForce) {
  EXPECT_TRUE(rc::check([] {
    for (int i = 0; i < tries; ++i) {
      const Tensor a = any_view();
      const Tensor b = any_view();
      std::vector<std::int64_t> shared;
      std::ranges::set_intersection(bytes_of(a), bytes_of(b), std::back_inserter(shared));
      RC_ASSERT(overlaps(a, b) == !shared.empty());
    }
  }));
}

TEST(Overlap, OfAViewWithItselfAgreesWithBruteForce) {
  EXPECT_TRUE(rc::check([] {
    for (int i = 0; i < tries; ++i) {
      const Tensor view = any_view();
      const std::vector<std::int64_t> bytes = bytes_of(view);
      const bool repeats = std::ranges::adjacent_find(bytes) != bytes.end();
      RC_ASSERT(overlaps_itself(view) == repeats);
    }
  }));
}

// No element is read, so these views may reach far past `memory`.
TEST(Overlap, TellsApartTheSlicesOfAHugeFusedProjection) {
  constexpr std::int64_t tokens = 1 << 24;
  const auto heads = [](std::size_t first, std::int64_t count) {
    return Tensor::view(&memory[first * 256], DType::bfloat16, {tokens, count, 128}, {},
                        {1536, 128, 1});
  };
  EXPECT_FALSE(overlaps(heads(0, 8), heads(8, 2)));
  EXPECT_TRUE(overlaps(heads(0, 9), heads(8, 2)));
  EXPECT_FALSE(overlaps_itself(heads(0, 12)));
  EXPECT_TRUE(overlaps_itself(heads(0, 13)));
}

}  // namespace
}  // namespace opkiln

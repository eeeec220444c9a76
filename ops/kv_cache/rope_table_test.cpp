// What only C and C++ callers of rope_table can meet. test_rope_table.py checks its values.
#include <gtest/gtest.h>

#include <array>
#include <cmath>

#include "opkiln/opkiln.h"
#include "opkiln/rope.hpp"
#include "tests/support/expect.hpp"

namespace opkiln {
namespace {

TEST(RopeTable, IsTheSameFromAStructAndFromJsonThroughC) {
  std::vector<float> table(12);
  ASSERT_EQ(opkiln_rope_table(3, 4, 100, R"({"type": "linear", "factor": 2})", table.data()),
            OPKILN_OK);
  EXPECT_EQ(table, rope_table(3, 4, 100, {.type = RopeScaling::Type::linear, .factor = 2}));
  EXPECT_EQ(table[11], static_cast<float>(std::sin(0.1)));
  for (const char* none : std::array<const char*, 2>{nullptr, "null"}) {
    ASSERT_EQ(opkiln_rope_table(3, 4, 100, none, table.data()), OPKILN_OK);
    EXPECT_EQ(table, rope_table(3, 4, 100));
  }
}

TEST(RopeTable, ComesFromAWholeConfigThroughC) {
  const char* config = R"({"head_dim": 16, "partial_rotary_factor": 0.5, "rope_theta": 100,
                           "rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}})";
  std::int64_t width = 0;
  ASSERT_EQ(opkiln_rope_from_config(config, nullptr, 3, &width, nullptr, nullptr), OPKILN_OK);
  ASSERT_EQ(width, 8);
  std::vector<float> table(24);
  std::vector<std::int32_t> axes(4);
  ASSERT_EQ(opkiln_rope_from_config(config, nullptr, 3, nullptr, table.data(), axes.data()),
            OPKILN_OK);
  EXPECT_EQ(table, rope_table(3, 8, 100));
  EXPECT_EQ(axes, (std::vector{0, 0, 1, 2}));

  const char* plain = R"({"head_dim": 8, "rope_theta": 100})";
  ASSERT_EQ(opkiln_rope_from_config(plain, "", 0, nullptr, nullptr, axes.data()), OPKILN_OK);
  EXPECT_EQ(axes, (std::vector{0, 0, 0, 0}));
  EXPECT_EQ(opkiln_rope_from_config(nullptr, nullptr, 3, &width, nullptr, nullptr),
            OPKILN_ERROR_INVALID_ARGUMENT);
}

TEST(RopeTable, RefusesWhatItCannotUse) {
  std::array<float, 2> table{};
  EXPECT_EQ(opkiln_rope_table(1, 2, 100, nullptr, nullptr), OPKILN_ERROR_INVALID_ARGUMENT);
  EXPECT_STREQ(opkiln_last_error(), "table is null");
  EXPECT_EQ(opkiln_rope_table(1, 2, 100, "{yarn", table.data()), OPKILN_ERROR_INVALID_ARGUMENT);
  EXPECT_STREQ(opkiln_last_error(),
               "[rope_table] scaling is not valid JSON at column 2, after \"{y\"");
  EXPECT_EQ(opkiln_rope_table(1, 2, 100, R"({"type": "cubic"})", table.data()),
            OPKILN_ERROR_UNSUPPORTED);
  EXPECT_ANY_THROW(rope_table(1, 2, 100, {.factor = 2}));
}

TEST(RopeTable, RefusesAScalingThatWouldNotBeFinite) {
  using Type = RopeScaling::Type;
  EXPECT_ERROR(rope_table(2, 2, 100, {.type = Type::linear, .factor = 1e-320}), invalid_argument,
               "not finite");
  const RopeScaling loud{
      .type = Type::yarn, .original_max_position_embeddings = 8, .attention_factor = 1e39};
  EXPECT_ERROR(rope_table(2, 2, 100, loud), invalid_argument, "attention_factor is 1e+39");
}

}  // namespace
}  // namespace opkiln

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

TEST(RopeTable, RefusesWhatItCannotUse) {
  std::array<float, 2> table{};
  EXPECT_EQ(opkiln_rope_table(1, 2, 100, nullptr, nullptr), OPKILN_ERROR_INVALID_ARGUMENT);
  EXPECT_STREQ(opkiln_last_error(), "table is null");
  EXPECT_EQ(opkiln_rope_table(1, 2, 100, "{yarn", table.data()), OPKILN_ERROR_INVALID_ARGUMENT);
  EXPECT_STREQ(opkiln_last_error(),
               "[rope_table] scaling is not valid JSON at column 2, after \"{y\"");
  EXPECT_EQ(opkiln_rope_table(1, 2, 100, R"({"type": "su"})", table.data()),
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

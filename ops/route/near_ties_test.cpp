#include <gtest/gtest.h>

#include <vector>

#include "ops/route/declared.hpp"

namespace opkiln::route {
namespace {

/// Whether a first id of `id` would be excused. Every score is a half, so the bias decides.
bool excuses(std::vector<float> bias, double id, std::int64_t groups = 1) {
  std::vector<float> logits(4);
  const Call call = Call(registry().op("moe_route"))
                        .set("logits", Tensor::view(logits.data(), DType::float32, {1, 4}))
                        .set("bias", Tensor::view(bias.data(), DType::float32, {4}))
                        .set("top_k", std::int64_t{1})
                        .set("score", std::string_view("sigmoid"))
                        .set("groups", groups);
  return is_near_tie(Problem(call), call, 0, 0, 0, id);
}

TEST(RouteReference, AllowsAnotherExpertOnlyForACloseCall) {
  EXPECT_TRUE(excuses({0, 1, 1.000001F, 0}, 1));
  EXPECT_FALSE(excuses({0, 1, 1.000001F, 0}, 4));  // There is no such expert.
  EXPECT_FALSE(excuses({0, 1, 1.0001F, 0}, 1));
  EXPECT_FALSE(excuses({0, 1, 1, 0}, 2));          // A tie has one answer.
  EXPECT_FALSE(excuses({2, 1, 1.000001F, 0}, 1));  // Neither of the two is picked.
  EXPECT_TRUE(excuses({2, 0, 1.5F, 0.500001F}, 0, 2));
  EXPECT_FALSE(excuses({2, 0, 1.5F, 0.51F}, 0, 2));
}

}  // namespace
}  // namespace opkiln::route

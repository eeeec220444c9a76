#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "opkiln/harness.hpp"
#include "ops/sample/declared.hpp"
#include "ops/sample/philox.cuh"
#include "tests/each_simd_target.hpp"

namespace opkiln::sample {
namespace {

Call call_of(const Tensor& rows, const Tensor& counters) {
  return Call(registry().op("sample"))
      .set("logits", rows)
      .set("seeds", counters)
      .set("offsets", counters);
}

class Sample : public EachSimdTarget {};

TEST_P(Sample, DrawsWhatTheReferenceDoes) {
  const Tensor integers = Tensor::fake({8}, DType::int64);
  const Tensor numbers = Tensor::fake({8}, DType::float32);
  for (const DType dtype : {DType::bfloat16, DType::float16, DType::float32}) {
    Call call = call_of(Tensor::fake({8, 1301}, dtype), integers);
    for (const char* added : {"temperature", "top_p", "top_k", "min_p"}) {
      call.set(added, std::string_view(added) == "top_k" ? integers : numbers);
      EXPECT_EQ(check(call, {.device = Device::cpu()}).failure, "") << added;
    }
  }
}

OPKILN_ON_EACH_SIMD_TARGET(Sample);

TEST(SampleReference, AllowsAnotherTokenOnlyAtARoundingEdge) {
  const std::int64_t zero = 0;
  std::vector<float> row(3, -100);
  const Call call = call_of(Tensor::view(row.data(), DType::float32, {1, 3}),
                            Tensor::view(&zero, DType::int64, {1}));
  // The first token's share ends `distance` past the point that this seed draws.
  const auto possible_tokens = [&](double distance) {
    const double share = (static_cast<double>(philox(0, 0, 0)) * 0x1p-64) + distance;
    row[0] = static_cast<float>(std::log(share));
    row[1] = static_cast<float>(std::log(1 - share));
    std::vector<int> possible;
    for (int token = -1; token <= 3; ++token) {
      if (is_possible_token(Problem(call), call, 0, 0, 0, token)) possible.push_back(token);
    }
    return possible;
  };
  EXPECT_EQ(possible_tokens(1e-5), (std::vector{0}));
  EXPECT_EQ(possible_tokens(0), (std::vector{0, 1}));
  EXPECT_EQ(possible_tokens(-1e-5), (std::vector{1}));
}

}  // namespace
}  // namespace opkiln::sample

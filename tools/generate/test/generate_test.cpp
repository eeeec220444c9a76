#include <gtest/gtest.h>

#include "sample_ops.hpp"

namespace opkiln {
namespace {

Tensor fake() { return Tensor::fake({8}, DType::float16); }

std::string inputs_of(const Call& call) {
  std::string text;
  for (const Argument& input : call.inputs) text += to_string(input) + ';';
  return text;
}

TEST(TypedApi, DefaultsAreTheDeclaredOnes) {
  EXPECT_EQ(inputs_of(make_call(SampleFusedArguments{.x = fake()})),
            inputs_of(Call(registry().op("sample_fused")).set("x", fake())));
  EXPECT_EQ(inputs_of(make_call(SampleFlaggedArguments{.x = fake()})),
            inputs_of(Call(registry().op("sample_flagged")).set("x", fake())));
}

TEST(TypedApi, PassesEveryKindOfArgument) {
  const Call call = make_call(SampleFusedArguments{.x = fake(),
                                                   .epilogue = "a * b",
                                                   .operands = {{"a", fake()}, {"b", 2.0}},
                                                   .out_dtype = DType::bfloat16,
                                                   .activation = "silu"});
  Call expected(*call.op);
  expected.set("x", fake()).set("epilogue", "a * b").set("out_dtype", DType::bfloat16);
  expected.set("activation", "silu").add_operand("a", fake()).add_operand("b", 2.0);
  EXPECT_EQ(inputs_of(call), inputs_of(expected));
  EXPECT_EQ(call.operand_names, expected.operand_names);
}

TEST(TypedApi, ARequiredSettingIsNotASilentZero) {
  EXPECT_THROW(Problem(make_call(SampleFlaggedArguments{.x = fake()})), Error);
  const Problem problem(
      make_call(SampleFlaggedArguments{.x = fake(), .top_k = 2, .return_lse = true}));
  EXPECT_EQ(problem.results().size(), 2U);
}

template <class T>
constexpr bool takes_one_output_or_a_list = requires(T t, RunOptions options) {
  sample_fused({.x = t}, t);
  sample_fused({.x = t}, {t, t}, options);
  sample_flagged({.x = t, .top_k = 1}, t, {.stream = nullptr});
  sample_flagged({.x = t, .top_k = 1, .scale = t, .return_lse = true}, {t, t});
  sample_in_place({.x = t}, options);
};
static_assert(takes_one_output_or_a_list<Tensor>);

}  // namespace
}  // namespace opkiln

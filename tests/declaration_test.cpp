// The declaration machinery, tried on ops that ask more of it than the norms do.
#include <algorithm>

#include "opkiln/registry.hpp"
#include "tests/support/expect.hpp"

namespace opkiln {
namespace {

using Kind = ParameterKind;

constexpr DTypeSet cache_dtypes{DType::bfloat16, DType::float16, DType::float8_e4m3fn};

Tensor halves(const Extents& shape) { return Tensor::fake(shape, DType::bfloat16); }
Tensor floats(const Extents& shape) { return Tensor::fake(shape, DType::float32); }
Tensor indices(const Extents& shape) { return Tensor::fake(shape, DType::int32); }

Parameter setting(std::string name, Kind kind, const Argument& default_value = {}) {
  return {.name = std::move(name),
          .kind = kind,
          .optional = std::holds_alternative<std::monostate>(default_value),
          .keyword_only = true,
          .default_value = default_value};
}

void refine_paged_attention(Inference& inference) {
  const Call& call = inference.call;
  const Op& op = *call.op;
  const auto has = [&](const char* name) { return call.has(op.slot_of(name)); };
  const auto axis = [&](const char* name) { return inference.axes[op.axis_of(name)]; };
  const std::int64_t batch = axis("batch")[0];
  if (axis("heads")[0] % axis("kv_heads")[0] != 0) op.refuse("kv_heads must divide heads");
  if (axis("table").size() != (has("page_offsets") ? 1 : 2)) op.refuse("page_table has a bad rank");
  if (!axis("offsets").empty() && axis("offsets")[0] != batch + 1) {
    op.refuse("offsets must have batch + 1 elements");
  }
  if (has("window") && !call.get<bool>(op.slot_of("causal"))) op.refuse("window needs causal");
}

Op paged_attention() {
  const auto scale = [](const std::string& name) {
    Parameter parameter = setting(name, Kind::tensor_or_number, 1.0);
    parameter.shape = name + "...";
    parameter.dtypes = {DType::float32};
    return parameter;
  };
  const auto offsets = [](const char* name) {
    return Parameter{.name = name, .shape = "offsets", .dtypes = index_dtypes, .optional = true};
  };
  return {
      .name = "paged_attention",
      .axes = {{"tokens", true},
               {"batch", true},
               {"offsets", true},
               {"pages", true},
               {"table", true},
               {"heads"},
               {"kv_heads"},
               {"page_size"},
               {"d"},
               {"dv"},
               {"k_scale"},
               {"v_scale"}},
      .parameters =
          {{.name = "q", .shape = "tokens, heads, d", .dtypes = half_dtypes},
           {.name = "k_cache", .shape = "pages, page_size, kv_heads, d", .dtypes = cache_dtypes},
           {.name = "v_cache", .shape = "pages, page_size, kv_heads, dv", .dtype_of = "k_cache"},
           {.name = "page_table", .shape = "table...", .dtypes = index_dtypes},
           {.name = "kv_lens", .shape = "batch", .dtypes = index_dtypes},
           offsets("q_offsets"),
           offsets("page_offsets"),
           {.name = "sinks", .shape = "heads", .dtypes = floating_dtypes, .optional = true},
           setting("causal", Kind::flag, true),
           scale("k_scale"),
           scale("v_scale"),
           setting("return_lse", Kind::flag, false),
           setting("scale", Kind::number),
           setting("window", Kind::integer),
           setting("softcap", Kind::number)},
      .results = {{.name = "o", .shape = "tokens, heads, dv", .dtype_of = "q"},
                  {.name = "lse", .shape = "tokens, heads", .only_if = "return_lse"}},
      .refine = refine_paged_attention};
}

Op append_k() {
  return {.name = "append_k",
          .axes = {{"tokens", true}, {"pages", true}, {"page_size"}, {"heads"}, {"d"}},
          .parameters = {{.name = "k", .shape = "tokens, heads, d", .dtypes = half_dtypes},
                         {.name = "k_cache",
                          .shape = "pages, page_size, heads, d",
                          .dtypes = cache_dtypes,
                          .mutated = true},
                         {.name = "slots", .shape = "tokens", .dtypes = index_dtypes}}};
}

/// Broadcasts the batch axes, and gives one result for each comma-separated expression.
void refine_matmul(Inference& inference) {
  const Call& call = inference.call;
  const Op& op = *call.op;
  const auto axis = [&](const char* name) { return inference.axes[op.axis_of(name)]; };
  Extents shape = axis("a_batch");
  Extents shorter = axis("b_batch");
  if (shape.size() < shorter.size()) std::swap(shape, shorter);
  std::int64_t* extent = shape.end() - shorter.size();
  for (const std::int64_t other : shorter) {
    if (*extent != other && *extent != 1 && other != 1) op.refuse("a and b do not broadcast");
    if (*extent == 1) *extent = other;
    ++extent;
  }
  inference.axes[op.axis_of("batch")] = shape;
  shape.push_back(axis("m")[0]);
  shape.push_back(axis("n")[0]);
  const Slot out_dtype = op.slot_of("out_dtype");
  const DType dtype = call.has(out_dtype) ? call.get<DType>(out_dtype) : call.tensor(0).dtype;
  const auto commas = std::ranges::count(call.get<std::string_view>(op.slot_of("epilogue")), ',');
  inference.results.resize(commas + 1, Tensor::fake(shape, dtype));
}

Op matmul() {
  return {
      .name = "matmul",
      .axes = {{"a_batch", true}, {"b_batch", true}, {"batch", true}, {"m", true}, {"n"}, {"k"}},
      .parameters = {{.name = "a", .shape = "a_batch..., m, k", .dtypes = floating_dtypes},
                     {.name = "b", .shape = "b_batch..., k, n", .dtype_of = "a"},
                     setting("epilogue", Kind::text, std::string_view("acc")),
                     {.name = "operands", .kind = Kind::operands, .dtypes = floating_dtypes},
                     setting("out_dtype", Kind::dtype)},
      .results = {{.name = "c", .shape = "batch..., m, n", .may_be = {"operands"}}},
      .variable_results = true,
      .refine = refine_matmul};
}

class Declared : public testing::Test {
 protected:
  Registry local;
  Call decode = Call(local.add_op(paged_attention()))
                    .set("q", halves({4, 32, 576}))
                    .set("k_cache", halves({100, 16, 1, 576}))
                    .set("v_cache", halves({100, 16, 1, 512}))
                    .set("page_table", indices({4, 25}))
                    .set("kv_lens", indices({4}));
  Call append = Call(local.add_op(append_k()))
                    .set("k", halves({4, 8, 64}))
                    .set("k_cache", Tensor::fake({100, 16, 8, 64}, DType::float8_e4m3fn))
                    .set("slots", indices({4}));
  Call product =
      Call(local.add_op(matmul())).set("a", halves({5, 1, 7, 64})).set("b", halves({3, 64, 32}));
};

TEST_F(Declared, AResultCanDependOnAFlag) {
  EXPECT_EQ(Problem(decode).results().size(), 1);
  const Problem problem(decode.set("return_lse", true));
  ASSERT_EQ(problem.results().size(), 2);
  EXPECT_EQ(to_string(problem.results()[0]), "bfloat16[4, 32, 512]");
  EXPECT_EQ(to_string(problem.results()[1]), "float32[4, 32]");
}

TEST_F(Declared, AxesTieOptionalTensorsAndRulesCoverTheRest) {
  EXPECT_ERROR(Problem(Call(decode).set("sinks", floats({8}))), invalid_argument, "sinks", "heads",
               "8", "32");
  EXPECT_ERROR(Problem(Call(decode).set("q_offsets", indices({4}))), invalid_argument,
               "[paged_attention]", "batch + 1");
  EXPECT_ERROR(Problem(decode.set("page_table", indices({90}))), invalid_argument, "page_table");
  EXPECT_NO_THROW(Problem(decode.set("page_offsets", indices({5}))));
}

TEST_F(Declared, AScaleIsANumberOrATensorAndOnlyItsKindNeedsANewPlan) {
  const Problem usual(decode);
  EXPECT_TRUE(usual == Problem(decode.set("k_scale", 0.5)));
  EXPECT_TRUE(usual == Problem(decode.set("k_scale", std::int64_t{2})));
  EXPECT_FALSE(usual == Problem(decode.set("k_scale", floats({}))));
  EXPECT_FALSE(usual == Problem(decode.set("k_scale", floats({1}))));
  EXPECT_ERROR(Problem(decode.set("k_scale", halves({1}))), invalid_argument, "k_scale", "float32");
}

TEST_F(Declared, AnIntegerIsPartOfTheProblem) {
  const Problem narrow(decode.set("window", std::int64_t{128}));
  EXPECT_FALSE(narrow == Problem(decode.set("window", std::int64_t{256})));
  EXPECT_ERROR(Problem(decode.set("causal", false)), invalid_argument, "window needs causal");
  EXPECT_ERROR(Problem(decode.set("window", 1.5)), invalid_argument, "window", "integer");
}

TEST_F(Declared, AnOpCanMutateAndReturnNothing) {
  const Problem problem(append);
  EXPECT_TRUE(problem.results().empty());
  EXPECT_FALSE(problem.is_empty());
  const Tensor expanded = Tensor::fake({100, 16, 8, 64}, DType::bfloat16, {0, 512, 64, 1});
  EXPECT_ERROR(Problem(append.set("k_cache", expanded)), invalid_argument, "k_cache", "overlap");
}

TEST_F(Declared, RulesCanChooseTheNumberShapeAndDtypeOfResults) {
  EXPECT_EQ(to_string(Problem(product).results()[0]), "bfloat16[5, 3, 7, 32]");
  product.set("epilogue", std::string_view("acc, relu(acc)")).set("out_dtype", DType::float32);
  const Problem problem(product);
  ASSERT_EQ(problem.results().size(), 2);
  EXPECT_EQ(problem.results()[1].dtype, DType::float32);
  EXPECT_EQ(problem.axis(problem.op().axis_of("batch")), 15);
  EXPECT_ERROR(Problem(product.set("b", halves({63, 32}))), invalid_argument, "b", "63", "64");
}

TEST_F(Declared, AProblemOwnsItsTextAndOperandNames) {
  std::string text = "acc * alpha + bias";
  const std::string_view view = text;
  product.set("epilogue", view).add_operand(view.substr(6, 5), 0.5);
  const Problem problem(product.add_operand(view.substr(14), floats({32})));
  std::ranges::fill(text, '?');
  EXPECT_TRUE(
      test::mentions(to_string(problem), {"acc * alpha + bias", "alpha=0.5", "bias=float32[32]"}));
}

TEST_F(Declared, OperandsAreCheckedByName) {
  product.add_operand("alpha", 0.5);
  EXPECT_ERROR(Problem(Call(product).add_operand("alpha", 1.0)), invalid_argument, "alpha",
               "twice");
  EXPECT_ERROR(Problem(Call(product).add_operand("a b", 1.0)), invalid_argument, "a b");
  EXPECT_ERROR(Problem(Call(product).add_operand("bias", indices({32}))), invalid_argument,
               "operand bias", "int32");
}

}  // namespace
}  // namespace opkiln

#include "expression/expression.hpp"

#include <fmt/core.h>
#include <rapidcheck.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <random>

#include "device_functions_on_host.hpp"
#include "each_simd_target.hpp"
#include "expression/blocks.hpp"
#include "expression/emit.hpp"
#include "expression/exact.hpp"
#include "support/allocations.hpp"
#include "support/expect.hpp"

namespace opkiln::expression {
namespace {

using Inputs = std::array<float, 3>;
constexpr std::array<std::string_view, 3> names{"a", "b", "c"};

Expression parse(std::string_view text) { return Expression::parse(text, names); }

std::vector<double> values_of(const Expression& expression, const Inputs& inputs = {2, 3, 5}) {
  std::vector<double> results(expression.result_count());
  evaluate(expression, std::vector<double>(inputs.begin(), inputs.end()), results);
  return results;
}

double value_of(std::string_view text) { return values_of(parse(text)).at(0); }

std::string repeated(std::string_view piece, std::size_t count) {
  std::string text;
  while (count-- > 0) text += piece;
  return text;
}

TEST(Expression, FollowsPythonsPrecedence) {
  EXPECT_EQ(value_of("a + b * c"), 17);
  EXPECT_EQ(value_of("(a + b) * c"), 25);
  EXPECT_EQ(value_of("a - b - c"), -6);
  EXPECT_EQ(value_of("b / a / a * c"), 3.75);
  EXPECT_EQ(value_of("-a - -b*--c"), 13);
  EXPECT_EQ(value_of("a * b - c"), 1);
  EXPECT_EQ(value_of("c - a * b"), -1);
  EXPECT_EQ(value_of("where(a + b >= c, 1, 0)"), 1);
  EXPECT_EQ(value_of("where((a + b > c), 1, 0,)"), 0);
  EXPECT_EQ(value_of("1 | 6 ^ 7 & 5 << 1 + 1"), 3);
  EXPECT_EQ(value_of("7 & 3 == 3"), 1);
  EXPECT_EQ(value_of("-7 // 2 * 3 % 5"), 3);
  EXPECT_EQ(value_of("~-4 - -~4"), -2);
  EXPECT_EQ(value_of("\tclamp(a, c) +\n clamp(c, 0, b)"), 8);
}

TEST(Expression, ReadsPythonsNumbers) {
  const std::pair<std::string_view, double> numbers[] = {
      {"1.", 1},          {".5", 0.5},  {"1e3", 1000},       {"2.5E-1", 0.25}, {"1.e+1", 10},
      {"1_0.2_5", 10.25}, {"00", 0},    {"01.5", 1.5},       {"0x_fF", 255},   {"0xe+1", 15},
      {"0o17", 15},       {"0B101", 5}, {"1e999", HUGE_VAL}, {"100e-999", 0},  {"0.1", 0.1}};
  for (const auto& [text, value] : numbers) EXPECT_EQ(value_of(text), value) << text;
  for (const char* text : {"01", "1_", "1__0", "1_.0", "1e", "1.2.3", "2a", "1j", "0x", "0b2"}) {
    EXPECT_ERROR(parse(text), invalid_argument, "column 1,", text, "not a number");
  }
}

TEST(Expression, HasStatementsAndSeveralResults) {
  EXPECT_EQ(values_of(parse("z = a + b; a = z * z; z = z + 1; a, z, c, 7,")),
            (std::vector<double>{25, 6, 5, 7}));
}

TEST(Expression, LetsAValueTakeAFunctionsName) {
  constexpr std::array<std::string_view, 3> shadows{"exp", "float", "where"};
  EXPECT_EQ(values_of(Expression::parse("abs(exp - float) + where", shadows)).at(0), 6);
  EXPECT_EQ(value_of("relu = relu(-a); relu + 1"), 1);
  EXPECT_ERROR(Expression::parse("exp(exp)", shadows), invalid_argument, "\"exp\" names a value");
}

TEST(Expression, MergesFoldsAndDrops) {
  EXPECT_EQ(parse("exp(a + b) / exp(a + b)").operation_count(), 3);
  EXPECT_EQ(parse("a * sqrt(2 / 3) + b").operation_count(), 1);
  EXPECT_EQ(parse("a * b - a * b").operation_count(), 2);
  EXPECT_EQ(value_of("pow(a, 2) + pow(b, 3) + where(1 < 0, a, c)"), 36);
  const Expression live = parse("unused = exp(b); c + 1");
  EXPECT_EQ(live.operation_count(), 1);
  EXPECT_EQ(live.input_count(), 3);
  EXPECT_TRUE(!live.uses(0) && !live.uses(1) && live.uses(2));
  EXPECT_EQ(values_of(parse("a / 0.0, a / -0.0")), (std::vector{HUGE_VAL, -HUGE_VAL}));
}

TEST(Expression, KeepsWholeNumbersFloatsAmongFloats) {
  EXPECT_EQ(values_of(parse("pow(2, -1), 1 / 2, 9999999999 * 9999999999, 1 / -0")),
            (std::vector{0.5, 0.5, 9999999999.0 * 9999999999.0, -HUGE_VAL}));
  const std::array inputs{Input::of("k", std::int64_t{3}), Input{"x"}, Input{"i", DType::int32}};
  const auto integers_in = [&](std::string_view text) {
    return Expression::parse(text, Context{inputs}).integer_inputs() & 1U;
  };
  EXPECT_EQ(integers_in("where(k > 0, k * k, 1) * x"), 0);
  EXPECT_EQ(integers_in("i + 2 * k"), 1);
  EXPECT_EQ(integers_in("unused = k & 1; x"), 1);
}

TEST(Expression, OrdersFoldsIntoStages) {
  const std::array inputs{Input{"x"}, Input{.name = "s", .varies = false}};
  const Context context{.inputs = inputs, .width = 8};
  const Expression parsed =
      Expression::parse("d = x - mean(x); sum(s), cumsum(d) / amax(x), mean(d * d)", context);
  ASSERT_EQ(parsed.stages().size(), 3);
  EXPECT_EQ(parsed.stages()[0].folds.size(), 2);
  EXPECT_EQ(parsed.stages()[1].folds.size(), 2);
  EXPECT_FALSE(parsed.varies(parsed.results()[0]));
  EXPECT_TRUE(parsed.varies(parsed.results()[1]));
  const auto nested = [](std::size_t n) { return repeated("cumsum(", n) + "x" + repeated(")", n); };
  EXPECT_EQ(Expression::parse(nested(max_folds), context).fold_count(), max_folds);
  EXPECT_ERROR(Expression::parse(nested(max_folds + 1), context), invalid_argument,
               "limit of 14 reductions");
}

TEST(Expression, ErrorsNameTheCauseAndTheColumn) {
  const std::tuple<std::string_view, int, std::string_view> errors[] = {
      {"a + bais", 5, "unknown name \"bais\", expected a, b or c\n  a + bais\n      ^"},
      {"swish(a)", 1, "unknown function \"swish\", expected abs, all, amax, amin"},
      {"z = z; a", 5, "unknown name \"z\""},
      {"", 1, "found the end"},
      {"a +", 4, "found the end"},
      {"a } {", 3, "found \"}\""},
      {"a b", 3, "expected an operator"},
      {"+a", 1, "found \"+\""},
      {"(a", 3, "expected \")\""},
      {"a ** 2", 3, "pow(x, y)"},
      {"a + \xc3\xa9", 5, "\\xc3"},
      {"z = a", 6, "then a result"},
      {"a; b", 2, "found \";\""},
      {"exp + 1", 5, "expected \"(\" after exp"},
      {"exp(a, b)", 1, "exp got 2 arguments, expected 1"},
      {"clamp(a)", 1, "clamp got 1 argument, expected 2 or 3"},
      {"where(a < b < c, 1, 0)", 13, "chained"},
      {"a < b and b < c", 7, "joined by & and |"},
      {"a ^ 2", 3, "got a float, expected an integer or a bool; a power is pow(x, y)"},
      {"1 + ~a", 5, "\"~\" got a float"},
      {"(a < b) << 1.5", 9, "got a float"},
      {"a + random(0.5, 1)", 5, "got a float"},
      {"a + random(1)", 5, "no elements to count"},
      {"a * sum(a)", 5, "only rowwise"},
      {"index(a)", 1, "written as a whole number"},
      {"int8(a, b)", 1, "int8 got 2 arguments, expected 1"}};
  for (const auto& error : errors) {
    EXPECT_ERROR(parse(std::get<0>(error)), invalid_argument,
                 fmt::format("at column {},", std::get<1>(error)), std::get<2>(error));
  }
}

TEST(Expression, TakesItsLimitsAndNoMore) {
  const auto nested = [](std::size_t n) { return repeated("abs(", n) + "a" + repeated(")", n); };
  EXPECT_EQ(value_of(nested(max_depth)), 2);
  EXPECT_ERROR(parse(nested(max_depth + 1)), invalid_argument, "limit of 32 nested");
  EXPECT_EQ(value_of(repeated("-", max_length - 1) + "a"), -2);
  EXPECT_ERROR(parse(repeated("-", max_length) + "a"), invalid_argument, "limit of 4096");
  EXPECT_EQ(value_of("a" + repeated("+a", max_nodes - 1)), 2 * max_nodes);
  EXPECT_ERROR(parse("a" + repeated("+a", max_nodes)), invalid_argument, "limit of 256");
  EXPECT_ERROR(parse("a, a, a, a, a"), invalid_argument, "limit of 4 results");
}

TEST(Expression, AnyTextParsesOrIsRefused) {
  const auto piece =
      rc::gen::element<std::string>("a", "1", "e", "_", ".", "0x", "(", ")", ",", ";", "=", "<",
                                    "-", "*", " ", "where(", "clamp(");
  EXPECT_TRUE(rc::check([&] {
    std::string text;
    for (const auto& next :
         *rc::gen::resize(8, rc::gen::container<std::vector<std::string>>(piece)))
      text += next;
    try {
      RC_ASSERT(!values_of(parse(text)).empty());
    } catch (const Error& error) {
      RC_ASSERT(std::string_view(error.what()).starts_with("at column"));
    }
  }));
}

TEST(Expression, DeviceCodeHasExactConstantsAndNoneOfTheText) {
  constexpr std::array<std::string_view, 3> others{"threadIdx", "float", "unused"};
  const std::string code = emit_device_code(parse("a * 0.1 + b"), "F");
  EXPECT_TRUE(
      test::mentions(code, {"struct F", "0x3dcccccd", "add_to_product", "input_count = 3"}));
  EXPECT_EQ(emit_device_code(Expression::parse("z=threadIdx*1e-1; z+float", others), "F"), code);
}

// ---- float32 against float64 ------------------------------------------------------------------

/// Special values, any bits, the ranges where functions bend, and powers of every size.
const std::vector<Inputs>& samples() {
  static const auto all = [] {
    std::vector<float> special;
    for (const float x : {0.0F, 1e-45F, 1e-39F, 0x1P-126F, 0.0625F, 0.5F, 1.0F, 2.0F, 3.0F,
                          0x1.000002P23F, 0x1P24F, 3e38F, INFINITY, NAN}) {
      special.insert(special.end(), {x, -x});
    }
    std::vector<Inputs> inputs;
    for (const float a : special) {
      for (const float b : special) inputs.push_back({a, b});
    }
    std::mt19937 random;
    const auto any = [&] { return std::bit_cast<float>(static_cast<std::uint32_t>(random())); };
    const auto between = [&](float low, float high) {
      return std::uniform_real_distribution(low, high)(random);
    };
    for (int i = 0; i < 2500; ++i) {
      for (const float a :
           {any(), any(), between(-0.2F, 0.2F), between(0.3F, 3), between(-15, 15),
            between(-110, 110), between(0.999F, 1.001F),
            static_cast<float>(std::floor(between(0, 30000)) * std::numbers::pi / 2)}) {
        const float exponent = between(-150, 127) / std::log2(std::abs(a));
        inputs.push_back({a, i % 3 == 0 ? any() : a < 0 ? std::round(exponent) : exponent});
      }
    }
    return inputs;
  }();
  return all;
}

/// Checks a result for each sample, to the accuracy that docs/expressions.md states.
void expect_accurate(const OperationInfo& operation, const std::vector<float>& results) {
  constexpr std::array activations{Operation::gelu, Operation::gelu_tanh, Operation::silu,
                                   Operation::sigmoid};
  const double floor =
      std::ranges::count(activations, operation.operation) > 0 ? 0x1P-118 : 0x1P-146;
  for (std::size_t i = 0; i < results.size(); ++i) {
    const auto [a, b, c] = samples()[i];
    const double exact = apply(operation.operation, {a}, {b}, {c}).real;
    const bool right = std::isnan(exact)
                           ? std::isnan(results[i])
                           : results[i] == static_cast<float>(exact) ||
                                 (std::isfinite(exact) && std::abs(results[i] - exact) <=
                                                              (0x1P-15 * std::abs(exact)) + floor);
    ASSERT_TRUE(right) << fmt::format("{}({}, {}) is {}, expected {}", operation.name, a, b,
                                      results[i], exact);
  }
}

template <class Result, class... Arguments>
std::vector<float> on_samples(Result (*function)(Arguments...)) {
  std::vector<float> results;
  for (const Inputs& inputs : samples()) {
    results.push_back([&]<std::size_t... index>(std::index_sequence<index...>) {
      return function(inputs[index]...);
    }(std::index_sequence_for<Arguments...>()));
  }
  return results;
}

TEST(DeviceFunctions, AreAccurateOverAllOfFloat32){
#define OPKILN_ROW(name, kinds, formula) \
  expect_accurate(info(Operation::name), on_samples(tile::fn::name));
    OPKILN_EXPRESSION_FUNCTIONS(OPKILN_ROW) OPKILN_ROW(divide, 2, )
#undef OPKILN_ROW
}

TEST(DeviceFunctions, KeepExactQuotientsAndRootsExact) {
  for (int a = 1; a < 200; ++a) {
    for (int b = 1; b < 4000; b += 37) {
      ASSERT_EQ(tile::fn::divide(a * b, b), a);
      ASSERT_EQ(tile::fn::sqrt(b * b), b);
    }
  }
  EXPECT_TRUE(std::signbit(tile::fn::divide(-0.0F, 3)));
}

/// The first result for each of `inputs`.
std::vector<float> evaluate_blocks(const Expression& expression, std::span<const Inputs> inputs) {
  std::vector<float> results(inputs.size());
  Blocks blocks(expression, std::ssize(inputs));
  for (std::int64_t begin = 0; begin < std::ssize(inputs); begin += blocks.size()) {
    const std::int64_t count = std::min(blocks.size(), std::ssize(inputs) - begin);
    for (NodeIndex index = 0; const Node& node : expression.nodes()) {
      if (node.operation == Operation::input) {
        blocks.load(index, {const_cast<float*>(&inputs[begin][node.number]), DType::float32, 0, 3},
                    count);
      }
      ++index;
    }
    blocks.compute_all(count);
    blocks.store(expression.results()[0].node, {&results[begin], DType::float32}, count);
  }
  return results;
}

class ExpressionBlock : public EachSimdTarget {};
OPKILN_ON_EACH_SIMD_TARGET(ExpressionBlock);

TEST_P(ExpressionBlock, IsAccurateOverAllOfFloat32) {
  for (const OperationInfo& function : functions) {
    const std::string_view arguments[] = {"a", "a, b", "a != 0, b, c"};
    const std::string text = fmt::format("{}({})", function.name, arguments[function.arity() - 1]);
    expect_accurate(function, evaluate_blocks(parse(text), samples()));
  }
  expect_accurate(info(Operation::divide), evaluate_blocks(parse("a / b"), samples()));
}

// Every step maps small integers to small integers, so float32 must agree exactly.
TEST_P(ExpressionBlock, AgreesOnRandomPrograms) {
  const auto step = rc::gen::element<std::string>(
      "{0} * {1} + {2}", "{0} * {1} - {2}", "{0} - {1} * {2}", "-{0}", "floor({0} / 2)",
      "ceil({0} / 4) + {1}", "abs({0}) - relu({1})", "where({0} < {1}, {2}, 1)",
      "where({0} >= {1}, 2, {2})", "where({0} == {1}, {2}, {0})", "int8({0} * 9) // int32({1})",
      "int32({0}) % int16({1}) + sign({2})", "{0} // 3 + {1} % 4", "(int32({0}) ^ int32({1})) >> 1",
      "({0} < {1}) & ~({2} > 0) | ({0} == 1)", "uint8({0}) << (int8({1}) & 3)",
      "round({0} / 2) + trunc({1} / 4)");
  const auto name = rc::gen::elementOf(names);
  const auto value = rc::gen::cast<float>(rc::gen::inRange(-9, 10));
  EXPECT_TRUE(rc::check([&] {
    std::string text;
    for (int count = *rc::gen::inRange(0, 40); count > 0; --count) {
      text += fmt::format("{} = clamp(float32({}), -99, 99);", *name,
                          fmt::format(fmt::runtime(*step), *name, *name, *name));
    }
    const Expression expression = parse(text + "a + b - c");
    const auto distinct = *rc::gen::container<std::vector<float>>(23, value);
    std::vector<Inputs> inputs(*rc::gen::inRange<std::size_t>(1, 600));
    for (std::size_t i = 0; i < 3 * inputs.size(); ++i)
      inputs[i / 3][i % 3] = distinct[i % distinct.size()];
    const std::vector<float> results = evaluate_blocks(expression, inputs);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const bool seen = i >= distinct.size();
      RC_ASSERT(results[i] ==
                (seen ? results[i - distinct.size()] : values_of(expression, inputs[i])[0]));
    }
  }));
}

TEST_P(ExpressionBlock, SwapsInPlaceWithoutAllocatingOrWritingPastTheCount) {
  std::array<std::array<float, 17>, 2> values{{{1, 2, 3}, {4, 5, 6}}};
  values[0].back() = 7;
  const Expression swap = parse("b, a");
  const auto run = [&] {
    Blocks blocks(swap, 16);
    for (NodeIndex node = 0; node < 2; ++node) {
      blocks.load(node, {values[swap.nodes()[node].number].data(), DType::float32}, 16);
    }
    for (std::size_t i = 0; i < 2; ++i) {
      blocks.store(swap.results()[i].node, {values[i].data(), DType::float32}, 2);
    }
  };
  EXPECT_EQ(test::allocations_in(run), 0);
  EXPECT_EQ(values[1], (std::array<float, 17>{1, 2, 6}));
  EXPECT_EQ((std::array{values[0][0], values[0][1], values[0][2], values[0][16]}),
            (std::array<float, 4>{4, 5, 3, 7}));
}

TEST_P(ExpressionBlock, ReducesAnyCountAndPassesNanOn) {
  const std::array inputs{Input{"a"}};
  const Expression folds =
      Expression::parse("sum(a), prod(a), amax(a), amin(a)", {.inputs = inputs, .width = 100});
  for (std::int64_t count = 1; count <= 100; ++count) {
    for (const float odd_one : {2.0F, -3.0F, NAN}) {
      std::vector<float> values(count, 1);
      values[count * 2 / 3] = odd_one;
      Blocks blocks(folds, count);
      blocks.load(0, {values.data(), DType::float32}, count);
      for (const NodeIndex index : folds.stages()[0].folds) {
        const Node& fold = folds.nodes()[index];
        Scalar total = identity_of(fold.combine);
        Scalar expected = total;
        blocks.reduce(fold, count, total);
        for (const float value : values) expected = apply(fold.combine, expected, {value});
        ASSERT_TRUE(std::isnan(odd_one) ? std::isnan(total.real) : total.real == expected.real);
      }
    }
  }
}

}  // namespace
}  // namespace opkiln::expression

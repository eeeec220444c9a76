#include "expression/expression.hpp"

#include <fmt/core.h>
#include <rapidcheck.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <random>

#include "device_functions_on_host.hpp"
#include "each_simd_target.hpp"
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

TEST(Expression, ErrorsNameTheCauseAndTheColumn) {
  const std::tuple<std::string_view, int, std::string_view> errors[] = {
      {"a + bais", 5, "unknown name \"bais\", expected a, b or c\n  a + bais\n      ^"},
      {"swish(a)", 1, "unknown function \"swish\", expected abs, ceil, clamp, cos"},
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
      {"where(a, b, c)", 8, "expected a comparison"},
      {"where(a < b < c, 1, 0)", 13, "chained"},
      {"a < b", 3, "only be where's first argument"},
      {"z = a == b; z", 7, "only be where's first argument"},
      {"where((a < b) * 2 > 0, 1, 0)", 10, "only be where's first argument"},
      {"where(a < b, a != b, 0)", 16, "only be where's first argument"}};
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
    const double exact = apply(operation.operation, a, b, c);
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
#define OPKILN_ROW(name, arity, formula) \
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

/// The first result for each of `inputs`, worked out in place.
std::vector<float> evaluate_blocks(const Expression& expression, std::span<const Inputs> inputs) {
  std::vector<float> results;
  for (std::size_t begin = 0; begin < inputs.size(); begin += block_size) {
    const std::size_t count = std::min(block_size, inputs.size() - begin);
    float blocks[3][block_size] = {};
    for (std::size_t i = 0; i < 3 * count; ++i)
      blocks[i % 3][i / 3] = inputs[begin + (i / 3)][i % 3];
    evaluate_block(expression, std::array<const float*, 3>{blocks[0], blocks[1], blocks[2]},
                   std::array{&blocks[0][0]}, count);
    results.insert(results.end(), blocks[0], blocks[0] + count);
  }
  return results;
}

class ExpressionBlock : public EachSimdTarget {};
OPKILN_ON_EACH_SIMD_TARGET(ExpressionBlock);

TEST_P(ExpressionBlock, IsAccurateOverAllOfFloat32) {
  for (const OperationInfo& function : functions) {
    const std::string_view arguments[] = {"a", "a, b", "a != 0, b, c"};
    const std::string text = fmt::format("{}({})", function.name, arguments[function.arity - 1]);
    expect_accurate(function, evaluate_blocks(parse(text), samples()));
  }
  expect_accurate(info(Operation::divide), evaluate_blocks(parse("a / b"), samples()));
}

// Every step maps small integers to small integers, so float32 must agree exactly.
TEST_P(ExpressionBlock, AgreesOnRandomPrograms) {
  const auto step = rc::gen::element<std::string>(
      "{0} * {1} + {2}", "{0} * {1} - {2}", "{0} - {1} * {2}", "-{0}", "floor({0} / 2)",
      "ceil({0} / 4) + {1}", "abs({0}) - relu({1})", "where({0} < {1}, {2}, 1)",
      "where({0} >= {1}, 2, {2})", "where({0} == {1}, {2}, {0})");
  const auto name = rc::gen::elementOf(names);
  const auto value = rc::gen::cast<float>(rc::gen::inRange(-9, 10));
  EXPECT_TRUE(rc::check([&] {
    std::string text;
    for (int count = *rc::gen::inRange(0, 40); count > 0; --count) {
      text += fmt::format("{} = clamp({}, -99, 99);", *name,
                          fmt::format(fmt::runtime(*step), *name, *name, *name));
    }
    const Expression expression = parse(text + "a + b - c");
    const auto distinct = *rc::gen::container<std::vector<float>>(23, value);
    std::vector<Inputs> inputs(*rc::gen::inRange<std::size_t>(1, block_size + 1));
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
  std::array<float, block_size> a{1, 2, 3};
  std::array<float, block_size> b{4, 5, 6};
  const Expression swap = parse("b, a");
  const std::array<const float*, 3> inputs{a.data(), b.data(), nullptr};
  const std::array results{a.data(), b.data()};
  EXPECT_EQ(test::allocations_in([&] { evaluate_block(swap, inputs, results, 2); }), 0);
  EXPECT_EQ(a, (std::array<float, block_size>{4, 5, 3}));
  EXPECT_EQ(b, (std::array<float, block_size>{1, 2, 6}));
}

}  // namespace
}  // namespace opkiln::expression

// The limits of docs/limits.md that no test of their own part reaches, each met and then passed.
#include <fmt/core.h>

#include "core/text.hpp"
#include "opkiln/bundle.hpp"
#include "opkiln/definition.hpp"
#include "opkiln/opkiln.h"
#include "opkiln/registry.hpp"
#include "opkiln/rope.hpp"
#include "program/c_source.hpp"
#include "program/contents.hpp"
#include "tests/support/expect.hpp"
#include "tests/support/process.hpp"

namespace opkiln::test {
namespace {

void expect_limit(std::size_t limit, Fragments fragments,
                  const std::function<void(std::size_t)>& use) {
  EXPECT_NO_THROW(use(limit)) << *fragments.begin();
  EXPECT_TRUE(throws([&] { use(limit + 1); }, ErrorCode::invalid_argument, fragments));
}

/// The pattern once for each number below `count`.
std::string listed(std::size_t count, std::string_view pattern) {
  std::vector<std::string> items(count);
  for (std::size_t i = 0; i < count; ++i) items[i] = fmt::format(fmt::runtime(pattern), i);
  return join(items);
}

std::string padded(std::string text, std::size_t size) {
  text.resize(size, ' ');
  return text;
}

Tensor floats(const Extents& shape, const Extents& strides = {}) {
  return Tensor::fake(shape, DType::float32, strides);
}

TEST(Limits, OfATensor) {
  expect_limit(58, {"limit of 2^58"}, [](std::size_t bits) { floats({1LL << bits}, {0}); });
  expect_limit(58, {"limit of 2^58"}, [](std::size_t bits) { floats({2}, {1LL << (bits - 1)}); });
  for (const std::int64_t extent : {0, 1}) {
    expect_limit(58, {"stride", "limit of 2^58"},
                 [&](std::size_t bits) { floats({extent}, {-(1LL << bits)}); });
  }
}

TEST(Limits, OfNamedOperands) {
  expect_limit(16, {"limit of 16 operands"}, [](std::size_t count) {
    Call call(registry().op("elementwise"));
    while (count-- > 0) call.add_operand("x", 1.0);
  });
}

TEST(Limits, OfTheOptionsOfACFunction) {
  std::vector<std::string> names(1025);
  std::vector<opkiln_value> options;
  for (std::string& name : names) {
    name = fmt::format("axes.{}", options.size());
    options.push_back({name.c_str()});
  }
  for (const auto& [count, cause] :
       {std::pair{1024, "needs the option op"}, {1025, "limit of 1024"}}) {
    EXPECT_EQ(opkiln_request("example", nullptr, options.data(), count, nullptr),
              OPKILN_ERROR_INVALID_ARGUMENT);
    EXPECT_TRUE(mentions(opkiln_last_error(), {cause}));
  }
}

TEST(Limits, OfASignature) {
  const auto define = [](const std::string& signature) { define_op({.signature = signature}); };
  expect_limit(4096, {"limit of 4096"},
               [&](auto size) { define(padded("f(mut x: half[])", size)); });
  expect_limit(64, {"at most 64"},
               [&](auto size) { define(std::string(size, 'f') + "(mut x: half[])"); });
  expect_limit(32, {"limit of 32 parameters"},
               [&](auto count) { define("f(" + listed(count, "mut x{}: half[]") + ")"); });
  expect_limit(8, {"limit of 8 results"},
               [&](auto count) { define("f(x: half[]) -> (" + listed(count, "y{}: x[]") + ")"); });
  expect_limit(32, {"limit of 32 axes"}, [&](auto count) {
    define("f(" + listed(count - 8, "mut x{0}: half[a{0}]") + ", y: half[" + listed(8, "b{}") +
           "])");
  });
}

void define_with_kernel(const std::string& members, const std::string& source = "") {
  define_op(parse_op_definition(fmt::format(
      R"json({{"signature": "f({})", "kernel": {{"source": "{}", "threads": 32, "grid": 1, {}}}}})json",
      listed(9, "mut x{}: half[m, n]"), source, members)));
}

TEST(Limits, OfADefinition) {
  expect_limit(32, {"limit of 32"}, [](auto count) {
    define_with_kernel(R"("constants": {)" + listed(count, R"("c{}": 1)") + "}");
  });
  expect_limit(256, {"256 combinations"}, [](auto count) {
    define_with_kernel(R"("constants": {"c": [)" + listed(count, "{}") + "]}");
  });
  expect_limit(8, {"tiles", "limit of 8"}, [](auto count) {
    define_with_kernel(R"("tiles": {)" + listed(count, R"("x{}": "m")") + "}");
  });
  constexpr std::size_t other_values = 8;
  expect_limit(1000 - other_values, {"1001 values"}, [](auto count) {
    define_with_kernel(R"("requires": [)" + listed(count, "{}") + "]");
  });
  expect_limit(511, {"limit of 524288"}, [](auto kib) {
    define_with_kernel(R"("tiles": {})", std::string(kib << 10U, 'x'));
  });
}

TEST(Limits, KeepALongKeyOrTokenOutOfADefinitionsError) {
  const std::string word(100'000, 'k');
  for (const std::string& json :
       {R"({"signature": "", "derived": {")" + word + R"(": [[]]}})", '"' + word}) {
    try {
      parse_op_definition(json);
      ADD_FAILURE();
    } catch (const Error& error) {
      EXPECT_LT(std::string_view(error.what()).size(), 300);
    }
  }
}

TEST(Limits, KeepARuleInsideItsOwnParentheses) {
  EXPECT_NO_THROW(define_with_kernel(R"json("requires": "(m + 1) > 2")json"));
  EXPECT_ERROR(define_with_kernel(R"("requires": "m > 1, 2, 3) + where(n > 1")"), invalid_argument,
               "requires", "column 12");
}

TEST(Limits, OfARopeScaling) {
  expect_limit(1 << 20, {"limit of 1048576"},
               [](auto size) { parse_rope_scaling(padded("{}", size)); });
  const auto nested = [](std::size_t depth) {
    return std::string(depth, '[') + "0" + std::string(depth, ']');
  };
  expect_limit(16, {"[rope_table]", "limit of 16 levels"},
               [&](auto depth) { parse_rope_scaling(R"({"x": )" + nested(depth - 1) + "}"); });
  EXPECT_ERROR(parse_rope_scaling(R"({"type": )" + nested(400'000) + "}"), invalid_argument,
               "limit");
  expect_limit(4096, {"limit of 4096 items"}, [](auto count) {
    parse_rope_scaling(R"({"x": [)" + listed(count - 5, "{}") + "]}");
  });
}

TEST(Limits, OfAFileOfCalls) {
  const std::string path = scratch_folder() / "calls.jsonl";
  std::string lines;
  for (int line = 0; line <= 100'000; ++line) lines += "a\n";
  replace_file(path, lines);
  Call call(define_op({.signature = "f(mut x: float32[n])"}));
  Op plain = *call.op;  // Without the definition, which each line would repeat.
  plain.definition.clear();
  call.op = &plain;
  std::int64_t size = 0;
  const auto parse = [&](std::string_view /*line*/) {
    return RecordedCall{Problem(call.set("x", floats({++size})))};
  };
  EXPECT_ERROR(read_calls(path, parse), invalid_argument, "line 100001", "limit of 100000 calls");
}

TEST(Limits, OfABundlesTokens) {
  EXPECT_ERROR(Bundle::build({}, {.tokens = {1, 1 << 30}}), invalid_argument, "at least one call");
  EXPECT_ERROR(Bundle::build({}, {.tokens = {1, (1 << 30) + 1}}), invalid_argument, "1:1073741824");
}

void expect_list_limit(std::size_t limit, std::string_view cause,
                       void (*grow)(program::List&, std::size_t)) {
  expect_limit(limit, {cause}, [&](std::size_t count) {
    program::Contents contents{.lists = {{}}};
    grow(contents.lists[0], count);
    program::validate(contents);
  });
}

TEST(Limits, OfAProgram) {
  using program::List;
  expect_list_limit(1024, "1025 inputs, past the limit of 1024", [](List& list, std::size_t count) {
    list.interface.inputs.resize(count, floats({1}));
    list.interface.mutated.resize(count);
  });
  expect_list_limit(256, "257 outputs", [](List& list, std::size_t count) {
    list.interface.outputs.resize(count, floats({1}));
  });
  expect_list_limit(4, "limit of 2^58 bytes", [](List& list, std::size_t count) {
    list.intermediate_bytes.resize(count - 1, std::int64_t{1} << 56U);
    list.steps.push_back({.workspace = {.bytes = std::size_t{1} << 56U}});
  });
  expect_limit(4096, {"limit of 4096"}, [](std::size_t bytes) { Launch().parameters(bytes); });
  expect_limit(16, {"limit of 16"}, [](std::size_t count) { LaunchList().resize(count); });
}

TEST(Limits, OfAnExport) {
  // The size is refused before any value is read.
  const std::int64_t count = (std::int64_t{256} << 20U) + 1;
  const Tensor values = Tensor::view(&count, DType::uint8, {count});
  const program::Contents contents{.constants = {{.layout = values.as_fake(), .values = values}}};
  EXPECT_ERROR(program::c_data(contents, "p", WithConstants::yes), invalid_argument,
               "limit of 268435456");
  expect_limit(64, {"at most 64"},
               [](auto size) { program::check_export_name(std::string(size, 'p')); });
}

}  // namespace
}  // namespace opkiln::test

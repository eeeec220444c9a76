#include "opkiln/problem.hpp"

#include <array>
#include <cmath>

#include "tests/support/affine.hpp"
#include "tests/support/expect.hpp"

namespace opkiln::test {
namespace {

Tensor floats(const Extents& shape, const Extents& strides = {}, int alignment = max_alignment) {
  return Tensor::fake(shape, DType::float32, strides, alignment);
}

class Validation : public testing::Test {
 protected:
  [[nodiscard]] Call call() const { return affine::fake_call(op, 4); }
  [[nodiscard]] Tensor at(std::size_t offset, const Extents& strides = {},
                          Device device = {}) const {
    return Tensor::view(&memory[offset], DType::float32, {4, 8}, device, strides);
  }

  alignas(16) std::array<float, 128> memory{};
  Registry local;
  const Op& op = local.add_op(affine::declaration());
};

TEST_F(Validation, BindsAxesAndInfersResults) {
  const Problem problem(call().set("x", floats({2, 3, 8}, {1, 2, 6})));
  EXPECT_EQ(problem.axis(affine::rows), 6);
  EXPECT_EQ(problem.axis(affine::n), 8);
  EXPECT_EQ(problem.results()[0].shape, (Extents{2, 3, 8}));
  EXPECT_TRUE(problem.results()[0].is_contiguous());
  EXPECT_FALSE(problem.device());
  EXPECT_EQ(Problem(call().set("x", floats({8}))).axis(affine::rows), 1);
  EXPECT_TRUE(Problem(call().set("x", floats({0, 8}))).is_empty());
}

TEST_F(Validation, PrintsAndCountsTheCall) {
  const Problem problem(call().set("bias", floats({8})));
  EXPECT_EQ(to_string(problem),
            "affine(x=float32[4, 8], bias=float32[8], factor=2) -> float32[4, 8]");
  EXPECT_EQ(roofline(problem).flops, 64);
  EXPECT_EQ(roofline(problem).bytes, 4 * (32 + 8 + 32));
}

TEST_F(Validation, NamesTheOpTheArgumentWhatCameAndWhatWasExpected) {
  const auto with = [&](const char* name, const Argument& value) {
    return Problem(call().set(name, value));
  };
  EXPECT_ERROR(Problem(Call(op)), invalid_argument, "[affine]", "x");
  EXPECT_ERROR(with("x", 1.0), invalid_argument, "[affine]", "x", "tensor");
  EXPECT_ERROR(with("x", floats({})), invalid_argument, "[affine]", "x", "[]");
  EXPECT_ERROR(with("x", Tensor::fake({4, 8}, DType::int32)), invalid_argument, "[affine]", "x",
               "int32", "bfloat16, float16 or float32");
  EXPECT_ERROR(with("bias", floats({7})), invalid_argument, "[affine]", "bias", "7", "8");
  EXPECT_ERROR(with("bias", floats({1, 8})), invalid_argument, "bias", "[1, 8]");
  EXPECT_ERROR(with("bias", Tensor::fake({8}, DType::float16)), invalid_argument, "bias", "float16",
               "float32");
  EXPECT_ERROR(with("factor", -0.5), invalid_argument, "[affine]", "factor", "-0.5");
  EXPECT_ERROR(with("factor", std::nan("")), invalid_argument, "factor", "nan");
  EXPECT_ERROR(with("factor", floats({1})), invalid_argument, "factor", "number");
  EXPECT_ERROR(with("scale", 1.0), invalid_argument, "[affine]", "scale");
  EXPECT_ERROR(Problem(call().add_operand("extra", 1.0)), invalid_argument, "[affine]", "operand");
}

TEST_F(Validation, ChecksGivenOutputs) {
  EXPECT_ERROR(Problem(call().add_output(floats({4, 8}, {0, 1}))), invalid_argument, "out",
               "overlap");
  EXPECT_ERROR(Problem(call().add_output(floats({4, 9}))), invalid_argument, "out", "[4, 9]",
               "[4, 8]");
  EXPECT_ERROR(Problem(call().add_output(Tensor::fake({4, 8}, DType::float16))), invalid_argument,
               "out", "float16", "float32");
  EXPECT_ERROR(Problem(call().add_output(floats({4, 8})).add_output(floats({4, 8}))),
               invalid_argument, "[affine]", "2", "1");
}

TEST_F(Validation, RefusesMixedDevices) {
  EXPECT_ERROR(Problem(call().set("x", at(0)).add_output(at(64, {}, Device::cuda(1)))),
               invalid_argument, "[affine]", "out", "cpu", "cuda:1");
}

TEST_F(Validation, RefusesSizesThatOverflow) {
  constexpr std::int64_t huge = std::int64_t{1} << 40;
  Tensor x = at(0, {0, 0});
  x.shape = {huge, huge};
  EXPECT_ERROR(Problem(call().set("x", x)), invalid_argument, "[affine] x", "limit");
  x = at(0, {huge << 20, 1});
  EXPECT_ERROR(Problem(call().set("x", x)), invalid_argument, "[affine] x", "limit");
}

TEST_F(Validation, ComparesLayoutsButNotPointersOrNumbers) {
  const Problem plain(call());
  const Problem same(call().set("x", at(0)).set("factor", 9.0));
  EXPECT_TRUE(plain == same);
  EXPECT_EQ(plain.hash(), same.hash());
  for (const Call& other :
       {call().set("x", floats({5, 8})), call().set("x", floats({4, 8}, {9, 1})),
        call().set("x", floats({4, 8}, {}, 4)), call().set("bias", floats({8})),
        call().add_output(floats({4, 8}, {1, 4}))}) {
    EXPECT_FALSE(plain == Problem(other));
    EXPECT_NE(plain.hash(), Problem(other).hash());
  }
}

TEST(Declaration, LeavesATensorOfAnotherRankAloneIfItsShapeIsOpen) {
  const auto validate = [](const char* pattern, const Extents& shape) {
    Op op = affine::declaration();
    op.parameters[1].shape = pattern;
    Registry local;
    const Problem problem(affine::fake_call(local.add_op(op), 4).set("bias", floats(shape)));
  };
  EXPECT_ERROR(validate("n", {}), invalid_argument, "bias", "1 axis");
  EXPECT_NO_THROW(validate("n | ...", {}));
  EXPECT_NO_THROW(validate("n | ...", {3, 7}));
  EXPECT_ERROR(validate("n | ...", {7}), invalid_argument, "bias", "7", "8");
  EXPECT_NO_THROW(validate("...", {7}));
}

TEST(Declaration, IsRefusedWhenItContradictsItself) {
  const auto add = [](void (*change)(Op&)) {
    Op op = affine::declaration();
    change(op);
    Registry().add_op(op);
  };
  EXPECT_ERROR(add([](Op& op) { op.parameters[1].shape = "m"; }), invalid_argument, "affine", "m");
  EXPECT_ERROR(add([](Op& op) { op.parameters[1].name = "x"; }), invalid_argument, "affine", "x");
  EXPECT_ERROR(add([](Op& op) { op.parameters[1].dtype_of = "z"; }), invalid_argument, "z");
  EXPECT_ERROR(add([](Op& op) { op.results[0].dtype_of = "factor"; }), invalid_argument, "factor");
  EXPECT_ERROR(add([](Op& op) { op.results[0].only_if = "bias"; }), invalid_argument, "bias");
  EXPECT_ERROR(add([](Op& op) { op.results[0].may_be = {"z"}; }), invalid_argument, "z");
  EXPECT_ERROR(add([](Op& op) { op.parameters[0].shape = "rows..., n..."; }), invalid_argument,
               "...");
}

}  // namespace
}  // namespace opkiln::test

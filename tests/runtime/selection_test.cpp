#include "opkiln/selection.hpp"

#include <thread>

#include "opkiln/options.hpp"
#include "tests/runtime/cpu_affine.hpp"
#include "tests/support/expect.hpp"

namespace opkiln::test {
namespace {

using Names = std::vector<std::string>;

class Selection : public testing::Test {
 protected:
  Selection() {
    provide_cpu(op, {.name = "general", .batch_invariant = true}, {.cost = 3});
    provide_cpu(op, {.name = "few_rows", .design = {{"tile", 4}}}, {.cost = 1, .most_rows = 4});
    provide_cpu(op,
                {.name = "aligned",
                 .needs = {{.slot = affine::x,
                            .dtypes = {DType::float32},
                            .contiguous_rows = true,
                            .row_alignment = 16,
                            .row_multiple = 16},
                           {.slot = affine::bias, .row_alignment = 16}}},
                {.cost = 2});
  }

  [[nodiscard]] Problem rows(std::int64_t count) const {
    return Problem(affine::fake_call(op, count));
  }
  [[nodiscard]] Names ranking(std::int64_t count, const KernelFilter& where = {}) const {
    Names names;
    for (const Kernel* kernel : kernels(rows(count), cpu, where)) {
      names.push_back(kernel->metadata().name);
    }
    return names;
  }
  [[nodiscard]] std::string choice(std::int64_t count) const {
    return select_kernel(rows(count), cpu).metadata().name;
  }

  const Op& op = affine::add();
  const Target cpu = Target::cpu();
};

TEST_F(Selection, RanksTheSupportingKernelsByEstimate) {
  EXPECT_EQ(ranking(4), (Names{"few_rows", "aligned", "general"}));
  EXPECT_EQ(ranking(5), (Names{"aligned", "general"}));
  EXPECT_EQ(choice(5), "aligned");
}

TEST_F(Selection, FiltersOnMetadata) {
  const auto untiled = [](const KernelMetadata& metadata) { return metadata.design.empty(); };
  EXPECT_EQ(ranking(4, untiled), (Names{"aligned", "general"}));
}

TEST_F(Selection, ExplainsRefusalsLast) {
  const std::vector<Verdict> verdicts = explain(rows(5), cpu);
  ASSERT_EQ(verdicts.size(), 3);
  EXPECT_TRUE(verdicts[0].status);
  EXPECT_EQ(verdicts[0].estimate, 2);
  EXPECT_TRUE(mentions(verdicts[2].status.error(), {"too many rows"}));
}

TEST_F(Selection, NamesTheOperandAndTheNeedThatItMisses) {
  const Kernel& aligned = find_kernel(op, cpu, "aligned");
  const auto reason = [&](const Tensor& x) {
    return aligned.supports(Problem(Call(op).set("x", x)), cpu).error();
  };
  EXPECT_EQ(reason(Tensor::fake({4, 8}, DType::float32)), "");
  EXPECT_TRUE(mentions(reason(Tensor::fake({4, 8}, DType::float16)), {"x", "float16", "float32"}));
  EXPECT_TRUE(mentions(reason(Tensor::fake({4, 8}, DType::float32, {16, 2})), {"x", "contiguous"}));
  EXPECT_TRUE(mentions(reason(Tensor::fake({4, 8}, DType::float32, {}, 4)), {"x", "align", "16"}));
  EXPECT_TRUE(mentions(reason(Tensor::fake({4, 8}, DType::float32, {9, 1})), {"x", "align"}));
  EXPECT_TRUE(mentions(reason(Tensor::fake({4, 6}, DType::float32, {8, 1})), {"x", "multiple"}));
}

TEST_F(Selection, KeepsAKernelToItsOwnOpAndTarget) {
  const Kernel& general = find_kernel(op, cpu, "general");
  EXPECT_TRUE(mentions(general.supports(rows(4), Target::cuda(90)).error(), {"cpu", "sm_90a"}));
  const Problem other(affine::fake_call(affine::add(), 4));
  EXPECT_TRUE(mentions(general.supports(other, cpu).error(), {op.name, other.op().name}));
}

TEST_F(Selection, NeverFallsBackFromCudaToTheCpu) {
  EXPECT_ERROR(select_kernel(rows(4), Target::cuda(90)), unsupported, op.name, "sm_90a");
}

TEST_F(Selection, PutsAnOverrideFirstForItsScope) {
  {
    const ScopedOptions scope({.kernels = {{op.name, "general"}}});
    EXPECT_EQ(choice(4), "general");
    EXPECT_EQ(ranking(4).front(), "general");
  }
  EXPECT_EQ(choice(4), "few_rows");
}

TEST_F(Selection, ChecksAnOverrideLikeAChosenKernel) {
  const ScopedOptions scope({.kernels = {{op.name, "few_rows"}}});
  EXPECT_ERROR(choice(5), unsupported, op.name, "few_rows", "too many rows");
  const ScopedOptions invariant({.kernels = {{op.name, "few_rows"}}, .batch_invariant = true});
  EXPECT_ERROR(choice(4), unsupported, "few_rows", "invariant");
  const ScopedOptions misspelt({.kernels = {{op.name, "generel"}}});
  EXPECT_ERROR(choice(4), invalid_argument, op.name, "generel");
}

TEST_F(Selection, KeepsToBatchInvariantKernelsWhenAsked) {
  const ScopedOptions scope({.batch_invariant = true});
  EXPECT_EQ(choice(4), "general");
}

TEST_F(Selection, PrefersATunedKernelForThatProblemAloneAndBelowAnOverride) {
  prefer_kernel(rows(4), cpu, find_kernel(op, cpu, "general"));
  EXPECT_EQ(choice(4), "general");
  EXPECT_EQ(choice(3), "few_rows");
  const ScopedOptions scope({.kernels = {{op.name, "aligned"}}});
  EXPECT_EQ(choice(4), "aligned");
}

TEST_F(Selection, SeesAProviderThatComesLateAndKeepsEarlierKernels) {
  const Kernel* general = &find_kernel(op, cpu, "general");
  const std::uint64_t revision = registry().revision();
  provide_cpu(op, {.name = "late"}, {.cost = 0});
  EXPECT_GT(registry().revision(), revision);
  EXPECT_EQ(choice(4), "late");
  EXPECT_EQ(&find_kernel(op, cpu, "general"), general);
}

TEST_F(Selection, RefusesTwoKernelsOfOneName) {
  provide_cpu(op, {.name = "general"});
  EXPECT_ERROR(choice(4), invalid_argument, op.name, "general");
}

TEST(Registry, AsksAProviderOnceForEachArchitecture) {
  Registry local;
  const Op& op = local.add_op(affine::declaration());
  int asked = 0;
  local.add_provider("affine", [&](const Op&, const Target&, KernelList&) { ++asked; });
  Target fewer_sms = Target::cuda(90);
  fewer_sms.sm_count = 8;
  for (const Target& target : {Target::cpu(), Target::cuda(80), Target::cuda(90), fewer_sms}) {
    EXPECT_TRUE(local.kernels(op, target).empty());
    EXPECT_TRUE(local.kernels(op, target).empty());
  }
  EXPECT_EQ(asked, 3);
}

// A composite op builds its kernels from those of another.
TEST(Registry, LetsAProviderLookUpOtherKernels) {
  const Op& inner = affine::add();
  const Op& outer = affine::add();
  provide_cpu(inner, {.name = "general"});
  registry().add_provider(outer.name, [&](const Op&, const Target& target, KernelList& list) {
    for (const Kernel* kernel : registry().kernels(registry().op(inner.name), target)) {
      list.push_back(std::make_unique<CpuAffine>(
          KernelMetadata{.name = "around_" + kernel->metadata().name, .op = outer.name}));
    }
  });
  EXPECT_EQ(registry().kernels(outer, Target::cpu()).at(0)->metadata().name, "around_general");
}

TEST(Registry, RefusesUnknownAndTakenNames) {
  EXPECT_ERROR(registry().op("rsm"), invalid_argument, "rsm", "rms_norm");
  EXPECT_ERROR(registry().add_op(affine::declaration("rms_norm")), invalid_argument, "rms_norm");
  EXPECT_ERROR(registry().add_provider("rsm", [](const Op&, const Target&, KernelList&) {}),
               invalid_argument, "rsm");
}

TEST(Options, BelongToOneThread) {
  const ScopedOptions scope({.pdl = false, .sm_limit = 7});
  std::thread([] {
    EXPECT_TRUE(current_options().pdl);
    set_options({.sm_limit = 9});
  }).join();
  EXPECT_EQ(current_options().sm_limit, 7);
}

TEST(Options, StayAsTheyWereWhenRefused) {
  EXPECT_ERROR(set_options({.pdl = false, .sm_limit = -1}), invalid_argument, "sm_limit", "-1");
  EXPECT_ERROR(set_options({.kernels = {{"rsm", "general"}}}), invalid_argument, "rsm");
  EXPECT_TRUE(current_options().pdl);
  EXPECT_TRUE(current_options().kernels.empty());
}

}  // namespace
}  // namespace opkiln::test

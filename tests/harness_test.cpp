#include "opkiln/harness.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <functional>
#include <set>
#include <vector>

#include "core/reading.hpp"
#include "cuda/artifact_cache.hpp"
#include "deploy/tuning_store.hpp"
#include "harness/answer.hpp"
#include "harness/near_tie.hpp"
#include "harness/probes.hpp"
#include "harness/sampling.hpp"
#include "opkiln/registry.hpp"
#include "opkiln/selection.hpp"
#include "opkiln/tuning.hpp"
#include "tests/support/process.hpp"

namespace opkiln {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr Slot x_slot = 0;
constexpr Slot tempting_slot = 1;
constexpr Slot y_slot = result_slot(0);

/// What a test kernel sees.
struct Job {
  [[nodiscard]] float& at(Slot slot, std::int64_t row, std::int64_t column) const {
    const Tensor& tensor = problem.tensor(slot);
    return static_cast<float*>(
        bindings.pointer(slot))[(row * tensor.stride(0)) + (column * tensor.stride(1))];
  }
  [[nodiscard]] float& x(std::int64_t row, std::int64_t column) const {
    return at(x_slot, row, column);
  }
  [[nodiscard]] float& y(std::int64_t row, std::int64_t column) const {
    return at(y_slot, row, column);
  }
  [[nodiscard]] float* workspace() const { return static_cast<float*>(bindings.workspace); }

  void double_rows(std::int64_t skipped_row = -1) const {
    for (std::int64_t row = 0; row < problem.axis(0); ++row) {
      if (row == skipped_row) continue;
      for (std::int64_t column = 0; column < problem.axis(1); ++column)
        y(row, column) = 2 * x(row, column);
    }
  }

  const Problem& problem;
  const Bindings& bindings;
};

using Body = std::function<void(const Job&)>;

class TestKernel : public CpuKernel {
 public:
  explicit TestKernel(Body body, WorkspaceNeed need = {}, const char* name = "under_test")
      : CpuKernel({.name = name, .op = "harness_double"}), body_(std::move(body)), need_(need) {}

  [[nodiscard]] double estimate(const Problem&, const Target&) const override { return 2; }
  [[nodiscard]] WorkspaceNeed workspace(const Problem&, const Target&) const override {
    return need_;
  }
  void run(const Problem& problem, const Bindings& bindings) const override {
    body_({problem, bindings});
  }

 private:
  Body body_;
  WorkspaceNeed need_;
};

/// Ranks first and is the fastest, by doing nothing.
class TemptingKernel : public TestKernel {
 public:
  TemptingKernel() : TestKernel([](const Job&) {}, {}, "tempting") {}
  [[nodiscard]] double estimate(const Problem&, const Target&) const override { return 1; }

 protected:
  Status accepts(const Problem& problem, const Target&) const override {
    return problem.call().get<bool>(tempting_slot) ? Status() : Status::refused("not asked for");
  }
};

Op declare_doubling() {
  return {
      .name = "harness_double",
      .doc = "Doubles x.",
      .axes = {{.name = "rows", .dynamic = true}, {.name = "n"}},
      .parameters = {{.name = "x", .shape = "rows, n", .dtypes = {DType::float32}},
                     {.name = "tempting",
                      .kind = ParameterKind::flag,
                      .keyword_only = true,
                      .default_value = false}},
      .results = {{.name = "y", .shape = "rows, n", .dtype_of = "x", .may_be = {"x"}}},
      .cost =
          [](const Problem& problem) {
            return Cost{.flops = 1e3 * problem.axis(0) * problem.axis(1)};
          },
      .reference = {[](const Problem& problem) { return Tasks{problem.axis(0), problem.axis(1)}; },
                    [](const Problem& problem, const Call& host, std::int64_t row,
                       std::span<const std::int64_t> columns, ExactValues& exact) {
                      for (const std::int64_t column : columns) {
                        exact.set(y_slot, (row * problem.axis(1)) + column,
                                  2 * read_at(host.tensor(x_slot), row, column));
                      }
                    }},
      .workloads = {{.name = "small", .axes = {{"rows", 5}, {"n", 32}}, .dtype = DType::float32}}};
}

const Op& doubling() {
  static const Op& op = []() -> const Op& {
    const Op& added = registry().add_op(declare_doubling());
    registry().add_provider(added.name, [](const Op&, const Target& target, KernelList& kernels) {
      if (target.backend != Backend::cpu) return;
      kernels.push_back(std::make_unique<TemptingKernel>());
      kernels.push_back(std::make_unique<TestKernel>([](const Job& job) { job.double_rows(); },
                                                     WorkspaceNeed{}, "correct"));
    });
    return added;
  }();
  return op;
}

Tensor fake(const Extents& shape, const Extents& strides = {}, int alignment = 16) {
  return Tensor::fake(shape, DType::float32, strides, alignment);
}

Tensor view(float* data, const Extents& shape, const Extents& strides = {}) {
  return Tensor::view(data, DType::float32, shape, Device::cpu(), strides);
}

Call call_of(const Tensor& x = fake({5, 32})) { return Call(doubling()).set("x", x); }

/// Checks a kernel that is right, but for what `afterwards` does.
CheckReport check_with(const Body& afterwards, const Call& call = call_of(),
                       WorkspaceNeed need = {}) {
  const TestKernel kernel(
      [&](const Job& job) {
        job.double_rows();
        afterwards(job);
      },
      need);
  return check(call, {.kernel = &kernel, .device = Device::cpu()});
}

void nothing(const Job&) {}

MATCHER_P(FailsWith, text, "") {
  *result_listener << "the failure is \"" << arg.failure << '"';
  return !arg.passed && arg.failure.find(text) != std::string::npos;
}

const HarnessOptions on_cpu{.device = Device::cpu()};

TEST(Check, PassesACorrectKernelOnEveryElement) {
  const CheckReport report = check(call_of(), on_cpu);
  EXPECT_TRUE(report.passed) << report.failure;
  EXPECT_EQ(report.kernel->metadata().name, "correct");
  EXPECT_EQ(report.worst, 0);
  EXPECT_EQ(report.elements_compared, 5 * 32);
}

TEST(Check, PassesAnEmptyCall) {
  EXPECT_TRUE(check(call_of(fake({0, 32})), on_cpu).passed);
  EXPECT_TRUE(check(call_of(fake({5, 0})), on_cpu).passed);
}

TEST(Check, CatchesAWrongValue) {
  EXPECT_THAT(check_with([](const Job& job) { job.y(3, 7) += 0.01F; }), FailsWith("[3, 7] is"));
  EXPECT_THAT(check_with([](const Job& job) { job.y(3, 7) = NAN; }), FailsWith("[3, 7] is nan"));
}

TEST(Check, AllowsOneStepAndAQuarterStepOfTheRowsUsualSize) {
  std::vector<float> x(32, 0.5F);
  std::fill_n(x.begin(), 16, 4.0F);
  const auto off_by = [&](float error, const Extents& shape) {
    return check_with([&](const Job& job) { job.y(0, 0) += error; },
                      call_of(view(x.data(), shape)));
  };
  EXPECT_TRUE(off_by(10 * 0x1p-14F, {2, 16}).passed);
  EXPECT_EQ(off_by(10 * 0x1p-14F, {2, 16}).worst, 1);
  EXPECT_FALSE(off_by(10.1F * 0x1p-14F, {2, 16}).passed);
  // Short rows go by the whole result.
  EXPECT_DOUBLE_EQ(off_by(0x1p-14F, {4, 8}).worst, 1 / (8 + (std::sqrt(32.5) / 4)));
}

TEST(Check, JudgesAKernelThatQuantisesByItsRowsAndByTheWhole) {
  constexpr std::int64_t rows = 64;
  constexpr std::int64_t width = 32;
  Op noisy = declare_doubling();
  noisy.name = "harness_noisy";
  noisy.tolerance = [](const Problem&) { return Tolerance{.noise = 0.04, .noise_spread = 1}; };
  std::vector<float> x(rows * width, 0.5F);
  const Call call = Call(registry().add_op(noisy)).set("x", view(x.data(), {rows, width}));
  const Problem problem(call);
  Call host = call;
  host.add_output(view(x.data(), {rows, width}));
  const harness::Answer answer(problem, host, y_slot,
                               harness::run_reference(problem, host, 0)[y_slot]);
  const auto failure = [&](float error, std::int64_t elements, bool may_quantize = true) {
    std::vector<float> y(x.size(), 1);
    std::fill_n(y.begin(), elements, 1 + error);
    return answer.compare(view(y.data(), {rows, width}), may_quantize).failure;
  };
  EXPECT_EQ(failure(0.05F, rows * width), "");
  EXPECT_THAT(failure(0.06F, rows * width), HasSubstr("is off by 6.0%"));
  EXPECT_EQ(failure(0.08F, width), "");
  EXPECT_THAT(failure(0.1F, width), HasSubstr("the row of"));
  EXPECT_THAT(failure(0.4F, 1), HasSubstr("[0, 0] is"));
  EXPECT_NE(failure(0.01F, 1, false), "");
}

TEST(Check, AllowsTheOtherValuesThatAnOpAccepts) {
  Op op = declare_doubling();
  op.also_accepts = [](const Problem&, const Call&, std::size_t result, std::int64_t row,
                       std::int64_t column, double value) {
    return result == 0 && row == 3 && column == 7 && value == 99;
  };
  const Call call = Call(op).set("x", fake({5, 32}));
  EXPECT_TRUE(check_with([](const Job& job) { job.y(3, 7) = 99; }, call).passed);
  EXPECT_THAT(check_with([](const Job& job) { job.y(3, 7) = 98; }, call), FailsWith("[3, 7] is"));
  EXPECT_THAT(check_with([](const Job& job) { job.y(3, 8) = 99; }, call), FailsWith("[3, 8] is"));
}

TEST(Check, WantsValuesThatAreNotFiniteExactly) {
  std::vector<float> x(32, 1);
  x[0] = INFINITY;
  std::memset(&x[1], 0xFF, sizeof(float));  // A NaN that looks like poison.
  const Call call = call_of(view(x.data(), {1, 32}));
  EXPECT_TRUE(check_with(nothing, call).passed);
  EXPECT_THAT(check_with([](const Job& job) { job.y(0, 0) = -INFINITY; }, call),
              FailsWith("[0, 0]"));
  EXPECT_THAT(check_with([](const Job& job) { job.y(0, 1) = 0; }, call), FailsWith("[0, 1]"));
  EXPECT_THAT(check_with([](const Job& job) { job.y(0, 2) = 3; }, call), FailsWith("[0, 2]"));
}

TEST(Check, CatchesAnUnwrittenElementOutsideTheSample) {
  const Call call = call_of(fake({1 << 20, 1}));
  const std::vector<std::int64_t> sampled =
      harness::sample_indices(1 << 20, harness::sample_size(Problem(call), {1 << 20, 1}).rows, 0);
  std::int64_t skipped = 1000;
  while (std::ranges::binary_search(sampled, skipped)) ++skipped;
  const TestKernel kernel([&](const Job& job) { job.double_rows(skipped); });
  const CheckReport report = check(call, {.kernel = &kernel, .device = Device::cpu()});
  EXPECT_THAT(report, FailsWith("[" + std::to_string(skipped) + ", 0] was never written"));
  EXPECT_EQ(report.worst, 0);
}

TEST(Check, FindsTheTaskOfAnElementWhereverItLies) {
  Op op = declare_doubling();
  op.reference.run = [plain = op.reference.run](
                         const Problem& problem, const Call& host, std::int64_t row,
                         std::span<const std::int64_t> columns, ExactValues& exact) {
    plain(problem, host, problem.axis(0) - 1 - row, columns, exact);
  };
  std::vector<float> x(1 << 20, 1);
  std::memset(&x[1000], 0xFF, 64 * sizeof(float));  // NaNs that look like poison.
  const Call call = Call(op).set("x", view(x.data(), {1 << 20, 1}));
  EXPECT_TRUE(check_with(nothing, call).passed);
  const TestKernel kernel([&](const Job& job) { job.double_rows(5000); });
  EXPECT_THAT(check(call, {.kernel = &kernel}), FailsWith("[5000, 0] was never written"));
}

TEST(Check, JudgesTheEdgesOfALargeProblem) {
  const CheckReport report =
      check_with([](const Job& job) { job.y(199, 4999) += 1; }, call_of(fake({200, 5000})));
  EXPECT_THAT(report, FailsWith("[199, 4999]"));
  EXPECT_LT(report.elements_compared, 200 * 5000 / 2);
}

TEST(Check, CatchesWritesOutsideTheOutput) {
  EXPECT_THAT(check_with([](const Job& job) { job.y(4, 32) = 0; }), FailsWith("past the end"));
  EXPECT_THAT(check_with([](const Job& job) { job.y(0, -1) = 0; }), FailsWith("before the start"));
  EXPECT_THAT(check_with([](const Job& job) { job.x(2, 2) += 1; }),
              FailsWith("changed the input x"));
}

TEST(Check, CatchesAWriteIntoAGapEvenOfPoison) {
  const Call call = call_of(fake({5, 32}, {40, 1})).add_output(fake({5, 32}, {40, 1}));
  EXPECT_TRUE(check_with(nothing, call).passed);
  EXPECT_THAT(check_with([](const Job& job) { job.y(1, 32) = job.x(1, 32); }, call),
              FailsWith("gap"));
}

TEST(Check, CatchesAStrayRead) {
  EXPECT_FALSE(check_with([](const Job& job) { job.y(4, 31) += 0 * job.x(4, 32); }).passed);
}

TEST(Check, HoldsAKernelToItsWorkspaceNeeds) {
  const Body relies_on_zero = [](const Job& job) { job.y(0, 0) += job.workspace()[0]; };
  EXPECT_THAT(check_with(relies_on_zero, call_of(), {.bytes = 64}), FailsWith("[0, 0]"));
  const WorkspaceNeed counter{.bytes = 64, .zeroed_bytes = 4};
  EXPECT_TRUE(check_with(relies_on_zero, call_of(), counter).passed);
  const auto writing_at = [&](int index) {
    return check_with([&](const Job& job) { job.workspace()[index] = 1; }, call_of(), counter);
  };
  EXPECT_TRUE(writing_at(15).passed);
  EXPECT_THAT(writing_at(16), FailsWith("past the end of the workspace"));
  EXPECT_THAT(writing_at(-1), FailsWith("before the start of the workspace"));
  EXPECT_THAT(writing_at(0), FailsWith("did not leave"));
}

TEST(Check, KeepsStridesAndAlignment) {
  for (const Extents& strides : {Extents{0, 1}, {-32, 1}, {1, 5}, {70, -2}, {1, 1}}) {
    for (const int alignment : {4, 8, 16}) {
      int seen = 0;
      const CheckReport report =
          check_with([&](const Job& job) { seen = view(&job.x(0, 0), {1}).alignment(); },
                     call_of(fake({5, 32}, strides, alignment)).add_output(fake({5, 32}, {-1, 7})));
      EXPECT_TRUE(report.passed) << to_string(strides) << ": " << report.failure;
      EXPECT_EQ(seen, alignment);
    }
  }
}

TEST(Check, WorksInPlaceOnACopy) {
  std::vector<float> x(5 * 32, 3);
  const Tensor both = view(x.data(), {5, 32});
  const CheckReport report = check_with(
      [&](const Job& job) {
        EXPECT_EQ(&job.x(0, 0), &job.y(0, 0));
        EXPECT_EQ(job.y(4, 31), 6);
      },
      call_of(both).add_output(both));
  EXPECT_TRUE(report.passed) << report.failure;
  EXPECT_THAT(x, testing::Each(3));
}

TEST(Check, RefusesWhatItCannotJudge) {
  Op op = declare_doubling();
  op.reference = {};
  const TestKernel kernel(nothing);
  const Call unjudged = Call(op).set("x", fake({5, 32}));
  EXPECT_THAT([&] { check_all(unjudged, {.kernel = &kernel, .device = Device::cpu()}); },
              ThrowsMessage<Error>(HasSubstr("no reference to check it by")));
  float x = 0;
  EXPECT_THAT([&] { check(call_of(view(&x, {1, 1})), {.device = Device::cuda()}); },
              ThrowsMessage<Error>(HasSubstr("the tensors are on cpu")));
}

constexpr Slot totals_slot = 2;
constexpr std::int64_t no_row = -1;
using Destination = std::function<std::int64_t(std::int64_t row)>;

/// Doubles x, and also adds each row of x to the row of `totals` that `destination` names.
class Accumulating {
 public:
  explicit Accumulating(Destination destination) : destination_(std::move(destination)) {
    op_.axes.push_back({.name = "places", .dynamic = true});
    op_.parameters.push_back({.name = "totals", .shape = "places, n", .mutated = true});
    op_.reference.run = [this, doubling = op_.reference.run](
                            const Problem& problem, const Call& host, std::int64_t row,
                            std::span<const std::int64_t> columns, ExactValues& exact) {
      doubling(problem, host, row, columns, exact);
      const std::int64_t to = destination_(row);
      if (to == no_row) return;
      const Tensor& totals = host.tensor(totals_slot);
      for (const std::int64_t column : columns) {
        exact.set(totals_slot, (to * totals.size(1)) + column,
                  read_at(totals, to % totals.size(0), column) +
                      read_at(host.tensor(x_slot), row, column));
      }
    };
  }

  [[nodiscard]] Call call(const Tensor& x = fake({5, 32}),
                          const Tensor& totals = fake({12, 32}, {40, 1})) const {
    return Call(op_).set("x", x).set("totals", totals);
  }
  void add_rows(const Job& job, std::int64_t forgotten_row = -1) const {
    for (std::int64_t row = 0; row < job.problem.axis(0); ++row) {
      if (row == forgotten_row || destination_(row) == no_row) continue;
      for (std::int64_t column = 0; column < job.problem.axis(1); ++column) {
        job.at(totals_slot, destination_(row), column) += job.x(row, column);
      }
    }
  }
  [[nodiscard]] CheckReport check(const Body& afterwards) const {
    return check_with(
        [&](const Job& job) {
          add_rows(job);
          afterwards(job);
        },
        call());
  }

 private:
  Destination destination_;
  Op op_ = declare_doubling();
};

/// Rows 10, 8, 4 and 2.
std::int64_t scattered(std::int64_t row) { return row == 2 ? no_row : 10 - (2 * row); }

Body changing_total(std::int64_t row, std::int64_t column) {
  return [=](const Job& job) { job.at(totals_slot, row, column) = 77; };
}

TEST(CheckMutation, JudgesTheResultAndTheWrittenRows) {
  const Accumulating op(scattered);
  const CheckReport report = op.check(nothing);
  EXPECT_TRUE(report.passed) << report.failure;
  EXPECT_EQ(report.elements_compared, (5 + 4) * 32);
  EXPECT_THAT(op.check(changing_total(8, 3)), FailsWith("totals[8, 3] is 77"));
  EXPECT_THAT(op.check([](const Job& job) { job.y(3, 7) += 1; }), FailsWith("[3, 7] is"));
}

TEST(CheckMutation, WantsEveryOtherBitKept) {
  const Accumulating op(scattered);
  const Body nudge = [](const Job& job) {
    float& total = job.at(totals_slot, 6, 1);
    total = std::nextafter(total, 0.0F);
  };
  EXPECT_THAT(op.check(nudge), FailsWith("outside its rows of totals, at byte 964"));
  EXPECT_THAT(op.check(changing_total(8, 32)), FailsWith("outside its rows of totals"));
  EXPECT_THAT(op.check(changing_total(0, -1)), FailsWith("before the start of totals"));
  EXPECT_THAT(op.check(changing_total(11, 32)), FailsWith("past the end of totals"));
}

TEST(CheckMutation, CatchesAForgottenRowOfALargeCall) {
  constexpr std::int64_t rows = 1 << 17;
  const Accumulating op([](std::int64_t row) { return row; });
  const Call call = op.call(fake({rows, 2}), fake({rows, 2}));
  constexpr std::int64_t forgotten = 1000;
  const CheckReport report = check_with([&](const Job& job) { op.add_rows(job, forgotten); }, call);
  EXPECT_THAT(report, FailsWith("totals[" + std::to_string(forgotten) + ", "));
  EXPECT_THAT(report, FailsWith("was never written"));
}

TEST(CheckMutation, AcceptsAWriteThatChangesNothingAndLeavesTheCallersTensorAlone) {
  const Accumulating op(scattered);
  std::vector<float> x(5 * 32, 0);
  std::vector<float> totals(12 * 32, 3);
  x[40] = 1;
  const Call call = op.call(view(x.data(), {5, 32}), view(totals.data(), {12, 32}));
  const TestKernel kernel([&](const Job& job) {
    job.double_rows();
    op.add_rows(job);
  });
  EXPECT_TRUE(check(call, {.kernel = &kernel}).passed);
  EXPECT_GT(profile(call, {.kernel = &kernel}).microseconds, 0);
  EXPECT_THAT(totals, testing::Each(3));
}

TEST(CheckMutation, DoesNotJudgeARowThatSeveralWritesName) {
  const Accumulating op([](std::int64_t row) { return std::min<std::int64_t>(row, 2); });
  const CheckReport report = op.check(changing_total(2, 0));
  EXPECT_TRUE(report.passed) << report.failure;
  EXPECT_EQ(report.elements_compared, (5 + 2) * 32);
  EXPECT_FALSE(op.check(changing_total(1, 0)).passed);
}

TEST(CheckMutation, RefusesADeclarationThatNamesARowOutsideTheTensor) {
  const Accumulating op([](std::int64_t row) { return row == 4 ? 12 : row; });
  EXPECT_THAT([&] { return op.check(nothing); },
              ThrowsMessage<Error>(HasSubstr("sets element 384 of totals, which has 384")));
}

TEST(CheckAll, JudgesEachKernelAfresh) {
  const std::vector<CheckReport> reports = check_all(call_of().set("tempting", true), on_cpu);
  ASSERT_EQ(reports.size(), 2);
  EXPECT_THAT(reports[0], FailsWith("never written"));
  EXPECT_TRUE(reports[1].passed) << reports[1].failure;
}

/// A tuning result would outlast the test in the cache that all share.
void with_own_cache(const std::function<void()>& body) {
  test::in_new_process({{"OPKILN_CACHE_DIR", test::scratch_folder()}}, body);
}

/// Doubles, and then waits. Selection ranks an op's paced kernels in the order given.
struct Pace {
  const char* name;
  int microseconds;
  bool wrong = false;
};

Call paced_call(const std::vector<Pace>& paces, std::int64_t rows = 7) {
  static const Op& op = [&]() -> const Op& {
    const Op& added = registry().add_op(declare_doubling());
    registry().add_provider(added.name, [paces](const Op&, const Target&, KernelList& kernels) {
      for (const Pace& pace : paces) {
        const Body body = [pace](const Job& job) {
          job.double_rows(pace.wrong ? 0 : -1);
          const auto end =
              std::chrono::steady_clock::now() + std::chrono::microseconds(pace.microseconds);
          while (std::chrono::steady_clock::now() < end) continue;
        };
        kernels.push_back(std::make_unique<TestKernel>(body, WorkspaceNeed{}, pace.name));
      }
    });
    return added;
  }();
  return Call(op).set("x", fake({rows, 48}));
}

std::string choice_for(const Call& call) {
  return select_kernel(Problem(call), Target::cpu()).metadata().name;
}

TEST(Autotune, StoresTheFastestThatPassesForItsClass) {
  const std::vector<Pace> paces{
      {"usual", 100}, {"hopeless", 5000}, {"fast", 10}, {"wrong", 0, true}};
  with_own_cache([&] {
    const TuningReport report = tune(paced_call(paces), on_cpu);
    EXPECT_EQ(report.result.kernel, "fast");
    EXPECT_EQ(report.timed, 2);
    ASSERT_EQ(report.dropped.size(), 1);
    EXPECT_EQ(report.dropped[0].kernel->metadata().name, "wrong");
    EXPECT_EQ(tune(paced_call(paces), on_cpu).result.default_kernel, "usual");
  });
  with_own_cache([&] {
    EXPECT_EQ(choice_for(paced_call(paces, 5)), "fast");
    EXPECT_EQ(choice_for(paced_call(paces, 9)), "usual");
  });
  with_own_cache([&] {
    const Call winner_is_gone = paced_call({{"usual", 0}, {"other", 0}});
    EXPECT_EQ(choice_for(winner_is_gone), "usual");
    EXPECT_FALSE(find_tuning_result(Problem(winner_is_gone), Target::cpu()));
  });
}

TEST(Autotune, KeepsTheDefaultOnANearTie) {
  EXPECT_EQ(harness::winner_among(std::array{100.0, 99.0, 98.5}), 0);
  EXPECT_EQ(harness::winner_among(std::array{100.0, 99.0, 97.0}), 2);
}

TEST(Tuning, ServesItsOwnModelOrATargetWithNoDevice) {
  with_own_cache([] {
    const Problem problem(paced_call({{"usual", 0}, {"fast", 0}}));
    const TuningResult elsewhere{.device = "Another processor",
                                 .target = "cpu",
                                 .op = problem.op().name,
                                 .problem_class = problem_class(problem),
                                 .kernel = "fast"};
    adopt_tuning_results(std::array{elsewhere});
    EXPECT_EQ(choice_for(problem.call()), "usual");

    const Problem norm(Call(registry().op("rms_norm")).set("x", fake({4, 1024})));
    adopt_tuning_results(std::array{TuningResult{.device = "NVIDIA H100 PCIe",
                                                 .target = "sm_90a",
                                                 .sm_count = 114,
                                                 .op = "rms_norm",
                                                 .problem_class = problem_class(norm),
                                                 .kernel = "cuda_general"}});
    EXPECT_TRUE(select_kernel(norm, Target::cuda(90)).metadata().is_general());
    EXPECT_FALSE(select_kernel(norm, Target::cuda(80)).metadata().is_general());
  });
}

TEST(Autotune, PrefersOnlyAKernelThatPasses) {
  const Call call = call_of(fake({7, 48})).set("tempting", true);
  with_own_cache([&] {
    const Kernel& winner = autotune(call, on_cpu);
    EXPECT_EQ(winner.metadata().name, "correct");
    EXPECT_EQ(&select_kernel(Problem(call), Target::cpu()), &winner);
  });

  const TestKernel idle(nothing);
  EXPECT_THAT([&] { autotune(call, {.kernel = &idle, .device = Device::cpu()}); },
              ThrowsMessage<Error>(HasSubstr("no kernel passes check")));
}

TEST(Profile, RotatesInputsAndOutputsAndReportsRates) {
  std::set<const float*> inputs;
  std::set<const float*> outputs;
  const TestKernel kernel([&](const Job& job) {
    inputs.insert(&job.x(0, 0));
    outputs.insert(&job.y(0, 0));
  });
  const ProfileReport report = profile(call_of(), {.kernel = &kernel, .device = Device::cpu()});
  EXPECT_EQ(inputs.size(), 256);
  EXPECT_EQ(outputs.size(), 256);
  EXPECT_DOUBLE_EQ(report.gigabytes_per_second * report.microseconds, 2 * 5 * 32 * 4 / 1e3);
  EXPECT_DOUBLE_EQ(report.tflops * report.microseconds, 5 * 32 / 1e3);
  const DeviceLimits limits = device_limits(Device::cpu());
  EXPECT_DOUBLE_EQ(report.roofline_share,
                   std::max(report.tflops / limits.vector_tflops,
                            report.gigabytes_per_second / limits.gigabytes_per_second));
}

TEST(FillRandom, IsNormalRepeatableAndLeavesGapsAlone) {
  constexpr int rows = 300;
  constexpr int n = 501;
  const auto filled = [](std::uint64_t seed) {
    std::vector<float> memory(rows * (n + 1), 99);
    fill_random(call_of(view(memory.data(), {rows, n}, {n + 1, 1})), seed);
    return memory;
  };
  std::vector<float> values = filled(1);
  EXPECT_TRUE(values == filled(1));
  EXPECT_FALSE(values == filled(2));
  EXPECT_EQ(std::erase(values, 99), rows);
  double sum = 0;
  double squares = 0;
  for (const float value : values) {
    sum += value;
    squares += value * value;
  }
  EXPECT_NEAR(sum / (rows * n), 0, 0.03);
  EXPECT_NEAR(squares / (rows * n), 1, 0.03);
}

TEST(FillRandom, LetsTheOpMakeValuesValidAndRefusesFakes) {
  Op op = declare_doubling();
  op.make_valid = [](const Call& host, std::uint64_t seed) {
    *static_cast<float*>(host.tensor(x_slot).data) = static_cast<float>(seed);
  };
  float x = 0;
  fill_random(Call(op).set("x", view(&x, {1, 1})), 42);
  EXPECT_EQ(x, 42);
  EXPECT_THAT([] { fill_random(call_of()); }, ThrowsMessage<Error>(HasSubstr("x is a fake")));
}

TEST(Sampling, GivesDistinctIndicesWithBothEdges) {
  for (const std::int64_t extent : {8L, 9L, 257L, 1L << 33}) {
    const auto indices = harness::sample_indices(extent, std::min(extent, 256L), 7);
    EXPECT_EQ(indices.front(), 0);
    EXPECT_EQ(indices.back(), extent - 1);
    EXPECT_EQ(std::ranges::adjacent_find(indices, std::greater_equal()), indices.end());
  }
}

TEST(Probes, CompileWithoutSpillsForEachArchitecture) {
  for (const int architecture : {80, 90, 100, 120}) {
    const Target target = Target::cuda(architecture);
    const KernelSource source = harness::gpu_probe_source(target);
    try {
      const auto artifact = cuda::obtain_artifact(cuda::Recipe(source, target));
      EXPECT_EQ(artifact->spill_bytes, 0) << architecture;
      EXPECT_FALSE(artifact->serializes_wgmma()) << artifact->log;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::unavailable) throw;
      GTEST_SKIP() << error.what();
    }
  }
}

}  // namespace
}  // namespace opkiln

#include <cmath>

#include "opkiln/harness.hpp"
#include "tests/cuda/gpu_affine.hpp"
#include "tests/support/process.hpp"

namespace opkiln::test {
namespace {

/// Captures `work`, which must leave the capture intact.
void capturing(const Stream& stream, const std::function<void()>& work) {
  driver().begin_capture(stream.handle());
  work();
  EXPECT_TRUE(driver().end_capture(stream.handle()));
}

using Capture = StandinTest;

TEST_F(Capture, RefusesToCompileAndSaysHowToWarmUp) {
  provide();
  const Stream stream(a100);
  const Call whole = call(a100);
  const Problem problem(whole);
  const Kernel& kernel = select_kernel(problem, target_of(a100));
  const std::uint64_t compiles = stats().compiles;
  capturing(stream, [&] {
    EXPECT_ERROR(run(whole, {.stream = stream.handle()}), capturing, op.name, "Warm up");
    EXPECT_ERROR(Plan(problem, {.stream = stream.handle()}), capturing, op.name, "Warm up");
    EXPECT_ERROR(compile(kernel, problem, target_of(a100), stream.handle()), capturing, "Warm up");
  });
  EXPECT_EQ(stats().compiles, compiles);
  run(whole, {.stream = stream.handle()});
  EXPECT_FALSE(only_launch().captured);
}

TEST_F(Capture, RefusesToTuneAndSaysHowToWarmUp) {
  provide();
  const Stream stream(h100);
  const Call whole = call(h100);
  run(whole);
  capturing(stream,
            [&] { EXPECT_ERROR(autotune(whole, {.stream = stream.handle()}), capturing, "warm"); });
}

TEST_F(Capture, PlansANewSizeFromTheMemoryCache) {
  provide();
  const Stream stream(h100);
  const Call larger = call(h100, 9);
  run(call(h100, 4));
  driver().take_launches();
  capturing(stream, [&] { run(larger, {.stream = stream.handle()}); });
  EXPECT_TRUE(only_launch().captured);
}

// The library's first use of the device, its buffer of ones included, happens inside the capture.
TEST_F(Capture, LoadsFromTheDiskCacheInAColdProcess) {
  provide({.salt = "fixed"});
  const Environment environment{{"OPKILN_CACHE_DIR", scratch_folder()}};
  in_new_process(environment, [&] { run(call(h100)); });
  in_new_process(environment, [&] {
    const Stream stream(h100);
    const Call whole = call(h100);
    capturing(stream, [&] { run(whole, {.stream = stream.handle()}); });
    const standin::Launch launch = only_launch();
    EXPECT_TRUE(launch.captured);
    EXPECT_TRUE(std::isnan(*launch.parameters<GpuAffineParameters>().bias));
    EXPECT_EQ(stats().compiles, 0);
    EXPECT_EQ(stats().cache_hits, 1);
  });
}

TEST_F(Capture, AGraphReplaysItsLaunches) {
  provide();
  const Stream stream(a100);
  const Call whole = call(a100);
  const Plan plan{Problem(whole)};
  const Graph graph(stream, [&] { plan.run(whole, {.stream = stream.handle()}); });
  EXPECT_TRUE(only_launch().captured);
  graph.launch();
  EXPECT_FALSE(only_launch().captured);
  EXPECT_TRUE(driver().context_stack().empty());
}

TEST_F(Capture, EndsWhenAGraphsWorkThrows) {
  provide();
  const Stream stream(h100);
  const Call whole = call(h100);
  EXPECT_ERROR(Graph(stream, [&] { run(whole, {.stream = stream.handle()}); }), capturing);
  EXPECT_FALSE(is_capturing(h100, stream.handle()));
}

}  // namespace
}  // namespace opkiln::test

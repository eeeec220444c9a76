#include <algorithm>
#include <cmath>

#include "tests/cuda/gpu_affine.hpp"
#include "tests/support/allocations.hpp"

namespace opkiln::test {
namespace {

using Launches = StandinTest;

TEST_F(Launches, CarryTheDescribedShapeAndTheCallsPointers) {
  provide({.adjust = [](Launch& launch) { launch.shared_bytes = 200'000; }});
  const Call whole = call(h100, 6).set("bias", tensor(h100, {8}));
  run(whole);
  const standin::Launch launch = only_launch();
  EXPECT_EQ(launch.function, "general");
  EXPECT_EQ(launch.grid, (standin::Dims{6, 1, 1}));
  EXPECT_EQ(launch.block, (standin::Dims{1024, 1, 1}));
  EXPECT_EQ(launch.shared_bytes, 200'000);
  EXPECT_EQ(launch.parameter_size, sizeof(GpuAffineParameters));
  const auto parameters = launch.parameters<GpuAffineParameters>();
  EXPECT_EQ(parameters.x, whole.tensor(affine::x).data);
  EXPECT_EQ(parameters.bias, whole.tensor(affine::bias).data);
  EXPECT_EQ(parameters.y, whole.tensor(affine::y).data);
  EXPECT_ERROR(Plan(Problem(call(a100))), unsupported, op.name, "shared", "200000");
}

TEST_F(Launches, AreSkippedForAnEmptyProblem) {
  provide();
  run(call(h100, 0));
  EXPECT_TRUE(driver().take_launches().empty());
}

TEST_F(Launches, RoundScalarsToNearestEvenFloat32) {
  provide();
  Call whole = call(h100);
  const double tie = 1 + 0x1p-24;
  for (const auto& [given, rounded] : {std::pair{tie, 1.0F},
                                       {std::nextafter(tie, 2.0), 1 + 0x1p-23F},
                                       {1 + (3 * 0x1p-24), 1 + 0x1p-22F},
                                       {3 * 0x1p-150, 0x1p-148F},
                                       {1e-6, 1e-6F}}) {
    run(whole.set("factor", given));
    EXPECT_EQ(only_parameters().factor, rounded) << given;
  }
}

TEST_F(Launches, PointUnusedOperandsAtOneBufferOfOnesForEachDevice) {
  constexpr std::size_t size = std::size_t{32} << 10;
  provide();
  for (const Device device : {h100, a100}) {
    run(call(device, 4, 8));
    const float* unused = only_parameters().bias;
    run(call(device, 4, 16));
    EXPECT_EQ(only_parameters().bias, unused);
    ASSERT_EQ(driver().allocation_at(unused).device, device.index);
    ASSERT_EQ(driver().allocation_at(unused).bytes_left, size);
    EXPECT_EQ(std::ranges::count(std::as_bytes(std::span(unused, size / 4)), std::byte{0xff}),
              size);
  }
}

TEST_F(Launches, CheckAKernelsNeedsFirst) {
  provide({}, {.name = "aligned", .needs = {{.slot = affine::x, .row_alignment = 16}}});
  Tensor shifted = tensor(h100, {5, 8});
  shifted.data = static_cast<float*>(shifted.data) + 1;
  shifted.shape[0] = 4;
  const Call misaligned = call(h100).set("x", shifted);
  const Kernel* kernel = &find_kernel(op, target_of(h100), "aligned");
  EXPECT_ERROR(run(misaligned), unsupported, op.name, "x", "align");
  EXPECT_ERROR(Plan(Problem(misaligned), {.kernel = kernel}), unsupported, op.name, "x", "align");
  EXPECT_ERROR(Plan(Problem(call(h100))).run(misaligned), invalid_argument, op.name, "align");
  EXPECT_ERROR(Plan(Problem(call(h100, 8)), {.up_to = true}).run(misaligned), invalid_argument,
               op.name);
  EXPECT_TRUE(driver().take_launches().empty());
}

TEST_F(Launches, UsePdlOnlyWhereDeviceKernelAndOptionsAllAllowIt) {
  provide({.adjust = [](Launch& launch) { launch.waits_for_predecessor = launch.grid.x == 4; }});
  const auto uses_pdl = [&](Device device, std::int64_t rows) {
    run(call(device, rows));
    return only_launch().pdl;
  };
  EXPECT_TRUE(uses_pdl(h100, 4));
  EXPECT_FALSE(uses_pdl(h100, 5));
  EXPECT_FALSE(uses_pdl(a100, 4));
  const Plan earlier{Problem(call(h100))};
  const ScopedOptions scope({.pdl = false});
  EXPECT_FALSE(uses_pdl(h100, 4));
  earlier.run(call(h100));
  EXPECT_TRUE(only_launch().pdl);
}

TEST_F(Launches, UseClustersOnlyOnHopper) {
  provide({.adjust = [](Launch& launch) { launch.cluster.x = 2; }});
  run(call(h100));
  EXPECT_EQ(only_launch().cluster, (standin::Dims{2, 1, 1}));
  EXPECT_ERROR(Plan(Problem(call(a100))), unsupported, op.name, "cluster");
  EXPECT_ERROR(Plan(Problem(call(h100, 5))), unsupported, op.name, "cluster");
}

// An SM holds two blocks of 1,024 threads.
TEST_F(Launches, OfBlocksThatWaitOnEachOtherMustBeResident) {
  provide({.adjust = [](Launch& launch) { launch.cooperative = true; }});
  run(call(h100, 264));
  EXPECT_TRUE(only_launch().cooperative);
  EXPECT_ERROR(run(call(h100, 265)), unsupported, op.name, "265", "264");
  EXPECT_ERROR(run(call(a100, 264)), unsupported, op.name, "264", "216");
  const ScopedOptions scope({.sm_limit = 10});
  EXPECT_ERROR(run(call(h100, 264)), unsupported, op.name, "264", "20");
  run(call(h100, 20));
  EXPECT_EQ(only_launch().grid[0], 20);
}

TEST_F(Launches, OfAnUpToPlanMustBeResidentAtEverySize) {
  provide({.adjust = [](Launch& launch) {
    launch.cooperative = true;
    if (launch.grid.x == 3) launch.grid.x = 1000;
  }});
  EXPECT_ERROR(Plan(Problem(call(h100, 8)), {.up_to = true}).run(call(h100, 3)), unsupported,
               op.name, "1000");
  EXPECT_TRUE(driver().take_launches().empty());
}

TEST_F(Launches, NeedTheWholeWorkspace) {
  provide({.workspace_bytes = 64});
  const Call whole = call(h100);
  const Buffer workspace(h100, 64);
  const RunOptions options{.workspace = workspace.data(), .workspace_size = 64};
  EXPECT_ERROR(run(whole), invalid_argument, op.name, "workspace", "64");
  EXPECT_ERROR(run(whole, {.workspace = workspace.data(), .workspace_size = 63}), invalid_argument,
               op.name, "workspace", "63", "64");
  fill_bytes(h100, workspace.data(), std::byte{1}, 64);
  remembered_plan(whole).initialize_workspace(options);
  EXPECT_EQ(std::ranges::count(std::span(workspace.data(), 64), std::byte{0}), 32);
  run(whole, options);
  EXPECT_EQ(static_cast<void*>(only_parameters().workspace),
            workspace.data() + GpuAffine::workspace_offset);
}

TEST_F(Launches, EncodeTensorMapsOverEachRunsPointer) {
  provide({.uses_tensor_map = true});
  const Plan plan{Problem(call(h100, 4, 16))};
  const Call later = call(h100, 4, 16);
  plan.run(later);
  const standin::TensorMap map = only_parameters().x_map.contents;
  EXPECT_EQ(map.address, later.tensor(affine::x).data);
  EXPECT_EQ(map.shape, (std::array<std::size_t, 2>{16, 4}));
  EXPECT_EQ(map.row_bytes, 64);
  EXPECT_EQ(map.box, (std::array<unsigned, 2>{8, 2}));
}

TEST_F(Launches, OfAPlanNeitherAllocateNorCompile) {
  provide({.cost = 2});
  provide({.cost = 1, .most_rows = 5}, {.name = "few_rows"});
  const Call whole = call(h100, 100);
  const Plan fixed{Problem(whole)};
  const Plan ranged(Problem(whole), {.up_to = true});
  run(whole);
  const Stats before = stats();
  EXPECT_EQ(allocations_in([&] { fixed.run(whole); }), 0);
  EXPECT_EQ(allocations_in([&] { run(whole); }), 0);
  driver().take_launches();
  for (const unsigned rows : {1, 4, 6, 37, 100}) {
    const Call smaller = call(h100, rows);
    EXPECT_EQ(allocations_in([&] { ranged.run(smaller); }), 0);
    const standin::Launch launch = only_launch();
    EXPECT_EQ(launch.grid[0], rows);
    EXPECT_EQ(launch.function, rows <= 5 ? "few_rows" : "general");
  }
  EXPECT_EQ(stats().compiles, before.compiles);
  EXPECT_EQ(stats().cache_hits, before.cache_hits);
}

TEST_F(Launches, OfEverySizeShareOneCompileAndOneModuleForEachDevice) {
  provide();
  const int loads = driver().module_loads();
  const std::uint64_t compiles = stats().compiles;
  for (std::int64_t rows = 1; rows <= 5; ++rows) {
    run(call(h100, rows));
    run(call(a100, rows));
  }
  EXPECT_EQ(driver().module_loads() - loads, 2);
  EXPECT_EQ(stats().compiles - compiles, 2);
}

TEST_F(Launches, TakeTheirOwnArtifactAndRefuseAnotherCalls) {
  provide();
  const Problem narrow(call(h100, 4, 8));
  const Kernel& kernel = select_kernel(narrow, target_of(h100));
  const Artifact artifact = *compile(kernel, narrow, parse_target("sm_90"));
  const PlanOptions options{.kernel = &kernel, .artifact = &artifact};
  Plan(Problem(call(h100, 9, 8)), options).run(call(h100, 9, 8));
  EXPECT_EQ(only_launch().grid[0], 9);
  EXPECT_ERROR(Plan(Problem(call(h100, 4, 16)), options), invalid_argument, op.name, "artifact");
  EXPECT_ERROR(Plan(Problem(call(a100, 4, 8)), options), invalid_argument, op.name, "artifact");
}

class NormLaunches : public StandinTest {
 protected:
  Call rms_norm(Device device, std::int64_t rows, std::int64_t width) {
    return Call(registry().op("rms_norm"))
        .set("x", tensor(device, {rows, width}, DType::bfloat16))
        .set("weight", tensor(device, {width}, DType::bfloat16))
        .add_output(tensor(device, {rows, width}, DType::bfloat16));
  }
};

TEST_F(NormLaunches, OverlapTheirPredecessorOnHopper) {
  for (const Device device : {h100, a100}) {
    run(rms_norm(device, 64, 1536));
    EXPECT_EQ(only_launch().pdl, device == h100);
  }
}

TEST_F(NormLaunches, SpreadAWideRowOverAClusterOnHopper) {
  for (const Device device : {h100, a100}) {
    run(rms_norm(device, 2, 131072));
    EXPECT_EQ(only_launch().cluster[0] > 1, device == h100);
  }
}

TEST_F(NormLaunches, OfAnUpToPlanAreThoseOfAFixedOneWithoutAllocating) {
  const Plan ranged(Problem(rms_norm(h100, 4096, 1536)), {.up_to = true});
  for (const std::int64_t rows : {1, 7, 132, 1000, 4096}) {
    const Call smaller = rms_norm(h100, rows, 1536);
    const std::uint64_t compiles = stats().compiles;
    EXPECT_EQ(allocations_in([&] { ranged.run(smaller); }), 0);
    const standin::Launch launch = only_launch();
    run(smaller);
    const standin::Launch fixed = only_launch();
    EXPECT_EQ(stats().compiles, compiles);
    EXPECT_EQ(launch.grid, fixed.grid);
    EXPECT_EQ(launch.block, fixed.block);
  }
}

}  // namespace
}  // namespace opkiln::test

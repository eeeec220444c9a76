#include <algorithm>
#include <thread>

#include "tests/cuda/gpu_affine.hpp"

namespace opkiln::test {
namespace {

using Devices = StandinTest;

TEST_F(Devices, BareCudaIsTheCurrentGpuAndHopperIsSm90a) {
  EXPECT_EQ(gpu_count(), 2);
  EXPECT_EQ(to_string(parse_target("cuda")), "sm_90a");
  EXPECT_EQ(parse_target("cuda").sm_count, 132);
  EXPECT_EQ(to_string(parse_target("cuda:1")), "sm_80");
  EXPECT_TRUE(driver().context_stack().empty());

  driver().set_device(1);
  EXPECT_EQ(to_string(parse_target("cuda")), "sm_80");
  EXPECT_EQ(parse_device("cuda"), a100);
  EXPECT_EQ(best_device(), a100);
  EXPECT_EQ(default_target(Problem(affine::fake_call(op, 4))), target_of(a100));
  EXPECT_TRUE(mentions(device_name(h100), {"H100"}));
  EXPECT_ERROR(parse_target("cuda:2"), invalid_argument, "cuda:2");
}

TEST_F(Devices, ACallRunsOnItsTensorsDeviceAndLeavesTheContextAsItWas) {
  provide();
  for (const int current : {-1, 0, 1}) {
    for (const Device device : {a100, h100}) {
      driver().set_device(current);
      const std::vector<int> before = driver().context_stack();
      run(call(device));
      EXPECT_EQ(only_launch().device, device.index);
      EXPECT_EQ(driver().context_stack(), before);
    }
  }
}

TEST_F(Devices, ACallStaysInTheCallersOwnContextOfThatDevice) {
  provide({.workspace_bytes = 64});
  const Buffer workspace(h100, 64);
  const RunOptions options{.workspace = workspace.data(), .workspace_size = workspace.size()};
  driver().set_other_context();
  run(call(h100), options);
  EXPECT_FALSE(only_launch().in_primary_context);

  const Buffer elsewhere(a100, 64);
  run(call(a100), {.workspace = elsewhere.data(), .workspace_size = elsewhere.size()});
  EXPECT_EQ(only_launch().device, 1);

  driver().set_device(0);
  run(call(h100), options);
  EXPECT_TRUE(only_launch().in_primary_context);
}

TEST_F(Devices, APlanRunsFromAThreadThatNeverTouchedCuda) {
  provide();
  const Call on_a100 = call(a100);
  const Plan plan{Problem(on_a100)};
  const Stream stream(a100);
  std::thread([&] {
    plan.run(on_a100, {.stream = stream.handle()});
    EXPECT_TRUE(driver().context_stack().empty());
  }).join();
  const standin::Launch launch = only_launch();
  EXPECT_EQ(launch.device, 1);
  EXPECT_EQ(launch.stream, stream.handle());
}

TEST_F(Devices, AFailedLaunchNamesTheOpAndRestoresTheContext) {
  provide();
  const Call on_a100 = call(a100);
  run(on_a100);
  const Stream foreign(h100);
  driver().set_device(0);
  EXPECT_ERROR(run(on_a100, {.stream = foreign.handle()}), device, op.name, "INVALID_HANDLE");
  EXPECT_EQ(driver().context_stack(), std::vector{0});
}

TEST_F(Devices, MixedDevicesAreRefusedBeforeAnyLaunch) {
  provide();
  const Call mixed = call(h100).set("x", tensor(a100, {4, 8}));
  EXPECT_ERROR(run(mixed), invalid_argument, op.name, "cuda:0", "cuda:1");
  const Plan plan{Problem(call(h100))};
  const Plan ranged(Problem(call(h100, 8)), {.up_to = true});
  EXPECT_THROW(plan.run(mixed), Error);
  EXPECT_THROW(plan.run(call(a100)), Error);
  EXPECT_THROW(ranged.run(call(a100)), Error);
  EXPECT_THROW(plan.run(call(Device::cpu())), Error);
  EXPECT_TRUE(driver().take_launches().empty());
}

TEST_F(Devices, APlanOfFakesBelongsToItsTargetsDevice) {
  provide();
  const Problem fakes(affine::fake_call(op, 4));
  const Plan plan(fakes, {.target = parse_target("cuda:1")});
  EXPECT_EQ(plan.device(), a100);
  plan.run(call(a100));
  EXPECT_EQ(only_launch().device, 1);
  EXPECT_THROW(Plan(Problem(call(h100)), {.target = Target::cpu()}), Error);
  EXPECT_THROW(Plan(fakes, {.target = Target::cuda(89)}), Error);
}

TEST_F(Devices, MemoryIsFilledAndCopiedWithoutChangingTheContext) {
  driver().set_device(0);
  std::array<std::byte, 3> host{};
  {
    const Buffer buffer(a100, host.size());
    EXPECT_EQ(driver().allocation_at(buffer.data()).device, 1);
    fill_bytes(a100, buffer.data(), std::byte{7}, host.size());
    copy_bytes(a100, host.data(), buffer.data(), host.size());
    synchronize(a100);
  }
  EXPECT_EQ(std::ranges::count(host, std::byte{7}), 3);
  EXPECT_EQ(Buffer(a100, 0).size(), 0);
  EXPECT_ERROR(Buffer(a100, std::size_t{1} << 50), out_of_memory);
  EXPECT_EQ(driver().context_stack(), std::vector{0});
}

}  // namespace
}  // namespace opkiln::test

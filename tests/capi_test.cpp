// The C ABI, used as a C program uses it. examples/rms_norm.c shows that its header is strict C99.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <nlohmann/json.hpp>
#include <thread>
#include <vector>

#include "opkiln/dtype.hpp"
#include "opkiln/opkiln.h"
#include "tests/support/allocations.hpp"
#include "tests/support/expect.hpp"
#include "tests/support/process.hpp"

#define ASSERT_OK(status) ASSERT_EQ(status, OPKILN_OK) << opkiln_last_error()
#define EXPECT_INVALID(status, ...) \
  EXPECT_TRUE(fails(status, OPKILN_ERROR_INVALID_ARGUMENT, {__VA_ARGS__}))

namespace opkiln::test {
namespace {

using Json = nlohmann::json;
using Values = std::vector<opkiln_value>;
using OwnedPlan = std::unique_ptr<opkiln_plan, decltype(&opkiln_plan_destroy)>;

// The promised layouts, which a binding in another language repeats. The first is DLTensor's.
static_assert(sizeof(opkiln_tensor) == 48 && offsetof(opkiln_tensor, device) == 8 &&
              offsetof(opkiln_tensor, ndim) == 16 && offsetof(opkiln_tensor, dtype) == 20 &&
              offsetof(opkiln_tensor, shape) == 24 && offsetof(opkiln_tensor, strides) == 32);
static_assert(sizeof(opkiln_value) == 24 && offsetof(opkiln_value, as) == 16);
static_assert(sizeof(opkiln_call) == 56 && offsetof(opkiln_call, outputs) == 40);
static_assert(offsetof(opkiln_run_options, workspace_size) == 24);

constexpr opkiln_device cpu{OPKILN_DEVICE_CPU, 0};
constexpr opkiln_dtype float32{OPKILN_DTYPE_FLOAT, 32, 1};

opkiln_value text(const char* name, const char* value) {
  return {name, OPKILN_VALUE_TEXT, {.text = value}};
}
opkiln_value integer(const char* name, std::int64_t value) {
  return {name, OPKILN_VALUE_INTEGER, {.integer = value}};
}
opkiln_value flag(const char* name, bool value) {
  return {name, OPKILN_VALUE_FLAG, {.integer = value ? 1 : 0}};
}

testing::AssertionResult fails(opkiln_status status, opkiln_status expected, Fragments fragments) {
  if (status == expected) return mentions(opkiln_last_error(), fragments);
  return testing::AssertionFailure() << "status " << status << ": " << opkiln_last_error();
}

opkiln_status try_request(const char* name, const opkiln_call* call, const Values& options = {}) {
  return opkiln_request(name, call, options.data(), options.size(), nullptr);
}

Json request(const char* name, const opkiln_call* call = nullptr, const Values& options = {}) {
  const char* json = nullptr;
  if (opkiln_request(name, call, options.data(), options.size(), &json) != OPKILN_OK) {
    throw std::runtime_error(opkiln_last_error());
  }
  return Json::parse(json);
}

/// rms_norm of two rows whose root mean squares are 2 and 3.
class CApi : public testing::Test {
 protected:
  OwnedPlan plan(const Values& options = {}) {
    opkiln_plan* made = nullptr;
    EXPECT_EQ(opkiln_plan_create(&call, options.data(), options.size(), &made), OPKILN_OK)
        << opkiln_last_error();
    return {made, opkiln_plan_destroy};
  }
  void make_fake() {
    x.device = y.device = {OPKILN_DEVICE_FAKE, 0};
    x.data = y.data = nullptr;
  }
  void expect_output(const std::array<float, 8>& expected) {
    for (std::size_t i = 0; i < output.size(); ++i) EXPECT_FLOAT_EQ(output[i], expected[i]) << i;
  }

  static constexpr std::array<float, 8> normalised{1, -1, 1, -1, 2, 0, 0, 0};
  alignas(16) std::array<float, 8> input{2, -2, 2, -2, 6, 0, 0, 0};
  alignas(16) std::array<float, 8> output{};
  std::array<std::int64_t, 2> shape{2, 4};
  opkiln_tensor x{input.data(), cpu, 2, float32, shape.data(), nullptr, 0};
  opkiln_tensor y{output.data(), cpu, 2, float32, shape.data(), nullptr, 0};
  std::array<opkiln_value, 2> arguments{
      {{"eps", OPKILN_VALUE_NUMBER, {.number = 0}}, {"x", OPKILN_VALUE_TENSOR, {.tensor = &x}}}};
  opkiln_call call{"rms_norm", arguments.data(), arguments.size(), nullptr, 0, &y, 1};
};

TEST_F(CApi, RunsInOneLine) {
  ASSERT_OK(opkiln_run(&call, nullptr));
  expect_output(normalised);
}

TEST_F(CApi, FollowsStridesAndByteOffset) {
  const std::array<std::int64_t, 2> last_row_first{-4, 1};
  x.strides = last_row_first.data();
  x.byte_offset = 4 * sizeof(float);
  ASSERT_OK(opkiln_run(&call, nullptr));
  expect_output({2, 0, 0, 0, 1, -1, 1, -1});
}

TEST_F(CApi, TakesEmptyTensorsWithoutMemory) {
  shape[0] = 0;
  x.data = y.data = nullptr;
  ASSERT_OK(opkiln_run(&call, nullptr));
}

TEST_F(CApi, TakesAListOfIntegers) {
  const std::array<std::int64_t, 9> sides{-1, 1};
  opkiln_integers block{sides.data(), 2};
  arguments[0] = {"block", OPKILN_VALUE_INTEGERS, {.integers = &block}};
  call = {"quantize_fp8", arguments.data(), arguments.size(), nullptr, 0, nullptr, 0};
  const opkiln_tensor* results = nullptr;
  std::size_t count = 0;
  ASSERT_OK(opkiln_infer(&call, &results, &count));
  ASSERT_EQ(count, 2U);
  EXPECT_EQ(results[1].shape[0], 1);
  EXPECT_EQ(results[1].shape[1], 4);
  block.count = sides.size();
  EXPECT_TRUE(fails(opkiln_infer(&call, &results, &count), OPKILN_ERROR_INVALID_ARGUMENT,
                    {"block", "9 integers, expected at most 8"}));
}

TEST_F(CApi, NumbersDTypesAsTheLibraryDoes) {
  EXPECT_EQ(from_dlpack(OPKILN_DTYPE_BFLOAT, 16, 1), DType::bfloat16);
  EXPECT_EQ(from_dlpack(OPKILN_DTYPE_FLOAT8_E4M3FN, 8, 1), DType::float8_e4m3fn);
  EXPECT_EQ(from_dlpack(OPKILN_DTYPE_INT, 64, 1), DType::int64);
  EXPECT_EQ(from_dlpack(OPKILN_DTYPE_UINT, 8, 1), DType::uint8);
  EXPECT_EQ(from_dlpack(OPKILN_DTYPE_BOOL, 8, 1), DType::boolean);
  EXPECT_EQ(from_dlpack(OPKILN_DTYPE_FLOAT8_E5M2, 8, 1), DType::float8_e5m2);
  EXPECT_EQ(from_dlpack(OPKILN_DTYPE_FLOAT8_E8M0FNU, 8, 1), DType::float8_e8m0fnu);
}

TEST_F(CApi, RefusesMalformedTensors) {
  const auto run_with = [&](void (*damage)(opkiln_tensor&)) {
    opkiln_tensor damaged = x;
    damage(damaged);
    arguments[1].as.tensor = &damaged;
    const opkiln_status status = opkiln_run(&call, nullptr);
    arguments[1].as.tensor = &x;
    return status;
  };
  EXPECT_INVALID(run_with([](auto& t) { t.ndim = 9; }), "[rms_norm] x", "ndim is 9");
  EXPECT_INVALID(run_with([](auto& t) { t.ndim = -1; }), "ndim is -1");
  EXPECT_INVALID(run_with([](auto& t) { t.dtype.bits = 64; }), "64 bits");
  EXPECT_INVALID(run_with([](auto& t) { t.dtype.lanes = 4; }), "4 lanes");
  EXPECT_INVALID(run_with([](auto& t) { t.shape = nullptr; }), "shape is null");
  EXPECT_INVALID(run_with([](auto& t) { t.data = nullptr; }), "data is null");
  EXPECT_INVALID(run_with([](auto& t) { t.device.type = 7; }), "device type is 7");
  EXPECT_INVALID(run_with([](auto& t) { t.device = {OPKILN_DEVICE_CUDA, -1}; }), "index is -1");
  EXPECT_INVALID(run_with([](auto& t) { t.device.type = OPKILN_DEVICE_FAKE; }), "fake");
  y.ndim = 9;
  EXPECT_INVALID(opkiln_run(&call, nullptr), "[rms_norm] outputs[0]");
  y.ndim = 2;
  shape[0] = -2;
  EXPECT_INVALID(opkiln_run(&call, nullptr), "-2");
  expect_output({});
}

TEST_F(CApi, RefusesMalformedCalls) {
  const auto run_with = [&](const opkiln_value& first) {
    arguments[0] = first;
    return opkiln_run(&call, nullptr);
  };
  EXPECT_INVALID(run_with(integer("epsilon", 1)), "rms_norm", "epsilon");
  EXPECT_INVALID(run_with(text("eps", "small")), "rms_norm", "eps");
  EXPECT_INVALID(run_with(text("eps", nullptr)), "eps", "null");
  EXPECT_INVALID(run_with(integer(nullptr, 1)), "arguments[0]", "null name");
  EXPECT_INVALID(run_with(arguments[1]), "x is given twice");
  EXPECT_INVALID(run_with({"eps", 99, {}}), "tag is 99");
  EXPECT_INVALID(run_with({"weight", OPKILN_VALUE_TENSOR, {}}), "weight", "null");
  ASSERT_OK(run_with({"weight", OPKILN_VALUE_NONE, {}}));

  call.operand_count = 1;
  EXPECT_INVALID(opkiln_run(&call, nullptr), "operands is null");
  call.output_count = 9;
  EXPECT_INVALID(opkiln_run(&call, nullptr), "9 outputs");
  call.op = "rms_nom";
  EXPECT_INVALID(opkiln_run(&call, nullptr), "rms_nom");
  call.op = nullptr;
  EXPECT_INVALID(opkiln_run(&call, nullptr), "op is null");
}

TEST_F(CApi, RefusesNullPointers) {
  opkiln_plan* made = nullptr;
  EXPECT_INVALID(opkiln_run(nullptr, nullptr), "call is null");
  EXPECT_INVALID(opkiln_infer(&call, nullptr, nullptr), "results is null");
  EXPECT_INVALID(opkiln_plan_create(&call, nullptr, 0, nullptr), "plan is null");
  EXPECT_INVALID(opkiln_plan_create(&call, nullptr, 1, &made), "options is null");
  EXPECT_INVALID(opkiln_plan_describe(nullptr, nullptr, nullptr), "plan is null");
  EXPECT_INVALID(opkiln_plan_initialize_workspace(nullptr, nullptr), "plan is null");
  EXPECT_INVALID(opkiln_plan_run(nullptr, &x, 1, &y, 1, nullptr), "plan is null");
  EXPECT_INVALID(opkiln_plan_run(plan().get(), nullptr, 1, &y, 1, nullptr), "inputs is null");
  EXPECT_INVALID(opkiln_plan_run_call(nullptr, &call, nullptr), "plan is null");
  EXPECT_INVALID(try_request(nullptr, nullptr), "request is null");
  EXPECT_INVALID(opkiln_find_device("cpu", nullptr), "device is null");
  EXPECT_INVALID(opkiln_buffer_create(cpu, 1, nullptr, nullptr), "buffer is null");
  EXPECT_INVALID(opkiln_copy(cpu, x.data, nullptr, 1, nullptr), "from is null");
  EXPECT_INVALID(opkiln_fill(cpu, nullptr, 0, 1, nullptr), "to is null");
  EXPECT_INVALID(opkiln_stream_create(cpu, nullptr, nullptr), "stream is null");
  EXPECT_INVALID(opkiln_graph_launch(nullptr), "graph is null");
}

TEST_F(CApi, KeepsOneMessageForEachThread) {
  EXPECT_INVALID(opkiln_run(nullptr, nullptr), "call is null");
  std::thread([] {
    EXPECT_STREQ(opkiln_last_error(), "");
    EXPECT_INVALID(opkiln_graph_launch(nullptr), "graph is null");
  }).join();
  EXPECT_STREQ(opkiln_last_error(), "call is null");
}

TEST_F(CApi, TakesNewerRunOptionsOnlyWhileTheirNewFieldsAreZero) {
  struct {
    opkiln_run_options known;
    std::uint64_t added;
  } options{};
  EXPECT_INVALID(opkiln_run(&call, &options.known), "struct_size is 0");
  options.known.struct_size = sizeof(options);
  ASSERT_OK(opkiln_run(&call, &options.known));
  options.added = 1;
  EXPECT_TRUE(fails(opkiln_run(&call, &options.known), OPKILN_ERROR_UNSUPPORTED, {"newer"}));
}

TEST_F(CApi, InfersFromFakes) {
  make_fake();
  call.output_count = 0;
  x.dtype = {OPKILN_DTYPE_BFLOAT, 16, 1};
  const opkiln_tensor* results = nullptr;
  std::size_t count = 0;
  ASSERT_OK(opkiln_infer(&call, &results, &count));
  ASSERT_EQ(count, 1U);
  EXPECT_EQ(results->device.type, OPKILN_DEVICE_FAKE);
  EXPECT_EQ(results->dtype.code, OPKILN_DTYPE_BFLOAT);
  EXPECT_TRUE(std::ranges::equal(std::span(results->shape, results->ndim), shape));
  EXPECT_EQ(results->strides[0], 4);
  EXPECT_EQ(request("roofline", &call)["bytes"], 2 * 8 * 2);
}

TEST_F(CApi, PlansFromFakesAndRunsSmallerSizesWithoutAllocating) {
  const opkiln_tensor real_x = x;
  const opkiln_tensor real_y = y;
  make_fake();
  shape[0] = 100;
  const OwnedPlan exact = plan({text("target", "cpu")});
  const OwnedPlan ranged = plan({text("target", "cpu"), flag("up_to", true)});
  shape[0] = 2;
  x = real_x;
  y = real_y;
  EXPECT_NE(opkiln_plan_run(exact.get(), &x, 1, &y, 1, nullptr), OPKILN_OK);
  ASSERT_OK(opkiln_plan_initialize_workspace(ranged.get(), nullptr));
  EXPECT_EQ(
      allocations_in([&] { ASSERT_OK(opkiln_plan_run(ranged.get(), &x, 1, &y, 1, nullptr)); }), 0);
  expect_output(normalised);
}

TEST_F(CApi, RunsAPlanWithNewNumbersWithoutAllocating) {
  const OwnedPlan planned = plan();
  arguments[0].as.number = 12;
  EXPECT_EQ(allocations_in([&] { ASSERT_OK(opkiln_plan_run_call(planned.get(), &call, nullptr)); }),
            0);
  EXPECT_FLOAT_EQ(output[0], 0.5F);
  call.op = "layer_norm";
  EXPECT_NE(opkiln_plan_run_call(planned.get(), &call, nullptr), OPKILN_OK);
}

TEST_F(CApi, PlansEachKernelThatExplainSupports) {
  const Json verdicts = request("explain", &call);
  ASSERT_EQ(verdicts.at(0)["supported"], true);
  for (const Json& verdict : verdicts) {
    if (verdict["supported"] == false) continue;
    const std::string name = verdict["name"];
    const char* kernel = nullptr;
    std::size_t workspace_size = 1;
    ASSERT_OK(
        opkiln_plan_describe(plan({text("kernel", name.c_str())}).get(), &kernel, &workspace_size));
    EXPECT_EQ(kernel, name);
    EXPECT_EQ(verdict["workspace_size"], workspace_size);
  }
}

TEST_F(CApi, RefusesUnknownRequestsAndOptions) {
  EXPECT_INVALID(try_request("explane", &call), "explane", "explain");
  EXPECT_INVALID(try_request("explain", &call, {text("taget", "cpu")}), "taget", "takes target");
  EXPECT_INVALID(try_request("explain", &call, {integer("target", 90)}), "integer",
                 "expected text");
  EXPECT_INVALID(try_request("explain", nullptr), "call is null");
  EXPECT_INVALID(try_request("stats", &call), "takes no call");
  EXPECT_INVALID(try_request("op", nullptr), "needs the option op");
  EXPECT_INVALID(try_request("options", nullptr, {integer("sm_limit", 1LL << 32)}), "4294967296");
}

TEST_F(CApi, DescribesTheLibrary) {
  EXPECT_EQ(request("version")["abi_version"], opkiln_abi_version());
  EXPECT_EQ(request("doctor").at(0)["ok"], true);
  EXPECT_EQ(request("target", nullptr, {text("target", "9.0")})["name"], "sm_90a");
  const Json names = request("ops");
  EXPECT_EQ(std::count(names.begin(), names.end(), "rms_norm"), 1);

  const Json op = request("op", nullptr, {text("op", "rms_norm")});
  EXPECT_EQ(op["parameters"][0]["dtypes"], Json({"bfloat16", "float16", "float32"}));
  EXPECT_EQ(op["parameters"][2]["default"], 1e-6);
  const std::string workload = op["workloads"].at(0);
  const Json example =
      request("example", nullptr,
              {text("op", "rms_norm"), text("workload", workload.c_str()), integer("axes.n", 24)});
  EXPECT_EQ(example["arguments"]["x"]["shape"].back(), 24);
}

TEST_F(CApi, ChangesOnlyTheGivenOptionsOfThisThread) {
  std::thread([&] {
    request("options", nullptr, {flag("pdl", false), text("kernels.rms_norm", "imagined")});
    EXPECT_NE(opkiln_run(&call, nullptr), OPKILN_OK);
    EXPECT_TRUE(mentions(opkiln_last_error(), {"imagined"}));
    EXPECT_EQ(request("options", nullptr, {{"kernels.rms_norm", OPKILN_VALUE_NONE, {}}})["pdl"],
              false);
    ASSERT_OK(opkiln_run(&call, nullptr));
  }).join();
  EXPECT_EQ(request("options")["pdl"], true);
}

TEST_F(CApi, CompilesAndSavesAnArtifactWithoutAGpu) {
  make_fake();
  const std::string path = scratch_folder() / "kernel";
  const Values options{text("target", "sm_90"), text("path", path.c_str())};
  EXPECT_TRUE(fails(try_request("artifact", nullptr, {options[1]}), OPKILN_ERROR_IO, {path}));
  if (try_request("compile", &call, options) == OPKILN_ERROR_UNAVAILABLE) {
    GTEST_SKIP() << opkiln_last_error();
  }
  const Json before = request("stats");
  const Json compiled = request("compile", &call, options);
  EXPECT_GT(request("stats")["cache_hits"], before["cache_hits"]);
  EXPECT_EQ(compiled["target"], "sm_90a");
  EXPECT_GT(compiled["cubin_bytes"], 0);
  EXPECT_EQ(request("artifact", nullptr, {options[1]}), compiled);
}

TEST_F(CApi, ReachesTheHarness) {
  const auto before = input;
  request("fill_random", &call, {integer("seed", 7)});
  EXPECT_NE(input, before);
  const Json report = request("check", &call);
  EXPECT_EQ(report["passed"], true);
  EXPECT_EQ(report["elements_compared"], 8);
  make_fake();
  test::in_new_process({{"OPKILN_CACHE_DIR", test::scratch_folder()}}, [&] {
    const std::string winner = request("autotune", &call, {text("device", "cpu")})["kernel"];
    const Json profile =
        request("profile", &call, {text("device", "cpu"), text("kernel", winner.c_str())});
    EXPECT_EQ(profile["kernel"], winner);
    EXPECT_TRUE(profile["microseconds"].is_number());
  });
}

TEST_F(CApi, ReplaysAGraphOnTheBestDevice) {
  opkiln_stream* stream = nullptr;
  opkiln_buffer* buffer = nullptr;
  opkiln_graph* graph = nullptr;
  opkiln_run_options options{.struct_size = sizeof(options)};
  ASSERT_OK(opkiln_find_device(nullptr, &x.device));
  ASSERT_OK(opkiln_stream_create(x.device, &stream, &options.stream));
  ASSERT_OK(opkiln_buffer_create(x.device, sizeof(input), &buffer, &x.data));
  y = x;
  const OwnedPlan planned = plan();
  std::function work = [&] { return opkiln_plan_run(planned.get(), &x, 1, &y, 1, &options); };
  const auto call_work = [](void* context) { return (*static_cast<decltype(work)*>(context))(); };
  ASSERT_OK(opkiln_graph_create(stream, call_work, &work, &graph));

  ASSERT_OK(opkiln_copy(x.device, x.data, input.data(), sizeof(input), options.stream));
  ASSERT_OK(opkiln_graph_launch(graph));
  ASSERT_OK(opkiln_fill(x.device, x.data, 0, sizeof(float), options.stream));
  ASSERT_OK(opkiln_copy(x.device, output.data(), x.data, sizeof(output), options.stream));
  ASSERT_OK(opkiln_synchronize(x.device, options.stream));
  expect_output({0, -1, 1, -1, 2, 0, 0, 0});
  opkiln_graph_destroy(graph);

  // A GPU meets the failure as it captures, and the CPU as it launches.
  work = [] { return opkiln_run(nullptr, nullptr); };
  const opkiln_status status = opkiln_graph_create(stream, call_work, &work, &graph);
  EXPECT_INVALID(status == OPKILN_OK ? opkiln_graph_launch(graph) : status, "call is null");
  opkiln_graph_destroy(graph);
  opkiln_buffer_destroy(buffer);
  opkiln_stream_destroy(stream);
}

}  // namespace
}  // namespace opkiln::test

#include "opkiln/program.hpp"

#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>

#include "opkiln/internal/interceptor.hpp"
#include "opkiln/opkiln.h"
#include "opkiln/selection.hpp"
#include "program/contents.hpp"
#include "storage/sealed_file.hpp"
#include "tests/runtime/cpu_affine.hpp"
#include "tests/support/allocations.hpp"
#include "tests/support/expect.hpp"
#include "tests/support/process.hpp"

namespace opkiln::test {
namespace {

class CpuProgram : public testing::Test {
 protected:
  using Memory = std::array<float, 256>;

  CpuProgram() {
    std::iota(input.begin(), input.end(), 0.0F);
    provide_cpu(op, {.name = "general"}, {.workspace_per_row = 64, .zeroed_bytes = 20});
  }

  static Tensor view(const Memory& memory, std::int64_t rows) {
    return Tensor::view(memory.data(), DType::float32, {rows, 8});
  }
  /// Doubles its input three times. The list for 32 rows is recorded from a fake.
  [[nodiscard]] Program recorded() const {
    const auto function = [&](Recorder& recorder, std::span<const Tensor> inputs) {
      Tensor x = inputs[0];
      for (int i = 0; i < 3; ++i) {
        const Tensor y = recorder.empty(x.shape, x.dtype);
        run(Call(op).set("x", x).set("factor", 2.0).add_output(y));
        x = y;
      }
      return std::vector{x};
    };
    return record(function, {view(input, 4)}, {.also = {{view(input, 32).as_fake()}}});
  }

  alignas(16) Memory input{};
  alignas(16) Memory output{};
  alignas(16) std::array<char, 8192> workspace{};
  const Op& op = affine::add();
};

TEST_F(CpuProgram, RunsEachListWithoutAllocatingAndKeepsCountersZero) {
  const Program program = recorded();
  const RunOptions options{.workspace = workspace.data(), .workspace_size = workspace.size()};
  workspace.fill('x');
  program.prepare(Device::cpu());
  program.initialize_workspace(Device::cpu(), options);
  for (const std::int64_t rows : {4, 32, 4}) {
    const std::array in{view(input, rows)};
    const std::array out{view(output, rows)};
    EXPECT_EQ(allocations_in([&] { program.run(in, out, options); }), 0);
    EXPECT_EQ(output[(8 * rows) - 1], 8 * input[(8 * rows) - 1]);
  }
  const auto& kernel = dynamic_cast<const CpuAffine&>(find_kernel(op, Target::cpu(), "general"));
  EXPECT_EQ(kernel.runs, 3 + 9);
  EXPECT_EQ(kernel.runs_on_dirty_counters, 0);
}

TEST_F(CpuProgram, LoadsAndRunsThroughTheCAbi) {
  const std::string path = scratch_folder() / "affine.okp";
  recorded().save(path);
  opkiln_program* program = nullptr;
  ASSERT_EQ(opkiln_program_load(path.c_str(), nullptr, 0, &program), OPKILN_OK);
  const std::array<std::int64_t, 2> shape{4, 8};
  const opkiln_device cpu{OPKILN_DEVICE_CPU, 0};
  const opkiln_tensor x{input.data(), cpu, 2, {OPKILN_DTYPE_FLOAT, 32, 1}, shape.data()};
  const opkiln_tensor* wanted = nullptr;
  std::size_t count = 0;
  ASSERT_EQ(opkiln_program_infer(program, &x, 1, &wanted, &count), OPKILN_OK);
  ASSERT_EQ(count, 1);
  opkiln_tensor y = *wanted;
  y.data = output.data();
  y.device = cpu;
  opkiln_run_options options{sizeof options, nullptr, workspace.data()};
  EXPECT_EQ(opkiln_program_prepare(program, cpu, &options.workspace_size), OPKILN_OK);
  EXPECT_EQ(opkiln_program_initialize_workspace(program, cpu, &options), OPKILN_OK);
  EXPECT_EQ(opkiln_program_run(program, &x, 1, &y, 1, &options), OPKILN_OK);
  EXPECT_EQ(output[31], 8 * 31);
  EXPECT_EQ(opkiln_program_run(program, &x, 1, &x, 1, &options), OPKILN_ERROR_INVALID_ARGUMENT);
  opkiln_program_destroy(program);
}

void write_map(const std::string& path, int version, const nlohmann::json& map) {
  std::string payload;
  nlohmann::json::to_cbor(map, payload);
  write_sealed(path, {"program", version}, payload);
}

/// Saves the program with a JSON Patch applied, and loads it again.
Program patched(const Program& program, const nlohmann::json& patch) {
  const std::string path = scratch_folder() / "patched.okp";
  program.save(path);
  nlohmann::json map = nlohmann::json::from_cbor(read_sealed(path, {"program", 2}));
  write_map(path, 2, map.patch(patch));
  return Program::load(path);
}

/// A patch that sets values of the first launch list.
nlohmann::json setting(const std::map<std::string, nlohmann::json>& values) {
  nlohmann::json patch;
  for (const auto& [pointer, value] : values) {
    patch.push_back({{"op", "replace"}, {"path", "/lists/0/" + pointer}, {"value", value}});
  }
  return patch;
}

TEST_F(CpuProgram, RefusesAFileThatPointsOutsideItsMemory) {
  for (const std::string field : {"offset", "index"}) {
    EXPECT_ERROR(patched(recorded(), setting({{"steps/1/tensors/0/" + field, 100}})), io,
                 "patched.okp", "out of range");
  }
  EXPECT_ERROR(patched(recorded(), setting({{"steps/1/tensors/0/offset", ~0ULL}})), io,
               "offset is 18446744073709551615, expected a whole number");
}

TEST_F(CpuProgram, RefusesAFileThatBindsOtherTensorsThanItsCallsTake) {
  const auto load = [&](const std::map<std::string, nlohmann::json>& values) {
    patched(recorded(), setting(values));
  };
  EXPECT_ERROR(load({{"steps/1/tensors/1/argument", "x"}}), io, "a tensor's slot");
  EXPECT_ERROR(load({{"steps/1/tensors/0/argument", "bias"}}), io, "a tensor's slot");
  EXPECT_ERROR(load({{"intermediate_bytes/0", 256}, {"steps/1/tensors/0/offset", 4}}), io,
               "alignment of a view of intermediate 0");
  EXPECT_ERROR(load({{"inputs/0/alignment", 4}}), io, "alignment of a view of input 0");
  EXPECT_ERROR(load({{"steps/1/tensors/0/layout/alignment", 4}}), io, "x of affine");
  EXPECT_ERROR(load({{"steps/0/tensors/1/in", "input"}}), io, "writes input 0");
  EXPECT_ERROR(load({{"steps/0/tensors/1/in", "input"}, {"steps/0/tensors/1/written", false}}), io,
               "out of affine");
}

TEST_F(CpuProgram, TakesItsNumbersFromItsCalls) {
  const Program program = patched(recorded(), setting({{"steps/0/numbers/0/argument", "x"}}));
  program.run(std::array{view(input, 4)}, std::array{view(output, 4)},
              {.workspace = workspace.data(), .workspace_size = workspace.size()});
  EXPECT_EQ(output[31], 8 * input[31]);
}

TEST(GpuProgram, RefusesALaunchThatNoDriverCouldBeAskedAbout) {
  const auto make = [](void (*change)(Launch&)) {
    Launch launch;
    launch.parameters(128);
    launch.patches.push_back({.kind = Patch::Kind::tensor_map});
    launch.tensor_maps.push_back({.shape = {8, 8}, .strides = {1, 8}, .box = {8, 8}});
    change(launch);
    program::validate(
        {.target = Target::cuda(90),
         .artifacts = {std::make_shared<const Artifact>(Artifact{.entries = {"entry"}})},
         .lists = {{.steps = {{.launches = {launch}}}}}});
  };
  EXPECT_NO_THROW(make([](Launch& /*launch*/) {}));
  EXPECT_ERROR(make([](Launch& launch) { launch.patches[0].offset = 64; }), invalid_argument,
               "parameter");
  EXPECT_ERROR(make([](Launch& launch) { launch.tensor_maps[0].strides[1] = 1LL << 62; }),
               invalid_argument, "stride");
  EXPECT_ERROR(make([](Launch& launch) { launch.cluster.x = 1U << 31U; }), invalid_argument,
               "cluster");
  EXPECT_ERROR(make([](Launch& launch) { launch.block.y = 0; }), invalid_argument, "block");
}

TEST_F(CpuProgram, NamesItsArgumentsAndMigratesTheSlotsOfFormat1) {
  const auto function = [](Recorder& recorder, std::span<const Tensor> inputs) {
    const Tensor y = recorder.empty(inputs[0].shape, inputs[0].dtype);
    Call call(registry().op("elementwise"));
    call.set("expression", std::string_view("x * by"));
    run(call.add_operand("x", inputs[0]).add_operand("by", 3.0).add_output(y));
    return std::vector{y};
  };
  const std::string path = scratch_folder() / "earlier.okp";
  record(function, {view(input, 4)}).save(path);
  nlohmann::json map = nlohmann::json::from_cbor(read_sealed(path, {"program", 2}));
  nlohmann::json& step = map["lists"][0]["steps"][0];
  const auto number = [](nlohmann::json& argument, const char* name, int slot) {
    EXPECT_EQ(argument["argument"], name);
    argument.erase("argument");
    argument["slot"] = slot;
  };
  // Results began at 32, and these operands sit where an op with fewer parameters would have them.
  number(step["tensors"][0], "operand x", 1);
  number(step["numbers"][0], "operand by", 2);
  number(step["tensors"][1], "out", 32);
  write_map(path, 1, map);
  Program::load(path).save(path);
  EXPECT_NE(read_sealed(path, {"program", 2}).find("operand x"), std::string::npos);
  Program::load(path).run(std::array{view(input, 4)}, std::array{view(output, 4)},
                          {.workspace = workspace.data(), .workspace_size = workspace.size()});
  EXPECT_EQ(output[31], 3 * 31);
}

TEST_F(CpuProgram, RefusesACopyBetweenCalls) {
  const auto function = [&](Recorder& /*recorder*/, std::span<const Tensor> inputs) {
    copy_bytes(Device::cpu(), inputs[0].data, output.data(), 4);
    return std::vector<Tensor>();
  };
  EXPECT_ERROR(record(function, {view(input, 4)}), invalid_argument, "input 0 is written");
  EXPECT_EQ(Interceptor::current(), nullptr);
}

}  // namespace
}  // namespace opkiln::test

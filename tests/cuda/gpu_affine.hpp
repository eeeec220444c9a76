// An outside provider's CUDA kernel, and a fixture that runs it on the stand-in driver.
#pragma once

#include <dlfcn.h>

#include <random>
#include <stdexcept>

#include "opkiln/cuda_kernel.hpp"
#include "opkiln/options.hpp"
#include "opkiln/plan.hpp"
#include "opkiln/selection.hpp"
#include "tests/standin/standin.hpp"
#include "tests/support/affine.hpp"
#include "tests/support/expect.hpp"

namespace opkiln::test {

inline constexpr Device h100 = Device::cuda(0);
inline constexpr Device a100 = Device::cuda(1);

inline standin::Control& driver() {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  static void* const entry = library != nullptr ? dlsym(library, "standin_control") : nullptr;
  if (entry == nullptr) throw std::runtime_error("put the stand-in's folder on LD_LIBRARY_PATH");
  return *reinterpret_cast<decltype(&standin_control)>(entry)();
}

struct GpuAffineParameters {
  struct alignas(64) Map {
    standin::TensorMap contents;
    std::array<char, 128 - sizeof(standin::TensorMap)> padding;
  };
  Map x_map;
  const float* x;
  const float* bias;
  float* y;
  char* workspace;
  float factor;
};

struct GpuAffineSettings {
  /// Goes into the source. By default no cache has seen it.
  std::string salt =
      std::to_string(std::random_device()()) + std::to_string(std::random_device()());
  double cost = 1;
  std::int64_t most_rows = std::numeric_limits<std::int64_t>::max();
  std::size_t workspace_bytes = 0;
  /// Changes a launch of one 1,024-thread block for each row.
  std::function<void(Launch&)> adjust = [](Launch&) {};
  bool uses_tensor_map = false;
};

class GpuAffine : public CudaKernel {
 public:
  static constexpr std::int64_t workspace_offset = 16;

  GpuAffine(KernelMetadata metadata, GpuAffineSettings settings)
      : CudaKernel(std::move(metadata)), settings_(std::move(settings)) {}

  [[nodiscard]] double estimate(const Problem& /*problem*/,
                                const Target& /*target*/) const override {
    return settings_.cost;
  }
  [[nodiscard]] WorkspaceNeed workspace(const Problem& /*problem*/,
                                        const Target& /*target*/) const override {
    return {settings_.workspace_bytes, settings_.workspace_bytes / 2};
  }
  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    const std::string& name = metadata().name;
    return {.module = "// " + settings_.salt +
                      "\nconstexpr int n = " + std::to_string(problem.axis(affine::n)) + R"(;
                      struct alignas(64) Parameters {
                        char x_map[128];
                        float *x, *bias, *y, *workspace, factor;
                      };
                      extern "C" __global__ void )" +
                      name + R"((Parameters p) {
                        const int i = blockIdx.x * n + threadIdx.x;
                        if (threadIdx.x < n) p.y[i] = p.x[i] * p.factor;
                      })",
            .entries = {name}};
  }
  void describe(const Problem& problem, const Target& /*target*/,
                LaunchList& launches) const override {
    const std::int64_t rows = problem.axis(affine::rows);
    const std::int64_t n = problem.axis(affine::n);
    Launch& launch = launches.emplace_back();
    launch.grid.x = static_cast<std::uint32_t>(rows);
    launch.block.x = 1024;
    auto& parameters = launch.parameters<GpuAffineParameters>();
    launch.bind_pointer(parameters.x, affine::x);
    launch.bind_pointer(parameters.bias, affine::bias);
    launch.bind_pointer(parameters.y, affine::y);
    launch.bind_number(parameters.factor, affine::factor);
    if (settings_.workspace_bytes > 0)
      launch.bind_workspace(parameters.workspace, workspace_offset);
    if (settings_.uses_tensor_map) {
      launch.bind_tensor_map(
          parameters.x_map, affine::x,
          {.dtype = DType::float32, .shape = {n, rows}, .strides = {1, n}, .box = {8, 2}});
    }
    settings_.adjust(launch);
  }

 private:
  Status accepts(const Problem& problem, const Target& /*target*/) const override {
    if (problem.axis(affine::rows) <= settings_.most_rows) return {};
    return Status::refused("too many rows");
  }

  GpuAffineSettings settings_;
};

/// Touches no driver until a test does, so that a new process can choose its own.
class GpuTest : public testing::Test {
 protected:
  void provide(const GpuAffineSettings& settings = {}, KernelMetadata metadata = {"general"}) {
    metadata.targets = {.backend = Backend::cuda, .oldest = 80};
    affine::provide<GpuAffine>(op, std::move(metadata), settings);
  }
  Tensor tensor(Device device, const Extents& shape, DType dtype = DType::float32) {
    const std::int64_t bytes = Tensor::fake(shape, dtype).byte_range().end;
    return Tensor::view(buffers_.emplace_back(device, bytes).data(), dtype, shape, device);
  }
  Call call(Device device, std::int64_t rows = 4, std::int64_t width = 8) {
    return Call(op)
        .set("x", tensor(device, {rows, width}))
        .add_output(tensor(device, {rows, width}));
  }

  const Op& op = affine::add();

 private:
  std::vector<Buffer> buffers_;
};

/// Starts with an empty log and no current context.
class StandinTest : public GpuTest {
 protected:
  StandinTest() {
    driver().set_device(-1);
    driver().take_launches();
  }

  /// The one launch since the last look.
  static standin::Launch only_launch() {
    const std::vector<standin::Launch> launches = driver().take_launches();
    EXPECT_EQ(launches.size(), 1);
    return launches.at(0);
  }
  static GpuAffineParameters only_parameters() {
    return only_launch().parameters<GpuAffineParameters>();
  }
};

}  // namespace opkiln::test

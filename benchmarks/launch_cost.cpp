// Host time of a C++ call beside a bare cuLaunchKernelEx of the same kernel with the same bytes.
#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <functional>
#include <vector>

#include "opkiln/opkiln.hpp"

namespace {

using opkiln::DType;
using opkiln::Tensor;

#define DRIVER(name) \
  reinterpret_cast<decltype(&(name))>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), #name))

void require(CUresult result) {
  if (result != CUDA_SUCCESS) throw std::runtime_error("driver error " + std::to_string(result));
}

/// The plan's one launch, with everything worked out beforehand.
std::function<void()> bare_launch(const opkiln::Plan& plan, const opkiln::Call& call,
                                  opkiln::StreamHandle stream) {
  const opkiln::Target target = opkiln::target_of(plan.device());
  const auto artifact = opkiln::compile(plan.kernel(), plan.problem(), target);
  opkiln::LaunchList launches;
  dynamic_cast<const opkiln::CudaKernel&>(plan.kernel()).describe(plan.problem(), target, launches);
  const opkiln::Launch& launch = launches[0];
  std::vector bytes(launch.parameter_bytes().begin(), launch.parameter_bytes().end());
  for (const opkiln::Patch& patch : launch.patches) {
    if (const Tensor* tensor = call.find_tensor(patch.slot)) {
      std::memcpy(&bytes[patch.offset], static_cast<const void*>(&tensor->data), sizeof(void*));
    }
  }
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  require(DRIVER(cuModuleLoadData)(&module, artifact->cubin.data()));
  require(DRIVER(cuModuleGetFunction)(&function, module, artifact->entries[0].c_str()));
  CUlaunchAttribute pdl{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  pdl.value.programmaticStreamSerializationAllowed = 1;
  CUlaunchConfig config{
      launch.grid.x, 1, 1, launch.block.x, 1, 1, 0, static_cast<CUstream>(stream)};
  config.numAttrs = target.supports_pdl() ? 1 : 0;
  return [=, launch_kernel = DRIVER(cuLaunchKernelEx)]() mutable {
    void* parameter = bytes.data();
    config.attrs = &pdl;
    require(launch_kernel(&config, function, &parameter, nullptr));
  };
}

struct Contender {
  const char* name;
  std::function<void()> call;
  std::vector<double> microseconds;
};

void measure() {
  constexpr int calls = 500;
  constexpr int rounds = 41;
  constexpr std::int64_t n = 1536;
  const opkiln::Device device = opkiln::current_gpu();
  CUcontext context = nullptr;
  require(DRIVER(cuDevicePrimaryCtxRetain)(&context, device.index));
  require(DRIVER(cuCtxSetCurrent)(context));

  const opkiln::Buffer memory(device, 6 * n);
  const Tensor x = Tensor::view(memory.data(), DType::bfloat16, {1, n}, device);
  const Tensor weight = Tensor::view(memory.data() + (2 * n), DType::bfloat16, {n}, device);
  const Tensor y = Tensor::view(memory.data() + (4 * n), DType::bfloat16, {1, n}, device);
  opkiln::Call call = opkiln::make_call(opkiln::RmsNormArguments{.x = x, .weight = weight});
  call.add_output(y);
  opkiln::fill_random(call);
  const opkiln::Plan plan{opkiln::Problem(call)};
  Tensor tall = x;
  tall.shape[0] = 4096;
  const opkiln::Plan ranged(
      opkiln::Problem(opkiln::make_call(opkiln::RmsNormArguments{.x = tall, .weight = weight})),
      {.up_to = true});

  // On the default stream, as PyTorch's calls are.
  std::vector<Contender> contenders{
      {"a bare launch", bare_launch(plan, call, nullptr)},
      {"a plan", [&] { plan.run({x, weight}, {y}); }},
      {"a plan for a range of sizes", [&] { ranged.run({x, weight}, {y}); }},
      {"the one-line call", [&] { opkiln::rms_norm({.x = x, .weight = weight}, y); }},
  };
  for (int round = 0; round < rounds; ++round) {
    for (Contender& contender : contenders) {
      opkiln::synchronize(device);
      const auto start = std::chrono::steady_clock::now();
      for (int i = 0; i < calls; ++i) contender.call();
      const std::chrono::duration<double, std::micro> took =
          std::chrono::steady_clock::now() - start;
      contender.microseconds.push_back(took.count() / calls);
    }
  }
  opkiln::synchronize(device);
  for (Contender& contender : contenders) {
    std::ranges::sort(contender.microseconds);
    std::printf("%s: %.2f µs\n", contender.name, contender.microseconds[rounds / 2]);
  }
}

}  // namespace

int main() {
  try {
    measure();
    return 0;
  } catch (const std::exception& error) {
    static_cast<void>(std::fprintf(stderr, "%s\n", error.what()));
    return 1;
  }
}

#include "cuda/nvidia/driver.hpp"

#include <dlfcn.h>

#include <array>
#include <deque>

#include "core/fail.hpp"

namespace opkiln::cuda {
namespace {

constexpr int oldest_driver = 12000;
constexpr const char* upgrade_cure =
    "Install NVIDIA's driver 525 or later (CUDA 12.0); in a container, pass the GPU through. "
    "Until then opkiln runs on the CPU.";

std::string describe(const Driver& api, CUresult result) {
  const char* name = nullptr;
  const char* words = nullptr;
  api.cuGetErrorName(result, &name);
  api.cuGetErrorString(result, &words);
  if (name == nullptr || words == nullptr) return fmt::format("error {}", static_cast<int>(result));
  return fmt::format("{} ({})", words, name);
}

struct Binding {
  Binding() {
    void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) {
      finding = {"driver", false, "libcuda.so.1 was not found", upgrade_cure};
      return;
    }
    decltype(&::cuDriverGetVersion) get_version = nullptr;
    if (resolve(library, "cuDriverGetVersion", get_version)) get_version(&version);
    const std::string name = fmt::format("CUDA {}.{}", version / 1000, version % 1000 / 10);
    if (version < oldest_driver || !resolve_all(library)) {
      finding = {"driver", false, "the driver is too old: " + name, upgrade_cure};
      return;
    }
    CUresult result = api.cuInit(0);
    if (result == CUDA_SUCCESS) result = find_gpus();
    if (result != CUDA_SUCCESS) {
      gpus.clear();
      finding = {"driver", false, fmt::format("{} finds no GPU: {}", name, describe(api, result)),
                 "Check that nvidia-smi lists the GPU and that CUDA_VISIBLE_DEVICES does not hide "
                 "it. Until then opkiln runs on the CPU."};
      return;
    }
    finding = {"driver", true, name};
  }

  template <class Function>
  static bool resolve(void* library, const char* name, Function& function) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    return function != nullptr;
  }

  bool resolve_all(void* library) {
    bool complete = true;
#define OPKILN_SYMBOL(name) #name
#define OPKILN_RESOLVE(name) complete &= resolve(library, OPKILN_SYMBOL(name), api.name);
    OPKILN_DRIVER_FUNCTIONS(OPKILN_RESOLVE)
    OPKILN_RESOLVE(cuEventElapsedTime)
#undef OPKILN_RESOLVE
#undef OPKILN_SYMBOL
    return complete;
  }

  CUresult find_gpus() {
    int count = 0;
    CUresult result = api.cuDeviceGetCount(&count);
    for (int index = 0; index < count && result == CUDA_SUCCESS; ++index) {
      Gpu& gpu = gpus.emplace_back();
      result = api.cuDeviceGet(&gpu.handle, index);
      const auto attribute = [&](CUdevice_attribute which) {
        int value = 0;
        if (result == CUDA_SUCCESS) result = api.cuDeviceGetAttribute(&value, which, gpu.handle);
        return value;
      };
      gpu.target = {Backend::cuda,
                    (10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)) +
                        attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
                    attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
                    attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN), index};
    }
    return result == CUDA_SUCCESS && count == 0 ? CUDA_ERROR_NO_DEVICE : result;
  }

  Driver api;
  int version = 0;
  Finding finding;
  std::deque<Gpu> gpus;
};

Binding& binding() {
  static auto* const instance = new Binding;  // Never destroyed: threads may outlive main.
  return *instance;
}

Gpu& gpu_at(int device) {
  driver();
  if (device < 0 || device >= device_count()) {
    fail(ErrorCode::invalid_argument, "there is no cuda:{}; this process sees {} GPU(s)", device,
         device_count());
  }
  return binding().gpus[static_cast<std::size_t>(device)];
}

void activate(Gpu& gpu) {
  const Driver& api = driver();
  check(api.cuDevicePrimaryCtxRetain(&gpu.context, gpu.handle), "opening the device");
  const ContextGuard guard(gpu);
  const RelaxedCapture relaxed;
  CUdeviceptr buffer = 0;
  check(api.cuMemAlloc(&buffer, all_ones_bytes), "allocating");
  // On a stream of its own, because the caller's may be capturing.
  CUstream stream = nullptr;
  check(api.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "creating a stream");
  CUresult result = api.cuMemsetD8Async(buffer, 0xff, all_ones_bytes, stream);
  if (result == CUDA_SUCCESS) result = api.cuStreamSynchronize(stream);
  api.cuStreamDestroy(stream);
  check(result, "filling memory");
  gpu.all_ones = as_pointer(buffer);
}

}  // namespace

const Driver& driver() {
  const Binding& loaded = binding();
  if (!loaded.finding.ok) {
    fail(ErrorCode::unavailable, "CUDA is unavailable: {}. {}", loaded.finding.state,
         loaded.finding.cure);
  }
  return loaded.api;
}

void throw_driver_error(CUresult result, const char* doing) {
  fail(result == CUDA_ERROR_OUT_OF_MEMORY ? ErrorCode::out_of_memory : ErrorCode::device,
       "CUDA failed while {}: {}", doing, describe(driver(), result));
}

const Gpu& active_gpu(int device) {
  Gpu& gpu = gpu_at(device);
  std::call_once(gpu.activated, activate, gpu);
  return gpu;
}

const Finding& driver_finding() { return binding().finding; }
int driver_version() { return binding().version; }
int device_count() { return static_cast<int>(binding().gpus.size()); }
Target device_target(int device) { return gpu_at(device).target; }

int current_device() {
  CUcontext context = nullptr;
  check(driver().cuCtxGetCurrent(&context), "reading the current context");
  if (context == nullptr) return 0;
  CUdevice handle = 0;
  check(driver().cuCtxGetDevice(&handle), "reading the current device");
  for (const Gpu& gpu : binding().gpus) {
    if (gpu.handle == handle) return gpu.target.device_index;
  }
  return 0;
}

std::string device_name(int device) {
  std::array<char, 256> name{};
  check(driver().cuDeviceGetName(name.data(), name.size(), gpu_at(device).handle),
        "reading the device's name");
  return name.data();
}

}  // namespace opkiln::cuda

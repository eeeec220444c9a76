#include "cuda/nvidia/driver.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include <array>
#include <deque>

#include "core/fail.hpp"
#include "core/fork.hpp"

namespace opkiln::cuda {
namespace {

constexpr int oldest_driver = 12000;
constexpr const char* upgrade_cure =
    "Install NVIDIA's driver 525 or later (CUDA 12.0); in a container, pass the GPU through. "
    "Until then opkiln runs on the CPU.";
constexpr const char* fork_cure =
    "CUDA does not survive fork(). Fork before anything uses a GPU, or start the child anew, as "
    "Python's `spawn` method does. Until then opkiln runs on the CPU.";

std::string describe(const Driver& api, CUresult result) {
  const char* name = nullptr;
  const char* words = nullptr;
  api.cuGetErrorName(result, &name);
  api.cuGetErrorString(result, &words);
  if (name == nullptr || words == nullptr) return fmt::format("error {}", static_cast<int>(result));
  return fmt::format("{} ({})", words, name);
}

/// Loading it does not start CUDA, so a process that only compiles can fork children that use GPUs.
struct Library {
  Library() {
    handle = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (handle == nullptr) return;
    const auto get_version =
        reinterpret_cast<decltype(&::cuDriverGetVersion)>(dlsym(handle, "cuDriverGetVersion"));
    if (get_version != nullptr) get_version(&version);
  }

  void* handle = nullptr;
  int version = 0;
};

const Library& library() {
  return made_once([] { return Library(); });
}

struct Binding {
  explicit Binding(Finding missing) : finding(std::move(missing)) {}
  explicit Binding(const Library& loaded) {
    const auto [library, version] = loaded;
    if (library == nullptr) {
      finding = {"driver", false, "libcuda.so.1 was not found", upgrade_cure};
      return;
    }
    const std::string name = fmt::format("CUDA {}.{}", version / 1000, version % 1000 / 10);
    if (version < oldest_driver || !resolve_all(library)) {
      finding = {"driver", false, "the driver is too old: " + name, upgrade_cure};
      return;
    }
    CUresult result = api.cuInit(0);
    if (result == CUDA_SUCCESS) result = find_gpus();
    if (result != CUDA_SUCCESS) {
      gpus.clear();
      // This is the driver's answer in a child whose parent started CUDA through another library.
      const bool may_be_child = result == CUDA_ERROR_NOT_INITIALIZED;
      finding = {"driver", false, fmt::format("{} finds no GPU: {}", name, describe(api, result)),
                 may_be_child ? fork_cure
                              : "Check that nvidia-smi lists the GPU and that CUDA_VISIBLE_DEVICES "
                                "does not hide it. Until then opkiln runs on the CPU."};
      return;
    }
    pthread_atfork(nullptr, nullptr, [] { lost_in_fork = true; });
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
  Finding finding;
  std::deque<Gpu> gpus;
};

Binding& binding() {
  if (!lost_in_fork) return made_once([] { return Binding(library()); });
  return made_once([] {
    return Binding(Finding{"driver", false, "this process was forked after its parent started CUDA",
                           fork_cure});
  });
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
  gpu.api = &api;
  check(api.cuDevicePrimaryCtxRetain(&gpu.context, gpu.handle), "opening the device");
  const ContextGuard guard(gpu, Context::primary);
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
  if (!loaded.finding.ok) throw_unavailable();
  return loaded.api;
}

void throw_unavailable() {
  fail(ErrorCode::unavailable, "CUDA is unavailable: {}. {}", driver_finding().state,
       driver_finding().cure);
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
int driver_version() { return library().version; }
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

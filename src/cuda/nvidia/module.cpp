#include <map>

#include "core/fail.hpp"
#include "core/fork.hpp"
#include "cuda/nvidia/driver.hpp"

namespace opkiln::cuda {
namespace {

Module::Entry load_entry(const Gpu& gpu, CUlibrary code, const std::string& name) {
  const Driver& api = driver();
  CUkernel kernel = nullptr;
  check(api.cuLibraryGetKernel(&kernel, code, name.c_str()), "finding a kernel's function");
  // Raised to the limit once, here, so that no launch has to change the function.
  int fixed_bytes = 0;
  check(api.cuKernelGetAttribute(&fixed_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel,
                                 gpu.handle),
        "reading a kernel's attributes");
  check(api.cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                 gpu.target.shared_memory_per_block - fixed_bytes, kernel,
                                 gpu.handle),
        "raising a kernel's shared memory limit");
  CUfunction function = nullptr;
  check(api.cuKernelGetFunction(&function, kernel), "loading a kernel");
  return {kernel, function, fixed_bytes};
}

Module load(const Gpu& gpu, const Artifact& artifact) {
  if (artifact.target != to_string(gpu.target)) {
    fail(ErrorCode::invalid_argument, "the artifact is for {}, but cuda:{} is {}", artifact.target,
         gpu.target.device_index, to_string(gpu.target));
  }
  const ContextGuard guard(gpu, Context::primary);
  const RelaxedCapture relaxed;
  CUlibrary code = nullptr;
  check(driver().cuLibraryLoadData(&code, artifact.cubin.data(), nullptr, nullptr, 0, nullptr,
                                   nullptr, 0),
        "loading a kernel");
  Module module{.gpu = &gpu};
  for (const std::string& name : artifact.entries) {
    module.entries.push_back(load_entry(gpu, code, name));
  }
  return module;
}

}  // namespace

const Module& load_module(int device, const Artifact& artifact) {
  struct Loaded {
    Mutex mutex;
    std::map<std::pair<int, std::string>, Module> modules;
  };
  Loaded& loaded = made_once([] { return Loaded(); });
  const Gpu& gpu = active_gpu(device);
  const std::scoped_lock lock(loaded.mutex);
  const std::pair key(device, artifact.key);
  if (const auto found = loaded.modules.find(key); found != loaded.modules.end()) {
    return found->second;
  }
  return loaded.modules.emplace(key, load(gpu, artifact)).first->second;
}

}  // namespace opkiln::cuda

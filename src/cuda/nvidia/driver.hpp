// The driver's entry points, loaded at run time, and the guards that every use of them needs.
#pragma once

#include <cuda.h>

#include <mutex>

#include "cuda/gpu.hpp"

namespace opkiln::cuda {

// Newer headers rename this one to a symbol that drivers before 12.8 lack.
#undef cuEventElapsedTime

// cuda.h turns some of these names into versioned ones, such as cuMemAlloc_v2.
#define OPKILN_DRIVER_FUNCTIONS(X)               \
  X(cuInit)                                      \
  X(cuGetErrorName)                              \
  X(cuGetErrorString)                            \
  X(cuDeviceGetCount)                            \
  X(cuDeviceGet)                                 \
  X(cuDeviceGetName)                             \
  X(cuDeviceGetAttribute)                        \
  X(cuDevicePrimaryCtxRetain)                    \
  X(cuCtxGetCurrent)                             \
  X(cuCtxGetDevice)                              \
  X(cuCtxPushCurrent)                            \
  X(cuCtxPopCurrent)                             \
  X(cuCtxSynchronize)                            \
  X(cuMemAlloc)                                  \
  X(cuMemFree)                                   \
  X(cuMemcpyAsync)                               \
  X(cuMemsetD8Async)                             \
  X(cuStreamCreate)                              \
  X(cuStreamDestroy)                             \
  X(cuStreamSynchronize)                         \
  X(cuStreamIsCapturing)                         \
  X(cuStreamBeginCapture)                        \
  X(cuStreamEndCapture)                          \
  X(cuThreadExchangeStreamCaptureMode)           \
  X(cuGraphInstantiateWithFlags)                 \
  X(cuGraphLaunch)                               \
  X(cuGraphDestroy)                              \
  X(cuGraphExecDestroy)                          \
  X(cuEventCreate)                               \
  X(cuEventDestroy)                              \
  X(cuEventRecord)                               \
  X(cuEventSynchronize)                          \
  X(cuLibraryLoadData)                           \
  X(cuLibraryGetKernel)                          \
  X(cuKernelGetFunction)                         \
  X(cuKernelGetAttribute)                        \
  X(cuKernelSetAttribute)                        \
  X(cuOccupancyMaxActiveBlocksPerMultiprocessor) \
  X(cuOccupancyMaxActiveClusters)                \
  X(cuTensorMapEncodeTiled)                      \
  X(cuLaunchKernelEx)

struct Driver {
#define OPKILN_DECLARE(name) \
  decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  OPKILN_DRIVER_FUNCTIONS(OPKILN_DECLARE)
#undef OPKILN_DECLARE
  CUresult (*cuEventElapsedTime)(float*, CUevent, CUevent) = nullptr;
};

/// Throws Error(unavailable) with the cure.
const Driver& driver();

/// Set in the child of a process that had started CUDA. Any call of the driver could hang there.
inline constinit bool lost_in_fork = false;

[[noreturn]] void throw_unavailable();
[[noreturn]] void throw_driver_error(CUresult result, const char* doing);

inline void check(CUresult result, const char* doing) {
  if (result != CUDA_SUCCESS) throw_driver_error(result, doing);
}

struct Gpu {
  CUdevice handle = 0;
  Target target;
  std::once_flag activated;
  // Set by active_gpu().
  const Driver* api = nullptr;
  CUcontext context = nullptr;
  void* all_ones = nullptr;  ///< What unused operands point at, so that a stray read gives NaN.
};

/// With its primary context, which is retained on first use.
const Gpu& active_gpu(int device);

enum class Context : bool {
  primary,  ///< For what the library owns, which must outlive any context of the caller's.
  /// For work on the caller's stream. A default stream belongs to the current context, so one that
  /// is on the right device stays current, be it green or made by cuCtxCreate.
  callers,
};

/// Makes a context of the GPU current for a scope, unless it is already.
class ContextGuard {
 public:
  ContextGuard(int device, Context wanted) : ContextGuard(active_gpu(device), wanted) {}
  ContextGuard(const Gpu& gpu, Context wanted) : driver_(*gpu.api) {
    if (lost_in_fork) throw_unavailable();
    CUcontext current = nullptr;
    check(driver_.cuCtxGetCurrent(&current), "reading the current context");
    if (current == gpu.context) return;
    CUdevice device = 0;
    is_primary_ = wanted == Context::primary || current == nullptr ||
                  driver_.cuCtxGetDevice(&device) != CUDA_SUCCESS || device != gpu.handle;
    if (!is_primary_) return;
    check(driver_.cuCtxPushCurrent(gpu.context), "switching to the tensors' device");
    pushed_ = true;
  }
  ContextGuard(const ContextGuard&) = delete;
  ContextGuard& operator=(const ContextGuard&) = delete;
  ~ContextGuard() {
    if (CUcontext popped = nullptr; pushed_) driver_.cuCtxPopCurrent(&popped);
  }

  [[nodiscard]] bool is_primary() const { return is_primary_; }

 private:
  const Driver& driver_;
  bool is_primary_ = true;
  bool pushed_ = false;
};

/// Lets this thread allocate and load code, for a scope, without spoiling a capture in progress.
class RelaxedCapture {
 public:
  RelaxedCapture() : driver_(driver()) { driver_.cuThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { driver_.cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  const Driver& driver_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

inline CUstream as_stream(StreamHandle stream) { return static_cast<CUstream>(stream); }
inline CUdeviceptr as_address(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}
inline void* as_pointer(CUdeviceptr address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace opkiln::cuda

// The stand-in's state, and the rules that its entry points share.
#pragma once

#include <cuda.h>
#include <sys/types.h>

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "standin.hpp"

// cuda.h leaves these types for a driver to define.
struct CUctx_st {
  int device;
  const char* name;
  int architecture;
  int sm_count;
  int shared_bytes_per_block;
};

struct CUgraph_st {
  std::vector<standin::Launch> launches;
};

struct CUstream_st {
  CUcontext context = nullptr;
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  const void* capturer = nullptr;  ///< The state of the thread that began the capture.
  CUgraph_st graph;
};

/// Also stands for a CUkernel, which launches in any context of its device.
struct CUfunc_st {
  CUcontext context = nullptr;
  std::string name;
  std::size_t parameter_size = 0;
  unsigned shared_bytes_allowed = 48 << 10;
  unsigned cluster_size_allowed = 8;
  bool is_kernel = false;
};

struct CUmod_st {
  std::map<std::string, CUfunc_st> functions;
};

namespace standin {

struct Machine {
  Machine();

  std::mutex mutex;
  std::array<CUctx_st, 2> devices{
      {{0, "Stand-in H100", 90, 132, 227 << 10}, {1, "Stand-in A100", 80, 108, 163 << 10}}};
  CUctx_st other_context = devices[0];
  int device_count;
  int version;
  bool initialized = false;
  pid_t initializer = 0;
  std::deque<CUstream_st> streams;
  std::deque<CUmod_st> modules;
  std::deque<CUfunc_st> functions_of_kernels;
  std::map<CUdeviceptr, Allocation> allocations;
  std::atomic<std::size_t> events = 0;
  std::atomic<std::size_t> graphs = 0;  ///< Executable or not.
  std::vector<Launch> log;
};

Machine& machine();

struct ThreadState {
  ThreadState() { contexts.reserve(16); }

  std::vector<CUcontext> contexts;
  CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
};

ThreadState& this_thread();
/// Null if there is none.
CUcontext current_context();
Allocation allocation_at(CUdeviceptr address);

/// Runs `body` under the machine's lock, if a context is current and `stream` belongs to it.
template <class Body>
CUresult in_context(CUstream stream, const Body& body) {
  const std::lock_guard lock(machine().mutex);
  if (!machine().initialized) return CUDA_ERROR_NOT_INITIALIZED;
  if (current_context() == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  if (stream != nullptr && stream->context != current_context()) return CUDA_ERROR_INVALID_HANDLE;
  return body();
}

inline bool is_capturing(CUstream stream) {
  return stream != nullptr && stream->capture != CU_STREAM_CAPTURE_STATUS_NONE;
}

/// For calls that a capture forbids unless the thread is in the relaxed mode. Spoils such captures.
bool violates_capture();

}  // namespace standin

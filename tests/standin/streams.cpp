// Memory, streams, graphs and events. Work is done at once, and a graph keeps only launches.
#include <cstdlib>
#include <utility>

#include "machine.hpp"

using standin::allocation_at;
using standin::current_context;
using standin::in_context;
using standin::is_capturing;
using standin::machine;
using standin::violates_capture;

struct CUgraphExec_st : CUgraph_st {};
struct CUevent_st {};

namespace {

constexpr std::size_t largest_allocation = std::size_t{1} << 30;

void* pointer(CUdeviceptr address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// Host memory is taken on trust.
bool overruns(CUdeviceptr address, std::size_t size) {
  const standin::Allocation allocation = allocation_at(address);
  return allocation.device >= 0 && size > allocation.bytes_left;
}

CUresult succeed() { return CUDA_SUCCESS; }

}  // namespace

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t size) {
  return in_context(nullptr, [&] {
    if (violates_capture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (size == 0) return CUDA_ERROR_INVALID_VALUE;
    void* memory = nullptr;
    if (size > largest_allocation || posix_memalign(&memory, 256, size) != 0) {
      return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *address = reinterpret_cast<CUdeviceptr>(memory);
    machine().allocations[*address] = {current_context()->device, size};
    return CUDA_SUCCESS;
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return in_context(nullptr, [&] {
    if (violates_capture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (machine().allocations.erase(address) == 0) return CUDA_ERROR_INVALID_VALUE;
    std::free(pointer(address));
    return CUDA_SUCCESS;
  });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream) {
  return in_context(stream, [&] {
    if (overruns(to, size) || overruns(from, size)) return CUDA_ERROR_INVALID_VALUE;
    if (!is_capturing(stream)) std::memcpy(pointer(to), pointer(from), size);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, std::size_t size, CUstream stream) {
  return in_context(stream, [&] {
    if (allocation_at(to).device != current_context()->device || overruns(to, size)) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    if (!is_capturing(stream)) std::memset(pointer(to), value, size);
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) {
  return in_context(nullptr, [&] {
    *stream = &machine().streams.emplace_back(CUstream_st{.context = current_context()});
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return in_context(stream, [&] {
    *stream = {};  // It now belongs to no context, so any later use is refused.
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return in_context(stream, [&] {
    if (is_capturing(stream)) stream->capture = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    return is_capturing(stream) || violates_capture() ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
                                                      : CUDA_SUCCESS;
  });
}

CUresult cuCtxSynchronize() { return cuStreamSynchronize(nullptr); }

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return in_context(stream, [&] {
    *status = stream != nullptr ? stream->capture : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return in_context(stream, [&] {
    if (stream == nullptr) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (is_capturing(stream)) return CUDA_ERROR_ILLEGAL_STATE;
    *stream = {stream->context, CU_STREAM_CAPTURE_STATUS_ACTIVE, mode, &standin::this_thread()};
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return in_context(stream, [&] {
    *graph = nullptr;
    if (!is_capturing(stream)) return CUDA_ERROR_ILLEGAL_STATE;
    if (std::exchange(stream->capture, CU_STREAM_CAPTURE_STATUS_NONE) !=
        CU_STREAM_CAPTURE_STATUS_ACTIVE) {
      return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    }
    *graph = new CUgraph_st(stream->graph);
    ++machine().graphs;
    return CUDA_SUCCESS;
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, standin::this_thread().capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph,
                                     unsigned long long /*flags*/) {
  return in_context(nullptr, [&] {
    *executable = new CUgraphExec_st{*graph};
    ++machine().graphs;
    return CUDA_SUCCESS;
  });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return in_context(stream, [&] {
    for (standin::Launch launch : executable->launches) {
      launch.stream = stream;
      launch.captured = false;
      machine().log.push_back(launch);
    }
    return CUDA_SUCCESS;
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  delete graph;
  --machine().graphs;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  delete executable;
  --machine().graphs;
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return in_context(nullptr, [&] {
    *event = new CUevent_st;
    ++machine().events;
    return CUDA_SUCCESS;
  });
}

CUresult cuEventDestroy(CUevent event) {
  delete event;
  --machine().events;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent /*event*/, CUstream stream) { return in_context(stream, succeed); }
CUresult cuEventSynchronize(CUevent /*event*/) { return in_context(nullptr, succeed); }

// The library asks for the unversioned symbol, which every driver has.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent /*start*/, CUevent /*stop*/) {
  *milliseconds = 1;
  return CUDA_SUCCESS;
}

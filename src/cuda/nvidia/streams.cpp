// Memory, streams, events and graphs.
#include "cuda/nvidia/driver.hpp"

namespace opkiln::cuda {
namespace {

/// Owns a driver object, and releases it in its own context. Failures at exit are of no interest.
template <class Object, class Release>
std::shared_ptr<Object> owned(int device, Object* object, Release release) {
  return {object, [context = active_gpu(device).context, &api = driver(), release](Object* held) {
            if (lost_in_fork || api.cuCtxPushCurrent(context) != CUDA_SUCCESS) return;
            const RelaxedCapture relaxed;
            release(held);
            CUcontext popped = nullptr;
            api.cuCtxPopCurrent(&popped);
          }};
}

std::shared_ptr<CUevent_st> create_event(int device) {
  CUevent event = nullptr;
  check(driver().cuEventCreate(&event, CU_EVENT_DEFAULT), "creating an event");
  return owned(device, event, driver().cuEventDestroy);
}

}  // namespace

std::shared_ptr<std::byte> allocate(int device, std::size_t size) {
  const ContextGuard guard(device, Context::primary);
  CUdeviceptr address = 0;
  check(driver().cuMemAlloc(&address, size), "allocating");
  return owned(device, static_cast<std::byte*>(as_pointer(address)),
               [free = driver().cuMemFree](const std::byte* held) { free(as_address(held)); });
}

void copy(int device, void* to, const void* from, std::size_t size, StreamHandle stream) {
  const ContextGuard guard(device, Context::callers);
  check(driver().cuMemcpyAsync(as_address(to), as_address(from), size, as_stream(stream)),
        "copying");
}

void fill(int device, void* to, std::byte value, std::size_t size, StreamHandle stream) {
  const ContextGuard guard(device, Context::callers);
  check(driver().cuMemsetD8Async(as_address(to), static_cast<unsigned char>(value), size,
                                 as_stream(stream)),
        "filling memory");
}

void synchronize(int device, StreamHandle stream) {
  const ContextGuard guard(device, Context::callers);
  check(driver().cuStreamSynchronize(as_stream(stream)), "waiting for a stream");
}

void synchronize_streams(int device) {
  const ContextGuard guard(device, Context::callers);
  check(driver().cuCtxSynchronize(), "waiting for the device");
}

bool is_capturing(int device, StreamHandle stream) {
  const ContextGuard guard(device, Context::callers);
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = driver().cuStreamIsCapturing(as_stream(stream), &status);
  // The default stream answers so while a stream that it synchronises with is being captured.
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return true;
  check(result, "asking whether a stream is being captured");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

std::shared_ptr<void> create_stream(int device) {
  const ContextGuard guard(device, Context::primary);
  CUstream stream = nullptr;
  check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "creating a stream");
  return owned(device, stream, driver().cuStreamDestroy);
}

double time(int device, StreamHandle stream, const std::function<void()>& work) {
  const ContextGuard guard(device, Context::primary);
  const auto start = create_event(device);
  const auto stop = create_event(device);
  check(driver().cuEventRecord(start.get(), as_stream(stream)), "recording an event");
  work();
  check(driver().cuEventRecord(stop.get(), as_stream(stream)), "recording an event");
  check(driver().cuEventSynchronize(stop.get()), "waiting for timed work");
  float milliseconds = 0;
  check(driver().cuEventElapsedTime(&milliseconds, start.get(), stop.get()), "reading a timer");
  return 1e3 * milliseconds;
}

std::shared_ptr<void> capture(int device, StreamHandle stream, const std::function<void()>& work) {
  const Driver& api = driver();
  const ContextGuard guard(device, Context::primary);
  check(api.cuStreamBeginCapture(as_stream(stream), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL),
        "starting a capture");
  CUgraph graph = nullptr;
  try {
    work();
  } catch (...) {
    if (api.cuStreamEndCapture(as_stream(stream), &graph) == CUDA_SUCCESS) {
      api.cuGraphDestroy(graph);
    }
    throw;
  }
  check(api.cuStreamEndCapture(as_stream(stream), &graph), "ending a capture");
  CUgraphExec executable = nullptr;
  const CUresult result = api.cuGraphInstantiateWithFlags(&executable, graph, 0);
  api.cuGraphDestroy(graph);
  check(result, "instantiating a graph");
  return owned(device, executable, api.cuGraphExecDestroy);
}

void launch_graph(int device, void* executable, StreamHandle stream) {
  const ContextGuard guard(device, Context::primary);
  check(driver().cuGraphLaunch(static_cast<CUgraphExec>(executable), as_stream(stream)),
        "launching a graph");
}

}  // namespace opkiln::cuda

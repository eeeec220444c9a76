// The driver's services in the library's own types. nvidia/ implements them, and absent/ refuses
// them in a build without NVIDIA's headers. Each runs on the GPU that it is given, from any thread,
// and leaves the thread's current context as it was. Work on a stream stays in that context, if it
// is one of this GPU's.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "opkiln/artifact.hpp"
#include "opkiln/doctor.hpp"
#include "opkiln/kernel.hpp"
#include "opkiln/launch.hpp"

namespace opkiln::cuda {

/// Loads the driver on first use. Never throws.
const Finding& driver_finding();
/// 13000 for CUDA 13.0; zero without a driver. Unlike the rest, it does not start CUDA.
int driver_version();
int device_count();
int current_device();
std::string device_name(int device);
Target device_target(int device);

std::shared_ptr<std::byte> allocate(int device, std::size_t size);
void copy(int device, void* to, const void* from, std::size_t size, StreamHandle stream);
void fill(int device, void* to, std::byte value, std::size_t size, StreamHandle stream);
void synchronize(int device, StreamHandle stream);
/// Every stream of the context that `synchronize` would use.
void synchronize_streams(int device);
bool is_capturing(int device, StreamHandle stream);
std::shared_ptr<void> create_stream(int device);
double time(int device, StreamHandle stream, const std::function<void()>& work);
std::shared_ptr<void> capture(int device, StreamHandle stream, const std::function<void()>& work);
void launch_graph(int device, void* executable, StreamHandle stream);

/// The size of the buffer that a tensor which a call leaves out points at.
inline constexpr std::size_t all_ones_bytes = 32 << 10;

struct Gpu;

/// An artifact's functions on one device. Never unloaded, since a captured graph may hold them.
struct Module {
  struct Entry {
    void* kernel;    ///< For any context. The driver loads it there at its first launch.
    void* function;  ///< In the primary context, loaded already.
    int static_shared_bytes;
  };

  const Gpu* gpu = nullptr;
  std::vector<Entry> entries;
};

/// Loads once for each device. Works during capture.
const Module& load_module(int device, const Artifact& artifact);

/// Refuses a launch that the device cannot run, or a cooperative one that cannot be resident on
/// `target.sm_count` SMs.
void check_launch(const Module& module, const Launch& launch, const Target& target);
/// Fills in the parameters and launches. Allocates nothing.
void perform(const Module& module, const Launch& launch, const Bindings& bindings, bool pdl,
             StreamHandle stream);

}  // namespace opkiln::cuda

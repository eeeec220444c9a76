// What tests can see and steer of the stand-in driver: a libcuda.so.1 with an H100 as device 0 and
// an A100 as device 1. Its memory is the host's, and it logs launches instead of running them.
//
// STANDIN_DRIVER_VERSION sets the CUDA version that it reports, and STANDIN_DEVICES its devices.
// With STANDIN_PRINT set, it also prints each launch as a line.
#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <string_view>
#include <vector>

namespace standin {

using Dims = std::array<unsigned, 3>;

struct Launch {
  int device = -1;
  bool in_primary_context = true;
  void* stream = nullptr;
  std::string_view function;
  Dims grid{};
  Dims block{};
  Dims cluster{1, 1, 1};
  unsigned shared_bytes = 0;
  bool pdl = false;
  bool cooperative = false;
  bool captured = false;
  std::size_t parameter_size = 0;
  std::array<std::byte, 4096> parameter_bytes{};

  template <class Parameters>
  [[nodiscard]] Parameters parameters() const {
    Parameters parameters;
    std::memcpy(&parameters, parameter_bytes.data(), sizeof(parameters));
    return parameters;
  }
};

struct Allocation {
  int device = -1;  ///< Negative outside device memory.
  std::size_t bytes_left = 0;
};

/// What has been made and not yet destroyed.
struct Resources {
  std::size_t allocations = 0;
  std::size_t modules = 0;
  std::size_t streams = 0;
  std::size_t events = 0;
  std::size_t graphs = 0;

  bool operator==(const Resources&) const = default;
};

/// What a tensor map holds in place of the hardware's encoding.
struct TensorMap {
  const void* address;
  std::array<std::size_t, 2> shape;
  std::size_t row_bytes;
  std::array<unsigned, 2> box;
};

class Control {
 public:
  virtual ~Control() = default;

  /// Empties the log. Logging calls no operator new, so that tests can count the library's.
  virtual std::vector<Launch> take_launches() = 0;
  /// Leaves those of other streams in the log.
  virtual std::vector<Launch> take_launches_on(void* stream) = 0;
  virtual int module_loads() = 0;
  virtual Resources resources() = 0;
  virtual Allocation allocation_at(const void* address) = 0;

  /// The devices of the calling thread's context stack, the current one last.
  virtual std::vector<int> context_stack() = 0;
  /// As cudaSetDevice does; a negative device leaves no context current.
  virtual void set_device(int device) = 0;
  /// Makes another context of device 0 current, as a green one would be.
  virtual void set_other_context() = 0;

  /// In the global mode, the strictest, as PyTorch captures.
  virtual void begin_capture(void* stream) = 0;
  /// False if a forbidden call spoilt the capture.
  virtual bool end_capture(void* stream) = 0;
};

}  // namespace standin

/// Tests find this by dlsym, so that they can also start without the stand-in.
extern "C" standin::Control* standin_control();

// The bytes of a formula's `Arguments`, for the host and for a launch.
#pragma once

#include <array>

#include "core/parameter_writer.hpp"
#include "opkiln/kernel.hpp"

namespace opkiln::formula {

/// Of the struct on a GPU.
std::size_t device_size(const Problem& problem);
void write_for_device(const Problem& problem, ParameterWriter& writer);

/// The struct on the host. Making one allocates nothing.
class HostArguments {
 public:
  /// For a kernel.
  HostArguments(const Problem& problem, const Bindings& bindings, ExactValues* exact = nullptr);
  /// For a reference, whose stores go to `exact`, or for a hook that only reads.
  HostArguments(const Problem& problem, const Call& host, ExactValues* exact = nullptr);

  /// The family's generated struct.
  template <class Arguments>
  [[nodiscard]] const Arguments& as() const noexcept {
    return *static_cast<const Arguments*>(data());
  }
  [[nodiscard]] const void* data() const noexcept { return bytes_.data(); }

 private:
  /// Enough for the most tensors of the most axes that an op can have.
  alignas(8) std::array<std::byte, 16384> bytes_;
};

}  // namespace opkiln::formula

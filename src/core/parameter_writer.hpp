#pragma once

#include <cstring>
#include <span>

#include "opkiln/launch.hpp"

namespace opkiln {

/// Writes, in order, the members of a launch's struct whose source is generated.
class ParameterWriter {
 public:
  ParameterWriter(Launch& launch, std::size_t size)
      : launch_(&launch), bytes_(launch.parameters(size)) {}

  template <class T>
  void put(const T& value) {
    std::memcpy(&bytes_[offset_], &value, sizeof value);
    offset_ += sizeof value;
  }
  void align(std::size_t alignment) { offset_ += (alignment - (offset_ % alignment)) % alignment; }

  /// A member that each run fills in, or that stays zero unless `wanted`.
  void bind(Patch patch, std::size_t size, bool wanted = true) {
    patch.offset = static_cast<std::uint16_t>(offset_);
    if (wanted) launch_->patches.push_back(patch);
    offset_ += size;
  }
  void bind_number(Slot slot, bool wanted) {
    bind({.kind = Patch::Kind::number, .slot = static_cast<std::uint16_t>(slot)}, sizeof(float),
         wanted);
  }
  void bind_map(std::uint16_t slot, const TensorMapSpec& spec) {
    constexpr std::size_t map_bytes = 128;
    const auto index = static_cast<std::uint16_t>(launch_->tensor_maps.size());
    bind({.kind = Patch::Kind::tensor_map, .slot = slot, .tensor_map = index}, map_bytes);
    launch_->tensor_maps.push_back(spec);
  }

 private:
  Launch* launch_;
  std::span<std::byte> bytes_;
  std::size_t offset_ = 0;
};

}  // namespace opkiln

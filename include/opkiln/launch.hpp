// Launches as data. A kernel describes them without touching a GPU; the runtime performs them.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <new>
#include <type_traits>

#include "opkiln/call.hpp"

namespace opkiln {

struct Dim3 {
  std::uint32_t x = 1;
  std::uint32_t y = 1;
  std::uint32_t z = 1;

  [[nodiscard]] std::uint64_t count() const noexcept { return std::uint64_t{x} * y * z; }
};

/// A tiled TMA descriptor over one tensor. Axes run from the contiguous one outward.
struct TensorMapSpec {
  static constexpr std::size_t max_rank = 5;

  DType dtype = DType::bfloat16;
  InlineVector<std::int64_t, max_rank> shape;
  InlineVector<std::int64_t, max_rank> strides;  ///< In elements; the first is 1.
  InlineVector<int, max_rank> box;
  int swizzle_bytes = 0;  ///< 0, 32, 64 or 128.
};

/// A place in the parameter bytes that is filled in on every run.
struct Patch {
  enum class Kind : std::uint8_t { pointer, number, workspace, tensor_map, workspace_map, integer };

  Kind kind = Kind::pointer;
  std::uint16_t offset = 0;
  std::uint16_t slot = 0;
  std::uint16_t tensor_map = 0;   ///< Index into Launch::tensor_maps.
  std::int64_t displacement = 0;  ///< Bytes added to the address.

  [[nodiscard]] bool is_map() const noexcept {
    return kind == Kind::tensor_map || kind == Kind::workspace_map;
  }
  [[nodiscard]] bool is_in_workspace() const noexcept {
    return kind == Kind::workspace || kind == Kind::workspace_map;
  }
};

/// One launch of a function that takes a single struct by value.
class Launch {
 public:
  static constexpr std::size_t max_parameter_bytes = 4096;  ///< What every GPU and driver takes.
  static constexpr std::size_t parameter_alignment = 128;

  std::size_t entry = 0;  ///< Index into KernelSource::entries.
  Dim3 grid;
  Dim3 block;
  Dim3 cluster;
  std::size_t shared_bytes = 0;
  /// The function runs griddepcontrol.wait on every path before it touches mutable memory, so it
  /// may start while the previous kernel finishes.
  bool waits_for_predecessor = false;
  /// Its blocks wait on each other, so it is refused unless the whole grid can be resident.
  bool cooperative = false;

  InlineVector<Patch, 2 * slot_count> patches;
  InlineVector<TensorMapSpec, 8> tensor_maps;

  Launch() noexcept {}  // NOLINT(modernize-use-equals-default): leaves the bytes untouched

  /// Starts the parameter struct, zeroed. Fill its constants, and bind its other fields.
  template <class Parameters>
  Parameters& parameters() {
    static_assert(std::is_trivially_copyable_v<Parameters>);
    static_assert(sizeof(Parameters) <= max_parameter_bytes);
    static_assert(alignof(Parameters) <= parameter_alignment);
    size_ = sizeof(Parameters);
    return *new (bytes_.data()) Parameters{};
  }
  /// The same for a struct that is laid out at run time, whose `patches` the caller appends.
  std::span<std::byte> parameters(std::size_t size) {
    if (size > max_parameter_bytes) throw_capacity_exceeded(max_parameter_bytes);
    size_ = size;
    std::fill_n(bytes_.data(), size, std::byte{0});
    return {bytes_.data(), size};
  }
  /// A tensor that the call leaves out becomes the device's buffer of all-one bits.
  template <class T>
  void bind_pointer(T*& field, Slot slot, std::int64_t displacement = 0) {
    add(Patch::Kind::pointer, &field, slot, displacement);
  }
  void bind_number(float& field, Slot slot) { add(Patch::Kind::number, &field, slot, 0); }
  template <class Integer>
  void bind_integer(Integer& field, Slot slot) {
    static_assert(sizeof(Integer) == sizeof(std::int64_t));
    add(Patch::Kind::integer, &field, slot, 0);
  }
  template <class T>
  void bind_workspace(T*& field, std::int64_t displacement = 0) {
    add(Patch::Kind::workspace, &field, 0, displacement);
  }
  template <class Map>
  void bind_tensor_map(Map& field, Slot slot, const TensorMapSpec& spec,
                       std::int64_t displacement = 0) {
    static_assert(sizeof(Map) == 128 && alignof(Map) >= 64, "not a TMA descriptor");
    add(Patch::Kind::tensor_map, &field, slot, displacement);
    tensor_maps.push_back(spec);
  }
  /// A map over a tensor that the kernel keeps in its workspace.
  template <class Map>
  void bind_workspace_map(Map& field, const TensorMapSpec& spec, std::int64_t displacement = 0) {
    bind_tensor_map(field, 0, spec, displacement);
    patches.back().kind = Patch::Kind::workspace_map;
  }

  [[nodiscard]] std::span<const std::byte> parameter_bytes() const noexcept {
    return {bytes_.data(), size_};
  }

 private:
  void add(Patch::Kind kind, const void* field, Slot slot, std::int64_t displacement) {
    const auto offset = static_cast<const std::byte*>(field) - bytes_.data();
    patches.push_back({kind, static_cast<std::uint16_t>(offset), static_cast<std::uint16_t>(slot),
                       static_cast<std::uint16_t>(tensor_maps.size()), displacement});
  }

  std::size_t size_ = 0;
  alignas(parameter_alignment) std::array<std::byte, max_parameter_bytes> bytes_;
};

inline constexpr std::size_t max_launches = 16;
/// Large, but only the launches in use are ever touched. Pass it by reference.
using LaunchList = InlineVector<Launch, max_launches>;

}  // namespace opkiln

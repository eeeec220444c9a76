// The struct `Arguments` that a tile kernel takes: its declaration, and its bytes for a launch.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "core/members.hpp"
#include "opkiln/cuda_kernel.hpp"

namespace opkiln::declare {

inline constexpr std::size_t max_tiled_tensors = 8;
inline constexpr std::size_t max_scratch_tensors = 8;
inline constexpr std::size_t grid_counter_bytes = 16;

/// What a kernel's definition says of one tensor.
struct TensorChoice {
  const Member* member = nullptr;
  int tiled_axis = -1;  ///< The position of the axis that a shared tile's rows run along.
  int box_rows = 64;
  int alignment = 0;  ///< What `aligned` demands, if it names the tensor.
};

/// A named tensor in the workspace.
struct Scratch {
  std::string_view name;
  Tensor tensor;
  std::int64_t offset = 0;
};

/// What a kernel's definition and target decide about its arguments.
struct ArgumentChoices {
  InlineVector<TensorChoice, slot_count> tensors;
  InlineVector<Scratch, max_scratch_tensors> scratch;
  bool has_tensor_maps = false;
  bool any_layout = false;
};

/// A tensor as a tile::Global shows it: each "name..." is one axis, and a scalar has one element.
struct GlobalView {
  std::string_view name;
  std::size_t ordinal = 0;  ///< Among the results that share one declaration.
  Slot slot = no_slot;
  std::int64_t workspace_offset = -1;  ///< Of a scratch tensor.
  DType dtype = DType::float32;
  Extents shape;
  Extents strides;
  InlineVector<bool, max_rank> is_static;
  Extents group_shape;  ///< The axes that "name..." stands for, merged as far as they go.
  Extents group_strides;
  int group_axis = -1;
  int tiled_axis = -1;
  int box_rows = 64;
  int alignment = 1;
  bool written = false;
  bool present = false;
  bool contiguous = false;
  bool aligned = false;
  bool whole_chunks = false;
  bool mapped = false;
};

/// Only `declarations` allocates.
class ArgumentLayout {
 public:
  /// Borrows the members and the problem.
  ArgumentLayout(std::span<const Member> members, const Problem& problem,
                 const ArgumentChoices& choices);

  /// Whether the struct can describe the call.
  Status fits() const;
  [[nodiscard]] Assumptions assumptions() const;
  /// A constant for each static axis and setting, an alias for each tensor's type, and the struct.
  [[nodiscard]] std::string declarations() const;
  /// For a launch that has its grid and knows whether it is cooperative.
  void fill(Launch& launch, const Target& target, bool has_workspace) const;

 private:
  void add(GlobalView view, const Tensor* tensor, const Member* member,
           const ArgumentChoices& choices);
  [[nodiscard]] std::string member_name(Slot slot, std::string_view name) const;
  [[nodiscard]] std::size_t size() const;

  struct Number {
    std::string_view name;
    Slot slot;
  };

  std::span<const Member> members_;
  const Problem* problem_;
  InlineVector<GlobalView, slot_count + max_scratch_tensors> views_;  ///< The mapped ones first.
  InlineVector<Number, first_result_slot> numbers_;
  InlineVector<const Member*, max_axes> dynamic_axes_;
  InlineVector<Slot, max_parameters> prefetched_;
};

/// The name of a constant in generated source, which must not hide a function of CUDA.
std::string constant_name(const std::string& name);

}  // namespace opkiln::declare

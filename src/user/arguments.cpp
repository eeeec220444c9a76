#include "user/arguments.hpp"

#include <algorithm>
#include <cstring>
#include <limits>

#include "core/arithmetic.hpp"
#include "core/call_key.hpp"
#include "core/collapse.hpp"
#include "core/fail.hpp"
#include "core/shape_pattern.hpp"
#include "cuda/general.hpp"
#include "cuda/source.hpp"

namespace opkiln::user {
namespace {

constexpr std::size_t map_bytes = 128;
constexpr std::size_t map_alignment = 64;
constexpr std::size_t map_rank = 4;
constexpr std::int64_t chunk = 8;  // 16-bit elements in 16 bytes.

std::size_t padded(std::size_t bytes, std::size_t alignment) {
  return (bytes + alignment - 1) / alignment * alignment;
}

// ---- Policies for the overlap with neighbouring kernels ----

struct PrefetchSizes {
  std::uint32_t share = 0;
  std::uint32_t total = 0;
};

/// How much of an input each block, and the grid, asks L2 for before its wait.
PrefetchSizes prefetch_sizes(std::int64_t bytes, std::int64_t blocks) {
  const std::int64_t share = std::max<std::int64_t>(512, round_up(ceil_div(bytes, blocks), 16));
  if (share > 32 << 10) return {};
  const std::int64_t total = std::min<std::int64_t>(bytes, 4 << 20) / 16 * 16;
  return {static_cast<std::uint32_t>(share), static_cast<std::uint32_t>(total)};
}

/// Whether the next kernel may start as soon as this one has.
bool releases_at_once(double all_bytes, std::int64_t blocks, const Target& target) {
  return blocks <= target.sm_count && all_bytes <= 256 << 10;
}

// ---- Views ----

DType plausible_dtype(const Call& call, const std::string& dtype_of, DTypeSet allowed) {
  const Tensor* model = dtype_of.empty() ? nullptr : call.find_tensor(call.op->slot_of(dtype_of));
  if (model != nullptr) return model->dtype;
  for (const DType dtype : all_dtypes) {
    if (allowed.contains(dtype)) return dtype;
  }
  return DType::float32;
}

void add_axis(GlobalView& view, std::int64_t extent, std::int64_t stride, bool is_static) {
  view.shape.push_back(extent);
  view.strides.push_back(stride);
  view.is_static.push_back(is_static);
}

void add_declared_axes(GlobalView& view, const Problem& problem, std::string_view declared) {
  const Op& op = problem.op();
  const ShapePattern pattern(op, declared);
  const Tensor* tensor = problem.call().find_tensor(view.slot);
  std::size_t next = 0;
  for (std::size_t entry = 0; entry < pattern.axes.size(); ++entry) {
    const std::size_t axis = pattern.axes[entry];
    if (tensor == nullptr) {
      add_axis(view, problem.axis(axis), 0, !op.axes[axis].dynamic);
      continue;
    }
    const std::size_t count = entry == pattern.group ? tensor->rank() + 1 - pattern.axes.size() : 1;
    Extents shape(std::span(tensor->shape).subspan(next, count));
    Extents strides(std::span(tensor->strides).subspan(next, count));
    next += count;
    collapse_axes(shape, {&strides, 1});
    view.merges &= shape.size() == 1 || tensor->numel() == 0;
    std::int64_t extent = 1;
    for (const std::int64_t each : shape) extent *= each;
    add_axis(view, extent, strides.back(), !op.axes[axis].dynamic);
  }
}

/// A stride that is never stepped along becomes the one that a longer axis would have, so that one
/// row compiles as many do.
void settle_strides(GlobalView& view, bool has_elements) {
  std::int64_t span = 1;
  for (std::size_t axis = view.shape.size(); axis-- > 0;) {
    std::int64_t& stride = view.strides[axis];
    if (!has_elements) stride = axis + 1 == view.shape.size() ? 1 : 0;
    if (has_elements && view.shape[axis] == 1) stride = span;
    span = std::max(span, view.shape[axis] * std::abs(stride));
  }
}

void judge_access(GlobalView& view, const Tensor* tensor, bool has_tensor_maps) {
  if (view.shape.empty()) add_axis(view, 1, 1, true);
  view.present = tensor != nullptr;
  if (tensor != nullptr) view.dtype = tensor->dtype;
  const bool has_elements = tensor != nullptr && tensor->numel() > 0;
  settle_strides(view, has_elements);
  const std::size_t rank = view.shape.size();
  view.contiguous = view.strides.back() == 1;
  view.aligned = view.contiguous && (!has_elements || tensor->alignment() == max_alignment);
  bool strides_fit_a_map = true;
  for (std::size_t axis = 0; axis + 1 < rank; ++axis) {
    if (view.is_static[axis] && view.shape[axis] == 1) continue;
    const std::int64_t stride = view.strides[axis];
    view.aligned &= stride * size_of(view.dtype) % max_alignment == 0;
    strides_fit_a_map &= stride > 0 && stride < cuda::map_stride_limit;
  }
  view.whole_chunks = view.shape.back() % chunk == 0;
  view.mapped = view.tiled_axis >= 0 && has_tensor_maps && half_dtypes.contains(view.dtype) &&
                view.aligned && rank >= 2 && rank <= map_rank && has_elements && strides_fit_a_map;
}

TensorMapSpec map_of(const GlobalView& view) {
  constexpr int box_side = 64;
  TensorMapSpec spec{.dtype = view.dtype, .swizzle_bytes = 128};
  for (int axis = static_cast<int>(view.shape.size()) - 1; spec.shape.size() < map_rank; --axis) {
    const bool is_last = spec.shape.empty();
    const std::int64_t extent = axis >= 0 ? view.shape[static_cast<std::size_t>(axis)] : 1;
    spec.shape.push_back(extent);
    spec.strides.push_back(is_last || extent > 1 ? view.strides[static_cast<std::size_t>(axis)]
                                                 : chunk);
    spec.box.push_back(is_last || axis == view.tiled_axis ? box_side : 1);
  }
  return spec;
}

std::string_view input_name(const Call& call, Slot slot) {
  const std::size_t declared = call.op->parameters.size();
  return slot < declared ? call.op->parameters[slot].name : call.operand_names[slot - declared];
}

/// An operand's name gets an underscore if the op has declared the same.
std::string member_name(const Op& op, Slot slot, std::string_view name) {
  const bool is_operand = slot >= op.parameters.size() && slot < first_result_slot;
  const bool is_taken = std::ranges::count(op.parameters, name, &Parameter::name) > 0 ||
                        std::ranges::count(op.results, name, &Result::name) > 0 ||
                        std::ranges::count(op.axes, name, &Axis::name) > 0;
  return std::string(name) + (is_operand && is_taken ? "_" : "");
}

std::string name_of(const Op& op, const GlobalView& view) {
  if (view.ordinal > 0) return fmt::format("{}_{}", view.name, view.ordinal);
  return member_name(op, view.slot, view.name);
}

std::string member_for(const Op& op, const GlobalView& view) {
  std::string extents;
  for (std::size_t axis = 0; axis < view.shape.size(); ++axis) {
    extents += view.is_static[axis] ? fmt::format(", {}", view.shape[axis]) : ", tile::dynamic";
  }
  return fmt::format(
      "  tile::Global<{0}{1}_type, tile::Access{{.present = {2}, .contiguous = {3}, .aligned = "
      "{4}, "
      ".whole_chunks = {5}, .tiled_axis = {6}, .mapped = {7}}}{8}> {1};\n",
      view.written ? "" : "const ", name_of(op, view), view.present, view.contiguous, view.aligned,
      view.whole_chunks, view.tiled_axis, view.mapped, extents);
}

/// Writes a struct's members in order.
class Writer {
 public:
  Writer(Launch& launch, std::size_t size) : launch_(&launch), bytes_(launch.parameters(size)) {}

  template <class T>
  void put(const T& value) {
    std::memcpy(&bytes_[offset_], &value, sizeof value);
    offset_ += sizeof value;
  }
  /// A member that each run fills in, or that stays zero unless `wanted`.
  void bind(Patch patch, std::size_t size, bool wanted = true) {
    patch.offset = static_cast<std::uint16_t>(offset_);
    if (wanted) launch_->patches.push_back(patch);
    offset_ += size;
  }
  void put(const GlobalView& view) {
    const auto slot = static_cast<std::uint16_t>(view.slot);
    if (view.mapped) {
      const auto index = static_cast<std::uint16_t>(launch_->tensor_maps.size());
      bind({.kind = Patch::Kind::tensor_map, .slot = slot, .tensor_map = index}, map_bytes);
      launch_->tensor_maps.push_back(map_of(view));
    }
    bind({.slot = slot}, sizeof(void*));
    for (const std::int64_t stride : view.strides) put(stride);
    for (const std::int64_t extent : view.shape) put(extent);
    if (view.mapped) offset_ = padded(offset_, map_alignment);
  }

 private:
  Launch* launch_;
  std::span<std::byte> bytes_;
  std::size_t offset_ = 0;
};

}  // namespace

ArgumentLayout::ArgumentLayout(const Problem& problem, const ArgumentChoices& choices)
    : problem_(&problem) {
  const Op& op = problem.op();
  const Call& call = problem.call();
  const auto add = [&](GlobalView view, Slot declared_slot) {
    view.tiled_axis = choices.tiled_axes[declared_slot].value_or(-1);
    view.written = is_written(op, view.slot);
    judge_access(view, call.find_tensor(view.slot), choices.has_tensor_maps);
    GlobalView* first_unmapped = std::ranges::find(views_, false, &GlobalView::mapped);
    views_.push_back(view);
    if (view.mapped) std::rotate(first_unmapped, &views_.back(), views_.end());
  };
  for (Slot slot = 0; slot < call.inputs.size(); ++slot) {
    const Tensor* tensor = call.find_tensor(slot);
    GlobalView view{.name = input_name(call, slot), .slot = slot};
    if (slot >= op.parameters.size()) {
      if (tensor == nullptr) {
        numbers_.push_back(slot);
        continue;
      }
      for (std::size_t axis = 0; axis < tensor->rank(); ++axis) {
        add_axis(view, tensor->shape[axis], tensor->strides[axis], false);
      }
      add(view, slot);
      continue;
    }
    const Parameter& parameter = op.parameters[slot];
    if (parameter.kind == ParameterKind::tensor || tensor != nullptr) {
      view.dtype = plausible_dtype(call, parameter.dtype_of, parameter.dtypes);
      add_declared_axes(view, problem, parameter.shape);
      add(view, slot);
      if (!parameter.mutated) prefetched_.push_back(slot);
    } else if (parameter.kind == ParameterKind::number ||
               parameter.kind == ParameterKind::tensor_or_number) {
      numbers_.push_back(slot);
    }
  }
  std::size_t output = 0;
  const std::size_t results = op.variable_results ? call.outputs.size() : op.results.size();
  for (std::size_t index = 0; index < results; ++index) {
    const std::size_t declared = op.variable_results ? 0 : index;
    const Result& result = op.results[declared];
    const bool is_asked = result.only_if.empty() || call.get<bool>(op.slot_of(result.only_if));
    // A call that leaves out a result has nothing in the last slot.
    GlobalView view{.name = result.name,
                    .ordinal = index - declared,
                    .slot = result_slot(is_asked ? output++ : max_results - 1),
                    .dtype = plausible_dtype(call, result.dtype_of, {result.dtype})};
    add_declared_axes(view, problem, result.shape);
    add(view, result_slot(declared));
  }
  for (std::size_t axis = 0; axis < op.axes.size(); ++axis) {
    if (op.axes[axis].dynamic) dynamic_axes_.push_back(axis);
  }
}

Status ArgumentLayout::fits() const {
  const Op& op = problem_->op();
  for (std::size_t axis = 0; axis < op.axes.size(); ++axis) {
    if (problem_->axis(axis) <= std::numeric_limits<int>::max()) continue;
    return decline("{} is {}, needs at most 2^31 - 1", op.axes[axis].name, problem_->axis(axis));
  }
  for (const GlobalView& view : views_) {
    if (view.merges) continue;
    return decline("{} is {}, needs its \"...\" axes to merge into one stride", view.name,
                   to_string(problem_->tensor(view.slot)));
  }
  if (size() > Launch::max_parameter_bytes) {
    return decline("its arguments take {} bytes, needs at most {}", size(),
                   Launch::max_parameter_bytes);
  }
  return {};
}

Assumptions ArgumentLayout::assumptions() const {
  Assumptions found;
  for (const GlobalView& view : views_) {
    for (const bool flag : {view.contiguous, view.aligned, view.whole_chunks}) {
      const std::uint64_t bit = flag ? 1 : 0;
      // What no longer fits among the needed bits must match exactly.
      found.exact = (found.exact * 3) + (found.needed >> 63U);
      found.needed = (found.needed << 1U) | bit;
    }
    if (view.mapped) found.exact = (found.exact * 67) + view.slot + 1;
  }
  return found;
}

std::size_t ArgumentLayout::size() const {
  std::size_t bytes = 0;
  for (const GlobalView& view : views_) {
    bytes += sizeof(void*) + (2 * sizeof(std::int64_t) * view.shape.size());
    if (view.mapped) bytes = padded(bytes + map_bytes, map_alignment);
  }
  bytes += std::max<std::size_t>(prefetched_.size(), 1) * (sizeof(void*) + sizeof(PrefetchSizes));
  bytes += (2 * sizeof(void*)) + (numbers_.size() * sizeof(float));
  bytes += (dynamic_axes_.size() + 1) * sizeof(int);
  return padded(bytes, views_[0].mapped ? map_alignment : sizeof(void*));
}

std::string ArgumentLayout::declarations() const {
  const Op& op = problem_->op();
  std::string text;
  for (const GlobalView& view : views_) {
    text += fmt::format("using {}_type = {};\n", name_of(op, view), cuda::device_type(view.dtype));
  }
  text += "struct Arguments {\n";
  for (const GlobalView& view : views_) text += member_for(op, view);
  text += fmt::format(
      "  tile::Prefetch prefetches_[{}];\n  tile::u32* grid_counters_;\n  void* workspace;\n",
      std::max<std::size_t>(prefetched_.size(), 1));
  for (const Slot slot : numbers_) {
    text += fmt::format("  float {};\n", member_name(op, slot, input_name(problem_->call(), slot)));
  }
  for (const std::size_t axis : dynamic_axes_) {
    text += fmt::format("  int {};\n", op.axes[axis].name);
  }
  return text +
         fmt::format("  int releases_at_once_;\n}};\nstatic_assert(sizeof(Arguments) == {});\n",
                     size());
}

void ArgumentLayout::fill(Launch& launch, const Target& target, bool has_scratch) const {
  const Call& call = problem_->call();
  const auto blocks = static_cast<std::int64_t>(launch.grid.count());
  Writer writer(launch, size());
  for (const GlobalView& view : views_) writer.put(view);
  for (std::size_t index = 0; index < std::max<std::size_t>(prefetched_.size(), 1); ++index) {
    const Slot slot = prefetched_.empty() ? 0 : prefetched_[index];
    const Tensor* tensor = prefetched_.empty() ? nullptr : call.find_tensor(slot);
    PrefetchSizes sizes;
    if (tensor != nullptr && tensor->is_contiguous() && tensor->alignment() == max_alignment) {
      sizes = prefetch_sizes(tensor->numel() * size_of(tensor->dtype), blocks);
    }
    writer.bind({.slot = static_cast<std::uint16_t>(slot)}, sizeof(void*), sizes.total > 0);
    writer.put(sizes);
  }
  const auto scratch_start = static_cast<std::int64_t>(launch.cooperative ? grid_counter_bytes : 0);
  writer.bind({.kind = Patch::Kind::workspace}, sizeof(void*), launch.cooperative);
  writer.bind({.kind = Patch::Kind::workspace, .displacement = scratch_start}, sizeof(void*),
              has_scratch);
  for (const Slot slot : numbers_) {
    writer.bind({.kind = Patch::Kind::number, .slot = static_cast<std::uint16_t>(slot)},
                sizeof(float), call.has(slot));
  }
  for (const std::size_t axis : dynamic_axes_) writer.put(static_cast<int>(problem_->axis(axis)));
  double all_bytes = 0;
  for (const Slot slot : call.tensor_slots()) {
    all_bytes += static_cast<double>(call.tensor(slot).numel() * size_of(call.tensor(slot).dtype));
  }
  writer.put(releases_at_once(all_bytes, blocks, target) ? 1 : 0);
}

}  // namespace opkiln::user

#include "declare/arguments.hpp"

#include <algorithm>
#include <limits>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/parameter_writer.hpp"
#include "core/strided_axes.hpp"
#include "cuda/general.hpp"
#include "cuda/source.hpp"
#include "declare/signature.hpp"

namespace opkiln::declare {
namespace {

constexpr std::size_t map_bytes = 128;
constexpr std::size_t map_alignment = 64;
constexpr std::size_t map_rank = 4;
constexpr std::int64_t chunk = 8;  // 16-bit elements in 16 bytes.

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
bool releases_early(double all_bytes, std::int64_t blocks, const Target& target) {
  return blocks <= target.sm_count && all_bytes <= 256 << 10;
}

// ---- Views ----

void add_axis(GlobalView& view, std::int64_t extent, std::int64_t stride, bool is_static) {
  view.shape.push_back(extent);
  view.strides.push_back(stride);
  view.is_static.push_back(is_static);
}

void add_declared_axes(GlobalView& view, const Member& member, const Problem& problem,
                       const Tensor* tensor) {
  // Another op of the family may have more axes here.
  while (view.shape.size() + member.axes.size() < member.rank) add_axis(view, 1, 0, true);
  for (std::size_t entry = 0; entry < member.axes.size(); ++entry) {
    const bool is_static = !problem.op().axes[member.axes[entry]].dynamic;
    if (tensor == nullptr) {
      add_axis(view, problem.axis(member.axes[entry]), 0, is_static);
      continue;
    }
    Extents shape(member.part_of(tensor->shape, entry));
    Extents strides(member.part_of(tensor->strides, entry));
    collapse_axes(shape, {&strides, 1});
    if (entry == member.group) {
      view.group_axis = static_cast<int>(view.shape.size());
      view.group_shape = tensor->numel() > 0 ? shape : Extents{0};
      view.group_strides = tensor->numel() > 0 ? strides : Extents{0};
      // Static axes that merge do so in every call of a plan.
      if (is_static && shape.size() == 1) view.group_axis = -1;
    }
    add_axis(view, product_of(shape), strides.back(), is_static);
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

/// `demanded` is the alignment that the kernel has required of it, or 0.
void judge_access(GlobalView& view, const Tensor* tensor, int demanded,
                  const ArgumentChoices& choices) {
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
  if (choices.any_layout) {
    if (view.workspace_offset < 0) {
      view.contiguous = demanded > 0;
      view.aligned = demanded == max_alignment;
    }
    view.whole_chunks &= view.is_static.back() || demanded >= chunk * size_of(view.dtype);
  } else {
    view.group_axis = -1;
  }
  const bool fills_16_bytes = view.aligned && view.whole_chunks && size_of(view.dtype) > 1;
  view.alignment = fills_16_bytes ? max_alignment : std::max(demanded, 1);
  view.mapped = view.tiled_axis >= 0 && choices.has_tensor_maps &&
                half_dtypes.contains(view.dtype) && view.aligned && view.group_axis < 0 &&
                rank >= 2 && rank <= map_rank && has_elements && strides_fit_a_map;
}

TensorMapSpec map_of(const GlobalView& view) {
  TensorMapSpec spec{.dtype = view.dtype, .swizzle_bytes = 128};
  for (int axis = static_cast<int>(view.shape.size()) - 1; spec.shape.size() < map_rank; --axis) {
    const bool is_last = spec.shape.empty();
    const std::int64_t extent = axis >= 0 ? view.shape[static_cast<std::size_t>(axis)] : 1;
    spec.shape.push_back(extent);
    spec.strides.push_back(is_last || extent > 1 ? view.strides[static_cast<std::size_t>(axis)]
                                                 : chunk);
    spec.box.push_back(is_last ? tile::tile_depth : axis == view.tiled_axis ? view.box_rows : 1);
  }
  return spec;
}

std::string global_type(const GlobalView& view, const std::string& name) {
  std::string extents;
  for (std::size_t axis = 0; axis < view.shape.size(); ++axis) {
    extents += view.is_static[axis] ? fmt::format(", {}", view.shape[axis]) : ", tile::dynamic";
  }
  return fmt::format(
      "tile::Global<{}{}_type, tile::Access{{.present = {}, .contiguous = {}, .aligned = {}, "
      ".whole_chunks = {}, .tiled_axis = {}, .mapped = {}, .alignment = {}, .group_axis = {}, "
      ".box_rows = {}}}{}>",
      view.written ? "" : "const ", name, view.present, view.contiguous, view.aligned,
      view.whole_chunks, view.tiled_axis, view.mapped, view.alignment, view.group_axis,
      view.box_rows, extents);
}

void write(ParameterWriter& writer, const GlobalView& view) {
  const bool is_scratch = view.workspace_offset >= 0;
  const Patch place{.kind = is_scratch ? Patch::Kind::workspace : Patch::Kind::pointer,
                    .slot = static_cast<std::uint16_t>(is_scratch ? 0 : view.slot),
                    .displacement = is_scratch ? view.workspace_offset : 0};
  if (view.mapped) writer.bind_map(place.slot, map_of(view));
  writer.bind(place, sizeof(void*));
  for (const std::int64_t stride : view.strides) writer.put(stride);
  for (const std::int64_t extent : view.shape) writer.put(extent);
  if (view.group_axis >= 0) {
    writer.put(strided_axes<tile::GroupAxes>(view.group_shape, std::array{view.group_strides}));
  }
  if (view.mapped) writer.align(map_alignment);
}

/// Octal escapes have a fixed length, so no text can end the literal or join the next escape.
std::string string_literal(std::string_view text) {
  std::string literal = "\"";
  for (const char c : text) literal += fmt::format("\\{:03o}", static_cast<unsigned char>(c));
  return literal + '"';
}

/// What is compiled in of a member that is no tensor.
std::string constant_for(const Member& member, const Problem& problem) {
  const Call& call = problem.call();
  const std::string name = constant_name(member.name);
  const auto constant = [&](std::string_view type, std::string_view suffix, const auto& value) {
    return fmt::format("[[maybe_unused]] constexpr {} {}{} = {};\n", type, name, suffix, value);
  };
  if (member.is_axis) return member.is_dynamic ? "" : constant("int", "", member.size_in(problem));
  switch (member.kind) {
    case ParameterKind::integer:
      return constant("long long", "", member.whole_in(call));
    case ParameterKind::flag:
      return constant("bool", "", member.value_in<bool>(call));
    case ParameterKind::text:
      return constant("char", "[]", string_literal(member.value_in<std::string_view>(call)));
    case ParameterKind::integers: {
      std::string items;
      for (const std::int64_t item : member.value_in<Integers>(call)) {
        items += fmt::format("{}, ", item);
      }
      return constant("long long", "[]", fmt::format("{{{}}}", items.empty() ? "0" : items));
    }
    case ParameterKind::dtype:
      if (!member.is_in(call)) return "";
      return fmt::format("using {}_type = {};\n", name,
                         cuda::device_type(member.value_in<DType>(call)));
    default:
      return "";
  }
}

}  // namespace

std::string constant_name(const std::string& name) {
  return is_device_function(name) ? name + '_' : name;
}

ArgumentLayout::ArgumentLayout(std::span<const Member> members, const Problem& problem,
                               const ArgumentChoices& choices)
    : members_(members), problem_(&problem) {
  const Call& call = problem.call();
  for (const Member& member : members) {
    const Slot slot = member.slot_in(call);
    const Tensor* tensor = call.find_tensor(slot);
    if (member.is_axis) {
      if (member.is_dynamic) dynamic_axes_.push_back(&member);
    } else if (member.kind == ParameterKind::tensor || tensor != nullptr) {
      const bool repeats = problem.op().variable_results && member.source == Member::Source::result;
      for (std::size_t i = 0; i < (repeats ? call.outputs.size() : 1); ++i) {
        add({.name = member.name, .ordinal = i, .slot = slot + i, .written = member.is_written},
            call.find_tensor(slot + i), &member, choices);
      }
      if (tensor != nullptr && !member.is_written) prefetched_.push_back(slot);
    } else if (member.kind == ParameterKind::number || member.is_tensor()) {
      numbers_.push_back({member.name, slot});
    }
  }
  for (std::size_t operand = 0; operand < call.operand_names.size(); ++operand) {
    const Slot slot = call.operand_slot(operand);
    if (const Tensor* tensor = call.find_tensor(slot)) {
      add({.name = call.operand_names[operand], .slot = slot}, tensor, nullptr, choices);
    } else {
      numbers_.push_back({call.operand_names[operand], slot});
    }
  }
  for (const Scratch& scratch : choices.scratch) {
    add({.name = scratch.name, .workspace_offset = scratch.offset, .written = true},
        &scratch.tensor, nullptr, choices);
  }
}

void ArgumentLayout::add(GlobalView view, const Tensor* tensor, const Member* member,
                         const ArgumentChoices& choices) {
  TensorChoice choice;
  if (member != nullptr) {
    const TensorChoice* found = std::ranges::find(choices.tensors, member, &TensorChoice::member);
    if (found != choices.tensors.end()) choice = *found;
    view.dtype = first_of(member->dtypes);
    add_declared_axes(view, *member, *problem_, tensor);
  } else {
    for (std::size_t axis = 0; axis < tensor->rank(); ++axis) {
      add_axis(view, tensor->shape[axis], tensor->strides[axis], false);
    }
  }
  view.tiled_axis = choice.tiled_axis;
  view.box_rows = choice.box_rows;
  judge_access(view, tensor, choice.alignment, choices);
  GlobalView* first_unmapped = std::ranges::find(views_, false, &GlobalView::mapped);
  views_.push_back(view);
  if (view.mapped) std::rotate(first_unmapped, &views_.back(), views_.end());
}

/// An operand's name gets an underscore if the op has declared the same.
std::string ArgumentLayout::member_name(Slot slot, std::string_view name) const {
  const Call& call = problem_->call();
  const bool is_operand = slot >= call.op->parameters.size() && slot < call.inputs.size();
  const bool is_taken = std::ranges::count(members_, name, &Member::name) > 0;
  return std::string(name) + (is_operand && is_taken ? "_" : "");
}

Status ArgumentLayout::fits() const {
  constexpr std::int64_t most = std::numeric_limits<int>::max();
  const Op& op = problem_->op();
  for (std::size_t axis = 0; axis < op.axes.size(); ++axis) {
    if (problem_->axis(axis) <= most) continue;
    return decline("{} is {}, needs at most 2^31 - 1", op.axes[axis].name, problem_->axis(axis));
  }
  for (const GlobalView& view : views_) {
    const std::size_t strides = view.group_axis >= 0 ? tile::GroupAxes::most_inner + 1 : 1;
    if (view.group_shape.size() <= strides) continue;
    return decline("{} is {}, needs its \"...\" axes to merge into {}", view.name,
                   to_string(problem_->tensor(view.slot)),
                   strides == 1 ? "one stride" : fmt::format("{} strides", strides));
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
    if (view.group_axis >= 0) bytes += sizeof(tile::GroupAxes);
    if (view.mapped) bytes = round_up(bytes + map_bytes, map_alignment);
  }
  bytes += std::max<std::size_t>(prefetched_.size(), 1) * (sizeof(void*) + sizeof(PrefetchSizes));
  bytes += (2 * sizeof(void*)) + (numbers_.size() * sizeof(float));
  bytes += (dynamic_axes_.size() + 1) * sizeof(int);
  return round_up(bytes, views_[0].mapped ? map_alignment : sizeof(void*));
}

std::string ArgumentLayout::declarations() const {
  std::string text;
  for (const Member& member : members_) {
    if (member.has_presence()) {
      text += fmt::format("[[maybe_unused]] constexpr bool has_{} = {};\n", member.name,
                          member.is_in(problem_->call()));
    }
    text += constant_for(member, *problem_);
  }
  std::string fields;
  for (const GlobalView& view : views_) {
    const std::string name = view.ordinal > 0 ? fmt::format("{}_{}", view.name, view.ordinal)
                                              : member_name(view.slot, view.name);
    text += fmt::format("using {}_type = {};\n", name, cuda::device_type(view.dtype));
    fields += fmt::format("  {} {};\n", global_type(view, name), name);
  }
  fields += fmt::format(
      "  tile::Prefetch prefetches_[{}];\n  tile::u32* grid_counters_;\n  void* workspace;\n",
      std::max<std::size_t>(prefetched_.size(), 1));
  for (const auto& [name, slot] : numbers_) {
    fields += fmt::format("  float {};\n", member_name(slot, name));
  }
  for (const Member* axis : dynamic_axes_) fields += fmt::format("  int {};\n", axis->name);
  return fmt::format(
      "{}struct Arguments {{\n{}  int releases_early_;\n}};\n"
      "static_assert(sizeof(Arguments) == {});\n",
      text, fields, size());
}

void ArgumentLayout::fill(Launch& launch, const Target& target, bool has_workspace) const {
  const Call& call = problem_->call();
  const auto blocks = static_cast<std::int64_t>(launch.grid.count());
  ParameterWriter writer(launch, size());
  for (const GlobalView& view : views_) write(writer, view);
  for (std::size_t index = 0; index < std::max<std::size_t>(prefetched_.size(), 1); ++index) {
    const Slot slot = prefetched_.empty() ? no_slot : prefetched_[index];
    const Tensor* tensor = call.find_tensor(slot);
    PrefetchSizes sizes;
    if (tensor != nullptr && tensor->is_contiguous() && tensor->alignment() == max_alignment) {
      sizes = prefetch_sizes(tensor->numel() * size_of(tensor->dtype), blocks);
    }
    writer.bind({.slot = static_cast<std::uint16_t>(slot)}, sizeof(void*), sizes.total > 0);
    writer.put(sizes);
  }
  const auto start = static_cast<std::int64_t>(launch.cooperative ? grid_counter_bytes : 0);
  writer.bind({.kind = Patch::Kind::workspace}, sizeof(void*), launch.cooperative);
  writer.bind({.kind = Patch::Kind::workspace, .displacement = start}, sizeof(void*),
              has_workspace);
  for (const Number& number : numbers_) writer.bind_number(number.slot, call.has(number.slot));
  for (const Member* axis : dynamic_axes_) {
    writer.put(static_cast<int>(axis->size_in(*problem_)));
  }
  double all_bytes = 0;
  for (const Slot slot : call.tensor_slots()) {
    all_bytes += static_cast<double>(call.tensor(slot).numel() * size_of(call.tensor(slot).dtype));
  }
  writer.put(releases_early(all_bytes, blocks, target) ? 1 : 0);
}

}  // namespace opkiln::declare

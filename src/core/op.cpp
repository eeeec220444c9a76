#include "opkiln/op.hpp"

#include <algorithm>

#include "core/call_key.hpp"
#include "core/fail.hpp"
#include "core/shape_pattern.hpp"
#include "core/text.hpp"

namespace opkiln {
namespace {

template <class Item>
std::size_t index_of(const Op& op, const std::vector<Item>& items, std::string_view name,
                     std::string_view noun) {
  const auto found = std::ranges::find(items, name, &Item::name);
  if (found == items.end()) {
    op.refuse(
        fmt::format("there is no {} {}, expected {}", noun, quoted(name), one_of(names_of(items))));
  }
  return static_cast<std::size_t>(found - items.begin());
}

/// Whether a result has the axis though no required tensor does, so that the op works it out.
bool is_derived(const Op& op, std::size_t axis) {
  const auto has_axis = [&](const auto& item) {
    return std::ranges::count(ShapePattern(op, item.shape).axes, axis) > 0;
  };
  bool has_tensors = false;
  for (const Parameter& parameter : op.parameters) {
    if (parameter.kind != ParameterKind::tensor || parameter.optional) continue;
    if (has_axis(parameter)) return false;
    has_tensors = true;
  }
  return has_tensors && std::ranges::any_of(op.results, has_axis);
}

Extents example_shape(const Op& op, const ShapePattern& pattern, const Workload& workload) {
  Extents shape;
  for (std::size_t entry = 0; entry < pattern.axes.size(); ++entry) {
    const std::string& axis = op.axes[pattern.axes[entry]].name;
    const auto given =
        std::ranges::find_if(workload.axes, [&](const auto& pair) { return pair.first == axis; });
    if (given != workload.axes.end()) {
      shape.push_back(given->second);
    } else if (entry != pattern.group) {
      op.refuse(fmt::format("workload {} gives no size for axis {}", workload.name, axis));
    }
  }
  return shape;
}

DType example_dtype(const Parameter& parameter, DType wanted) {
  for (const DType dtype : {wanted, DType::float32, DType::int32, DType::int64}) {
    if (parameter.dtypes.contains(dtype)) return dtype;
  }
  for (const DType dtype : all_dtypes) {
    if (parameter.dtypes.contains(dtype)) return dtype;
  }
  return wanted;
}

}  // namespace

Slot Op::slot_of(std::string_view parameter) const {
  return index_of(*this, parameters, parameter, "parameter");
}

std::size_t Op::axis_of(std::string_view axis) const { return index_of(*this, axes, axis, "axis"); }

const Workload& Op::workload(std::string_view workload_name) const {
  return workloads[index_of(*this, workloads, workload_name, "workload")];
}

void Op::refuse(const std::string& message) const {
  fail(ErrorCode::invalid_argument, "[{}] {}", name, message);
}

Call example_call(const Op& op, const Workload& workload) {
  for (const auto& [axis, size] : workload.axes) {
    if (is_derived(op, op.axis_of(axis))) {
      op.refuse(
          fmt::format("{} is {}, expected no size, as it follows from the other axes", axis, size));
    }
  }
  Call call(op);
  bool first = true;
  for (Slot slot = 0; slot < op.parameters.size(); ++slot) {
    const Parameter& parameter = op.parameters[slot];
    const bool passed =
        !parameter.optional || std::ranges::count(workload.optional_tensors, parameter.name) > 0;
    if (!is_usually_tensor(parameter) || !passed) continue;
    const ShapePattern pattern(op, parameter.shape);
    // Only `complete_example` can size such a tensor.
    if (std::ranges::any_of(pattern.axes, [&](auto axis) { return is_derived(op, axis); }))
      continue;
    // The first tensor takes the workload's dtype as it is, so that a wrong one is refused.
    DType dtype = first ? workload.dtype : example_dtype(parameter, workload.dtype);
    if (!parameter.dtype_of.empty()) dtype = call.tensor(op.slot_of(parameter.dtype_of)).dtype;
    for (const auto& [name, own] : workload.dtypes) dtype = name == parameter.name ? own : dtype;
    call.inputs[slot] = Tensor::fake(example_shape(op, pattern, workload), dtype);
    first = false;
  }
  for (const auto& [name, value] : workload.settings) call.set(name, value);
  if (op.complete_example) op.complete_example(workload, call);
  return call;
}

}  // namespace opkiln

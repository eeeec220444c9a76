#include "core/resizing.hpp"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "core/shape_pattern.hpp"
#include "core/validation.hpp"
#include "opkiln/error.hpp"

namespace opkiln {
namespace {

bool counts_tokens(const Op& op, const Axis& axis) {
  return op.token_axis.empty() ? axis.name == "tokens" || axis.name == "rows"
                               : axis.name == op.token_axis;
}

/// An axis of one element has no stride of its own. It goes just outside the one after it.
Extents meaningful_strides(const Tensor& tensor) {
  Extents strides = tensor.strides;
  for (std::size_t axis = tensor.rank(); axis-- > 0;) {
    if (tensor.shape[axis] > 1) continue;
    const bool is_last = axis + 1 == tensor.rank();
    const std::int64_t outside =
        is_last ? 1
                : std::abs(strides[axis + 1]) * std::max<std::int64_t>(tensor.shape[axis + 1], 1);
    strides[axis] = is_last ? 1 : std::max({strides[axis], outside, std::int64_t{1}});
  }
  return strides;
}

Tensor reshaped(const Tensor& model, const Extents& shape) {
  if (shape == model.shape) return model;
  Tensor tensor = model;
  tensor.shape = shape;
  tensor.strides = meaningful_strides(model);
  InlineVector<std::size_t, max_rank> inner_first;
  for (std::size_t axis = model.rank(); axis-- > 0;) {
    if (tensor.strides[axis] != 0) inner_first.push_back(axis);
  }
  std::ranges::stable_sort(inner_first, {}, [&](std::size_t axis) {
    return std::pair(std::abs(tensor.strides[axis]), model.shape[axis] > 1);
  });
  std::int64_t old_reach = 1;
  std::int64_t reach = 1;
  for (const std::size_t axis : inner_first) {
    std::int64_t& stride = tensor.strides[axis];
    const std::int64_t old_step = std::abs(stride);
    const std::int64_t step = old_step < old_reach ? old_step : reach + (old_step - old_reach);
    stride = stride < 0 ? -step : step;
    // Validation refuses a tensor long before this limit.
    const auto reach_of = [](std::int64_t pitch, std::int64_t extent) {
      return static_cast<std::int64_t>(
          std::min<__int128_t>(__int128_t{pitch} * std::max<std::int64_t>(extent, 1), 1LL << 61));
    };
    old_reach = reach_of(old_step, model.shape[axis]);
    reach = reach_of(step, shape[axis]);
  }
  return tensor;
}

}  // namespace

Resizer::Resizer(const Problem& model) : model_(model) {
  Inference inference{.call = model_.call()};
  infer_results(inference);
  axes_ = inference.axes;
  const Op& op = model.op();
  for (std::size_t axis = 0; axis < op.axes.size(); ++axis) {
    const Axis& declared = op.axes[axis];
    if (!declared.dynamic) continue;
    const std::size_t following =
        declared.follows.empty()
            ? 0
            : std::max<std::size_t>(axes_[op.axis_of(declared.follows)].size(), 1);
    for (std::size_t index = following; index < axes_[axis].size(); ++index) {
      variables_.push_back({axis, index, axes_[axis][index], counts_tokens(op, declared)});
    }
  }
}

Extents Resizer::shape_of(std::string_view pattern, const Axes& axes) const {
  Extents shape;
  for (const std::size_t axis : ShapePattern(model_.op(), pattern).axes) {
    for (const std::int64_t extent : axes[axis]) shape.push_back(extent);
  }
  return shape;
}

/// Named operands broadcast, so an extent follows the one that it lines up with from the right.
Extents Resizer::operand_shape(const Extents& shape, const Axes& axes) const {
  const Op& op = model_.op();
  Extents followed;
  followed.resize(shape.size(), 0);
  const auto follow = [&](std::string_view pattern) {
    const Extents before = shape_of(pattern, axes_);
    const Extents after = shape_of(pattern, axes);
    for (std::size_t back = 1; back <= std::min(shape.size(), before.size()); ++back) {
      const std::size_t own = shape.size() - back;
      const std::size_t other = before.size() - back;
      if (before[other] == shape[own] && after[other] != shape[own]) {
        followed[own] = std::max(followed[own], after[other]);
      }
    }
  };
  for (const Parameter& parameter : op.parameters) follow(parameter.shape);
  if (!op.results.empty()) follow(op.results[0].shape);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (followed[axis] == 0) followed[axis] = shape[axis];
  }
  return followed;
}

std::optional<Problem> Resizer::at(std::span<const std::int64_t> extents) const try {
  const Op& op = model_.op();
  Axes axes = axes_;
  for (std::size_t i = 0; i < variables_.size(); ++i) {
    axes[variables_[i].axis][variables_[i].index] = extents[i];
  }
  for (std::size_t axis = 0; axis < op.axes.size(); ++axis) {
    if (op.axes[axis].follows.empty() || axes[axis].empty()) continue;
    const std::size_t leader = op.axis_of(op.axes[axis].follows);
    const std::size_t count = std::min(axes[axis].size(), axes[leader].size());
    for (std::size_t own = 0, other = axes[leader].size() - count; own < count; ++own, ++other) {
      // An axis shorter than its leader is broadcast over it, as scales are, so 1 is always valid.
      const std::int64_t extra = axes_[axis][own] - axes_[leader][other];
      axes[axis][own] = extra < 0 ? 1 : std::max<std::int64_t>(axes[leader][other] + extra, 1);
    }
  }
  Call call = model_.call();
  for (Slot slot = 0; slot < call.inputs.size(); ++slot) {
    Tensor* tensor = call.find_tensor(slot);
    if (tensor == nullptr) continue;
    if (slot >= op.parameters.size()) {
      *tensor = reshaped(*tensor, operand_shape(tensor->shape, axes));
    } else if (ShapePattern(op, op.parameters[slot].shape).fits(tensor->rank())) {
      *tensor = reshaped(*tensor, shape_of(op.parameters[slot].shape, axes));
    }
  }
  call.outputs.clear();
  const Problem fresh(call);
  for (std::size_t result = 0; result < fresh.results().size(); ++result) {
    call.add_output(reshaped(model_.results()[result], fresh.results()[result].shape));
  }
  return Problem(call, fresh);
} catch (const Error&) {
  return std::nullopt;
}

}  // namespace opkiln

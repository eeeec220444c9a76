#include "runtime/size_buckets.hpp"

#include <bit>

#include "core/shape_pattern.hpp"
#include "opkiln/error.hpp"

namespace opkiln {
namespace {

constexpr std::size_t max_buckets = 1024;

std::size_t bucket_holding(std::int64_t extent) {
  return extent <= 1 ? 0 : std::bit_width(static_cast<std::uint64_t>(extent - 1));
}

/// Cuts the extents, outermost first, until their product is at most `size`.
void shrink(std::span<std::int64_t> extents, std::int64_t size) {
  for (std::size_t axis = extents.size(); axis-- > 0;) {
    extents[axis] = std::min(extents[axis], std::max<std::int64_t>(size, 1));
    size /= std::max<std::int64_t>(extents[axis], 1);
  }
}

void shrink_axis(Tensor& tensor, const ShapePattern& pattern, std::size_t axis, std::int64_t size) {
  if (!pattern.fits(tensor.rank())) return;
  std::int64_t* next = tensor.shape.data();
  for (std::size_t entry = 0; entry < pattern.axes.size(); ++entry) {
    const std::size_t count = entry == pattern.group ? tensor.rank() + 1 - pattern.axes.size() : 1;
    if (pattern.axes[entry] == axis) shrink({next, count}, size);
    next += count;
  }
}

/// An axis that is as long as one that it follows, as a mask's queries are, shrinks with that one.
bool is_tied(const Problem& planned, std::size_t axis) {
  const std::string& leader = planned.op().axes[axis].follows;
  return !leader.empty() && planned.axis(axis) == planned.axis(planned.op().axis_of(leader));
}

/// Named operands broadcast to the first result, so they shrink along the axes that it did.
void fit_operands(Call& call, const Extents& before, const Extents& result) {
  for (std::size_t operand = 0; operand < call.operand_names.size(); ++operand) {
    Tensor* tensor = call.find_tensor(call.operand_slot(operand));
    if (tensor == nullptr || tensor->rank() > result.size()) continue;
    for (std::size_t axis = 0; axis < tensor->rank(); ++axis) {
      const std::size_t place = result.size() - tensor->rank() + axis;
      if (result[place] == before[place]) continue;
      tensor->shape[axis] = std::min(tensor->shape[axis], result[place]);
    }
  }
}

}  // namespace

SizeBuckets::SizeBuckets(const Problem& planned) {
  const Op& op = planned.op();
  for (std::size_t axis = 0; axis < op.axes.size(); ++axis) {
    if (is_tied(planned, axis)) continue;
    const std::string& leader = op.axes[axis].follows;
    const bool is_one_more =
        !leader.empty() && planned.axis(axis) == planned.axis(op.axis_of(leader)) + 1;
    const std::int64_t extra = is_one_more ? 1 : 0;
    const std::size_t buckets = bucket_holding(planned.axis(axis) - extra) + 1;
    // An axis past the limit is served by the kernels chosen for its largest size.
    if (op.axes[axis].dynamic && buckets > 1 && count() * buckets <= max_buckets) {
      axes_.push_back({axis, buckets, extra});
    }
  }
}

std::size_t SizeBuckets::count() const noexcept {
  std::size_t product = 1;
  for (const BucketedAxis& each : axes_) product *= each.buckets;
  return product;
}

Problem SizeBuckets::problem_at(const Problem& planned, std::size_t bucket) const {
  const Op& op = planned.op();
  Call call = planned.call();
  for (const BucketedAxis& each : axes_) {
    const std::int64_t size = (std::int64_t{1} << (bucket % each.buckets)) + each.extra;
    bucket /= each.buckets;
    for (Slot slot = 0; slot < op.parameters.size(); ++slot) {
      Tensor* tensor = call.find_tensor(slot);
      if (tensor == nullptr) continue;
      const ShapePattern pattern(op, op.parameters[slot].shape);
      for (const std::size_t axis : pattern.axes) {
        const bool follows =
            op.axes[axis].follows == op.axes[each.axis].name && is_tied(planned, axis);
        if (axis == each.axis || follows) shrink_axis(*tensor, pattern, axis, size);
      }
    }
    if (op.variable_results) {
      const Extents before = call.outputs[0].shape;
      shrink_axis(call.outputs[0], ShapePattern(op, op.results[0].shape), each.axis, size);
      fit_operands(call, before, call.outputs[0].shape);
    }
  }
  try {
    call.outputs.clear();
    const Problem fresh(call, planned);
    for (std::size_t result = 0; result < fresh.results().size(); ++result) {
      call.add_output(planned.results()[result]).outputs.back().shape =
          fresh.results()[result].shape;
    }
    return {call, planned};
  } catch (const Error&) {
    // The op ties its axes in a way that its shapes do not say; the planned kernel serves this
    // bucket.
    return planned;
  }
}

std::size_t SizeBuckets::bucket_of(const Problem& problem) const noexcept {
  std::size_t bucket = 0;
  for (std::size_t index = axes_.size(); index-- > 0;) {
    const BucketedAxis& each = axes_[index];
    bucket = (bucket * each.buckets) + bucket_holding(problem.axis(each.axis) - each.extra);
  }
  return bucket;
}

}  // namespace opkiln

#include "ops/rowwise/rows.hpp"

#include <algorithm>

#include "core/collapse.hpp"

namespace opkiln::rowwise {

Rows::Rows(const Problem& problem)
    : Layout(problem, elementwise::broadcast_operands(problem.call())), n(shape.back()) {
  const expression::Expression& parsed = expression_of(problem);
  varies.resize(input_count);
  for (const expression::Node& node : parsed.nodes()) {
    if (node.operation != expression::Operation::input) continue;
    if (const auto stream = stream_of(node)) varies[*stream] = node.varies;
  }
  for (const expression::Result& result : parsed.results()) varies.push_back(parsed.varies(result));
  for (Extents& each : strides) {
    column_strides.push_back(each.back());
    each.pop_back();
  }
  shape.pop_back();
  count = product_of(shape);
  collapse_axes(shape, strides);
}

bool Rows::turn_to_columns() {
  for (std::size_t s = 0; s < input_count; ++s) {
    if (streams[s].is_index() || std::abs(column_strides[s]) <= 1) continue;
    const auto axis =
        static_cast<std::size_t>(std::ranges::find(strides[s], 1) - strides[s].begin());
    if (axis == shape.size()) continue;
    std::swap(shape[axis], shape.back());
    for (Extents& each : strides) std::swap(each[axis], each.back());
    return true;
  }
  return false;
}

std::int64_t Rows::offset_of(std::size_t stream, std::int64_t row) const {
  return offset_at(shape, strides[stream], row);
}

}  // namespace opkiln::rowwise

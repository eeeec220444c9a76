#pragma once

#include <vector>

#include "expression/expression.hpp"

namespace opkiln::expression {

/// Collects nodes, merging equal ones and working out those whose arguments are all constants.
class GraphBuilder {
 public:
  NodeIndex input(std::size_t index);
  NodeIndex constant(double value);
  NodeIndex operation(Operation operation, std::array<NodeIndex, max_arity> arguments);
  [[nodiscard]] std::size_t size() const noexcept { return nodes_.size(); }

  /// Fuses products into sums, and drops what no result needs.
  Expression finish(std::size_t input_count, const std::vector<NodeIndex>& results) &&;

 private:
  NodeIndex find_or_add(const Node& node);
  [[nodiscard]] std::vector<int> count_uses(const std::vector<NodeIndex>& results) const;
  void fuse_products(const std::vector<int>& uses);

  std::vector<Node> nodes_;
};

}  // namespace opkiln::expression

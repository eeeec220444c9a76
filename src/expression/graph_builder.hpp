#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "expression/expression.hpp"

namespace opkiln::expression {

/// Collects nodes, merging equal ones and working out those whose arguments are all constants.
class GraphBuilder {
 public:
  explicit GraphBuilder(std::size_t named_inputs) : named_inputs_(named_inputs) {}

  NodeIndex input(std::size_t number, Kind kind, bool varies);
  NodeIndex index(Index index, bool varies);
  NodeIndex width();
  NodeIndex real(double value);
  NodeIndex integer(std::int64_t value);
  NodeIndex boolean(bool value);
  NodeIndex operation(Operation operation, NodeIndex a, NodeIndex b = 0, NodeIndex c = 0);
  NodeIndex round_to(DType dtype, NodeIndex value);
  /// `fold` is Operation::reduce or Operation::scan.
  NodeIndex fold(Operation fold, Operation combine, NodeIndex term);
  /// Notes that the text is only valid while the inputs under this node are integers.
  void require_integer(NodeIndex node) { required_.push_back(node); }

  const Node& operator[](NodeIndex node) const { return nodes_[node]; }
  [[nodiscard]] std::size_t index_count() const noexcept { return indices_.size(); }

  /// Fuses products into sums, drops what no result needs, and orders the rest into stages.
  Expression finish(std::vector<Result> results) &&;

 private:
  using Key = std::tuple<Operation, std::array<NodeIndex, max_arity>, Kind, DType, Operation,
                         std::size_t, std::uint64_t, std::int64_t>;

  NodeIndex find_or_add(const Node& node);
  NodeIndex folded(Node node);
  std::optional<NodeIndex> simplified(Operation operation, NodeIndex a, NodeIndex b, NodeIndex c);
  [[nodiscard]] std::vector<int> count_uses(const std::vector<NodeIndex>& roots) const;
  void fuse_products(const std::vector<int>& uses);

  std::size_t named_inputs_;
  std::vector<Node> nodes_;
  std::map<Key, NodeIndex> known_;
  std::vector<Index> indices_;
  std::vector<NodeIndex> required_;
};

}  // namespace opkiln::expression

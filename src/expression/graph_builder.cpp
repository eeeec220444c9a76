#include "expression/graph_builder.hpp"

#include <algorithm>
#include <bit>

#include "expression/exact.hpp"

namespace opkiln::expression {
namespace {

/// A node belongs to the first stage in which every fold under it has finished.
std::vector<Stage> stages_of(std::span<const Node> nodes, std::span<const Result> results) {
  std::vector<Stage> stages(1);
  std::vector<std::size_t> levels;
  for (NodeIndex index = 0; const Node& node : nodes) {
    std::size_t level = 0;
    for (const NodeIndex argument : node.used_arguments())
      level = std::max(level, levels[argument]);
    if (node.is_fold()) stages[level++].folds.push_back(index);
    stages.resize(std::max(stages.size(), level + 1));
    if (!node.varies) stages[level].row_nodes.push_back(index);
    levels.push_back(level);
    ++index;
  }
  // No stage keeps elements for the next, since a row may be too long to hold.
  for (Stage& stage : stages) {
    std::vector<bool> needed(nodes.size());
    for (const NodeIndex fold : stage.folds) needed[nodes[fold].arguments[0]] = true;
    if (&stage == &stages.back()) {
      for (const Result& result : results) needed[result.node] = true;
    }
    for (auto index = static_cast<NodeIndex>(nodes.size()); index-- > 0;) {
      if (!needed[index] || !nodes[index].varies) continue;
      stage.element_nodes.push_back(index);
      for (const NodeIndex argument : nodes[index].used_arguments()) needed[argument] = true;
    }
    std::ranges::reverse(stage.element_nodes);
  }
  return stages;
}

}  // namespace

NodeIndex GraphBuilder::input(std::size_t number, Kind kind, bool varies) {
  return find_or_add(
      {.operation = Operation::input, .kind = kind, .varies = varies, .number = number});
}

NodeIndex GraphBuilder::index(Index index, bool varies) {
  const auto place = static_cast<std::size_t>(
      std::ranges::find(indices_, index.axis, &Index::axis) - indices_.begin());
  if (place == indices_.size()) indices_.push_back(index);
  return input(named_inputs_ + place, Kind::integer, varies);
}

NodeIndex GraphBuilder::width() { return find_or_add({.operation = Operation::width}); }
NodeIndex GraphBuilder::real(double value) { return find_or_add({.constant = {value}}); }

NodeIndex GraphBuilder::integer(std::int64_t value) {
  return find_or_add({.kind = Kind::integer, .constant = {.integer = value}});
}

NodeIndex GraphBuilder::boolean(bool value) {
  return find_or_add({.kind = Kind::boolean, .constant = {value ? 1.0 : 0.0}});
}

NodeIndex GraphBuilder::operation(Operation operation, NodeIndex a, NodeIndex b, NodeIndex c) {
  if (const auto simpler = simplified(operation, a, b, c)) return *simpler;
  return folded({operation, {a, b, c}, info(operation).kind(info(operation).arity())});
}

NodeIndex GraphBuilder::round_to(DType dtype, NodeIndex value) {
  return folded({.operation = Operation::round_to, .arguments = {value}, .dtype = dtype});
}

NodeIndex GraphBuilder::fold(Operation fold, Operation combine, NodeIndex term) {
  if (!nodes_[term].varies) return term;  // It has a last axis of one element.
  return find_or_add({.operation = fold,
                      .arguments = {term},
                      .kind = nodes_[term].kind,
                      .varies = fold == Operation::scan,
                      .combine = combine});
}

std::optional<NodeIndex> GraphBuilder::simplified(Operation operation, NodeIndex a, NodeIndex b,
                                                  NodeIndex c) {
  using enum Operation;
  if ((operation == where || operation == integer_where) && nodes_[a].operation == constant) {
    if (nodes_[a].constant.real == 0) std::swap(b, c);
    // The branch that is not taken may be all that gives the value the width of a row.
    return nodes_[c].varies && !nodes_[b].varies ? std::nullopt : std::optional(b);
  }
  if (nodes_[a].operation == constant || nodes_[b].operation != constant) return std::nullopt;
  const Scalar second = nodes_[b].constant;
  if (operation == pow && (second.real == 2 || second.real == 3)) {
    const NodeIndex square = folded({multiply, {a, a}});
    return second.real == 2 ? square : folded({multiply, {square, a}});
  }
  const auto divisor = static_cast<std::uint64_t>(second.integer);
  if (second.integer <= 0 || !std::has_single_bit(divisor)) return std::nullopt;
  if (operation == integer_floor_divide) {
    return folded({shift_right, {a, integer(std::countr_zero(divisor))}, Kind::integer});
  }
  if (operation != integer_remainder) return std::nullopt;
  return folded({integer_and, {a, integer(second.integer - 1)}, Kind::integer});
}

NodeIndex GraphBuilder::folded(Node node) {
  bool is_constant = true;
  std::array<Scalar, max_arity> values;
  for (std::size_t place = 0; const NodeIndex argument : node.used_arguments()) {
    node.varies |= nodes_[argument].varies;
    is_constant &= nodes_[argument].operation == Operation::constant;
    values[place++] = nodes_[argument].constant;
  }
  if (!is_constant) return find_or_add(node);
  node.arguments = {0, 1, 2};
  return find_or_add({.kind = node.kind, .constant = compute(node, values)});
}

NodeIndex GraphBuilder::find_or_add(const Node& node) {
  // A real goes by its bits, since the two zeros differ and a NaN is itself.
  const auto [found, is_new] = known_.try_emplace(
      {node.operation, node.arguments, node.kind, node.dtype, node.combine, node.number,
       std::bit_cast<std::uint64_t>(node.constant.real), node.constant.integer},
      static_cast<NodeIndex>(nodes_.size()));
  if (is_new) nodes_.push_back(node);
  return found->second;
}

std::vector<int> GraphBuilder::count_uses(const std::vector<NodeIndex>& roots) const {
  std::vector<int> uses(nodes_.size());
  for (const NodeIndex root : roots) ++uses[root];
  for (std::size_t index = nodes_.size(); index-- > 0;) {
    if (uses[index] == 0) continue;
    for (const NodeIndex argument : nodes_[index].used_arguments()) ++uses[argument];
  }
  return uses;
}

// A product with a second use stays, so that all its users see one value and a * b - a * b is zero.
void GraphBuilder::fuse_products(const std::vector<int>& uses) {
  for (Node& node : nodes_) {
    const bool adds = node.operation == Operation::add;
    if (!adds && node.operation != Operation::subtract) continue;
    const auto fuse = [&](NodeIndex product, NodeIndex term, Operation subtraction) {
      if (nodes_[product].operation != Operation::multiply || uses[product] != 1) return false;
      node.operation = adds ? Operation::add_to_product : subtraction;
      node.arguments = {nodes_[product].arguments[0], nodes_[product].arguments[1], term};
      return true;
    };
    const NodeIndex left = node.arguments[0];
    const NodeIndex right = node.arguments[1];
    if (!fuse(left, right, Operation::subtract_from_product)) {
      fuse(right, left, Operation::subtract_product);
    }
  }
}

Expression GraphBuilder::finish(std::vector<Result> results) && {
  Expression expression;
  expression.input_count_ = named_inputs_ + indices_.size();
  expression.indices_ = std::move(indices_);
  const std::vector<int> required = count_uses(required_);
  for (std::size_t index = 0; const Node& node : nodes_) {
    if (required[index++] > 0 && node.operation == Operation::input && node.kind == Kind::integer) {
      expression.integer_inputs_ |= std::uint64_t{1} << node.number;
    }
  }

  std::vector<NodeIndex> roots(results.size());
  std::ranges::transform(results, roots.begin(), &Result::node);
  fuse_products(count_uses(roots));
  const std::vector<int> uses = count_uses(roots);
  std::vector<NodeIndex> moved_to(nodes_.size());
  for (std::size_t index = 0, folds = 0; index < nodes_.size(); ++index) {
    if (uses[index] == 0) continue;
    moved_to[index] = static_cast<NodeIndex>(expression.nodes_.size());
    Node& node = expression.nodes_.emplace_back(nodes_[index]);
    for (std::size_t place = 0; place < node.used_arguments().size(); ++place) {
      node.arguments[place] = moved_to[node.arguments[place]];
    }
    if (node.is_fold()) node.number = folds++;
  }
  for (Result& result : results) result.node = moved_to[result.node];
  expression.results_ = std::move(results);
  expression.stages_ = stages_of(expression.nodes_, expression.results_);
  return expression;
}

}  // namespace opkiln::expression

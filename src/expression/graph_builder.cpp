#include "expression/graph_builder.hpp"

#include <algorithm>
#include <bit>

namespace opkiln::expression {
namespace {

template <class SomeNode>
auto used_arguments(SomeNode& node) {
  return std::span(node.arguments).first(info(node.operation).arity);
}

}  // namespace

NodeIndex GraphBuilder::input(std::size_t index) {
  return find_or_add({.operation = Operation::input, .input = index});
}

NodeIndex GraphBuilder::constant(double value) { return find_or_add({.constant = value}); }

NodeIndex GraphBuilder::operation(Operation operation, std::array<NodeIndex, max_arity> arguments) {
  const auto is_constant = [&](NodeIndex i) { return nodes_[i].operation == Operation::constant; };
  const auto value = [&](NodeIndex i) { return nodes_[i].constant; };
  const auto product = [&](NodeIndex x, NodeIndex y) {
    return find_or_add({Operation::multiply, {x, y}});
  };
  const Node node{operation, arguments};
  const auto [a, b, c] = arguments;
  if (std::ranges::all_of(used_arguments(node), is_constant)) {
    return constant(apply(operation, value(a), value(b), value(c)));
  }
  if (operation == Operation::where && is_constant(a)) return value(a) != 0 ? b : c;
  if (operation == Operation::pow && is_constant(b)) {
    if (value(b) == 2) return product(a, a);
    if (value(b) == 3) return product(product(a, a), a);
  }
  return find_or_add(node);
}

NodeIndex GraphBuilder::find_or_add(const Node& node) {
  const auto index = std::ranges::find_if(nodes_,
                                          [&](const Node& other) {
                                            // By their bits, since the two zeros differ and a NaN
                                            // is itself.
                                            return other.operation == node.operation &&
                                                   other.arguments == node.arguments &&
                                                   other.input == node.input &&
                                                   std::bit_cast<std::uint64_t>(other.constant) ==
                                                       std::bit_cast<std::uint64_t>(node.constant);
                                          }) -
                     nodes_.begin();
  if (index == std::ssize(nodes_)) nodes_.push_back(node);
  return static_cast<NodeIndex>(index);
}

std::vector<int> GraphBuilder::count_uses(const std::vector<NodeIndex>& results) const {
  std::vector<int> uses(nodes_.size());
  for (const NodeIndex result : results) ++uses[result];
  for (std::size_t index = nodes_.size(); index-- > 0;) {
    if (uses[index] == 0) continue;
    for (const NodeIndex argument : used_arguments(nodes_[index])) ++uses[argument];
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
      const auto factors = nodes_[product].arguments;
      node = {adds ? Operation::add_to_product : subtraction, {factors[0], factors[1], term}};
      return true;
    };
    const NodeIndex left = node.arguments[0];
    const NodeIndex right = node.arguments[1];
    if (!fuse(left, right, Operation::subtract_from_product)) {
      fuse(right, left, Operation::subtract_product);
    }
  }
}

Expression GraphBuilder::finish(std::size_t input_count, const std::vector<NodeIndex>& results) && {
  fuse_products(count_uses(results));
  const std::vector<int> uses = count_uses(results);
  Expression expression;
  expression.input_count_ = input_count;
  std::vector<NodeIndex> moved_to(nodes_.size());
  for (std::size_t index = 0; index < nodes_.size(); ++index) {
    if (uses[index] == 0) continue;
    moved_to[index] = static_cast<NodeIndex>(expression.nodes_.size());
    Node& node = expression.nodes_.emplace_back(nodes_[index]);
    for (NodeIndex& argument : used_arguments(node)) argument = moved_to[argument];
  }
  for (const NodeIndex result : results) expression.results_.push_back(moved_to[result]);
  return expression;
}

}  // namespace opkiln::expression

// PyTorch's rules for mixing floats, integers and booleans, as nodes of a graph.
#pragma once

#include <optional>

#include "expression/graph_builder.hpp"

namespace opkiln::expression {

/// The value of a piece of the text.
struct Term {
  using Priority = Input::Priority;

  NodeIndex node = 0;
  DType dtype = DType::float32;  ///< float32 for every float.
  Priority priority = Priority::tensor;
  /// Whole numbers are floats among floats, and integers among integers. So a term of these alone
  /// has both forms: `node` is the real one, and this the other.
  std::optional<NodeIndex> whole;
  /// If the term is a cast: what it is as a result.
  std::optional<Result> cast;
  bool compares_floats = false;

  [[nodiscard]] bool is_float() const noexcept { return dtype == DType::float32; }
  [[nodiscard]] bool is_bool() const noexcept { return dtype == DType::boolean; }
};

class Types {
 public:
  Types(GraphBuilder& graph, const Context& context) : graph_(&graph), context_(&context) {}

  Term input(std::size_t number, const Input& input);
  Term number(double value) {
    return {graph_->real(value), DType::float32, Term::Priority::number};
  }
  Term whole(std::int64_t value);

  /// A term in one kind. A boolean is 1 or 0, and a number is true unless it is zero. A float has
  /// no integer form but through a cast.
  NodeIndex real(const Term& term);
  NodeIndex integer(const Term& term);
  NodeIndex boolean(const Term& term);

  /// An operation whose result is a float whatever its arguments are.
  Term on_floats(Operation operation, const Term& a, const Term& b);
  /// `of_floats` if either is a float, and else `of_integers`, wrapped to the wider dtype. Both
  /// are of two arguments.
  Term arithmetic(Operation of_floats, Operation of_integers, const Term& a, const Term& b);
  /// The same for terms that are not floats, in integers alone.
  Term on_integers(Operation operation, const Term& a, const Term& b);
  /// A function of one argument, given what it is on an integer.
  Term unary(Operation of_floats, const Term& term, const Term& of_integers);
  /// By `less`, `less_equal`, `equal` or `not_equal`.
  Term compare(Operation comparison, const Term& a, const Term& b);
  Term invert(const Term& term);
  Term where(const Term& condition, const Term& yes, const Term& no);
  Term cast(DType dtype, const Term& term);
  /// A boolean as an int64, for what is not defined on booleans. Any other term stays.
  Term counted(const Term& term);

  Result result(const Term& term);

 private:
  NodeIndex integer_form(const Term& term);
  Term wrapped(NodeIndex node, DType dtype, Term::Priority priority);
  NodeIndex real_clamped(NodeIndex node, double least, double most);

  GraphBuilder* graph_;
  const Context* context_;
};

}  // namespace opkiln::expression

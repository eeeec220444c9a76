#include "expression/types.hpp"

#include <algorithm>
#include <limits>

#include "tile/fp8_scale.cuh"

namespace opkiln::expression {
namespace {

using Priority = Term::Priority;

/// Of two terms that are not floats.
DType promoted(const Term& a, const Term& b) {
  if (a.is_bool() || b.is_bool()) return a.is_bool() ? b.dtype : a.dtype;
  if (a.priority != b.priority) return a.priority > b.priority ? a.dtype : b.dtype;
  if (a.dtype != b.dtype && size_of(a.dtype) == size_of(b.dtype)) return DType::int16;
  return size_of(a.dtype) > size_of(b.dtype) ? a.dtype : b.dtype;
}

Priority higher(const Term& a, const Term& b) { return std::max(a.priority, b.priority); }

/// The least and the most that an integer dtype holds.
std::pair<std::int64_t, std::int64_t> range_of(DType dtype) {
  if (dtype == DType::uint8) return {0, 255};
  const std::int64_t most = std::numeric_limits<std::int64_t>::max() >> (64 - (8 * size_of(dtype)));
  return {-most - 1, most};
}

}  // namespace

Term Types::input(std::size_t number, const Input& input) {
  const auto as = [&](Kind kind) { return graph_->input(number, kind, input.varies); };
  if (input.dtype == DType::boolean) {
    return {boolean({as(Kind::real)}), DType::boolean, input.priority};
  }
  if (!integer_dtypes.contains(input.dtype))
    return {as(Kind::real), DType::float32, input.priority};
  if (input.priority != Priority::number) return {as(Kind::integer), input.dtype, input.priority};
  return {as(Kind::real), DType::int64, Priority::number, as(Kind::integer)};
}

Term Types::whole(std::int64_t value) {
  return {graph_->real(static_cast<double>(value)), DType::int64, Priority::number,
          graph_->integer(value)};
}

NodeIndex Types::real(const Term& term) {
  if (term.is_float() || term.whole) return term.node;
  if (!term.is_bool()) return graph_->operation(Operation::to_real, term.node);
  const NodeIndex one = graph_->real(1);
  return graph_->operation(Operation::where, term.node, one, graph_->real(0));
}

NodeIndex Types::integer_form(const Term& term) {
  if (!term.is_bool()) return term.whole.value_or(term.node);
  const NodeIndex one = graph_->integer(1);
  return graph_->operation(Operation::integer_where, term.node, one, graph_->integer(0));
}

NodeIndex Types::integer(const Term& term) {
  if (term.whole) graph_->require_integer(*term.whole);
  return integer_form(term);
}

NodeIndex Types::boolean(const Term& term) {
  return term.is_bool() ? term.node : compare(Operation::not_equal, term, whole(0)).node;
}

Term Types::counted(const Term& term) {
  return term.is_bool() ? Term{integer(term), DType::int64, term.priority} : term;
}

Term Types::wrapped(NodeIndex node, DType dtype, Priority priority) {
  if (dtype == DType::boolean) {
    node = boolean({node, DType::int64});
  } else if (dtype == DType::uint8) {
    node = graph_->operation(Operation::integer_and, node, graph_->integer(255));
  } else if (dtype != DType::int64) {
    node =
        graph_->operation(Operation::extend_sign, node, graph_->integer(64 - (8 * size_of(dtype))));
  }
  return {node, dtype, priority};
}

Term Types::on_floats(Operation operation, const Term& a, const Term& b) {
  const NodeIndex first = real(a);
  const NodeIndex second = info(operation).arity() > 1 ? real(b) : 0;
  return {graph_->operation(operation, first, second), DType::float32, higher(a, b)};
}

Term Types::arithmetic(Operation of_floats, Operation of_integers, const Term& a, const Term& b) {
  if (a.is_float() || b.is_float()) return on_floats(of_floats, a, b);
  if (!a.whole || !b.whole) return on_integers(of_integers, a, b);
  return {graph_->operation(of_floats, a.node, b.node), DType::int64, higher(a, b),
          graph_->operation(of_integers, *a.whole, *b.whole)};
}

Term Types::on_integers(Operation operation, const Term& a, const Term& b) {
  const NodeIndex first = integer(a);
  return wrapped(graph_->operation(operation, first, integer(b)), promoted(a, b), higher(a, b));
}

Term Types::unary(Operation of_floats, const Term& term, const Term& of_integers) {
  if (!term.is_float() && !term.whole) {
    return {of_integers.node, of_integers.dtype, term.priority};
  }
  return {graph_->operation(of_floats, term.node), term.dtype, term.priority, of_integers.whole};
}

Term Types::compare(Operation comparison, const Term& a, const Term& b) {
  if (a.is_float() || b.is_float() || (a.whole && b.whole && context_->floating)) {
    return {.node = on_floats(comparison, a, b).node,
            .dtype = DType::boolean,
            .priority = higher(a, b),
            .compares_floats = true};
  }
  NodeIndex first = integer(a);
  NodeIndex second = integer(b);
  if (comparison == Operation::less_equal) std::swap(first, second);
  const bool orders = comparison == Operation::less || comparison == Operation::less_equal;
  const Term term{
      graph_->operation(orders ? Operation::integer_less : Operation::integer_equal, first, second),
      DType::boolean, higher(a, b)};
  return comparison == Operation::less || comparison == Operation::equal ? term : invert(term);
}

Term Types::invert(const Term& term) {
  if (!term.is_bool()) return on_integers(Operation::integer_xor, term, whole(-1));
  return {graph_->operation(Operation::just_one, term.node, graph_->boolean(true)), DType::boolean,
          term.priority};
}

Term Types::where(const Term& condition, const Term& yes, const Term& no) {
  const NodeIndex choice = boolean(condition);
  const Priority priority = std::max(condition.priority, higher(yes, no));
  const auto choose = [&](Operation operation, NodeIndex (Types::*form)(const Term&)) {
    const NodeIndex first = (this->*form)(yes);
    return graph_->operation(operation, choice, first, (this->*form)(no));
  };
  if (yes.is_float() || no.is_float()) {
    return {choose(Operation::where, &Types::real), DType::float32, priority};
  }
  if (yes.whole && no.whole && condition.compares_floats) {
    return {choose(Operation::where, &Types::real), DType::int64, priority,
            choose(Operation::integer_where, &Types::integer_form)};
  }
  return wrapped(choose(Operation::integer_where, &Types::integer), promoted(yes, no), priority);
}

NodeIndex Types::real_clamped(NodeIndex node, double least, double most) {
  node = graph_->operation(Operation::maximum, node, graph_->real(least));
  return graph_->operation(Operation::minimum, node, graph_->real(most));
}

Term Types::cast(DType dtype, const Term& term) {
  if (dtype == DType::boolean) {
    Term flag{boolean(term), dtype, term.priority};
    flag.cast = {real(flag), dtype};
    return flag;
  }
  if (!integer_dtypes.contains(dtype)) {
    NodeIndex node = real(term);
    if (dtype == DType::float8_e8m0fnu) {
      node = real_clamped(graph_->operation(Operation::abs, node), 0x1P-127, 0x1P127);
    } else if (size_of(dtype) == 1) {
      const double largest = dtype == DType::float8_e5m2 ? 57344 : tile::fp8::largest_code;
      node = real_clamped(node, -largest, largest);
    }
    // A result is rounded as it is stored.
    return {.node = dtype == DType::float32 ? node : graph_->round_to(dtype, node),
            .priority = term.priority,
            .cast = Result{node, dtype}};
  }
  const auto [least, most] = range_of(dtype);
  NodeIndex node = term.is_float() ? term.node : integer(term);
  if (term.is_float()) {
    if (size_of(dtype) < 4) {
      node = real_clamped(node, static_cast<double>(least), static_cast<double>(most));
    }
    node =
        graph_->operation(dtype == DType::int64 ? Operation::to_int64 : Operation::to_int32, node);
  } else if (dtype != DType::int64 && dtype != term.dtype) {
    node = graph_->operation(Operation::integer_maximum, node, graph_->integer(least));
    node = graph_->operation(Operation::integer_minimum, node, graph_->integer(most));
  }
  return {.node = node,
          .dtype = DType::int64,
          .priority = std::max(term.priority, Priority::tensor_without_axes),
          .cast = Result{node, dtype}};
}

Result Types::result(const Term& term) {
  if (term.cast) return *term.cast;
  const bool is_float = term.is_float() || (term.whole && context_->floating);
  const DType own = is_float ? context_->floating.value_or(DType::float32) : term.dtype;
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): a cast always has it
  return *cast(context_->out_dtype.value_or(own), term).cast;
}

}  // namespace opkiln::expression

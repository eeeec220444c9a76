// One view of a call that evaluates an expression over broadcast tensors, for references and
// kernels.
#pragma once

#include "core/slots.hpp"
#include "expression/blocks.hpp"
#include "expression/expression.hpp"
#include "opkiln/op.hpp"

namespace opkiln::elementwise {

/// A problem's `details`.
struct BoundExpression {
  struct Source {
    Slot slot;
    bool second_half = false;  ///< The values of gated_activation's x.
  };

  expression::Expression expression;
  InlineVector<Source, max_operands> sources;  ///< For each of its named inputs.
};

inline const expression::Expression& expression_of(const Problem& problem) {
  return problem.details<BoundExpression>().expression;
}

/// The shape of all the call's tensor operands, broadcast together.
Extents broadcast_operands(const Call& call);

/// Parses the op's `expression` over its named operands, and gives each result that `shape`. With a
/// `width` it may reduce and scan, and a result that is constant along its row has a last axis
/// of 1.
void infer_expression(Inference& inference, const Extents& shape,
                      std::optional<std::int64_t> width = {});

/// What an expression reads and writes, spread over one shape. Making it allocates nothing.
struct Layout {
  static constexpr std::size_t max_streams = max_operands + expression::max_results;

  /// Anything that has an offset for each element: a tensor, or an index, which is that offset.
  struct Stream {
    [[nodiscard]] bool is_index() const noexcept { return slot == no_slot; }

    Slot slot = no_slot;
    DType dtype = DType::int64;
    std::size_t place = 0;          ///< Among the expression's inputs, or its results.
    std::int64_t start = 0;         ///< Elements from the slot's pointer.
    int alignment = max_alignment;  ///< Of that element, in bytes.
  };
  struct Number {
    Slot slot;
    std::size_t place;
    bool is_whole;
  };

  Layout(const Problem& problem, const Extents& whole_shape);

  /// Where a stream's elements lie, from `offset` on.
  [[nodiscard]] expression::Run run(std::size_t stream, const Bindings& bindings,
                                    std::int64_t offset, std::int64_t stride) const;
  /// One element, from the tensors of `host`.
  [[nodiscard]] expression::Scalar read(std::size_t stream, const Call& host,
                                        std::int64_t offset) const;
  /// The stream of an input node. Nothing for a number.
  [[nodiscard]] std::optional<std::size_t> stream_of(const expression::Node& input) const;
  /// Fills in the nodes of the numbers.
  void fill_numbers(const Problem& problem, const Bindings& bindings,
                    expression::Blocks& blocks) const;
  /// Whether every run of `count` elements along the last axis can be one vector, or several of 16
  /// bytes. `steps` are the stream's strides along the other axes.
  [[nodiscard]] bool is_aligned(std::size_t stream, std::span<const std::int64_t> steps,
                                int count) const;

  Extents shape;
  InlineVector<Stream, max_streams> streams;  ///< The inputs that it uses, then the results.
  std::size_t input_count = 0;                ///< Of those.
  InlineVector<Extents, max_streams> strides;
  InlineVector<Number, max_operands> numbers;  ///< Those that it uses.
};

/// With its axes merged wherever all the streams allow it.
Layout flat_layout(const Problem& problem);

}  // namespace opkiln::elementwise

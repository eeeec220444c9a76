// The language of epilogues, `elementwise` and `rowwise`, parsed once into a typed graph that every
// back end uses.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "expression/operations.hpp"
#include "opkiln/call.hpp"

namespace opkiln::expression {

inline constexpr std::size_t max_length = 4096;  ///< Bytes of text.
inline constexpr std::size_t max_depth = 32;     ///< Open parentheses.
inline constexpr std::size_t max_nodes = 256;    ///< Distinct inputs, constants and operations.
/// Reductions and scans. A long row may take a launch for each, and two more.
inline constexpr std::size_t max_folds = 14;
/// Fewer than an op may have, since a product's parameters hold a tensor map for each.
inline constexpr std::size_t max_results = 4;

using NodeIndex = std::uint16_t;

struct Node {
  Operation operation = Operation::constant;
  std::array<NodeIndex, max_arity> arguments{};  ///< Earlier nodes; zero past the arity.
  Kind kind = Kind::real;
  bool varies = false;                 ///< Along a row.
  DType dtype = DType::float32;        ///< What `round_to` rounds to.
  Operation combine = Operation::add;  ///< Of a reduction or a scan.
  std::size_t number = 0;              ///< Which input it is, or which reduction or scan.
  Scalar constant;

  [[nodiscard]] std::span<const NodeIndex> used_arguments() const noexcept {
    return std::span(arguments).first(info(operation).arity());
  }
  [[nodiscard]] bool is_fold() const noexcept {
    return operation == Operation::reduce || operation == Operation::scan;
  }
};

/// A name that the text may use.
struct Input {
  /// Where integers of two dtypes meet, the higher priority sets the result's, as in PyTorch.
  enum class Priority : std::uint8_t { number, tensor_without_axes, tensor };

  /// A tensor, or a number, which counts as int64 if it is whole.
  static Input of(std::string_view name, const Argument& value);

  std::string_view name;
  DType dtype = DType::float32;
  Priority priority = Priority::tensor;
  bool varies = true;  ///< Along a row.
};

/// What the op tells the parser.
struct Context {
  std::span<const Input> inputs;
  /// Of the results. `index` and `random(seed)` need it.
  std::optional<std::size_t> rank;
  std::size_t most_indices = 0;  ///< The room that the operands leave.
  /// Of a row. Reductions and scans need it.
  std::optional<std::int64_t> width;
  std::optional<DType> floating = DType::float32;  ///< Of the first floating tensor.
  std::optional<DType> out_dtype;
};

/// An input that no operand gives: an element's place along one axis, or else in row-major order.
struct Index {
  /// It is the offset that the element would have in a tensor with these strides.
  [[nodiscard]] Extents strides(const Extents& shape) const;

  std::optional<std::size_t> axis;
};

struct Result {
  NodeIndex node = 0;  ///< An integer for a dtype of integers, and else a real.
  DType dtype = DType::float32;
};

/// One pass over a row. The folds of each stage finish before the next starts, and the last stage
/// gives the results.
struct Stage {
  std::vector<NodeIndex> row_nodes;      ///< Those constant along the row that it can first know.
  std::vector<NodeIndex> element_nodes;  ///< Those that it works out for each element.
  std::vector<NodeIndex> folds;          ///< The reductions and scans whose totals it takes.
};

class Expression {
 public:
  /// Throws Error(invalid_argument) with the cause and the column; the op adds its own name.
  static Expression parse(std::string_view text, const Context& context);
  /// Over floats of these names.
  static Expression parse(std::string_view text, std::span<const std::string_view> names);

  /// Those of the context, and then indices().
  [[nodiscard]] std::size_t input_count() const noexcept { return input_count_; }
  [[nodiscard]] std::span<const Index> indices() const noexcept { return indices_; }
  [[nodiscard]] std::size_t result_count() const noexcept { return results_.size(); }
  [[nodiscard]] std::size_t fold_count() const noexcept;
  /// Whether any result depends on the input.
  [[nodiscard]] bool uses(std::size_t input) const noexcept;
  /// A bit for each input that is a whole number and has to stay one. A float may take the place of
  /// any other number.
  [[nodiscard]] std::uint64_t integer_inputs() const noexcept { return integer_inputs_; }
  /// Arithmetic steps for one element.
  [[nodiscard]] std::size_t operation_count() const noexcept;

  /// In the order of evaluation. No two are the same, and some result depends on each.
  [[nodiscard]] std::span<const Node> nodes() const noexcept { return nodes_; }
  [[nodiscard]] std::span<const Result> results() const noexcept { return results_; }
  [[nodiscard]] std::span<const Stage> stages() const noexcept { return stages_; }
  [[nodiscard]] bool varies(const Result& result) const { return nodes_[result.node].varies; }

 private:
  friend class GraphBuilder;
  Expression() = default;

  std::size_t input_count_ = 0;
  std::uint64_t integer_inputs_ = 0;
  std::vector<Index> indices_;
  std::vector<Node> nodes_;
  std::vector<Result> results_;
  std::vector<Stage> stages_;
};

}  // namespace opkiln::expression

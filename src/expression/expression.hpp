// The language of epilogues and of `elementwise`, parsed once into a graph that every back end
// uses.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "expression/operations.hpp"

namespace opkiln::expression {

inline constexpr std::size_t max_length = 4096;  ///< Bytes of text.
inline constexpr std::size_t max_depth = 32;     ///< Open parentheses.
inline constexpr std::size_t max_nodes = 256;    ///< Distinct inputs, constants and operations.
/// Fewer than an op may have, since a product's parameters hold a tensor map for each.
inline constexpr std::size_t max_results = 4;

using NodeIndex = std::uint16_t;

struct Node {
  Operation operation = Operation::constant;
  std::array<NodeIndex, max_arity> arguments{};  ///< Earlier nodes; zero past the arity.
  std::size_t input = 0;
  double constant = 0;
};

class Expression {
 public:
  /// `inputs` are the names that the text may use, in the order that evaluation takes their values.
  /// Throws Error(invalid_argument) with the cause and the column; the op adds its own name.
  static Expression parse(std::string_view text, std::span<const std::string_view> inputs);

  [[nodiscard]] std::size_t input_count() const noexcept { return input_count_; }
  [[nodiscard]] std::size_t result_count() const noexcept { return results_.size(); }
  /// Whether any result depends on the input.
  [[nodiscard]] bool uses(std::size_t input) const noexcept;
  /// Arithmetic steps for one element.
  [[nodiscard]] std::size_t operation_count() const noexcept;

  /// In the order of evaluation. No two are the same, and some result depends on each.
  [[nodiscard]] std::span<const Node> nodes() const noexcept { return nodes_; }
  [[nodiscard]] std::span<const NodeIndex> results() const noexcept { return results_; }

 private:
  friend class GraphBuilder;
  Expression() = default;

  std::size_t input_count_ = 0;
  std::vector<Node> nodes_;
  std::vector<NodeIndex> results_;
};

/// One element in float64, for references.
void evaluate(const Expression& expression, std::span<const double> inputs,
              std::span<double> results);

inline constexpr std::size_t block_size = 256;

/// Up to block_size elements in float32 with SIMD, on the calling thread, allocating nothing. Each
/// pointer has room for block_size floats; that of an unused input may be null. A result may be
/// exactly an input.
void evaluate_block(const Expression& expression, std::span<const float* const> inputs,
                    std::span<float* const> results, std::size_t count);

/// Device code for `struct NAME` with `static constexpr int input_count, result_count` and
/// `static TILE_DEVICE void apply(const float* in, float* out)`, after the #include that it needs.
/// None of the user's text is in it, and expressions that differ only in names give the same code.
std::string emit_device_code(const Expression& expression, std::string_view name);

}  // namespace opkiln::expression

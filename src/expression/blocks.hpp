// An expression on the CPU, in float32 and int64 with SIMD: each node in turn over a block of
// elements that stays in the L1 cache.
#pragma once

#include "expression/expression.hpp"
#include "opkiln/kernel.hpp"

namespace opkiln::expression {

/// Evenly spaced elements of a tensor. With no `data` they are an Index: each is its own offset.
struct Run {
  void* data = nullptr;
  DType dtype = DType::int64;
  std::int64_t offset = 0;  ///< Both count elements.
  std::int64_t stride = 1;

  [[nodiscard]] Run after(std::int64_t count) const noexcept {
    return {data, dtype, offset + (count * stride), stride};
  }
};

/// A block of values for each node, for one thread. It allocates nothing.
class Blocks {
 public:
  /// `wanted` is the most elements that the caller has at once. The constants are filled in.
  Blocks(const Expression& expression, std::int64_t wanted);
  Blocks(const Blocks&) = delete;
  Blocks& operator=(const Blocks&) = delete;

  /// The most elements that a block of this expression can have.
  static std::int64_t most_for(const Expression& expression);
  [[nodiscard]] std::int64_t size() const noexcept { return size_; }

  void fill(NodeIndex node, Scalar value, std::int64_t count);
  /// With the number that a run has in this slot.
  void fill(NodeIndex node, const Bindings& bindings, Slot slot) {
    fill(node, {bindings.number(slot), bindings.integer(slot)}, size_);
  }
  /// Into the block from its place `at` on. Floats may stay where they are, and be read later.
  void load(NodeIndex node, const Run& from, std::int64_t count, std::int64_t at = 0);
  void store(NodeIndex node, const Run& to, std::int64_t count, std::int64_t at = 0) const;

  /// From its arguments. An input, a constant, the width or a fold is left as it is.
  void compute(NodeIndex node, std::int64_t count);
  void compute_all(std::int64_t count);
  /// Computes the first element, and repeats it.
  void compute_once(NodeIndex node, std::int64_t count);

  // For a block that is part of one row. Sums are float32 within it, and float64 in `total`.
  void reduce(const Node& fold, std::int64_t count, Scalar& total) const;
  void scan(NodeIndex fold, std::int64_t count, Scalar& total, std::int64_t at = 0);

  // For a block of whole rows, beside a block `per_row` that has an element for each of them.
  void reduce_rows(NodeIndex fold, std::int64_t rows, std::int64_t width, Blocks& per_row) const;
  void spread_rows(NodeIndex node, std::int64_t rows, std::int64_t width, const Blocks& per_row);

  // For a block that has one element of each of several rows, and so a total for each.
  void reset_totals(NodeIndex fold);
  void add_to_totals(NodeIndex fold, std::int64_t count);
  /// Makes the totals the node's values.
  void read_totals(NodeIndex fold, std::int64_t count);

 private:
  static constexpr std::size_t scratch_bytes = 37 << 10;

  [[nodiscard]] const Node& node_at(NodeIndex node) const { return expression_->nodes()[node]; }
  [[nodiscard]] std::byte* own(NodeIndex node) { return &scratch_[starts_[node]]; }
  [[nodiscard]] std::byte* totals(NodeIndex fold) { return own(fold) + (size_ * 8); }

  const Expression* expression_;
  std::int64_t size_;
  std::array<std::uint16_t, max_nodes> starts_;
  std::array<const void*, max_nodes> values_;  ///< Each node's own scratch, or a tensor's memory.
  alignas(64) std::array<std::byte, scratch_bytes> scratch_;
};

}  // namespace opkiln::expression

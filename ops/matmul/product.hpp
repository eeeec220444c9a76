// The one view of a matmul or linear call that every kernel and the reference use.
#pragma once

#include <cstdint>

#include "expression/expression.hpp"
#include "opkiln/registry.hpp"
#include "ops/matmul/parameters.cuh"

namespace opkiln::matmul {

/// What follows from a call's settings. It is the problem's `details`.
struct Epilogue {
  struct Operand {
    Slot slot;
    Variation variation;
    bool second_half = false;  ///< The part of a gated bias that belongs to the value.
  };

  /// Its inputs are the accumulators, then `operands`.
  expression::Expression expression;
  InlineVector<Operand, max_operands> operands;
  /// A gated product has two: row j of b gives the gate of column j, and row n + j its value.
  int accumulators = 1;
  bool b_is_transposed = false;  ///< It came as [k, n], not as a weight [n, k].
  bool constant_b = false;       ///< Its loads may start before the previous kernel ends.
  Slot b_rows_slot = 1;          ///< What stands for b: its scales, if b itself has no rows.
};

/// A batch of matrices in one slot. Everything counts elements.
struct Matrix {
  Slot slot = 0;
  DType dtype = DType::float32;
  std::int64_t offset = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
  Extents batch_strides;  ///< Zero where it is broadcast.
};

/// As Scales in parameters.cuh, with k along the columns.
struct ScaleMatrix : Matrix {
  int row_shift = 0;
  int k_shift = 0;
};

/// results[m, n] = epilogue(a[m, k] · b[n, k]ᵀ), over a batch. Leading axes that b does not vary
/// along are folded into m where the strides allow. Building one allocates nothing.
struct Product {
  explicit Product(const Problem& problem);

  [[nodiscard]] std::int64_t batch_count() const noexcept;
  /// The rows of b: n for each accumulator.
  [[nodiscard]] std::int64_t b_rows() const noexcept { return n * epilogue.accumulators; }
  [[nodiscard]] bool is_scaled() const noexcept { return a.dtype == DType::float8_e4m3fn; }

  const Epilogue& epilogue;
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  Extents batch;  ///< Empty for a single product.
  Matrix a;
  Matrix b;
  ScaleMatrix a_scale;  ///< Only if it is scaled.
  ScaleMatrix b_scale;
  InlineVector<Matrix, expression::max_results> results;
  InlineVector<Matrix, max_operands> operands;  ///< As in the epilogue; a number has only a slot.
};

inline constexpr Slot a_slot = 0;
inline constexpr Slot b_slot = 1;
inline constexpr Slot a_scale_slot = 2;
inline constexpr Slot b_scale_slot = 3;

/// Whether this is scaled_matmul or fp8_linear.
inline bool takes_float8(const Op& op) {
  return op.parameters[a_slot].dtypes.contains(DType::float8_e4m3fn);
}

void provide_cpu_kernels(const Op& op, const Target& target, KernelList& kernels);
void provide_float8_cpu_kernels(const Op& op, const Target& target, KernelList& kernels);
void provide_hopper_kernels(const Op& op, const Target& target, KernelList& kernels);
void provide_one_row_kernel(const Op& op, const Target& target, KernelList& kernels);
void provide_portable_kernels(const Op& op, const Target& target, KernelList& kernels);

}  // namespace opkiln::matmul

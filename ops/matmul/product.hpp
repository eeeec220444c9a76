// The one view of a product that every kernel and the reference use, in all three families.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "expression/expression.hpp"
#include "opkiln/registry.hpp"
#include "tile/product/parameters.cuh"

namespace opkiln::matmul {

using namespace tile::gemm;  // NOLINT(google-build-using-namespace)

/// What turns a product's sums into its results.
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
};

/// How an input's values are stored. Each has a decoder and a reader in tile/product/, and a case
/// in cpu/decode.cpp and in reference.cpp.
enum class Format : std::uint8_t { dense, fp8, int4 };

/// What follows from a call's settings. It is the problem's `details`.
struct Settings {
  Epilogue epilogue;
  Format b_format = Format::dense;
  bool b_is_transposed = false;  ///< It came as [k, n], not as a weight [n, k].
  bool constant_b = false;
};

/// A batch of matrices in one slot, or in the workspace. Everything counts elements.
struct Matrix {
  Slot slot = 0;
  bool in_workspace = false;
  DType dtype = DType::float32;
  std::int64_t offset = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
  Extents batch_strides;  ///< Zero where it is broadcast.

  /// An element of the first matrix.
  [[nodiscard]] std::byte* at(const Bindings& bindings, std::int64_t row = 0,
                              std::int64_t column = 0) const {
    return static_cast<std::byte*>(in_workspace ? bindings.workspace : bindings.pointer(slot)) +
           ((offset + (row * row_stride) + (column * column_stride)) * size_of(dtype));
  }
};

/// `tensor` as matrices, with `batch_axes` before the last two.
Matrix matrix_of(Slot slot, const Tensor& tensor, std::size_t batch_axes = 0);

/// a or b, with k along its columns. The rows of int4 codes are slabs, and their columns bricks.
struct Input : Matrix {
  Format format = Format::dense;
  Matrix scales;  ///< Element (row, k) has the one at (row >> row_shift, k >> k_shift).
  int row_shift = 0;
  int k_shift = 0;
  Matrix zeros;
  std::int64_t byte_stride = 0;  ///< Within a brick.

  /// Makes it float8 `codes`, with one scale for all, for each element or for each 128 of an axis.
  void set_fp8_scales(const Matrix& matrix, const Tensor& given, const Tensor& codes);
};

/// results[m, n] = epilogue(a[m, k] · b[n, k]ᵀ), over a batch. Building one allocates nothing.
struct Product {
  explicit Product(const Epilogue& epilogue) : epilogue(epilogue) {}
  /// Leading axes that b does not vary along are folded into m where the strides allow.
  explicit Product(const Problem& problem);

  [[nodiscard]] std::int64_t batch_count() const noexcept;
  /// The rows of b: n for each accumulator.
  [[nodiscard]] std::int64_t b_rows() const noexcept { return n * epilogue.accumulators; }
  [[nodiscard]] bool is_fp8() const noexcept { return b.format == Format::fp8; }
  /// An element of one of its matrices.
  [[nodiscard]] std::byte* at(const Bindings& bindings, const Matrix& matrix, std::int64_t entry,
                              std::int64_t row, std::int64_t column) const;

  const Epilogue& epilogue;
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  Extents batch;  ///< Empty for a single product.
  Input a;
  Input b;
  bool constant_b = false;  ///< Its loads may start before the previous kernel ends.
  InlineVector<Matrix, expression::max_results> results;
  InlineVector<Matrix, max_operands> operands;  ///< As in the epilogue; a number has only a slot.
};

/// One row of a product in float64, from the tensors of `host`.
struct ExactRow {
  const Call& host;
  const Product& product;
  std::int64_t entry;  ///< Of the batch.
  std::int64_t row;
  std::vector<double> a = values_of(product.a, row);

  /// Each result at one column.
  [[nodiscard]] std::array<double, expression::max_results> at(std::int64_t column) const;
  [[nodiscard]] std::vector<double> values_of(const Input& input, std::int64_t input_row) const;
};

inline constexpr Slot a_slot = 0;
inline constexpr Slot b_slot = 1;
inline constexpr Slot a_scale_slot = 2;
inline constexpr Slot b_scale_slot = 3;

/// Whether this is scaled_matmul or fp8_linear.
inline bool takes_float8(const Op& op) {
  return op.parameters[a_slot].dtypes.contains(DType::float8_e4m3fn);
}

void exact_product(const Problem& problem, const Call& host, std::size_t result, std::int64_t row,
                   std::span<const std::int64_t> columns, double* values);

/// For a dense weight, and for one that has to be decoded.
void provide_cpu_kernels(const Op& op, const Target& target, KernelList& kernels);
void provide_decoding_cpu_kernels(const Op& op, const Target& target, KernelList& kernels);
void provide_hopper_kernels(const Op& op, const Target& target, KernelList& kernels);
void provide_one_row_kernel(const Op& op, const Target& target, KernelList& kernels);
void provide_mma_kernels(const Op& op, const Target& target, KernelList& kernels);
void provide_general_kernel(const Op& op, const Target& target, KernelList& kernels);

}  // namespace opkiln::matmul

// The one view of a product that the kernels and references of matmul, int4 and moe all use.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "expression/expression.hpp"
#include "ops/matmul/declared.hpp"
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

  /// Its inputs are the accumulators, then `operands`, of which the last are its indices.
  expression::Expression expression;
  InlineVector<Operand, max_operands> operands;
  /// A gated product has two: row j of b gives the gate of column j, and row n + j its value.
  int accumulators = 1;
};

/// How an input's values are stored. Each has a decoder and a reader in tile/product/, and a case
/// in cpu/decode.cpp and in reference.cpp.
enum class Format : std::uint8_t { dense, fp8, int4, fp4 };

/// Whether the values are 4-bit codes, as pack_int4 leaves them.
constexpr bool is_packed(Format format) { return format == Format::int4 || format == Format::fp4; }

/// The epilogue of a linear layer: activation(sums * gain + bias) + residual. Any may be absent.
struct LayerEpilogue {
  std::string_view activation;  ///< A name, or an expression over `gate` and, if gated, `up`.
  bool gated = false;
  TensorArgument gain;
  TensorArgument bias;
  TensorArgument residual;
  Variation variation = Variation::per_column;  ///< Of the gain and the bias.

  /// Refuses a wrong activation in the name of `op`.
  [[nodiscard]] Epilogue parse(const Op& op) const;
};

/// What follows from a call's settings. It is the problem's `details`.
struct Settings {
  Epilogue epilogue;
  Format b_format;
  bool b_is_transposed;  ///< It came as [k, n], not as a weight [n, k].
  bool constant_b;
  /// Cached from the CallView, since kernel selection builds a Product for every candidate.
  Slot a;
  Slot b;
  Slot a_scale;
  Slot b_scale;
  Slot b_zeros;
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

/// a or b, with k along its columns. The rows of packed codes are slabs, and their columns bricks.
struct Input : Matrix {
  Format format = Format::dense;
  /// Element (row, k) has the one at (row / block_rows, k / block_k). Along an axis with a single
  /// float8 scale, the stride is 0 and the block is scale_block.
  Matrix scales;
  std::int64_t block_rows = 1;
  std::int64_t block_k = 1;
  Matrix zeros;                    ///< For int4, one for each scale.
  std::int64_t byte_stride = 0;    ///< Within a brick.
  bool has_aligned_scales = true;  ///< For float8: they start on 16 bytes.

  /// Marks the input as float8. `given` is the tensor of `matrix`, from scales_view.
  void set_fp8_scales(const Matrix& matrix, const Tensor& given, const Tensor& codes);
};

/// A weight's tensors in a call. Its matrices are [n, k] unless `transposed`.
struct Weight {
  Format format;
  TensorArgument values;
  TensorArgument scales;
  TensorArgument zeros;
  bool transposed = false;

  [[nodiscard]] Input input(std::int64_t k, std::size_t batch_axes) const;
};

/// results[m, n] = epilogue(a[m, k] · b[n, k]ᵀ), over a batch. Building one allocates nothing.
struct Product {
  explicit Product(const Epilogue& epilogue) : epilogue(epilogue) {}
  /// Leading axes that b does not vary along are folded into m where the strides allow.
  explicit Product(const Problem& problem);

  [[nodiscard]] std::int64_t batch_count() const noexcept;
  /// The rows of b: n for each accumulator.
  [[nodiscard]] std::int64_t b_rows() const noexcept { return n * epilogue.accumulators; }
  /// Whether b is. Then a is float8 too, or else dense.
  [[nodiscard]] bool is_fp8() const noexcept { return b.format == Format::fp8; }
  /// Elements from the pointer of one of its matrices.
  [[nodiscard]] std::int64_t offset_of(const Matrix& matrix, std::int64_t entry, std::int64_t row,
                                       std::int64_t column) const;
  /// An element of one of its matrices.
  [[nodiscard]] std::byte* at(const Bindings& bindings, const Matrix& matrix, std::int64_t entry,
                              std::int64_t row, std::int64_t column) const;

  /// Has a first launch quantise a to the workspace, from byte `offset`. Gives the bytes it takes.
  std::int64_t quantize_a(std::int64_t offset = 0);

  const Epilogue& epilogue;
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  Extents batch;  ///< Empty for a single product.
  Input a;
  std::optional<Input> source_of_a;  ///< What a was before quantize_a.
  Input b;
  bool constant_b = false;  ///< b may be read before the PDL wait.
  InlineVector<Matrix, expression::max_results> results;
  /// As in the epilogue. A number has only a slot, and an index only strides.
  InlineVector<Matrix, max_operands> operands;
};

/// One row of a product in float64, from the tensors of `host`.
struct ExactRow {
  const Call& host;
  const Product& product;
  std::int64_t entry;  ///< The index in the batch.
  std::int64_t row;
  std::vector<double> a = values_of(product.a, row);

  /// Each result at one column.
  [[nodiscard]] std::array<double, expression::max_results> at(std::int64_t column) const;
  [[nodiscard]] std::vector<double> values_of(const Input& input, std::int64_t input_row) const;
};

/// Of some results, the dtype that shows most of a sum's error. Any of 4 or 8 bytes is as float32.
DType finest_dtype(const auto& results) {
  DType finest = DType::bfloat16;
  for (const auto& result : results) {
    if (size_of(result.dtype) >= 4) return DType::float32;
    if (result.dtype == DType::float16) finest = result.dtype;
  }
  return finest;
}

/// A Tolerance's, where rows are quantised. A row's error varies more if its sums have few terms.
double noise_spread(std::int64_t terms);

/// The `refine` hook of a linear with any weight format. Its op must use linear's argument names.
void refine_linear_of(Inference& inference, Format format, Slot b_zeros = no_slot,
                      TensorArgument gain = {});
/// Refuses an optional tensor for being given, or for being missing.
[[noreturn]] void refuse_presence(const Call& call, TensorArgument given, std::string_view reason);
/// Checks float8 scales, which an input has if and only if it is float8. Along each axis a scale is
/// single or one for each element. Those of a matrix or a weight may also cover blocks of rows.
void check_scales(const Call& call, TensorArgument scales, TensorArgument input, bool is_weight,
                  bool transposed = false);
/// Checks the tensors of a 4-bit weight whose values have the shape [..., features, k].
void check_packed(const Call& call, const Weight& weight, const Extents& shape,
                  TensorArgument gain);
/// Scales with axes that line up with their input's from the right. A single one becomes [1, 1].
/// The only axis of a weight's scales is its first, once it is [..., n, k].
Tensor scales_view(const Tensor& scales, std::size_t weight_rank = 0, bool transposed = false);
/// The elements that each of `count` scales covers along an axis, or 0 if the count does not fit.
std::int64_t block_size(std::int64_t count, std::int64_t extent);
/// What pack_int4 gives for codes of the shape [..., features, k].
Extents packed_shape(const Extents& shape);
/// Fake scales for an example, one for each `rows` by `columns` block of `codes`. With 0 columns, a
/// block spans whole rows.
Tensor block_scales(const Tensor& codes, std::int64_t rows = scale_block,
                    std::int64_t columns = scale_block);

}  // namespace opkiln::matmul

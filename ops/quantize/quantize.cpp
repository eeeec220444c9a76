// The hooks of quantize_fp8, and of the fused ops of any family that end in it.
#include "ops/quantize/quantize.hpp"

#include <cmath>

#include "core/arithmetic.hpp"
#include "core/broadcast.hpp"
#include "core/fail.hpp"
#include "core/reading.hpp"
#include "core/validation.hpp"
#include "expression/exact.hpp"

namespace opkiln::quantize {
namespace {

using namespace tile::fp8;  // NOLINT(google-build-using-namespace)

std::int64_t blocks_along(std::int64_t side, std::int64_t extent) {
  return ceil_div(extent, side_along(side, extent));
}

void derive_blocks(Inference& inference, const CallView& call) {
  inference.axes[inference.call.op->axis_of("blocks")] = {blocks_along(call.block[1], call.n)};
  derive_results(inference);
}

/// `scale` as a view of `shape`, to which it broadcasts.
Tensor spread_to(Tensor scale, const Extents& shape) {
  if (scale.numel() == 1) scale.shape = scale.strides = {};
  scale.strides = broadcast_strides(scale.shape, scale.strides, shape.size());
  scale.shape = shape;
  return scale;
}

/// One row of the values to quantise, after any gated activation.
std::vector<double> exact_row(const Problem& problem, const CallView& call, std::int64_t row) {
  std::vector<double> values = read_row(*call.x, row);
  if (!call.has_activation) return values;
  for (std::int64_t i = 0; i < call.n; ++i) {
    double product = 0;
    evaluate(problem.details<expression::Expression>(), std::array{values[i], values[call.n + i]},
             {&product, 1});
    values[i] = rounded_to(call.x->dtype, product);
  }
  return values;
}

/// The scales of the band that has these rows.
std::vector<double> exact_scales(const Problem& problem, const CallView& call,
                                 std::int64_t first_row, std::int64_t end_row) {
  const std::int64_t block_columns = side_along(call.block[1], call.n);
  std::vector<double> scales(static_cast<std::size_t>(call.blocks), scale_for(0));
  for (std::int64_t row = first_row; row < end_row; ++row) {
    const std::vector<double> values = exact_row(problem, call, row);
    for (std::int64_t i = 0; i < call.n; ++i) {
      double& scale = scales[i / block_columns];
      scale = std::max<double>(scale, scale_for(finite_magnitude(static_cast<float>(values[i]))));
    }
  }
  return scales;
}

/// Keeps one of the values that a reference sets.
struct ExactElement final : ExactValues {
  ExactElement(Slot wanted_slot, std::int64_t wanted_index) : wanted(wanted_slot, wanted_index) {}
  void set(Slot slot, std::int64_t index, double exact) override {
    if (std::pair(slot, index) == wanted) value = exact;
  }

  std::pair<Slot, std::int64_t> wanted;
  double value = 0;
};

}  // namespace

void refine(Inference& inference) {
  const CallView call(inference);
  const auto is_side = [](std::int64_t side) {
    return side == 1 || side == block_side || side == whole_axis;
  };
  if (call.block.size() != 2 || !std::ranges::all_of(call.block, is_side)) {
    inference.call.op->refuse(
        fmt::format("block is {}, expected two sides, each 1, 128, or -1 for the whole axis",
                    to_string(call.block)));
  }
  derive_blocks(inference, call);
  Tensor& scales = inference.results.back();
  Extents shape = scales.shape;
  if (shape.size() > 1) shape[shape.size() - 2] = blocks_along(call.block[0], call.x->size(-2));
  scales = Tensor::fake(shape, scales.dtype);
  if (call.scale && call.scale->numel() != 1 &&
      broadcast_shape(call.scale->shape, shape) != shape) {
    inference.call.op->refuse(fmt::format(
        "scale has shape {}, expected a single scale, or a shape that broadcasts to the {} blocks "
        "of {}",
        to_string(call.scale->shape), to_string(shape), to_string(call.block)));
  }
}

void refine_fused(Inference& inference) {
  const CallView call(inference);
  if (call.block != Integers{1, block_side} && call.block != Integers{1, whole_axis}) {
    inference.call.op->refuse(fmt::format(
        "block is {}, expected [1, 128], or [1, -1] for whole rows", to_string(call.block)));
  }
  derive_blocks(inference, call);
}

void reference(const Problem& problem, const Call& host, std::int64_t row,
               std::span<const std::int64_t> /*columns*/, ExactValues& exact) {
  const CallView call({problem, host});
  const std::int64_t matrix_rows = call.x->rank() > 1 ? call.x->size(-2) : 1;
  const std::int64_t block_rows = side_along(call.block[0], matrix_rows);
  const std::int64_t block_columns = side_along(call.block[1], call.n);
  const std::int64_t matrix = row / matrix_rows;
  const std::int64_t band = row % matrix_rows / block_rows;
  const std::int64_t first_row = (matrix * matrix_rows) + (band * block_rows);
  const std::int64_t end_row = std::min(first_row + block_rows, (matrix + 1) * matrix_rows);
  const std::int64_t scales_row = (matrix * ceil_div(matrix_rows, block_rows)) + band;

  const std::vector<double> scales =
      call.scale ? read_row(spread_to(*call.scale, call.scales->shape), scales_row)
                 : exact_scales(problem, call, first_row, end_row);
  const std::vector<double> values = exact_row(problem, call, row);
  for (std::int64_t i = 0; i < call.n; ++i) {
    const auto value = static_cast<float>(values[i]);
    const auto scale = static_cast<float>(scales[i / block_columns]);
    exact.set(call.codes.slot, (row * call.n) + i,
              call.scale ? std::clamp(value / scale, -largest_code, largest_code)
                         : code_for(value, scale));
  }
  if (row != first_row) return;
  for (std::int64_t block = 0; block < call.blocks; ++block) {
    exact.set(call.scales.slot, (scales_row * call.blocks) + block, scales[block]);
  }
}

/// A block's amax may round the other way in x's dtype, which moves its scale by one such ulp.
bool is_scale_one_step_off(const Problem& problem, const Call& host, std::size_t result,
                           std::int64_t row, std::int64_t column, double value) {
  const CallView call(problem);
  if (result_slot(result) != call.scales.slot || call.x->dtype == DType::float32) return false;
  ExactElement exact(call.scales.slot, (row * call.blocks) + column);
  problem.op().reference.run(problem, host, row, std::array<std::int64_t, 1>{}, exact);
  const double step = call.x->dtype == DType::bfloat16 ? 0x1p-7 : 0x1p-10;
  const double least_step = call.x->dtype == DType::bfloat16 ? 0 : 0x1p-24 / largest_code;
  return std::abs(value - exact.value) <= 1.001 * std::max(step * exact.value, least_step);
}

Blocks::Blocks(const Problem& problem)
    : call(problem), x(*call.x), codes(*call.codes), scales(*call.scales) {
  if (call.has_activation) gate = &problem.details<expression::Expression>();
  if (call.scale) given = spread_to(*call.scale, scales.shape);
  Integers block = call.block;
  if (x.rank() > 1 && block[1] == 1 && block[0] != 1) {
    std::swap(block[0], block[1]);
    for (Tensor* tensor : {&x, &codes, &scales}) *tensor = tensor->transposed();
    if (given) given = given->transposed();
  }
  width = codes.size(-1);
  columns = side_along(block[1], width);
  if (x.rank() == 1) return;
  matrix_rows = x.size(-2);
  matrix_bands = scales.size(-2);
  rows = side_along(block[0], matrix_rows);
}

}  // namespace opkiln::quantize

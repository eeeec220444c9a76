// What matmul.op cannot say in text.
#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "core/broadcast.hpp"
#include "core/collapse.hpp"
#include "core/fail.hpp"
#include "core/validation.hpp"
#include "ops/matmul/product.hpp"

namespace opkiln::matmul {
namespace {

using expression::Expression;

Variation variation_of(const Tensor* tensor) {
  if (tensor == nullptr) return Variation::number;
  if (tensor->rank() == 0 || tensor->size(-1) == 1) return Variation::per_row;
  const bool one_row = std::ranges::all_of(leading(tensor->shape), [](auto n) { return n == 1; });
  return one_row ? Variation::per_column : Variation::full;
}

/// `product` is what the result would be with no epilogue.
Epilogue given_epilogue(const Call& call, const Tensor& product) {
  std::vector<expression::Input> inputs{{"acc"}};
  InlineVector<Epilogue::Operand, max_operands> operands;
  for (std::size_t i = 0; i < call.operand_names.size(); ++i) {
    if (call.operand_names[i] == "acc") {
      call.op->refuse("an operand is named acc, as the product is");
    }
    const Slot slot = call.operand_slot(i);
    inputs.push_back(expression::Input::of(call.operand_names[i], call.inputs[slot]));
    operands.push_back({slot, variation_of(call.find_tensor(slot))});
  }
  const CallView view(call);
  const expression::Context context{
      .inputs = inputs,
      .rank = product.rank(),
      .most_indices = max_operands - operands.size(),
      .floating = product.dtype,
      .out_dtype = view.has_out_dtype ? std::optional(view.out_dtype) : std::nullopt};
  try {
    Expression parsed = Expression::parse(view.epilogue, context);
    operands.resize(operands.size() + parsed.indices().size(), {no_slot, Variation::index});
    return {std::move(parsed), operands};
  } catch (const Error& error) {
    call.op->refuse(fmt::format("epilogue: {}", error.what()));
  }
}

std::shared_ptr<const Settings> settings_of(const CallView& call, Epilogue epilogue, Format format,
                                            Slot b_zeros = no_slot) {
  return std::make_shared<Settings>(Settings{std::move(epilogue), format, call.has_epilogue,
                                             call.constant_weight, call.a.slot, call.b.slot,
                                             call.a_scale.slot, call.b_scale.slot, b_zeros});
}

}  // namespace

void refine_matmul(Inference& inference) {
  const Call& given = inference.call;
  const Op& op = *given.op;
  const CallView call(inference);
  const Extents a_batch = leading(call.a->shape, 2);
  const Extents b_batch = leading(call.b->shape, 2);
  const auto batch = broadcast_shape(a_batch, b_batch);
  if (!batch) {
    op.refuse(fmt::format("b has batch axes {}, which do not broadcast with {} of a",
                          to_string(b_batch), to_string(a_batch)));
  }
  if (!call.a_scale) inference.axes[op.axis_of("batch")] = *batch;
  derive_results(inference);
  const Tensor result = inference.results[0];
  if (!inference.details) {
    inference.details = settings_of(call, given_epilogue(given, result),
                                    call.a_scale ? Format::fp8 : Format::dense);
  }
  const Epilogue& epilogue = static_cast<const Settings*>(inference.details.get())->epilogue;
  for (const auto& [slot, variation, second_half] : epilogue.operands) {
    if (variation == Variation::index) continue;
    const Tensor* operand = given.find_tensor(slot);
    if (operand != nullptr && broadcast_shape(result.shape, operand->shape) != result.shape) {
      op.refuse(fmt::format("{} has shape {}, which does not broadcast to the product's {}",
                            given.slot_name(slot), to_string(operand->shape),
                            to_string(result.shape)));
    }
    // Only a plan reused at other sizes can get here, and its kernels would read past the operand.
    if (variation >= Variation::per_column && given.tensor(slot).size(-1) != call.n) {
      op.refuse(fmt::format("{} has shape {}, expected {} columns as planned",
                            given.slot_name(slot), to_string(given.tensor(slot).shape), call.n));
    }
  }
  inference.integer_operands =
      static_cast<std::uint32_t>(epilogue.expression.integer_inputs() >> 1U);
  inference.results.clear();
  for (const expression::Result& each : epilogue.expression.results()) {
    inference.results.push_back(Tensor::fake(result.shape, each.dtype));
  }
}

void refine_linear_of(Inference& inference, Format format, Slot b_zeros, TensorArgument gain) {
  const Op& op = *inference.call.op;
  const CallView call(inference);
  if (call.gated && call.features % 2 != 0) {
    op.refuse(fmt::format("weight has {} rows, expected an even number for gated", call.features));
  }
  inference.axes[op.axis_of("n")] = {call.gated ? call.features / 2 : call.features};
  derive_results(inference);
  const Extents& shape = inference.results[0].shape;
  if (call.residual && call.residual->shape != shape) {
    op.refuse(fmt::format("residual has shape {}, expected {} as the result has",
                          to_string(call.residual->shape), to_string(shape)));
  }
  if (!inference.details) {
    const LayerEpilogue epilogue{call.activation, call.gated, gain, call.bias, call.residual};
    inference.details = settings_of(call, epilogue.parse(op), format, b_zeros);
  }
}

void refine_linear(Inference& inference) {
  const CallView call(inference);
  const bool is_fp8 = call.b->dtype == DType::float8_e4m3fn;
  refine_linear_of(inference, is_fp8 ? Format::fp8 : Format::dense);
  if (is_fp8 && !call.a_scale && !call.has_out_dtype) inference.results[0].dtype = call.a->dtype;
}

void check_both_scales(Inference& inference) {
  const CallView call(inference);
  check_scales(inference.call, call.a_scale, call.a, false);
  check_scales(inference.call, call.b_scale, call.b, true, call.has_epilogue);
}

/// Describes only the product, since the epilogue barely changes which kernel is fastest.
std::string tuning_class(const Problem& problem) {
  const Product product(problem);
  const Input& b = product.b;
  std::string text =
      fmt::format("{} batch<={} m<={} n={} k={} parts={} k_major={},{}", to_string(product.a.dtype),
                  size_class(product.batch_count()), size_class(product.m), product.n, product.k,
                  product.epilogue.accumulators, product.a.column_stride == 1,
                  (is_packed(b.format) ? b.scales : b).column_stride == 1);
  if (is_packed(b.format)) text += fmt::format(" group={}", b.block_k);
  if (product.is_fp8()) {
    text +=
        fmt::format(" scales_along_k={},{} scale_columns={}", product.a.scales.column_stride != 0,
                    b.scales.column_stride != 0, b.block_rows);
  }
  return text;
}

double noise_spread(std::int64_t terms) {
  const auto count = static_cast<double>(std::max<std::int64_t>(terms, 1));
  return (10 / std::sqrt(count)) + (60 / count);
}

/// Tensor cores truncate as they accumulate, which only a float32 result is fine enough to show.
Tolerance tolerance(const Problem& problem) {
  const CallView call(problem);
  const DType dtype = finest_dtype(problem.results());
  // fp8 tensor cores keep about 14 bits, so every dtype is allowed the same 2^-8 of the row.
  if (call.a_scale) return {dtype == DType::float32 ? 64 : (dtype == DType::float16 ? 4 : 0.5)};
  if (call.b_scale) {
    // x may be quantised. An activation may multiply two noisy sums, which gives a long tail.
    const bool activates = call.gated || !call.activation.empty();
    return {.slack = 4,
            .noise = activates ? 0.045 : 0.03,
            .noise_spread = noise_spread(std::min(call.k, call.n)),
            .noise_tail = activates ? 12.0 : 4.0};
  }
  return size_of(dtype) > size_of(call.a->dtype) ? Tolerance{.slack = 2} : Tolerance{};
}

Tensor block_scales(const Tensor& codes, std::int64_t rows, std::int64_t columns) {
  Extents shape = leading(codes.shape, 2);
  shape.push_back(ceil_div(codes.size(-2), rows));
  shape.push_back(columns == 0 ? 1 : ceil_div(codes.size(-1), columns));
  return Tensor::fake(shape, DType::float32);
}

/// Gives an example block scales, or one scale for each row if the workload asks for that.
void size_scales(const Workload& workload, Call& example) {
  const CallView call(example);
  const bool by_row = workload.layout == "row_scales";
  const auto as_weight = [&](const Tensor& b) { return call.has_epilogue ? b.transposed() : b; };
  if (call.a->dtype == DType::float8_e4m3fn) {
    example.inputs[call.a_scale.slot] = block_scales(*call.a, 1, by_row ? 0 : scale_block);
  }
  example.inputs[call.b_scale.slot] = as_weight(
      block_scales(as_weight(*call.b), by_row ? 1 : scale_block, by_row ? 0 : scale_block));
}

void complete_matmul(const Workload& workload, Call& example) {
  const CallView call(example);
  if (call.a_scale || workload.layout == "weight") {
    example.set("b", Tensor::fake(call.b->transposed().shape, call.b->dtype).transposed());
  } else if (workload.layout == "bias_and_alpha") {
    const Tensor bias = Tensor::fake({call.b->size(-1)}, call.b->dtype);
    example.add_operand("bias", bias).add_operand("alpha", 0.04);
  }
}

void complete_linear(const Workload& workload, Call& example) {
  if (std::ranges::count(workload.optional_tensors, "residual") > 0) {
    example.set("residual", Problem(example).results()[0]);
  }
}

}  // namespace opkiln::matmul

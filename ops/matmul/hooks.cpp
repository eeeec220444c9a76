// What matmul.op cannot say in text.
#include <algorithm>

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

Epilogue linear_epilogue(const CallView& call) {
  std::vector<std::string_view> names{"acc"};
  if (call.gated) names.emplace_back("value");
  InlineVector<Epilogue::Operand, max_operands> operands;
  const auto plus = [&](std::string_view name, TensorArgument given, Variation variation,
                        bool second_half = false) {
    if (!given) return std::string();
    names.push_back(name);
    operands.push_back({given.slot, variation, second_half});
    return fmt::format(" + {}", name);
  };
  std::string text =
      fmt::format("{}(acc{})", call.gated && call.activation.empty() ? "silu" : call.activation,
                  plus("bias", call.bias, Variation::per_column));
  if (call.gated) {
    text += fmt::format(" * (value{})", plus("value_bias", call.bias, Variation::per_column, true));
  }
  text += plus("residual", call.residual, Variation::full);
  return {Expression::parse(text, names), operands, call.gated ? 2 : 1};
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

void refine_linear_of(Inference& inference, Format format, Slot b_zeros) {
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
    inference.details = settings_of(call, linear_epilogue(call), format, b_zeros);
  }
}

void refine_linear(Inference& inference) {
  refine_linear_of(inference, CallView(inference).a_scale ? Format::fp8 : Format::dense);
}

void check_scales(const Call& call, Slot slot, Slot input_slot, int block_axes) {
  const Tensor& scales = call.tensor(slot);
  const Tensor& input = call.tensor(input_slot);
  bool fits =
      scales.rank() <= input.rank() && scales.rank() >= std::min<std::size_t>(input.rank(), 2);
  for (int back = 1; fits && back <= static_cast<int>(scales.rank()); ++back) {
    const std::int64_t count = scales.size(-back);
    fits = count == 1 || count == input.size(-back) ||
           (back <= block_axes && count == ceil_div(input.size(-back), scale_block));
  }
  if (fits) return;
  const char* const which = block_axes == 1 ? " of the last" : " of the last two";
  call.op->refuse(fmt::format(
      "{} has shape {}, expected along each axis of {} {} one scale, one for each element or one "
      "for each 128{}",
      call.slot_name(slot), to_string(scales.shape), call.slot_name(input_slot),
      to_string(input.shape), input.rank() > 2 ? which : ""));
}

void check_both_scales(Inference& inference) {
  const CallView call(inference);
  // Only a matrix has blocks of rows.
  check_scales(inference.call, call.a_scale.slot, call.a.slot, call.a->rank() == 2 ? 2 : 1);
  check_scales(inference.call, call.b_scale.slot, call.b.slot, 2);
}

/// Describes only the product, since the epilogue barely changes which kernel is fastest.
std::string tuning_class(const Problem& problem) {
  const Product product(problem);
  const Input& b = product.b;
  const bool is_int4 = b.format == Format::int4;
  std::string text =
      fmt::format("{} batch<={} m<={} n={} k={} parts={} k_major={},{}", to_string(product.a.dtype),
                  size_class(product.batch_count()), size_class(product.m), product.n, product.k,
                  product.epilogue.accumulators, product.a.column_stride == 1,
                  (is_int4 ? b.scales : b).column_stride == 1);
  if (is_int4) text += fmt::format(" group={}", 1 << b.k_shift);
  if (product.is_fp8()) {
    text +=
        fmt::format(" scales_along_k={},{} scale_columns={}", product.a.scales.column_stride != 0,
                    b.scales.column_stride != 0, 1 << b.row_shift);
  }
  return text;
}

/// Tensor cores truncate as they accumulate, which only a float32 result is fine enough to show.
Tolerance tolerance(const Problem& problem) {
  const CallView call(problem);
  const DType dtype = finest_dtype(problem.results());
  // fp8 tensor cores keep about 14 bits, so every dtype is allowed the same 2^-8 of the row.
  if (call.a_scale) return {dtype == DType::float32 ? 64 : (dtype == DType::float16 ? 4 : 0.5)};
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
  example.inputs[call.a_scale.slot] = block_scales(*call.a, 1, by_row ? 0 : scale_block);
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

#include "ops/matmul/rules.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/broadcast.hpp"
#include "core/collapse.hpp"
#include "core/fail.hpp"
#include "ops/matmul/product.hpp"

namespace opkiln::matmul {
namespace {

using expression::Expression;

DType result_dtype(const Call& call) {
  const Slot slot = call.op->slot_of("out_dtype");
  if (call.has(slot)) return call.get<DType>(slot);
  const DType dtype = call.tensor(a_slot).dtype;
  return dtype == DType::float8_e4m3fn ? DType::bfloat16 : dtype;
}

Variation variation_of(const Tensor* tensor) {
  if (tensor == nullptr) return Variation::number;
  if (tensor->rank() == 0 || tensor->size(-1) == 1) return Variation::per_row;
  const bool one_row = std::ranges::all_of(leading(tensor->shape), [](auto n) { return n == 1; });
  return one_row ? Variation::per_column : Variation::full;
}

Settings parse_epilogue(const Call& call) {
  std::vector<std::string_view> names{"acc"};
  InlineVector<Epilogue::Operand, max_operands> operands;
  for (std::size_t i = 0; i < call.operand_names.size(); ++i) {
    if (call.operand_names[i] == "acc")
      call.op->refuse("an operand is named acc, as the product is");
    names.push_back(call.operand_names[i]);
    operands.push_back(
        {call.operand_slot(i), variation_of(call.find_tensor(call.operand_slot(i)))});
  }
  try {
    const auto text = call.get<std::string_view>(call.op->slot_of("epilogue"));
    return {{Expression::parse(text, names), operands},
            takes_float8(*call.op) ? Format::fp8 : Format::dense,
            true};
  } catch (const Error& error) {
    call.op->refuse(fmt::format("epilogue: {}", error.what()));
  }
}

Settings linear_epilogue(const Call& call) {
  const Op& op = *call.op;
  const Slot bias = op.slot_of("bias");
  const Slot residual = op.slot_of("residual");
  const Slot activation = op.slot_of("activation");
  const bool gated = call.get<bool>(op.slot_of("gated"));

  std::vector<std::string_view> names{"acc"};
  if (gated) names.emplace_back("value");
  InlineVector<Epilogue::Operand, max_operands> operands;
  const auto plus = [&](std::string_view name, Epilogue::Operand operand) {
    if (!call.has(operand.slot)) return std::string();
    names.push_back(name);
    operands.push_back(operand);
    return fmt::format(" + {}", name);
  };
  const std::string_view fallback = gated ? "silu" : "";
  std::string text = fmt::format(
      "{}(acc{})", call.has(activation) ? call.get<std::string_view>(activation) : fallback,
      plus("bias", {bias, Variation::per_column}));
  if (gated) {
    text += fmt::format(" * (value{})", plus("value_bias", {bias, Variation::per_column, true}));
  }
  text += plus("residual", {residual, Variation::full});
  const Format format = takes_float8(op)                                      ? Format::fp8
                        : op.parameters[b_slot].shape.starts_with("features") ? Format::dense
                                                                              : Format::int4;
  return {{Expression::parse(text, names), operands, gated ? 2 : 1},
          format,
          false,
          call.get<bool>(op.slot_of("constant_weight"))};
}

}  // namespace

void refine_matmul(Inference& inference) {
  const Call& call = inference.call;
  const Tensor& a = call.tensor(a_slot);
  const Tensor& b = call.tensor(b_slot);
  const auto batch = broadcast_shape(leading(a.shape, 2), leading(b.shape, 2));
  if (!batch) {
    call.op->refuse(fmt::format("b has batch axes {}, which do not broadcast with {} of a",
                                to_string(leading(b.shape, 2)), to_string(leading(a.shape, 2))));
  }
  Extents shape = *batch;
  shape.push_back(a.size(-2));
  shape.push_back(b.size(-1));
  for (std::size_t i = 0; i < call.operand_names.size(); ++i) {
    const Tensor* operand = call.find_tensor(call.operand_slot(i));
    if (operand != nullptr && broadcast_shape(shape, operand->shape) != shape) {
      call.op->refuse(fmt::format("{} has shape {}, which does not broadcast to the product's {}",
                                  call.slot_name(call.operand_slot(i)), to_string(operand->shape),
                                  to_string(shape)));
    }
  }
  if (!inference.details) inference.details = std::make_shared<Settings>(parse_epilogue(call));
  const auto& settings = *static_cast<const Settings*>(inference.details.get());
  const Epilogue& epilogue = settings.epilogue;
  // Only a plan for a range of sizes can meet this, and its kernels would read past the operand.
  for (const Epilogue::Operand& operand : epilogue.operands) {
    if (operand.variation >= Variation::per_column &&
        call.tensor(operand.slot).size(-1) != shape.back()) {
      call.op->refuse(fmt::format("{} has shape {}, expected {} columns as planned",
                                  call.slot_name(operand.slot),
                                  to_string(call.tensor(operand.slot).shape), shape.back()));
    }
  }
  inference.results.resize(epilogue.expression.result_count(),
                           Tensor::fake(shape, result_dtype(call)));
}

void refine_linear(Inference& inference) {
  const Call& call = inference.call;
  if (!inference.details) inference.details = std::make_shared<Settings>(linear_epilogue(call));
  const auto& settings = *static_cast<const Settings*>(inference.details.get());
  const Epilogue& epilogue = settings.epilogue;
  const int parts = epilogue.accumulators;
  const std::int64_t features =
      call.tensor(settings.b_format == Format::int4 ? b_slot + 1 : b_slot).size(0);
  if (features % parts != 0) {
    call.op->refuse(fmt::format("weight has {} rows, expected an even number for gated", features));
  }
  Extents shape = call.tensor(a_slot).shape;
  shape.back() = features / parts;
  const Tensor* residual = call.find_tensor(call.op->slot_of("residual"));
  if (residual != nullptr && residual->shape != shape) {
    call.op->refuse(fmt::format("residual has shape {}, expected {} as the result has",
                                to_string(residual->shape), to_string(shape)));
  }
  inference.results = {Tensor::fake(shape, result_dtype(call))};
}

void check_scales(const Inference& inference) {
  const Call& call = inference.call;
  for (const auto& [slot, input_slot] :
       {std::pair(a_scale_slot, a_slot), std::pair(b_scale_slot, b_slot)}) {
    const Tensor& scales = call.tensor(slot);
    const Tensor& input = call.tensor(input_slot);
    bool fits =
        scales.rank() <= input.rank() && scales.rank() >= std::min<std::size_t>(input.rank(), 2);
    for (int axis = -1; fits && axis >= -static_cast<int>(scales.rank()); --axis) {
      const std::int64_t count = scales.size(axis);
      fits =
          count == 1 || count == input.size(axis) ||
          ((axis == -1 || input.rank() == 2) && count == ceil_div(input.size(axis), scale_block));
    }
    if (!fits) {
      call.op->refuse(fmt::format(
          "{} has shape {}, expected along each axis of {} {} one scale, one for each element or "
          "one for each 128{}",
          call.slot_name(slot), to_string(scales.shape), call.slot_name(input_slot),
          to_string(input.shape), input.rank() > 2 ? " of the last" : ""));
    }
  }
}

}  // namespace opkiln::matmul

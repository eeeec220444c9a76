// What every op with a linear layer checks of it: its activation, and its weight's scales.
#include <algorithm>
#include <array>

#include "core/broadcast.hpp"
#include "core/collapse.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "ops/matmul/product.hpp"

namespace opkiln::matmul {
namespace {

using expression::Expression;

constexpr std::array<std::string_view, 4> named_activations{"relu", "silu", "gelu", "gelu_tanh"};

/// The activation as an expression over `gate`, and `up` if it is gated, that ends in one term.
std::string activation_text(const Op& op, std::string_view activation, bool gated) {
  if (activation.empty()) return gated ? "silu(gate) * up" : "gate";
  if (std::ranges::count(named_activations, activation) > 0) {
    return fmt::format("{}(gate){}", activation, gated ? " * up" : "");
  }
  std::string cause = "it must have one result, a float";
  try {
    constexpr std::array<std::string_view, 2> names{"gate", "up"};
    const Expression parsed = Expression::parse(activation, std::span(names).first(gated ? 2 : 1));
    if (parsed.result_count() == 1 && floating_dtypes.contains(parsed.results()[0].dtype)) {
      return std::string(activation.substr(0, activation.find_last_not_of(", \t\r\n") + 1));
    }
  } catch (const Error& error) {
    cause = error.what();
  }
  op.refuse(fmt::format(
      "activation is {}, expected relu, silu, gelu, gelu_tanh or an expression over {}: {}",
      quoted(activation), gated ? "gate and up" : "gate", cause));
}

}  // namespace

Epilogue LayerEpilogue::parse(const Op& op) const {
  const std::string body = activation_text(op, activation, gated);
  std::vector<std::string> names;
  InlineVector<Epilogue::Operand, max_operands> operands;
  const auto name_for = [&](std::string name) {
    while (body.find(name) != std::string::npos) name += '_';  // The activation has its own names.
    return names.emplace_back(std::move(name));
  };
  const auto with = [&](char sign, TensorArgument given, Variation its, bool second_half) {
    if (!given) return std::string();
    operands.push_back({given.slot, its, second_half});
    return fmt::format(" {} {}", sign, name_for(fmt::format("operand{}x", operands.size())));
  };
  const int halves = gated ? 2 : 1;
  for (int half = 0; half < halves; ++half) name_for(half == 0 ? "acc" : "value");
  std::string text;
  for (int half = 0; half < halves; ++half) {
    text += fmt::format("{} = {}", half == 0 ? "gate" : "up", names[half]);
    text += with('*', gain, variation, half > 0);
    text += with('+', bias, variation, half > 0) + "; ";
  }
  const std::size_t last = body.rfind(';') + 1;
  text += fmt::format("{}({}){}", body.substr(0, last), body.substr(last),
                      with('+', residual, Variation::full, false));
  try {
    const std::vector<std::string_view> views(names.begin(), names.end());
    return {Expression::parse(text, views), operands, halves};
  } catch (const Error& error) {
    op.refuse(
        fmt::format("activation is too large beside the layer's own terms: {}", error.what()));
  }
}

void refuse_presence(const Call& call, TensorArgument given, std::string_view reason) {
  call.op->refuse(fmt::format("{} is {}, expected {} since {}", call.slot_name(given.slot),
                              given ? "given" : "missing", given ? "none" : "a tensor", reason));
}

void check_scales(const Call& call, TensorArgument scales, TensorArgument input, bool is_weight,
                  bool transposed) {
  if (static_cast<bool>(scales) != (input->dtype == DType::float8_e4m3fn)) {
    refuse_presence(
        call, scales,
        fmt::format("{} has dtype {}", call.slot_name(input.slot), to_string(input->dtype)));
  }
  if (!scales || scales->numel() == 1) return;
  const Tensor codes = transposed ? input->transposed() : *input;
  const Tensor view = scales_view(*scales, is_weight ? codes.rank() : 0, transposed);
  const int block_axes = is_weight || codes.rank() == 2 ? 2 : 1;
  bool fits = view.rank() <= codes.rank() && view.rank() >= std::min<std::size_t>(codes.rank(), 2);
  for (int back = 1; fits && back <= static_cast<int>(view.rank()); ++back) {
    const std::int64_t count = view.size(-back);
    fits = count == 1 || count == codes.size(-back) ||
           (back <= block_axes && block_size(count, codes.size(-back)) > 0);
  }
  if (fits) return;
  const char* const which = block_axes == 1 ? " of the last" : " of the last two";
  call.op->refuse(fmt::format(
      "{} has shape {}, expected along each axis of {} {} one scale, one for each element or one "
      "for each 128{}, or equal blocks",
      call.slot_name(scales.slot), to_string(scales->shape), call.slot_name(input.slot),
      to_string(input->shape), codes.rank() > 2 ? which : ""));
}

void check_packed(const Call& call, const Weight& weight, const Extents& shape,
                  TensorArgument gain) {
  const auto refuse = [&](TensorArgument given, std::string_view expected) {
    call.op->refuse(fmt::format("{} has shape {}, expected {}", call.slot_name(given.slot),
                                to_string(given->shape), expected));
  };
  const Tensor& scales = *weight.scales;
  if (scales.rank() != shape.size() || leading(scales.shape) != leading(shape)) {
    refuse(weight.scales,
           fmt::format("the axes {} and then the groups", to_string(leading(shape))));
  }
  constexpr std::int64_t least_group = 16;
  const std::int64_t k = shape.back();
  const std::int64_t groups = scales.size(-1);
  if (groups == 0 ? k != 0 : k == 0 || k % (groups * least_group) != 0) {
    call.op->refuse(
        fmt::format("{} has {} groups for k = {}, expected equal groups of a multiple of {}",
                    call.slot_name(weight.scales.slot), groups, k, least_group));
  }
  if (weight.values->shape != packed_shape(shape)) {
    refuse(weight.values, fmt::format("{}, as pack_int4 gives for {}",
                                      to_string(packed_shape(shape)), to_string(shape)));
  }
  if (weight.zeros && weight.zeros->shape != scales.shape) {
    refuse(weight.zeros, fmt::format("{} as the scales have", to_string(scales.shape)));
  }
  if (gain && gain->numel() != 1 &&
      broadcast_shape(leading(shape), gain->shape) != leading(shape)) {
    refuse(gain, fmt::format("one that broadcasts to {}", to_string(leading(shape))));
  }
}

}  // namespace opkiln::matmul

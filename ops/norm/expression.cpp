// A norm as an expression, for the kernels of rowwise. Its steps round as those of formula.cuh do.
#include "core/fail.hpp"
#include "ops/elementwise/operands.hpp"
#include "ops/norm/declared.hpp"

namespace opkiln::norm {

void bind_expression(Inference& inference) {
  if (inference.details) return;
  const CallView call(inference);
  std::vector<expression::Input> inputs;
  InlineVector<elementwise::BoundExpression::Source, max_operands> sources;
  const auto add = [&](std::string_view name, Slot slot) {
    inputs.push_back(expression::Input::of(name, inference.call.inputs[slot]));
    sources.push_back({slot});
  };
  add("x", call.x.slot);
  add("eps", call.eps.slot);
  if (call.residual) add("residual", call.residual.slot);
  if (call.weight) add("weight", call.weight.slot);
  if (call.has_weight_offset) add("offset", call.weight_offset.slot);
  if (call.bias) add("bias", call.bias.slot);

  const auto width = static_cast<float>(std::max<std::int64_t>(call.n, 1));
  std::string text = fmt::format("n = {:.9e}; inverse = {:.9e};", double{width}, double{1 / width});
  if (call.residual) text += fmt::format("x = {}(x + residual);", to_string(call.x->dtype));
  if (call.centered) text += "s = sum(x); q = s * inverse; x = x - ((s - q * n) * inverse + q);";
  text += "x * rsqrt(sum(x * x) * inverse + eps)";
  text += !call.weight ? "" : call.has_weight_offset ? " * (weight + offset)" : " * weight";
  if (call.bias) text += call.weight ? " + bias" : " * 1 + bias";
  if (call.residual) text += ", x";
  const expression::Context context{.inputs = inputs, .width = call.n, .floating = call.x->dtype};
  inference.details = std::make_shared<const elementwise::BoundExpression>(
      elementwise::BoundExpression{expression::Expression::parse(text, context), sources});
}

}  // namespace opkiln::norm

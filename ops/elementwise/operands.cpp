#include "ops/elementwise/operands.hpp"

#include <bit>

#include "core/broadcast.hpp"
#include "core/collapse.hpp"
#include "core/fail.hpp"
#include "expression/exact.hpp"
#include "ops/elementwise/declared.hpp"

namespace opkiln::elementwise {
namespace {

BoundExpression bind_expression(const Call& call, std::size_t rank,
                                std::optional<std::int64_t> width) try {
  const CallView view(call);
  std::vector<expression::Input> inputs;
  InlineVector<BoundExpression::Source, max_operands> sources;
  std::optional<DType> floating;
  for (std::size_t operand = 0; operand < call.operand_names.size(); ++operand) {
    const Slot slot = call.operand_slot(operand);
    inputs.push_back(expression::Input::of(call.operand_names[operand], call.inputs[slot]));
    sources.push_back({slot});
    const Tensor* tensor = call.find_tensor(slot);
    if (!floating && tensor != nullptr && floating_dtypes.contains(tensor->dtype)) {
      floating = tensor->dtype;
    }
  }
  const expression::Context context{
      .inputs = inputs,
      .rank = rank,
      .most_indices = max_operands - inputs.size(),
      .width = width,
      .floating = floating,
      .out_dtype = view.has_out_dtype ? std::optional(view.out_dtype) : std::nullopt};
  return {expression::Expression::parse(view.expression, context), sources};
} catch (const Error& error) {
  call.op->refuse(fmt::format("expression: {}", error.what()));
}

}  // namespace

Extents broadcast_operands(const Call& call) {
  std::optional<Extents> shape;
  for (const Slot slot : call.tensor_slots()) {
    if (slot >= first_result_slot) break;
    const Extents& own = call.tensor(slot).shape;
    const auto wider = broadcast_shape(shape.value_or(own), own);
    if (!wider) {
      call.op->refuse(fmt::format(
          "{} has shape {}, expected one that broadcasts with {} from the operands before it",
          call.slot_name(slot), to_string(own), to_string(shape.value_or(own))));
    }
    shape = wider;
  }
  if (!shape) call.op->refuse("operands is missing a tensor, expected at least one");
  return *shape;
}

void infer_expression(Inference& inference, const Extents& shape,
                      std::optional<std::int64_t> width) {
  if (!inference.details) {
    inference.details = std::make_shared<const BoundExpression>(
        bind_expression(inference.call, shape.size(), width));
  }
  const auto& parsed = static_cast<const BoundExpression*>(inference.details.get())->expression;
  inference.integer_operands = static_cast<std::uint32_t>(parsed.integer_inputs());
  for (const expression::Result& result : parsed.results()) {
    Extents own = shape;
    if (width && !parsed.varies(result)) own.back() = 1;
    inference.results.push_back(Tensor::fake(own, result.dtype));
  }
}

Layout::Layout(const Problem& problem, const Extents& whole_shape) : shape(whole_shape) {
  const Call& call = problem.call();
  const auto& [parsed, sources] = problem.details<BoundExpression>();
  const auto add = [&](Slot slot, std::size_t place, bool second_half) {
    const Tensor& tensor = call.tensor(slot);
    const std::int64_t start = second_half ? shape.back() * tensor.stride(-1) : 0;
    const auto bytes =
        static_cast<std::uint64_t>((start * size_of(tensor.dtype)) | tensor.alignment());
    streams.push_back({slot, tensor.dtype, place, start, 1 << std::countr_zero(bytes)});
    strides.push_back(broadcast_strides(tensor.shape, tensor.strides, shape.size()));
  };
  for (std::size_t place = 0; place < parsed.input_count(); ++place) {
    if (!parsed.uses(place)) continue;
    if (place >= sources.size()) {
      streams.push_back({.place = place});
      strides.push_back(parsed.indices()[place - sources.size()].strides(shape));
    } else if (const Slot slot = sources[place].slot; call.find_tensor(slot) != nullptr) {
      add(slot, place, sources[place].second_half);
    } else {
      numbers.push_back({slot, place, std::holds_alternative<std::int64_t>(call.inputs[slot])});
    }
  }
  input_count = streams.size();
  for (std::size_t result = 0; result < call.outputs.size(); ++result) {
    add(result_slot(result), result, false);
  }
}

expression::Run Layout::run(std::size_t stream, const Bindings& bindings, std::int64_t offset,
                            std::int64_t stride) const {
  const Stream& own = streams[stream];
  return {own.is_index() ? nullptr : bindings.pointer(own.slot), own.dtype, own.start + offset,
          stride};
}

expression::Scalar Layout::read(std::size_t stream, const Call& host, std::int64_t offset) const {
  const Stream& own = streams[stream];
  if (own.is_index()) return {.integer = offset};
  const auto* data = static_cast<const std::byte*>(host.tensor(own.slot).data);
  return expression::load_scalar(data + ((own.start + offset) * size_of(own.dtype)), own.dtype);
}

std::optional<std::size_t> Layout::stream_of(const expression::Node& input) const {
  if (input.operation != expression::Operation::input) return std::nullopt;
  for (std::size_t stream = 0; stream < input_count; ++stream) {
    if (streams[stream].place == input.number) return stream;
  }
  return std::nullopt;
}

void Layout::fill_numbers(const Problem& problem, const Bindings& bindings,
                          expression::Blocks& blocks) const {
  for (expression::NodeIndex index = 0; const auto& node : expression_of(problem).nodes()) {
    if (node.operation == expression::Operation::input) {
      const auto* number = std::ranges::find(numbers, node.number, &Number::place);
      if (number != numbers.end()) blocks.fill(index, bindings, number->slot);
    }
    ++index;
  }
}

bool Layout::is_aligned(std::size_t stream, std::span<const std::int64_t> steps, int count) const {
  const int size = size_of(streams[stream].dtype);
  const int needed = std::min<int>(max_alignment, count * size);
  return streams[stream].alignment >= needed &&
         std::ranges::all_of(steps, [&](std::int64_t step) { return step * size % needed == 0; });
}

Layout flat_layout(const Problem& problem) {
  Layout layout(problem, problem.results()[0].shape);
  collapse_axes(layout.shape, layout.strides);
  return layout;
}

}  // namespace opkiln::elementwise

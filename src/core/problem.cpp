#include "opkiln/problem.hpp"

#include "core/call_key.hpp"
#include "core/collapse.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "core/validation.hpp"

namespace opkiln {
namespace {

InlineVector<std::string_view*, first_result_slot> texts_in(Call& call) {
  InlineVector<std::string_view*, first_result_slot> texts;
  for (Argument& argument : call.inputs) {
    if (auto* text = std::get_if<std::string_view>(&argument)) texts.push_back(text);
  }
  for (std::string_view& name : call.operand_names) texts.push_back(&name);
  return texts;
}

/// An axis of stride zero repeats the same elements.
double distinct_bytes(const Tensor& tensor) {
  double bytes = size_of(tensor.dtype);
  for (std::size_t axis = 0; axis < tensor.rank(); ++axis) {
    const bool repeats = tensor.strides[axis] == 0 && tensor.shape[axis] > 0;
    if (!repeats) bytes *= static_cast<double>(tensor.shape[axis]);
  }
  return bytes;
}

}  // namespace

Problem::Problem(const Call& call) : call_(call) {
  validate(call);
  const auto texts = texts_in(call_);
  if (texts.empty()) return;
  std::string all;
  for (const std::string_view* text : texts) all += *text;
  text_ = std::make_shared<const std::string>(std::move(all));
  std::string_view rest = *text_;
  for (std::string_view* text : texts) {
    *text = rest.substr(0, text->size());
    rest.remove_prefix(text->size());
  }
}

Problem::Problem(const Call& call, const Problem& same_settings)
    : call_(call), text_(same_settings.text_), details_(same_settings.details_) {
  validate(call);
  call_.operand_names.assign(same_settings.call_.operand_names);
  for (Slot slot = 0; slot < call_.inputs.size(); ++slot) {
    if (std::holds_alternative<std::string_view>(call_.inputs[slot])) {
      call_.inputs[slot] = same_settings.call_.inputs[slot];
    }
  }
}

void Problem::validate(const Call& call) {
  check_inputs(call_);
  device_ = common_device(call);
  Inference inference{.call = call_, .details = std::move(details_)};
  infer_results(inference);
  details_ = std::move(inference.details);
  for (std::size_t operand = 0; operand < call_.operand_names.size(); ++operand) {
    Argument& value = call_.inputs[call_.operand_slot(operand)];
    const auto number = number_in(value);
    if (number && ((inference.integer_operands >> operand) & 1U) == 0) value = *number;
  }
  if (call.outputs.empty()) {
    call_.outputs.assign(inference.results);
  } else {
    check_outputs(call_, inference.results);
  }
  for (const Extents& extents : inference.axes) axes_.push_back(product_of(extents));
  for (const Slot slot : call_.tensor_slots()) {
    Tensor* tensor = call_.find_tensor(slot);
    *tensor = tensor->as_fake();
  }
}

bool Problem::is_empty() const noexcept {
  return std::ranges::none_of(call_.tensor_slots(), [&](Slot slot) {
    return is_written(op(), slot) && call_.find_tensor(slot)->numel() > 0;
  });
}

std::uint64_t Problem::hash() const noexcept { return key_hash(call_); }

bool Problem::operator==(const Problem& other) const noexcept {
  return same_key(call_, other.call_);
}

std::string to_string(const Problem& problem) {
  const Call& call = problem.call();
  const std::size_t declared = problem.op().parameters.size();
  std::vector<std::string> arguments;
  for (Slot slot = 0; slot < call.inputs.size(); ++slot) {
    if (!call.has(slot)) continue;
    const std::string_view name =
        slot < declared ? problem.op().parameters[slot].name : call.operand_names[slot - declared];
    arguments.push_back(fmt::format("{}={}", name, to_string(call.inputs[slot])));
  }
  std::vector<std::string> results;
  for (const Tensor& result : call.outputs) results.push_back(to_string(result));
  return fmt::format("{}({}){}{}", problem.op().name, join(arguments),
                     results.empty() ? "" : " -> ", join(results));
}

Cost roofline(const Problem& problem) {
  Cost cost = problem.op().cost ? problem.op().cost(problem) : Cost{};
  if (cost.bytes == 0) {
    for (const Slot slot : problem.call().tensor_slots()) {
      cost.bytes += distinct_bytes(problem.tensor(slot));
    }
  }
  return cost;
}

}  // namespace opkiln

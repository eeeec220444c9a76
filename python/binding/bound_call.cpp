#include "bound_call.hpp"

#include <algorithm>
#include <string>

#include "interpreter.hpp"

namespace opkiln::python {
namespace {

/// Borrows from the string object.
std::string_view text_of(nb::handle string) {
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(string.ptr(), &size);
  if (text == nullptr) throw nb::python_error();
  return {text, static_cast<std::size_t>(size)};
}

/// A tensor has __float__ too, but reading it would wait for the device.
bool is_scalar(nb::handle value) {
  return !PyBool_Check(value.ptr()) && PyNumber_Check(value.ptr()) != 0 &&
         Framework::of(value) == nullptr;
}

std::optional<double> number_from(nb::handle value) {
  if (PyFloat_Check(value.ptr())) return PyFloat_AS_DOUBLE(value.ptr());
  double number = 0;
  return is_scalar(value) && nb::try_cast(value, number) ? std::optional(number) : std::nullopt;
}

std::optional<std::int64_t> integer_from(nb::handle value) {
  std::int64_t integer = 0;
  const bool whole = PyIndex_Check(value.ptr()) != 0 && is_scalar(value);
  return whole && nb::try_cast(value, integer) ? std::optional(integer) : std::nullopt;
}

std::optional<Integers> integers_from(nb::handle value) {
  if (!PyTuple_Check(value.ptr()) && !PyList_Check(value.ptr())) return std::nullopt;
  Integers integers;
  for (const nb::handle item : value) {
    const auto integer = integer_from(item);
    if (!integer || integers.size() == max_rank) return std::nullopt;
    integers.push_back(*integer);
  }
  return integers;
}

}  // namespace

DType dtype_from(nb::handle value) {
  const nb::str name = value.is_type() ? nb::str(value.attr("__name__")) : nb::str(value);
  const std::string_view text = text_of(name);
  return parse_dtype(text.substr(text.starts_with("torch.") ? text.find('.') + 1 : 0));
}

BoundCall::BoundCall(const Op& op, const PythonArguments& arguments, const Plan* plan,
                     MayIntercept may_intercept)
    : call_(op), arguments_(arguments), may_intercept_(may_intercept) {
  if (plan != nullptr) {
    const Call& planned = plan->problem().call();
    for (const std::string_view name : planned.operand_names) call_.add_operand(name, {});
    for (Slot slot = 0; slot < planned.inputs.size(); ++slot) {
      if (planned.find_tensor(slot) == nullptr) call_.inputs[slot] = planned.inputs[slot];
    }
  }
  const std::size_t positional = arguments.positional.size();
  for (Slot slot = 0; slot < positional; ++slot) {
    if (slot == op.parameters.size() || op.parameters[slot].keyword_only) {
      op.refuse("got " + std::to_string(positional) + " positional arguments, expected at most " +
                std::to_string(slot));
    }
    bind_parameter(slot, arguments.positional[slot]);
  }
  arguments.for_each_keyword(
      [&](nb::handle name, nb::handle value) { bind_keyword(text_of(name), value, positional); });
  if (out_.is_valid()) bind_outputs(out_);
}

void BoundCall::bind_keyword(std::string_view name, nb::handle value, std::size_t positional) {
  if (name == "out") {
    if (!value.is_none()) out_ = value;
  } else if (name == "stream") {
    bind_stream(value);
  } else if (name == "workspace") {
    if (value.is_none()) return;
    Tensor& given = workspace_.emplace();
    if (!read_tensor(workspace_slot, value, true, given) || given.is_fake() ||
        !given.is_contiguous()) {
      refuse_type(workspace_slot, value, "a contiguous tensor");
    }
  } else {
    const Slot slot = call_.op->slot_of(name);
    if (slot < positional) call_.op->refuse(name_of(slot) + " is given twice");
    bind_parameter(slot, value);
  }
}

void BoundCall::bind_stream(nb::handle value) {
  if (value.is_none() || !stream_.is_none()) return;
  stream_ = nb::module_::import_("opkiln._frameworks").attr("stream_handle")(value);
}

void BoundCall::bind_parameter(Slot slot, nb::handle value) {
  const ParameterKind kind = call_.op->parameters[slot].kind;
  if (value.is_none()) {
    call_.inputs[slot] = std::monostate();
  } else if (kind == ParameterKind::operands) {
    if (!nb::hasattr(value, "items")) refuse_type(slot, value, "a mapping of names to values");
    bind_operands(value);
  } else {
    bind_input(slot, kind, value);
  }
}

void BoundCall::bind_operands(nb::handle mapping) {
  const nb::object items = nb::steal(PyMapping_Items(mapping.ptr()));
  if (!items.is_valid()) throw nb::python_error();
  owners_.push_back(items);
  for (const nb::handle item : items) {
    const nb::object name = item[0];
    if (!nb::isinstance<nb::str>(name)) {
      call_.op->refuse(std::string("an operand is named ") + nb::repr(name).c_str() +
                       ", expected text");
    }
    // A plan's operands already have their places, whatever the mapping's order.
    const auto& names = call_.operand_names;
    const auto operand =
        static_cast<std::size_t>(std::ranges::find(names, text_of(name)) - names.begin());
    if (operand == names.size()) call_.add_operand(text_of(name), {});
    const Slot slot = call_.operand_slot(operand);
    bind_input(slot, ParameterKind::tensor_or_number, item[1]);
  }
}

void BoundCall::bind_outputs(nb::handle out) {
  const auto add = [&](nb::handle item) {
    const Slot slot = result_slot(call_.outputs.size());
    if (!read_tensor(slot, item, true, call_.outputs.emplace_back())) {
      refuse_type(slot, item, "a tensor, or a tuple of them");
    }
  };
  if (!PyTuple_Check(out.ptr()) && !PyList_Check(out.ptr())) {
    add(out);
    return;
  }
  if (nb::len(out) == 0) refuse_type(result_slot(0), out, "at least one tensor in it");
  for (const nb::handle item : out) add(item);
}

void BoundCall::bind_input(Slot slot, ParameterKind kind, nb::handle value) {
  Argument& input = call_.inputs[slot];
  if (kind != ParameterKind::tensor && kind != ParameterKind::tensor_or_number) {
    input = setting_from(slot, kind, value);
    return;
  }
  const bool may_be_number = kind == ParameterKind::tensor_or_number;
  if (const auto integer = may_be_number ? integer_from(value) : std::nullopt) {
    input = *integer;
    return;
  }
  if (const auto number = may_be_number ? number_from(value) : std::nullopt) {
    input = *number;
    return;
  }
  const auto& parameters = call_.op->parameters;
  const bool written = slot < parameters.size() && parameters[slot].mutated;
  if (!read_tensor(slot, value, written, input.emplace<Tensor>())) {
    refuse_type(slot, value, may_be_number ? "a tensor or a number" : "a tensor");
  }
}

Argument BoundCall::setting_from(Slot slot, ParameterKind kind, nb::handle value) const {
  switch (kind) {
    case ParameterKind::number:
      if (const auto number = number_from(value)) return *number;
      refuse_type(slot, value, "a number");
    case ParameterKind::integer:
      if (const auto integer = integer_from(value)) return *integer;
      refuse_type(slot, value, "an integer of 64 bits");
    case ParameterKind::integers:
      if (const auto integers = integers_from(value)) return *integers;
      refuse_type(slot, value, "a tuple or list of at most 8 integers");
    case ParameterKind::flag:
      if (PyBool_Check(value.ptr())) return value.is(Py_True);
      refuse_type(slot, value, "True or False");
    case ParameterKind::text:
      if (PyUnicode_Check(value.ptr())) return text_of(value);
      refuse_type(slot, value, "text");
    default:
      try {
        return dtype_from(value);
      } catch (const Error& error) {
        call_.op->refuse(name_of(slot) + ": " + error.what());
      }
  }
}

bool BoundCall::read_tensor(Slot slot, nb::handle value, bool written, Tensor& tensor) {
  const Framework* framework = Framework::of(value);
  if (framework == nullptr) return nb::try_cast(value, tensor, false);
  if (framework != framework_ && may_intercept_ == MayIntercept::yes &&
      framework->is_intercepted() && Recording::current() == nullptr) {
    throw Intercepted();
  }
  if (framework->takes_stream()) {
    arguments_.for_each_keyword([&](nb::handle name, nb::handle given) {
      if (text_of(name) == "stream") bind_stream(given);
    });
  }
  try {
    Loan loan = framework->import(value, tensor, framework->takes_stream() ? stream() : nullptr);
    if (written && loan.read_only) throw Error(ErrorCode::invalid_argument, "is read-only");
    if (written) written_.push_back({framework, value.ptr()});
    if (loan.owner.is_valid()) owners_.push_back(std::move(loan.owner));
    if (framework_ == nullptr) {
      framework_ = framework;
      first_object_ = value;
      device_ = tensor.device;
    }
    return true;
  } catch (const Error& error) {
    call_.op->refuse(name_of(slot) + " " + error.what());
  }
}

std::string BoundCall::name_of(Slot slot) const {
  return slot == workspace_slot ? "workspace" : call_.slot_name(slot);
}

void BoundCall::refuse_type(Slot slot, nb::handle value, const char* expected) const {
  call_.op->refuse(name_of(slot) + " is of type " + nb::inst_name(value).c_str() + ", expected " +
                   expected);
}

StreamHandle BoundCall::stream() const {
  if (!stream_.is_none()) return PyLong_AsVoidPtr(stream_.ptr());
  return framework_ != nullptr ? framework_->current_stream(device_) : nullptr;
}

RunOptions BoundCall::workspace_options(Device device) const {
  if (!workspace_) return {stream()};
  if (workspace_->device != device) {
    call_.op->refuse("workspace is on " + to_string(workspace_->device) + ", expected " +
                     to_string(device));
  }
  return {stream(), workspace_->data, static_cast<std::size_t>(workspace_->byte_range().end)};
}

void BoundCall::require_memory() const {
  if (framework_ != nullptr) return;
  static_cast<void>(Problem(call_));
  call_.op->refuse("the tensors are fakes, expected tensors with memory");
}

nb::object BoundCall::allocate(const Tensor& wanted, Tensor& view) const {
  return framework_->allocate(wanted, first_object_, device_, stream_, view);
}

nb::object BoundCall::allocate_results(const Plan& plan) {
  for (Slot slot = 0; slot < call_.inputs.size(); ++slot) {
    const Tensor* given = call_.find_tensor(slot);
    const Tensor* planned = plan.problem().call().find_tensor(slot);
    if (given != nullptr && planned != nullptr && given->shape != planned->shape) {
      return allocate_results(Problem(call_).results());
    }
  }
  return allocate_results(plan.problem().results());
}

nb::object BoundCall::allocate_results(std::span<const Tensor> wanted) {
  call_.outputs.resize(wanted.size());
  if (wanted.empty()) return nb::none();
  if (wanted.size() == 1) return allocate(wanted[0], call_.outputs[0]);
  nb::list results;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    results.append(allocate(wanted[i], call_.outputs[i]));
  }
  return nb::tuple(results);
}

nb::object BoundCall::run_now(const Plan& plan) {
  require_memory();
  nb::object results;
  if (!out_.is_valid()) {
    results = allocate_results(plan);
  } else if (PyTuple_Check(out_.ptr()) || PyList_Check(out_.ptr())) {
    results = call_.outputs.size() == 1 ? nb::object(out_[0]) : nb::tuple(out_);
  } else {
    results = nb::borrow(out_);
  }
  const bool own_workspace = !workspace_ && plan.workspace_size() > 0;
  if (own_workspace) {
    const auto size = static_cast<std::int64_t>(plan.workspace_size());
    owners_.push_back(allocate(Tensor::fake({size}, DType::uint8), workspace_.emplace()));
  }
  const RunOptions options = workspace_options(plan.device());
  for (const auto& [framework, object] : written_) framework->note_write(object);
  {
    const Unlocked unlocked;
    if (own_workspace) plan.initialize_workspace(options);
    plan.run(call_, options);
  }
  return results;
}

nb::object BoundCall::run_now() {
  require_memory();
  const Plan* found = find_remembered_plan(call_);
  if (found == nullptr) {
    StreamHandle current = stream();
    const Unlocked unlocked;
    found = &remembered_plan(call_, current);
  }
  // A copy: allocating runs Python code, which may call an op and so move the table's entries.
  return run_now(Plan(*found));
}

}  // namespace opkiln::python

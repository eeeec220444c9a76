#include "user/declaration.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace opkiln::user {
namespace {

using declare::Declaration;

Declaration read_declaration(const OpDefinition& definition) {
  if (!definition.signature.empty()) {
    fail(ErrorCode::invalid_argument,
         "the definition has a signature and a declaration, expected one");
  }
  std::vector<Declaration> ops =
      declare::parse_declarations(definition.declaration, "the declaration");
  if (ops.size() != 1) {
    fail(ErrorCode::invalid_argument, "the declaration has {} ops, expected 1", ops.size());
  }
  Declaration declared = std::move(ops.front());
  const Op& op = declared.op;
  const auto attach = [&](SourceFile& named) {
    const auto file = std::ranges::find(definition.files, named.name, &SourceFile::name);
    if (file == definition.files.end()) {
      op.refuse(
          fmt::format("its declaration names the file {}, which is missing", quoted(named.name)));
    }
    named.text = file->text;
  };
  bool is_for_built_in = !declared.hooks.empty() || !declared.aliases.empty() ||
                         !declared.traits.empty() || !op.built_on.empty() ||
                         !declared.gives_cpu_kernel || !declared.gives_cuda_kernel;
  if (!declared.formula.source.name.empty()) attach(declared.formula.source);
  for (declare::KernelDeclaration& kernel : declared.kernels) {
    attach(kernel.definition.source);
    std::ranges::for_each(kernel.definition.headers, attach);
    is_for_built_in |= !kernel.hooked.names.empty();
  }
  if (is_for_built_in)
    op.refuse("only a built-in op can have a hook, alias, trait, gives or built_on");
  return declared;
}

void add_workload(Op& op, const std::string& name,
                  const std::vector<std::pair<std::string, std::int64_t>>& values) {
  Workload& workload = declare::add_workload(op, name);
  for (const auto& [key, value] : values) {
    if (const Slot slot = slot_named(op, key); slot == no_slot) {
      workload.axes.emplace_back(op.axes[op.axis_of(key)].name, value);
    } else {
      const bool is_flag = op.parameters[slot].kind == ParameterKind::flag;
      workload.settings.emplace_back(key, is_flag ? Argument(value != 0) : Argument(value));
    }
  }
  for (const Parameter& parameter : op.parameters) {
    if (parameter.kind != ParameterKind::tensor || !parameter.optional) continue;
    workload.optional_tensors.push_back(parameter.name);
  }
}

void choose_token_axis(Op& op) {
  const auto first_dynamic = std::ranges::find(op.axes, true, &Axis::dynamic);
  const auto counts_tokens = [](const Axis& axis) {
    return axis.name == "tokens" || axis.name == "rows";
  };
  if (first_dynamic != op.axes.end() && std::ranges::none_of(op.axes, counts_tokens)) {
    op.token_axis = first_dynamic->name;
  }
}

}  // namespace

Declaration declaration_of(const OpDefinition& definition) {
  Declaration declared = definition.declaration.empty()
                             ? declare::declaration_of(definition.signature)
                             : read_declaration(definition);
  Op& op = declared.op;
  if (op.variable_results ||
      std::ranges::count(op.parameters, ParameterKind::operands, &Parameter::kind) > 0) {
    op.refuse("only a built-in op can have named operands, or a number of results that varies");
  }
  if (!definition.doc.empty()) op.doc = definition.doc;
  if (op.doc.empty()) op.doc = declared.texts->front();
  for (const std::string& name : definition.static_axes) op.axes[op.axis_of(name)].dynamic = false;
  declared.members = members_of(op);
  std::ranges::copy(definition.derived_axes, std::back_inserter(declared.derived_axes));
  if (op.token_axis.empty()) choose_token_axis(op);
  if (!definition.flops.text.empty()) declared.flops = definition.flops;
  if (definition.slack != Tolerance{}.slack) declared.slack = definition.slack;
  if (definition.formula) declared.formula = *definition.formula;
  if (!declared.formula.source.name.empty() && declared.formula.tasks.text.empty()) {
    op.refuse("tasks is missing, expected a rule for the number of its formula's tasks");
  }
  if (definition.kernel) {
    declared.kernels.push_back({*definition.kernel});
    if (!definition.kernel->tiles.empty()) declared.tensor_cores = 1;
  }
  for (const auto& [name, values] : definition.workloads) add_workload(op, name, values);
  return declared;
}

}  // namespace opkiln::user

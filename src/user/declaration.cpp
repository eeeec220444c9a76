#include "user/declaration.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/shape_pattern.hpp"
#include "core/text.hpp"

namespace opkiln::user {
namespace {

using declare::Declaration;

Declaration only_op(std::string_view text, std::string_view file) {
  std::vector<Declaration> ops = declare::parse_declarations(text, file);
  if (ops.size() == 1) return std::move(ops.front());
  fail(ErrorCode::invalid_argument, "{} has {} ops, expected 1", file, ops.size());
}

std::vector<SourceFile*> sources_of(Declaration& declared) {
  std::vector<SourceFile*> sources;
  if (!declared.formula.source.name.empty()) sources.push_back(&declared.formula.source);
  for (declare::KernelDeclaration& kernel : declared.kernels) {
    sources.push_back(&kernel.definition.source);
    for (SourceFile& header : kernel.definition.headers) sources.push_back(&header);
  }
  return sources;
}

Declaration read_declaration(const OpDefinition& definition) {
  if (!definition.signature.empty()) {
    fail(ErrorCode::invalid_argument,
         "the definition has a signature and a declaration, expected one");
  }
  Declaration declared = only_op(definition.declaration, "the declaration");
  const Op& op = declared.op;
  for (SourceFile* source : sources_of(declared)) {
    const std::string name = as_stored(*source).name;
    const auto count = std::ranges::count(definition.files, name, &SourceFile::name);
    if (count != 1) {
      op.refuse(fmt::format("it comes with {} files named {}, expected 1", count, quoted(name)));
    }
    *source = *std::ranges::find(definition.files, name, &SourceFile::name);
  }
  bool is_for_built_in = !declared.hooks.empty() || !declared.aliases.empty() ||
                         !declared.traits.empty() || !op.built_on.empty() ||
                         !declared.gives_cpu_kernel || !declared.gives_cuda_kernel;
  for (const declare::KernelDeclaration& kernel : declared.kernels) {
    is_for_built_in |= !kernel.hooked.names.empty();
  }
  if (is_for_built_in) {
    op.refuse("only a built-in op can have a hook, alias, trait, gives or built_on");
  }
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

SourceFile as_stored(const SourceFile& file) {
  std::string name = file.name.substr(file.name.rfind('/') + 1);
  std::ranges::replace_if(
      name, [](char c) { return c < ' ' || c > '~' || c == '"' || c == '\\'; }, '_');
  if (name.empty()) fail(ErrorCode::invalid_argument, "a source has no name");
  std::string_view given = file.text;
  if (given.find('\0') != std::string_view::npos) {
    fail(ErrorCode::invalid_argument, "{} has a zero byte, expected UTF-8 text and not UTF-16",
         name);
  }
  constexpr std::string_view mark = "\xef\xbb\xbf";
  if (given.starts_with(mark)) given.remove_prefix(mark.size());
  std::string text;
  for (std::size_t at = 0; at < given.size(); ++at) {
    if (given.substr(at, 2) != "\r\n") text += given[at] == '\r' ? '\n' : given[at];
  }
  if (!text.ends_with('\n')) text += '\n';
  return {name, text};
}

Declaration declaration_of(const OpDefinition& definition) {
  Declaration declared = definition.declaration.empty()
                             ? declare::declaration_of(definition.signature)
                             : read_declaration(definition);
  Op& op = declared.op;
  if (op.variable_results ||
      std::ranges::count(op.parameters, ParameterKind::operands, &Parameter::kind) > 0) {
    op.refuse("only a built-in op can have named operands, or a number of results that varies");
  }
  const auto is_open = [&](const auto& each) { return ShapePattern(op, each.shape).is_open; };
  if (std::ranges::any_of(op.parameters, is_open) || std::ranges::any_of(op.results, is_open)) {
    op.refuse("only a built-in op can leave a shape open. Name the axes, as in [rows...]");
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
  const FormulaDefinition& formula = declared.formula;
  if (formula.source.name.empty() &&
      !(formula.tasks.text + formula.team.text + formula.state.text).empty()) {
    op.refuse("tasks, team or state is given, but there is no formula");
  }
  if (definition.kernel) {
    declared.kernels.push_back({*definition.kernel});
    if (!definition.kernel->tiles.empty()) declared.tensor_cores = 1;
  }
  for (const auto& [name, values] : definition.workloads) add_workload(op, name, values);
  return declared;
}

}  // namespace opkiln::user

std::vector<std::string> opkiln::sources_named_by(const SourceFile& declaration) {
  declare::Declaration declared =
      user::only_op(user::as_stored(declaration).text, declaration.name);
  std::vector<std::string> names;
  for (const SourceFile* source : user::sources_of(declared)) names.push_back(source->name);
  return names;
}

#include "expression/emit.hpp"

#include <fmt/core.h>

#include <bit>

#include "core/text.hpp"

namespace opkiln::expression {
namespace {

std::string_view type_of(Kind kind) {
  if (kind == Kind::real) return "float";
  return kind == Kind::integer ? "tile::i64" : "bool";
}

std::string_view field_of(Kind kind) { return kind == Kind::real ? "real" : "integer"; }

std::string literal(Kind kind, Scalar value) {
  if (kind == Kind::boolean) return value.real != 0 ? "true" : "false";
  if (kind == Kind::integer) {
    return fmt::format("tile::i64({:#x}ULL)", static_cast<std::uint64_t>(value.integer));
  }
  const auto rounded = static_cast<float>(value.real);
  return fmt::format("__uint_as_float({:#010x}U) /* {} */", std::bit_cast<std::uint32_t>(rounded),
                     rounded);
}

std::string total_of(const Node& fold) {
  return fmt::format("totals[{}].{}", fold.number, field_of(fold.kind));
}

std::string type_of(const Node& fold) {
  const Scalar identity = identity_of(fold.combine);
  return fmt::format("tile::Fold<{}, {}, tile::fn::{}, {:#x}ULL>", fold.number, type_of(fold.kind),
                     info(fold.combine).name,
                     fold.kind == Kind::real
                         ? std::bit_cast<std::uint32_t>(static_cast<float>(identity.real))
                         : static_cast<std::uint64_t>(identity.integer));
}

/// Takes one term into a total. A product goes into a sum with one rounding.
std::string fold_step(const Expression& expression, const Node& fold) {
  const Node& term = expression.nodes()[fold.arguments[0]];
  if (fold.combine == Operation::add && term.operation == Operation::multiply) {
    return fmt::format("{0} = tile::fn::add_to_product(v{1}, v{2}, {0})", total_of(fold),
                       term.arguments[0], term.arguments[1]);
  }
  return fmt::format("{0} = tile::fn::{1}({0}, v{2})", total_of(fold), info(fold.combine).name,
                     fold.arguments[0]);
}

std::string value_of(const Expression& expression, const Node& node) {
  switch (node.operation) {
    case Operation::input:
      return fmt::format("in[{}].{}", node.number, field_of(node.kind));
    case Operation::constant:
      return literal(node.kind, node.constant);
    case Operation::width:
      return "width";
    case Operation::round_to:
      return fmt::format("tile::round_to<tile::{}>(v{})", to_string(node.dtype), node.arguments[0]);
    case Operation::reduce:
      return total_of(node);
    case Operation::scan:
      return fold_step(expression, node);
    default:
      std::vector<std::string> arguments;
      for (const NodeIndex argument : node.used_arguments()) {
        arguments.push_back(fmt::format("v{}", argument));
      }
      return fmt::format("tile::fn::{}({})", info(node.operation).name, join(arguments));
  }
}

std::string definition(const Expression& expression, std::size_t index) {
  const Node& node = expression.nodes()[index];
  return fmt::format("    const {} v{} = {};\n", type_of(node.kind), index,
                     value_of(expression, node));
}

/// Of the results that pass `wanted`.
std::string outputs(const Expression& expression, const auto& wanted) {
  std::string code;
  for (std::size_t place = 0; place < expression.result_count(); ++place) {
    const Result& result = expression.results()[place];
    if (!wanted(result)) continue;
    code += fmt::format("    out[{}].{} = v{};\n", place,
                        field_of(expression.nodes()[result.node].kind), result.node);
  }
  return code;
}

std::string opening(const Expression& expression, std::string_view name) {
  return fmt::format(
      "#include \"tile/scalar.cuh\"\n"
      "struct {} {{\n"
      "  using Scalar = tile::Scalar;\n"
      "  static constexpr int input_count = {};\n"
      "  static constexpr int result_count = {};\n",
      name, expression.input_count(), expression.result_count());
}

}  // namespace

std::string emit_device_code(const Expression& expression, std::string_view name) {
  std::string code = opening(expression, name) +
                     "  static TILE_DEVICE void apply(const Scalar* in, Scalar* out) {\n";
  for (std::size_t index = 0; index < expression.nodes().size(); ++index) {
    code += definition(expression, index);
  }
  return code + outputs(expression, [](const Result&) { return true; }) + "  }\n};\n";
}

std::string emit_row_code(const Expression& expression, std::string_view name) {
  const std::span nodes = expression.nodes();
  std::string members;
  std::string begin;
  std::string step;
  std::string lists;
  for (std::size_t number = 0; const Stage& stage : expression.stages()) {
    const std::string guard = fmt::format("  if constexpr (stage == {}) {{\n", number);
    begin += guard;
    step += guard;
    for (const NodeIndex index : stage.row_nodes) {
      members += fmt::format("  {} v{};\n", type_of(nodes[index].kind), index);
      begin += fmt::format("    v{} = {};\n", index, value_of(expression, nodes[index]));
    }
    for (const NodeIndex index : stage.element_nodes) step += definition(expression, index);
    std::vector<std::string> reductions;
    std::vector<std::string> scans;
    for (const NodeIndex index : stage.folds) {
      const Node& fold = nodes[index];
      step += fmt::format("    {};\n", fold_step(expression, fold));
      (fold.operation == Operation::scan ? scans : reductions).push_back(type_of(fold));
    }
    lists += fmt::format(
        "  static tile::TypeList<{1}> reductions(tile::StageTag<{0}>);\n"
        "  static tile::TypeList<{2}> scans(tile::StageTag<{0}>);\n",
        number, join(reductions), join(scans));
    if (++number == expression.stages().size()) {
      begin += outputs(expression, [&](const Result& each) { return !expression.varies(each); });
      step += outputs(expression, [&](const Result& each) { return expression.varies(each); });
    }
    begin += "  }\n";
    step += "  }\n";
  }
  return fmt::format(
      "{}  static constexpr int stage_count = {};\n"
      "  static constexpr int fold_count = {};\n"
      "{}{}  template <int stage>\n"
      "  TILE_DEVICE void begin(const Scalar* in, const Scalar* totals, float width, Scalar* out) "
      "{{\n"
      "{}  }}\n"
      "  template <int stage>\n"
      "  TILE_DEVICE void step(const Scalar* in, Scalar* totals, Scalar* out) const {{\n"
      "{}  }}\n"
      "}};\n",
      opening(expression, name), expression.stages().size(), expression.fold_count(), lists,
      members, begin, step);
}

}  // namespace opkiln::expression

// An expression as device code: one line for each node.
#include <fmt/core.h>

#include <bit>

#include "core/text.hpp"
#include "expression/expression.hpp"

namespace opkiln::expression {
namespace {

std::string value_of(const Node& node) {
  if (node.operation == Operation::input) return fmt::format("in[{}]", node.input);
  if (node.operation == Operation::constant) {
    const auto rounded = static_cast<float>(node.constant);
    return fmt::format("__uint_as_float({:#010x}U) /* {} */", std::bit_cast<std::uint32_t>(rounded),
                       rounded);
  }
  std::vector<std::string> arguments;
  for (const NodeIndex argument : std::span(node.arguments).first(info(node.operation).arity)) {
    arguments.push_back(fmt::format("v{}", argument));
  }
  return fmt::format("tile::fn::{}({})", info(node.operation).name, join(arguments));
}

}  // namespace

std::string emit_device_code(const Expression& expression, std::string_view name) {
  std::string code = fmt::format(
      "#include \"tile/functions.cuh\"\n"
      "struct {} {{\n"
      "  static constexpr int input_count = {};\n"
      "  static constexpr int result_count = {};\n"
      "  static TILE_DEVICE void apply(const float* in, float* out) {{\n",
      name, expression.input_count(), expression.result_count());
  for (std::size_t index = 0; const Node& node : expression.nodes()) {
    code += fmt::format("    const auto v{} = {};\n", index++, value_of(node));
  }
  for (std::size_t index = 0; const NodeIndex result : expression.results()) {
    code += fmt::format("    out[{}] = v{};\n", index++, result);
  }
  return code + "  }\n};\n";
}

}  // namespace opkiln::expression

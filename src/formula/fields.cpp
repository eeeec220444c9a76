#include "formula/fields.hpp"

#include <fmt/core.h>

namespace opkiln::formula {
namespace {

/// The narrowest type that holds each of the dtypes exactly enough.
std::string_view value_type(DTypeSet dtypes) {
  constexpr DTypeSet whole = integer_dtypes | DTypeSet{DType::boolean};
  bool has_whole = false;
  bool has_floating = dtypes.empty();
  for (const DType dtype : all_dtypes) {
    if (dtypes.contains(dtype)) (whole.contains(dtype) ? has_whole : has_floating) = true;
  }
  return has_whole ? (has_floating ? "double" : "tile::i64") : "float";
}

}  // namespace

bool has_field(const Member& member) {
  return member.kind != ParameterKind::dtype && member.kind != ParameterKind::operands;
}

std::string arguments_struct(std::span<const Member> members,
                             const std::function<std::string(const Member&)>& elements_of) {
  std::string text = "struct Arguments {\n";
  for (const Member& member : members) {
    if (!has_field(member)) continue;
    std::string type = "tile::i64";
    if (member.kind == ParameterKind::number) type = "alignas(8) float";
    if (member.kind == ParameterKind::flag) type = "alignas(8) bool";
    if (member.kind == ParameterKind::text) type = "tile::Text";
    if (member.kind == ParameterKind::integers) type = "tile::IntegerList";
    if (member.is_tensor()) {
      type = fmt::format("tile::Strided<{}, {}, {}, {}, {}>", value_type(member.dtypes),
                         elements_of ? elements_of(member) : "tile::HostElements", rank_of(member),
                         member.group_places, member.is_written);
    }
    // A GPU's struct is for one op, so it compiles out what only the others of its family have.
    const bool is_lacking = elements_of && member.source == Member::Source::absent;
    const auto add = [&](std::string_view its_type, const std::string& name, bool is_false) {
      text += is_false
                  ? fmt::format("  static constexpr bool {0} = false;\n  tile::i64 {0}_;\n", name)
                  : fmt::format("  {} {};\n", its_type, name);
    };
    add(type, member.name, is_lacking && member.kind == ParameterKind::flag);
    if (member.has_presence()) add("alignas(8) bool", "has_" + member.name, is_lacking);
  }
  return text + "};\n";
}

}  // namespace opkiln::formula

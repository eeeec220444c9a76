#include "core/shape_pattern.hpp"

#include "core/fail.hpp"

namespace opkiln {

ShapePattern::ShapePattern(const Op& op, std::string_view text) {
  constexpr std::string_view ellipsis = "...";
  for (std::string_view rest = text; !rest.empty();) {
    std::string_view name = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(rest.find_first_not_of(", ", name.size()), rest.size()));
    if (name.ends_with(ellipsis)) {
      if (group != no_group) op.refuse(fmt::format("the shape [{}] has two \"...\" axes", text));
      group = axes.size();
      name.remove_suffix(ellipsis.size());
    }
    axes.push_back(op.axis_of(name));
  }
}

}  // namespace opkiln

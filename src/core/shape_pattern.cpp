#include "core/shape_pattern.hpp"

#include "core/fail.hpp"

namespace opkiln {

ShapePattern::ShapePattern(const Op& op, std::string_view text) {
  constexpr std::string_view ellipsis = "...";
  is_open = text == ellipsis || text.ends_with(" | ...");
  const std::size_t end = text == ellipsis ? 0 : text.find(" |");
  for (std::string_view rest = text.substr(0, end); !rest.empty();) {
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

#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "capi/convert.hpp"

namespace opkiln::capi {

/// The named options of one C function or request. It borrows them.
class OptionList {
 public:
  /// Refuses a name that is not `allowed`, where "axes.*" allows any that starts with "axes.".
  OptionList(std::string_view owner, const opkiln_value* values, std::size_t count,
             const std::vector<std::string_view>& allowed);

  /// Each gives nothing for an option that is absent or none, and refuses one of another type.
  [[nodiscard]] std::optional<std::string_view> text(std::string_view name) const;
  [[nodiscard]] std::optional<std::int64_t> integer(std::string_view name) const;
  [[nodiscard]] std::optional<bool> flag(std::string_view name) const;
  [[nodiscard]] std::string_view required_text(std::string_view name) const;
  [[nodiscard]] std::vector<std::string_view> names_starting(std::string_view prefix) const;

  [[nodiscard]] StreamHandle stream() const;
  /// The option "target", or else the problem's default.
  [[nodiscard]] Target target(const Problem& problem) const;
  /// The kernel that the option "kernel" names, or null.
  [[nodiscard]] const Kernel* kernel(const Op& op, const Target& target) const;

 private:
  [[nodiscard]] const opkiln_value* find(std::string_view name, int tag) const;
  template <class T>
  [[nodiscard]] std::optional<T> get(std::string_view name, int tag) const;

  std::string_view owner_;
  std::span<const opkiln_value> values_;
};

}  // namespace opkiln::capi

// The names that an op's kernels see, and where a call holds each.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/shape_pattern.hpp"
#include "core/slots.hpp"
#include "opkiln/problem.hpp"

namespace opkiln {

/// A parameter, a result, an axis, or a trait: a flag that is true in every call of some ops. The
/// ops of a family share their kernels, so each has the members of all, and some may be absent.
struct Member {
  enum class Source : std::uint8_t { absent, parameter, result, axis, trait };

  std::string name;
  ParameterKind kind = ParameterKind::tensor;  ///< An axis counts as an integer.
  bool is_axis = false;

  // These hold for the whole family.
  bool is_dynamic = false;
  bool is_optional = false;  ///< Whether some call lacks it.
  bool is_written = false;
  unsigned group_places = 0;  ///< A bit for each axis that may be a "name...", the last one first.
  std::size_t rank = 0;       ///< The most axes of a tensor, with each "name..." as one.
  DTypeSet dtypes;

  // These hold for one op.
  Source source = Source::absent;
  std::size_t index = 0;
  InlineVector<std::size_t, max_rank> axes;
  std::size_t group = ShapePattern::no_group;

  [[nodiscard]] bool is_tensor() const noexcept {
    return kind == ParameterKind::tensor || kind == ParameterKind::tensor_or_number;
  }
  /// Whether rules and kernels also see has_NAME.
  [[nodiscard]] bool has_presence() const noexcept { return is_optional && !is_axis; }
  /// no_slot if the op lacks it, or it is a result that the call does not ask for.
  [[nodiscard]] Slot slot_in(const Call& call) const;
  /// What a call holds for a parameter, or true for a trait. Null if the op has no such member.
  [[nodiscard]] const Argument* argument_in(const Call* call) const noexcept;
  /// That argument, if it is a T.
  template <class T>
  [[nodiscard]] T value_in(const Call& call, T otherwise = T()) const {
    const T* value = std::get_if<T>(argument_in(&call));
    return value != nullptr ? *value : otherwise;
  }
  /// An integer, or a flag as 0 or 1.
  [[nodiscard]] std::int64_t whole_in(const Call& call) const {
    return value_in<std::int64_t>(call, value_in<bool>(call) ? 1 : 0);
  }
  /// Of an axis. Zero if the op lacks it.
  [[nodiscard]] std::int64_t size_in(const Problem& problem) const {
    return source == Source::axis ? problem.axis(index) : 0;
  }
  [[nodiscard]] bool is_in(const Call& call) const;
  /// The tensor's own axes that the `entry`th of `axes` stands for.
  [[nodiscard]] std::span<const std::int64_t> part_of(const Extents& extents,
                                                      std::size_t entry) const noexcept;
};

/// The first in the order of DType, or float32 if there is none.
DType first_of(DTypeSet dtypes);

/// Of one op by itself: its parameters, results and axes, in order.
std::vector<Member> members_of(const Op& op);

}  // namespace opkiln

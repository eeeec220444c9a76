// The table of cosines and sines that rope and rope_append_kv take as cos_sin.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "opkiln/export.h"

namespace opkiln {

inline constexpr double default_rope_base = 10000;

/// How a model stretches its context. Fields are named as in a Hugging Face config.
struct RopeScaling {
  enum class Type : std::uint8_t { none, linear, llama3, yarn };

  Type type = Type::none;
  /// Replaces the default base. A call that gives another base than this is refused.
  std::optional<double> rope_theta = std::nullopt;
  double factor = 1;
  double original_max_position_embeddings = 0;  ///< For llama3 and yarn.

  // For llama3.
  double low_freq_factor = 1;
  double high_freq_factor = 4;

  // For yarn.
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;
  /// Multiplies the table. Without it, it follows from `factor`, and from the next two if neither
  /// is zero.
  std::optional<double> attention_factor = std::nullopt;
  double mscale = 0;
  double mscale_all_dim = 0;
};

/// From the JSON of a config's `rope_scaling` or `rope_parameters`, which may be `null`. Throws
/// Error(unsupported) for another type than default, linear, llama3 and yarn.
OPKILN_API RopeScaling parse_rope_scaling(std::string_view json);

/// [positions, width], row-major: width / 2 cosines, then as many sines, computed in float64.
/// `width` counts the features that turn, so it is less than a head's under a partial rotary
/// factor.
OPKILN_API std::vector<float> rope_table(std::int64_t positions, std::int64_t width,
                                         double base = default_rope_base,
                                         const RopeScaling& scaling = {});

}  // namespace opkiln

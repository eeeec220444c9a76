// The table of cosines and sines that rope and rope_append_kv take as cos_sin, and pair_axes.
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
  enum class Type : std::uint8_t {
    none,
    linear,
    llama3,
    yarn,
    dynamic,
    longrope,
    proportional,
    axial,  ///< For image patches: each half of the pairs has the frequencies of half the width.
  };

  Type type = Type::none;
  /// Replaces the default base. A call that gives another base than this is refused.
  std::optional<double> rope_theta = std::nullopt;
  double factor = 1;
  double original_max_position_embeddings = 0;  ///< For llama3, yarn and longrope.

  // For llama3.
  double low_freq_factor = 1;
  double high_freq_factor = 4;

  // For yarn.
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;
  /// Multiplies the table, for longrope too. Without it, it follows from `factor`, and for yarn
  /// from the next two if neither is zero.
  std::optional<double> attention_factor = std::nullopt;
  double mscale = 0;
  double mscale_all_dim = 0;

  // For dynamic, whose base grows with a table of more positions than this, or else with `alpha`.
  double max_position_embeddings = 0;
  std::optional<double> alpha = std::nullopt;

  // For longrope: a divisor for each pair. The long ones serve a table past the original context.
  std::vector<double> short_factor = {};
  std::vector<double> long_factor = {};

  /// For proportional: the share of the pairs that turn. The rest have an angle of zero.
  double partial_rotary_factor = 1;
};

/// From the JSON of a config's `rope_scaling` or `rope_parameters`, which may be `null`. Throws
/// Error(unsupported) for a type that it does not know.
OPKILN_API RopeScaling parse_rope_scaling(std::string_view json);

/// [positions, width], row-major: width / 2 cosines, then as many sines, computed in float64.
/// `width` counts the features that turn, so it is less than a head's under a partial rotary
/// factor. For dynamic and longrope, it is the table of a sequence of `positions` tokens.
OPKILN_API std::vector<float> rope_table(std::int64_t positions, std::int64_t width,
                                         double base = default_rope_base,
                                         const RopeScaling& scaling = {});

/// What a model's config says of its rope.
struct RopeConfig {
  std::int64_t width = 0;  ///< The features of a head that the table covers.
  RopeScaling scaling;     ///< With its `rope_theta`.
};

/// From the JSON of a whole Hugging Face config, or of the text model that it holds. `layer_type`
/// is as "full_attention", and is needed where the kinds of layer differ in their rope.
OPKILN_API RopeConfig parse_rope_config(std::string_view json, std::string_view layer_type = {});

OPKILN_API std::vector<float> rope_table(std::int64_t positions, const RopeConfig& config);

/// The `pair_axes` of the same config: width / 2 entries, or none if it has no `mrope_section` and
/// is not axial.
OPKILN_API std::vector<std::int32_t> rope_pair_axes(std::string_view json,
                                                    std::string_view layer_type = {});

}  // namespace opkiln

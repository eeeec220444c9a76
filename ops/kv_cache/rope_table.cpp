// The cos_sin table, and the scalings of its frequencies.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <string>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cpu/thread_pool.hpp"
#include "opkiln/internal/json.hpp"
#include "opkiln/rope.hpp"

namespace opkiln {
namespace {

using Type = RopeScaling::Type;

constexpr double full_turn = 2 * std::numbers::pi;
constexpr std::int64_t max_elements = std::int64_t{1} << 58;
/// The least work that pays for handing it to another thread.
constexpr std::int64_t elements_per_task = 4096;

template <class... Arguments>
[[noreturn]] void refuse(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  fail(ErrorCode::invalid_argument, "[rope_table] {}",
       fmt::format(format, std::forward<Arguments>(arguments)...));
}

/// Null for a key that is missing or null.
const Json* find(const Json& config, const char* key) {
  const Json* value = config.find(key);
  return value == nullptr || value->is_null() ? nullptr : value;
}

std::optional<double> find_number(const Json& config, const char* key) {
  const Json* value = find(config, key);
  if (value == nullptr) return std::nullopt;
  return JsonField(*value, fmt::format("[rope_table] {}", key)).number();
}

double required_number(const Json& config, const char* key) {
  const std::optional<double> value = find_number(config, key);
  if (!value) refuse("scaling has no {}, which its type needs", key);
  return *value;
}

Type type_of(const Json& config) {
  const Json* name = find(config, "rope_type");
  if (name == nullptr) name = find(config, "type");
  if (name == nullptr) {
    for (const auto& [key, value] : *config.get_if<Json::Object>()) {
      if (value.is<Json::Object>()) {
        refuse("scaling has an entry for each kind of layer, such as {:.80}: pass one", key);
      }
    }
    if (find(config, "factor") != nullptr) refuse("scaling has a factor, but no rope_type");
    return Type::none;
  }
  const std::string type = JsonField(*name, "[rope_table] rope_type").text();
  if (type == "default") return Type::none;
  if (type == "linear") return Type::linear;
  if (type == "llama3") return Type::llama3;
  if (type == "yarn") return Type::yarn;
  fail(ErrorCode::unsupported,
       "[rope_table] rope_type is {}, expected default, linear, llama3 or yarn", name->shown());
}

void read_yarn(const Json& config, RopeScaling& scaling) {
  // Configs write 0 for a beta that they leave at its default.
  if (const double beta = find_number(config, "beta_fast").value_or(0); beta != 0) {
    scaling.beta_fast = beta;
  }
  if (const double beta = find_number(config, "beta_slow").value_or(0); beta != 0) {
    scaling.beta_slow = beta;
  }
  scaling.attention_factor = find_number(config, "attention_factor");
  scaling.mscale = find_number(config, "mscale").value_or(0);
  scaling.mscale_all_dim = find_number(config, "mscale_all_dim").value_or(0);
  if (const Json* truncate = find(config, "truncate")) {
    scaling.truncate = JsonField(*truncate, "[rope_table] truncate").flag();
  }
}

void require_above(const char* name, double value, double limit) {
  if (std::isfinite(value) && value > limit) return;
  refuse("{} is {}, expected a finite number above {}", name, value, limit);
}

void check(double base, const RopeScaling& scaling) {
  // YaRN divides by the base's logarithm.
  require_above("base", base, scaling.type == Type::yarn ? 1 : 0);
  if (scaling.type == Type::none) {
    if (scaling.factor != 1) refuse("scaling has a factor, but no type");
    return;
  }
  require_above("factor", scaling.factor, 0);
  if (scaling.type == Type::linear) return;
  require_above("original_max_position_embeddings", scaling.original_max_position_embeddings, 0);
  if (scaling.type == Type::llama3) {
    require_above("low_freq_factor", scaling.low_freq_factor, 0);
    // The two may be equal, which leaves no band between them.
    if (scaling.high_freq_factor != scaling.low_freq_factor) {
      require_above("high_freq_factor", scaling.high_freq_factor, scaling.low_freq_factor);
    }
  } else {
    require_above("beta_slow", scaling.beta_slow, 0);
    if (scaling.beta_fast != scaling.beta_slow) {
      require_above("beta_fast", scaling.beta_fast, scaling.beta_slow);
    }
  }
}

/// The share of a frequency that Llama 3 scales, by the pair's turns in the original context.
double llama3_share(double frequency, const RopeScaling& scaling) {
  const double turns = frequency * scaling.original_max_position_embeddings / full_turn;
  if (turns >= scaling.high_freq_factor) return 0;
  if (turns <= scaling.low_freq_factor) return 1;
  return (scaling.high_freq_factor - turns) / (scaling.high_freq_factor - scaling.low_freq_factor);
}

/// YaRN ramps from the pair that turns beta_fast times in the original context to beta_slow times.
double yarn_share(double pair, double width, double base, const RopeScaling& scaling) {
  const auto pair_that_makes = [&](double turns) {
    return width / 2 * std::log(scaling.original_max_position_embeddings / (turns * full_turn)) /
           std::log(base);
  };
  const double fast = pair_that_makes(scaling.beta_fast);
  const double slow = pair_that_makes(scaling.beta_slow);
  const double first = std::max(scaling.truncate ? std::floor(fast) : fast, 0.0);
  const double last = std::min(scaling.truncate ? std::ceil(slow) : slow, width - 1);
  constexpr double shortest_ramp = 0.001;
  return std::clamp((pair - first) / (last == first ? shortest_ramp : last - first), 0.0, 1.0);
}

/// A pair's angle for each position, in radians. A scaling divides a share of it by its factor.
double frequency_of(double pair, double width, double base, const RopeScaling& scaling) {
  const double plain = std::pow(base, -2 * pair / width);
  double share = scaling.type == Type::linear ? 1 : 0;
  if (scaling.type == Type::llama3) share = llama3_share(plain, scaling);
  if (scaling.type == Type::yarn) share = yarn_share(pair, width, base, scaling);
  return (plain * (1 - share)) + (plain * share / scaling.factor);
}

double amplitude_of(const RopeScaling& scaling) {
  if (scaling.type != Type::yarn) return 1;
  const auto growth = [&](double weight) {
    return 1 + (0.1 * weight * std::log(std::max(scaling.factor, 1.0)));
  };
  const bool weighted = scaling.mscale != 0 && scaling.mscale_all_dim != 0;
  const double amplitude = scaling.attention_factor.value_or(
      weighted ? growth(scaling.mscale) / growth(scaling.mscale_all_dim) : growth(1));
  require_above("attention_factor", amplitude, 0);
  if (amplitude > std::numeric_limits<float>::max()) {
    refuse("attention_factor is {}, which is too large for float32", amplitude);
  }
  return amplitude;
}

}  // namespace

RopeScaling parse_rope_scaling(std::string_view json) {
  const Json config = Json::parse(json, "[rope_table] scaling");
  if (config.is_null()) return {};
  if (!config.is<Json::Object>()) refuse("scaling is {:.80}, expected a JSON object or null", json);
  RopeScaling scaling{.type = type_of(config), .rope_theta = find_number(config, "rope_theta")};
  if (scaling.type == Type::none) return scaling;
  scaling.factor = required_number(config, "factor");
  if (scaling.type == Type::linear) return scaling;
  scaling.original_max_position_embeddings =
      required_number(config, "original_max_position_embeddings");
  if (scaling.type == Type::llama3) {
    scaling.low_freq_factor = required_number(config, "low_freq_factor");
    scaling.high_freq_factor = required_number(config, "high_freq_factor");
  } else {
    read_yarn(config, scaling);
  }
  return scaling;
}

std::vector<float> rope_table(std::int64_t positions, std::int64_t width, double base,
                              const RopeScaling& scaling) {
  if (positions < 0) refuse("positions is {}, expected at least 0", positions);
  if (width < 0 || width % 2 != 0) refuse("width is {}, expected an even number from 0", width);
  if (width > 0 && positions > max_elements / width) {
    refuse("{} positions of width {} are more than 2^58 elements", positions, width);
  }
  if (scaling.rope_theta) {
    if (base != default_rope_base && base != *scaling.rope_theta) {
      refuse("base is {}, but scaling has a rope_theta of {}", base, *scaling.rope_theta);
    }
    base = *scaling.rope_theta;
  }
  check(base, scaling);
  const double amplitude = amplitude_of(scaling);

  std::vector<float> table(static_cast<std::size_t>(positions * width));
  if (table.empty()) return table;
  std::vector<double> frequencies(static_cast<std::size_t>(width / 2));
  for (std::size_t pair = 0; pair < frequencies.size(); ++pair) {
    frequencies[pair] =
        frequency_of(static_cast<double>(pair), static_cast<double>(width), base, scaling);
    if (!std::isfinite(frequencies[pair] * static_cast<double>(positions))) {
      refuse("a base of {} with this scaling gives angles that are not finite", base);
    }
  }
  cpu::parallel_for(positions, ceil_div(elements_per_task, width),
                    [&](std::int64_t begin, std::int64_t end, int /*worker*/) {
                      for (std::int64_t position = begin; position < end; ++position) {
                        float* cosine = table.data() + (position * width);
                        float* sine = cosine + frequencies.size();
                        for (const double frequency : frequencies) {
                          const double angle = static_cast<double>(position) * frequency;
                          *cosine++ = static_cast<float>(amplitude * std::cos(angle));
                          *sine++ = static_cast<float>(amplitude * std::sin(angle));
                        }
                      }
                    });
  return table;
}

}  // namespace opkiln

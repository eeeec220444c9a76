// The cos_sin table, and the scalings of its frequencies.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "core/arithmetic.hpp"
#include "cpu/thread_pool.hpp"
#include "opkiln/rope.hpp"
#include "ops/kv_cache/refuse.hpp"

namespace opkiln {
namespace {

using kv_cache::refuse;
using Type = RopeScaling::Type;

constexpr double full_turn = 2 * std::numbers::pi;
constexpr std::int64_t max_elements = std::int64_t{1} << 58;
/// The least work that pays for handing it to another thread.
constexpr std::int64_t elements_per_task = 4096;

void require_above(const char* name, double value, double limit) {
  if (std::isfinite(value) && value > limit) return;
  refuse("{} is {}, expected a finite number above {}", name, value, limit);
}

/// The two may be equal, which leaves no band between them.
void require_band(const char* low_name, double low, const char* high_name, double high) {
  require_above(low_name, low, 0);
  if (high != low) require_above(high_name, high, low);
}

void require_divisors(const char* name, const std::vector<double>& divisors, std::int64_t width) {
  if (std::ssize(divisors) != width / 2) {
    refuse("{} has {} entries, expected half the width of {}", name, divisors.size(), width);
  }
  for (const double divisor : divisors) require_above(name, divisor, 0);
}

void check(std::int64_t width, double base, const RopeScaling& scaling) {
  // YaRN divides by the base's logarithm, and longrope by the original context's.
  require_above("base", base, scaling.type == Type::yarn ? 1 : 0);
  require_above("factor", scaling.factor, 0);
  const auto require_context = [&](double limit) {
    require_above("original_max_position_embeddings", scaling.original_max_position_embeddings,
                  limit);
  };
  switch (scaling.type) {
    case Type::axial:
      if (width % 4 != 0) refuse("width is {}, expected a multiple of 4 for axial", width);
      [[fallthrough]];
    case Type::none:
      if (scaling.factor != 1) refuse("scaling has a factor, but no type that takes one");
      break;
    case Type::linear:
      break;
    case Type::llama3:
      require_context(0);
      require_band("low_freq_factor", scaling.low_freq_factor, "high_freq_factor",
                   scaling.high_freq_factor);
      break;
    case Type::yarn:
      require_context(0);
      require_band("beta_slow", scaling.beta_slow, "beta_fast", scaling.beta_fast);
      break;
    case Type::dynamic:
      require_above(scaling.alpha ? "alpha" : "max_position_embeddings",
                    scaling.alpha.value_or(scaling.max_position_embeddings), 0);
      break;
    case Type::longrope:
      require_context(1);
      require_divisors("short_factor", scaling.short_factor, width);
      require_divisors("long_factor", scaling.long_factor, width);
      break;
    case Type::proportional:
      if (const double share = scaling.partial_rotary_factor; !(share >= 0 && share <= 1)) {
        refuse("partial_rotary_factor is {}, expected 0 to 1", share);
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

/// Dynamic NTK scaling raises the base, so that the slowest pair turns this much slower.
double ntk_stretch(double positions, const RopeScaling& scaling) {
  const double growth = std::max(positions / scaling.max_position_embeddings, 1.0);
  return scaling.alpha.value_or(1 + (scaling.factor * (growth - 1)));
}

/// A pair's angle for each position, in radians, in a table of so many `positions`.
double frequency_of(double pair, double width, double positions, double base,
                    const RopeScaling& scaling) {
  const double plain = std::pow(base, -2 * pair / width);
  const auto scaled = [&](double share) {
    return (plain * (1 - share)) + (plain * share / scaling.factor);
  };
  switch (scaling.type) {
    case Type::none:
      break;
    case Type::linear:
      return scaled(1);
    case Type::llama3:
      return scaled(llama3_share(plain, scaling));
    case Type::yarn:
      return scaled(yarn_share(pair, width, base, scaling));
    case Type::dynamic:
      return plain / std::pow(ntk_stretch(positions, scaling), 2 * pair / std::max(width - 2, 1.0));
    case Type::longrope: {
      const bool is_long = positions > scaling.original_max_position_embeddings;
      const std::vector<double>& divisors = is_long ? scaling.long_factor : scaling.short_factor;
      return plain / divisors[static_cast<std::size_t>(pair)];
    }
    case Type::proportional:
      return pair < std::floor(scaling.partial_rotary_factor * width / 2) ? scaled(1) : 0;
    case Type::axial:
      return std::pow(base, -4 * std::fmod(pair, width / 4) / width);
  }
  return plain;
}

double amplitude_of(const RopeScaling& scaling) {
  if (scaling.type != Type::yarn && scaling.type != Type::longrope) return 1;
  const double stretch = std::log(std::max(scaling.factor, 1.0));
  const auto growth = [&](double weight) { return 1 + (0.1 * weight * stretch); };
  double implied = growth(1);
  if (scaling.type == Type::longrope) {
    implied = std::sqrt(1 + (stretch / std::log(scaling.original_max_position_embeddings)));
  } else if (scaling.mscale != 0 && scaling.mscale_all_dim != 0) {
    implied = growth(scaling.mscale) / growth(scaling.mscale_all_dim);
  }
  const double amplitude = scaling.attention_factor.value_or(implied);
  require_above("attention_factor", amplitude, 0);
  if (amplitude > std::numeric_limits<float>::max()) {
    refuse("attention_factor is {}, which is too large for float32", amplitude);
  }
  return amplitude;
}

}  // namespace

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
  check(width, base, scaling);
  const double amplitude = amplitude_of(scaling);

  std::vector<float> table(static_cast<std::size_t>(positions * width));
  if (table.empty()) return table;
  std::vector<double> frequencies(static_cast<std::size_t>(width / 2));
  for (std::size_t pair = 0; pair < frequencies.size(); ++pair) {
    frequencies[pair] = frequency_of(static_cast<double>(pair), static_cast<double>(width),
                                     static_cast<double>(positions), base, scaling);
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

std::vector<float> rope_table(std::int64_t positions, const RopeConfig& config) {
  return rope_table(positions, config.width, default_rope_base, config.scaling);
}

}  // namespace opkiln

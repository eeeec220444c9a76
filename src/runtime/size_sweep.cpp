#include "runtime/size_sweep.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "core/resizing.hpp"
#include "opkiln/internal/call_identity.hpp"

namespace opkiln {
namespace {

using Sizes = std::vector<std::int64_t>;

constexpr double most_combinations = 8192;
/// Those most likely to change the choice of kernel come first. An odd size can spoil an alignment
/// that a round one keeps.
constexpr std::array<std::int64_t, 13> coarse_sizes{1,  4096, 64,  3,    8,     512, 65536,
                                                    32, 128,  256, 1024, 16384, 2};

/// Every small count, then 16 steps to an octave, each with the odd count after it.
Sizes close_sizes(TokenRange range) {
  Sizes sizes{range.least, range.most};
  for (std::int64_t size = 1; size < range.most;) {
    for (const std::int64_t near : {size, size + 1}) {
      if (near > range.least) sizes.push_back(near);
    }
    size += std::max<std::int64_t>(
        static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(size)) / 16), 2);
    size -= size % 2;
  }
  return sizes;
}

Sizes coarse_sizes_of(const Resizer::Variable& variable, TokenRange range, std::size_t count) {
  Sizes sizes;
  for (const std::int64_t size : std::span(coarse_sizes).first(count)) {
    // Of several axes that count tokens together, any but one may be short.
    const std::int64_t least = variable.index == 0 ? range.least : 1;
    const std::int64_t allowed =
        variable.counts_tokens ? std::clamp(size, least, range.most) : size;
    if (std::ranges::count(sizes, allowed) == 0) sizes.push_back(allowed);
  }
  return sizes;
}

}  // namespace

void sweep_sizes(const Problem& problem, TokenRange tokens,
                 const std::function<void(const Problem&)>& visit) {
  const Resizer resizer(problem);
  const std::vector<Resizer::Variable>& variables = resizer.variables();
  const auto visit_at = [&](const Sizes& extents) {
    if (const auto sized = resizer.at(extents); sized && !sized->is_empty()) visit(*sized);
  };

  for (std::size_t index = 0; index < variables.size(); ++index) {
    if (!variables[index].counts_tokens) continue;
    Sizes extents;
    for (const Resizer::Variable& other : variables) {
      extents.push_back(other.counts_tokens ? 1 : std::max<std::int64_t>(other.extent, 1));
    }
    for (const std::int64_t size : close_sizes(tokens)) {
      extents[index] = size;
      visit_at(extents);
    }
  }

  if (variables.empty()) return;
  const double each = std::pow(most_combinations, 1.0 / static_cast<double>(variables.size()));
  const auto count = static_cast<std::size_t>(std::min<double>(each, coarse_sizes.size()));
  std::vector<Sizes> choices;
  std::size_t combinations = 1;
  for (const Resizer::Variable& variable : variables) {
    combinations *= choices.emplace_back(coarse_sizes_of(variable, tokens, count)).size();
  }
  for (std::size_t combination = 0; combination < combinations; ++combination) {
    Sizes extents;
    std::size_t rest = combination;
    for (const Sizes& sizes : choices) {
      extents.push_back(sizes[rest % sizes.size()]);
      rest /= sizes.size();
    }
    visit_at(extents);
  }
}

std::string sweep_key(const RecordedCall& call) {
  const Resizer resizer(call.problem);
  const auto standard = resizer.at(Sizes(resizer.variables().size(), 2));
  return identity_of({standard ? *standard : call.problem, call.options});
}

}  // namespace opkiln

// A token's result may differ from the reference if float32's rounding could change its experts.
#include <algorithm>
#include <cmath>
#include <vector>

#include "formula/arguments.hpp"
#include "ops/route/choices.cuh"
#include "ops/route/declared.hpp"

namespace opkiln::route {
namespace {

/// Whether one of the best `count` values is only just ahead of the next.
bool has_close_pair(std::span<double> values, i64 count) {
  // NaN comes first.
  std::ranges::sort(values, [](double a, double b) { return !std::isnan(b) && !(a <= b); });
  for (i64 place = 0; place < count && place + 1 < std::ssize(values); ++place) {
    const double gap = values[place] - values[place + 1];
    if (gap > 0 && gap < 2e-6 * std::abs(values[place])) return true;
  }
  return false;
}

}  // namespace

bool is_near_tie(const Problem& problem, const Call& host, std::size_t result, std::int64_t token,
                 std::int64_t /*pick*/, double value) {
  const CallView call(problem);
  const bool is_id = result_slot(result) == call.ids.slot;
  const auto experts = static_cast<double>(call.experts);
  if (is_id ? value < 0 || value >= experts : !std::isfinite(value)) return false;
  std::vector<double> state(call.experts + call.groups);
  write_choices<double>(formula::HostArguments(problem, host).as<Arguments>(), token,
                        tile::Team<double, 1>{.state = state.data()});
  // Without a bias, experts are ordered by their logits, which are exact. So are groups that go by
  // their best expert.
  return (call.has_bias && has_close_pair(std::span(state).first(call.experts), call.top_k)) ||
         ((call.has_bias || call.group_score == "top2") &&
          has_close_pair(std::span(state).last(call.groups), call.top_groups));
}

}  // namespace opkiln::route

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/reading.hpp"
#include "ops/top_k/declared.hpp"

namespace opkiln::top_k {

void rank_exactly(const Problem& problem, const Call& host, std::int64_t row,
                  std::span<const std::int64_t> /*columns*/, ExactValues& exact) {
  const CallView call({problem, host});
  const std::vector<double> values = read_row(*call.x, row);
  std::vector<std::size_t> ids(values.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::ranges::partial_sort(ids, ids.begin() + call.k, {}, [&](std::size_t id) {
    return std::pair(std::isnan(values[id]) ? HUGE_VAL : -values[id], id);
  });
  for (std::int64_t rank = 0; rank < call.k; ++rank) {
    exact.set(call.values.slot, (row * call.k) + rank, values[ids[rank]]);
    exact.set(call.ids.slot, (row * call.k) + rank, static_cast<double>(ids[rank]));
  }
}

}  // namespace opkiln::top_k

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/reading.hpp"
#include "formula/arguments.hpp"
#include "ops/top_k/declared.hpp"

namespace opkiln::top_k {

using tile::i64;

void rank_exactly(const Problem& problem, const Call& host, std::int64_t row,
                  std::span<const std::int64_t> /*columns*/, ExactValues& exact) {
  const CallView call({problem, host});
  const formula::HostArguments arguments(problem, host);
  const auto& p = arguments.as<Arguments>();
  const std::vector<double> values = read_row(*call.x, row);
  std::vector<i64> ids(p.has_lengths ? std::clamp<i64>(p.lengths.get(row), 0, p.n) : p.n);
  std::iota(ids.begin(), ids.end(), 0);
  const i64 kept = std::min<i64>(p.k, std::ssize(ids));
  std::ranges::partial_sort(ids, ids.begin() + kept, {}, [&](i64 id) {
    return std::pair(std::isnan(values[id]) ? HUGE_VAL : -values[id], id);
  });
  if (!p.sorted) std::sort(ids.begin(), ids.begin() + kept);

  const auto pages = p.page_table.row(p.has_sequences ? p.sequences.get(row) : row);
  const auto result_for = [&](i64 id) -> double {
    if (!p.has_page_table) return static_cast<double>(id);
    const auto page =
        static_cast<double>(pages.holds(id / p.page_size) ? pages[id / p.page_size] : -1);
    const double slot =
        (page * static_cast<double>(p.page_size)) + static_cast<double>(id % p.page_size);
    return slot >= 0 && slot < 0x1p31 ? slot : -1;
  };
  for (i64 rank = 0; rank < p.k; ++rank) {
    exact.set(call.values.slot, (row * p.k) + rank, rank < kept ? values[ids[rank]] : -HUGE_VAL);
    exact.set(call.ids.slot, (row * p.k) + rank, rank < kept ? result_for(ids[rank]) : -1);
  }
}

}  // namespace opkiln::top_k

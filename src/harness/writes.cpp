#include "harness/writes.hpp"

#include <algorithm>

#include "core/fail.hpp"

namespace opkiln::harness {

Writes::Writes(const Problem& problem, const Call& host, Slot slot)
    : grid_(grid_of(host.tensor(slot))) {
  if (slot >= first_result_slot || grid_.rows == 0) return;
  std::vector<Write> all;
  std::int64_t source = 0;
  for (const std::int64_t row : problem.op().mutation.rows(problem, host, slot)) {
    if (row < Mutation::skipped || row >= grid_.rows) {
      fail(ErrorCode::internal, "[{}] its mutation names row {} of {}, which has {}",
           problem.op().name, row, host.slot_name(slot), grid_.rows);
    }
    if (row != Mutation::skipped) all.push_back({.source = source, .row = row});
    ++source;
  }
  std::ranges::sort(all, {}, &Write::row);
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (i > 0 && all[i - 1].row == all[i].row) continue;
    rows_.push_back(all[i].row);
    if (i + 1 == all.size() || all[i + 1].row != all[i].row) sole_.push_back(all[i]);
  }
  grid_.rows = std::ssize(sole_);
}

}  // namespace opkiln::harness

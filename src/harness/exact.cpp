#include "harness/exact.hpp"

#include <algorithm>
#include <functional>
#include <map>
#include <mutex>
#include <set>

#include "core/call_key.hpp"
#include "core/fail.hpp"
#include "cpu/thread_pool.hpp"
#include "harness/random.hpp"
#include "harness/sampling.hpp"

namespace opkiln::harness {
namespace {

/// Where every task has to run, a result's values cost only memory, so this many are kept.
constexpr std::int64_t most_kept = 1 << 24;

using ExactBySlot = std::array<ExactElements, slot_count>;
using Filter = std::function<bool(Slot slot, std::int64_t index)>;

class Collector final : public ExactValues {
 public:
  Collector(const Call& host, const Filter& keeps) : host_(&host), keeps_(&keeps) {
    for (const Slot slot : host.tensor_slots()) {
      if (is_written(*host.op, slot)) sizes_[slot] = host.tensor(slot).numel();
    }
  }

  void set(Slot slot, std::int64_t index, double value) override {
    if (index < 0 || index >= sizes_[slot]) {
      fail(ErrorCode::internal, "[{}] its reference sets element {} of {}, which has {} to write",
           host_->op->name, index, host_->slot_name(slot), sizes_[slot]);
    }
    if (!*keeps_ || (*keeps_)(slot, index)) elements[slot].push_back({index, value});
  }

  ExactBySlot elements;

 private:
  const Call* host_;
  const Filter* keeps_;
  std::array<std::int64_t, slot_count> sizes_{};
};

Tasks tasks_of(const Problem& problem) {
  const Reference& reference = problem.op().reference;
  const Tasks tasks = reference.tasks ? reference.tasks(problem) : Tasks{};
  return problem.is_empty() || tasks.rows == 0 || tasks.columns == 0 ? Tasks{0, 0} : tasks;
}

/// Runs, on every thread, the tasks of each of `rows` that `columns_of(its place)` lists.
ExactBySlot run_tasks(const Problem& problem, const Call& host, std::span<const std::int64_t> rows,
                      const std::function<std::vector<std::int64_t>(std::size_t)>& columns_of,
                      const Filter& keeps) {
  std::mutex mutex;
  std::map<std::int64_t, ExactBySlot> parts;
  cpu::parallel_for(std::ssize(rows), 1, [&](std::int64_t begin, std::int64_t end, int /*worker*/) {
    Collector collector(host, keeps);
    for (auto i = static_cast<std::size_t>(begin); i < static_cast<std::size_t>(end); ++i) {
      problem.op().reference.run(problem, host, rows[i], columns_of(i), collector);
    }
    const std::scoped_lock lock(mutex);
    parts[begin] = std::move(collector.elements);
  });
  ExactBySlot all;
  for (Slot slot = 0; slot < slot_count; ++slot) {
    for (auto& [begin, part] : parts) {
      all[slot].insert(all[slot].end(), part[slot].begin(), part[slot].end());
      part[slot] = ExactElements();
    }
    if (!std::ranges::is_sorted(all[slot], {}, &ExactElement::index)) {
      std::ranges::sort(all[slot], {}, &ExactElement::index);
    }
  }
  return all;
}

ExactBySlot run_sample(const Problem& problem, const Call& host, Tasks all, Tasks sample,
                       std::uint64_t seed, const Filter& keeps) {
  // Each row has columns of its own, so that together they reach every tile.
  const auto columns_of = [&](std::size_t i) {
    return sample_indices(all.columns, sample.columns, random_bits(seed, i));
  };
  return run_tasks(problem, host, sample_indices(all.rows, sample.rows, seed), columns_of, keeps);
}

}  // namespace

ExactBySlot run_reference(const Problem& problem, const Call& host, std::uint64_t seed) {
  const Op& op = problem.op();
  if (!op.reference.run) {
    fail(ErrorCode::unsupported, "[{}] has no reference to check it by", op.name);
  }
  const Tasks all = tasks_of(problem);
  // Only all the tasks together tell which elements of a mutated tensor must keep their bits.
  const bool mutates = std::ranges::any_of(op.parameters, &Parameter::mutated);
  if (!mutates && all.rows * all.columns > 1) {
    return run_sample(problem, host, all, sample_size(problem, all), seed, {});
  }
  std::array<std::vector<bool>, slot_count> kept_rows;
  std::array<std::int64_t, slot_count> widths{};
  for (std::size_t result = 0; result < host.outputs.size(); ++result) {
    const auto [rows, width] = grid_of(host.outputs[result]);
    if (rows * width <= most_kept) continue;
    widths[result_slot(result)] = width;
    std::vector<bool>& kept = kept_rows[result_slot(result)] = std::vector<bool>(rows);
    for (const std::int64_t row : sample_indices(rows, 1 + (most_kept / 4 / width), seed)) {
      kept[row] = true;
    }
  }
  return run_sample(problem, host, all, all, seed, [&](Slot slot, std::int64_t index) {
    return widths[slot] == 0 || kept_rows[slot][index / widths[slot]];
  });
}

ExactElements exact_elements(const Problem& problem, const Call& host, Slot slot,
                             std::span<const std::int64_t> indices) {
  const Tasks all = tasks_of(problem);
  if (all.rows == 0) return {};
  const Filter keeps = [&](Slot written, std::int64_t index) {
    return written == slot && std::ranges::binary_search(indices, index);
  };
  // Tasks usually lie as the result does, so first try those at the same places.
  const Tensor& result = host.tensor(slot);
  const Grid grid = all.columns > 1 ? grid_of(result) : Grid{result.numel(), 1};
  const auto scaled = [](std::int64_t index, std::int64_t from, std::int64_t to) {
    return static_cast<std::int64_t>(__extension__ static_cast<__int128>(index) * to / from);
  };
  std::map<std::int64_t, std::set<std::int64_t>> likely;
  for (const std::int64_t index : indices) {
    likely[scaled(index / grid.columns, grid.rows, all.rows)].insert(
        scaled(index % grid.columns, grid.columns, all.columns));
  }
  std::vector<std::int64_t> rows;
  rows.reserve(likely.size());
  for (const auto& [row, columns] : likely) rows.push_back(row);
  const auto columns_of = [&](std::size_t i) {
    return std::vector(likely.at(rows[i]).begin(), likely.at(rows[i]).end());
  };
  ExactBySlot found = run_tasks(problem, host, rows, columns_of, keeps);
  if (found[slot].size() < indices.size()) found = run_sample(problem, host, all, all, 0, keeps);
  return std::move(found[slot]);
}

}  // namespace opkiln::harness

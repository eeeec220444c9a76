// The draw in float64, from a full sort.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "core/reading.hpp"
#include "formula/arguments.hpp"
#include "ops/sample/declared.hpp"
#include "ops/sample/draw.cuh"

namespace opkiln::sample {
namespace {

/// How far a kernel's weights and their sums may be off, relatively.
constexpr double rounding = 0x1p-18;

/// A row's tokens from best to worst. A rank is a position in that order.
class RankedRow {
 public:
  RankedRow(const Problem& problem, const Call& host, std::int64_t row)
      : settings_(formula::HostArguments(problem, host).as<Arguments>(), row) {
    std::vector<double> values = read_row(*CallView(host).logits, row);
    for (double& value : values) value = std::isnan(value) ? minus_infinity() : value;
    ranks_ = ids_ = std::vector<std::size_t>(values.size());
    std::iota(ids_.begin(), ids_.end(), 0);
    std::ranges::stable_sort(ids_, std::greater(), [&](std::size_t id) { return values[id]; });
    for (std::size_t rank = 0; rank < ids_.size(); ++rank) ranks_[ids_[rank]] = rank;

    const double peak = values[ids_[0]];
    std::size_t kept = ids_.size();
    if (settings_.top_k > 0) kept = std::min<std::size_t>(kept, settings_.top_k);
    if (settings_.is_greedy() || std::isinf(peak)) kept = 1;
    for (std::size_t rank = 1; rank < kept; ++rank) {
      const double weight = std::exp((values[ids_[rank]] - peak) / settings_.bounded_temperature());
      if (weight == 0) break;
      weights_.push_back(weight);
      before_.push_back(before_.back() + weight);
    }
    if (settings_.top_p < 1) limit_ = before_.back() * settings_.top_p;
  }

  [[nodiscard]] std::size_t exact() const {
    std::size_t count = likely_count(0);
    for (u64 attempt = 0;; ++attempt) {
      const std::size_t rank = ranks_near(count, attempt, 0).front();
      if (is_in_top_p(rank, 0)) return ids_[rank];
      count = rank;
    }
  }

  /// Whether float32's rounding could lead to this token.
  [[nodiscard]] bool is_possible(std::size_t id) const {
    const std::size_t most = likely_count(rounding);
    if (ranks_[id] >= most || !is_in_top_p(ranks_[id], rounding)) return false;
    for (std::size_t count = likely_count(-rounding); count <= most; ++count) {
      const bool splits_a_tie = count < most && weights_[count] == weights_[count - 1];
      if (!splits_a_tie && leads_to(ranks_[id], count, 0)) return true;
    }
    return false;
  }

 private:
  [[nodiscard]] bool is_in_top_p(std::size_t rank, double error) const {
    return rank == 0 || before_[rank] < limit_ * (1 + error);
  }

  /// How many tokens top_k and min_p keep.
  [[nodiscard]] std::size_t likely_count(double error) const {
    const auto is_likely = [&](double weight) { return weight >= settings_.min_p * (1 - error); };
    return 1 + std::count_if(weights_.begin() + 1, weights_.end(), is_likely);
  }

  /// The tokens that an attempt among the best `count` may land on. There is at least one.
  [[nodiscard]] std::vector<std::size_t> ranks_near(std::size_t count, u64 attempt,
                                                    double error) const {
    const auto bits = static_cast<double>(philox(settings_.seed, settings_.offset, attempt));
    const double target = bits * 0x1p-64 * before_[count];
    const double margin = error * before_[count];
    std::vector<std::size_t> near;
    std::size_t last = 0;
    double sum = 0;
    for (const std::size_t rank : ranks_) {
      if (rank >= count) continue;
      if (sum > target + margin) break;
      sum += weights_[rank];
      last = rank;
      if (sum > target - margin) near.push_back(rank);
    }
    if (near.empty()) near.push_back(last);
    return near;
  }

  [[nodiscard]] bool leads_to(std::size_t wanted, std::size_t count, u64 attempt) const {
    return std::ranges::any_of(ranks_near(count, attempt, rounding), [&](std::size_t rank) {
      if (rank <= wanted) return rank == wanted;
      return !is_in_top_p(rank, -rounding) && leads_to(wanted, rank, attempt + 1);
    });
  }

  Settings settings_;
  std::vector<std::size_t> ids_;      ///< By rank.
  std::vector<std::size_t> ranks_;    ///< By id.
  std::vector<double> weights_{1};    ///< By rank, of the tokens that top_k keeps.
  std::vector<double> before_{0, 1};  ///< By rank, the sum of the weights of better tokens.
  double limit_ = tile::infinity;     ///< top_p keeps a token while that sum is below this.
};

}  // namespace

void draw_exactly(const Problem& problem, const Call& host, std::int64_t row,
                  std::span<const std::int64_t> /*columns*/, ExactValues& exact) {
  const std::size_t token = RankedRow(problem, host, row).exact();
  exact.set(CallView(problem).tokens.slot, row, static_cast<double>(token));
}

// The result has one axis, so its column is a row of the batch.
bool is_possible_token(const Problem& problem, const Call& host, std::size_t /*result*/,
                       std::int64_t /*result_row*/, std::int64_t row, double token) {
  return token >= 0 && token < static_cast<double>(CallView(problem).vocab) &&
         RankedRow(problem, host, row).is_possible(static_cast<std::size_t>(token));
}

}  // namespace opkiln::sample

#include "core/overlap.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "core/arithmetic.hpp"

namespace opkiln {
namespace {

/// Decides whether sum(step[i] * x[i]) can equal a total, with each 0 <= x[i] <= most[i].
class BoundedSum {
 public:
  void add(std::int64_t step, std::int64_t most) {
    step = std::abs(step);
    if (step == 0 || most <= 0) return;
    for (Term& term : terms_) {
      if (term.step == step) {
        term.most += most;
        return;
      }
    }
    terms_.push_back({step, most});
  }

  bool reaches(std::int64_t total) {
    // Largest step first: in views of one buffer that leaves only a few choices at each level.
    std::ranges::sort(terms_, std::greater(), &Term::step);
    for (std::size_t i = terms_.size(); i-- > 0;) {
      reach_[i] = reach_[i + 1] + (terms_[i].step * terms_[i].most);
      divisor_[i] = std::gcd(divisor_[i + 1], terms_[i].step);
    }
    return search(0, total);
  }

 private:
  struct Term {
    std::int64_t step;
    std::int64_t most;
  };
  static constexpr std::size_t max_terms = (2 * max_rank) + 1;

  bool search(std::size_t level, std::int64_t total) {  // NOLINT(misc-no-recursion): 17 deep
    if (total == 0 || --budget_ < 0) return true;
    if (total < 0 || total > reach_[level] || total % divisor_[level] != 0) return false;
    const auto [step, most] = terms_[level];
    const std::int64_t least = ceil_div(std::max<std::int64_t>(total - reach_[level + 1], 0), step);
    for (std::int64_t x = std::min(most, total / step); x >= least; --x) {
      if (search(level + 1, total - (x * step))) return true;
    }
    return false;
  }

  InlineVector<Term, max_terms> terms_;
  std::array<std::int64_t, max_terms + 1> reach_{};
  std::array<std::int64_t, max_terms + 1> divisor_{};
  std::int64_t budget_ = 1'000'000;
};

}  // namespace

bool overlaps(const Tensor& a, const Tensor& b) noexcept {
  if (a.numel() == 0 || b.numel() == 0) return false;
  // Walking up from a's lowest byte and down from b's highest must meet.
  BoundedSum sum;
  for (const Tensor* tensor : {&a, &b}) {
    for (std::size_t axis = 0; axis < tensor->rank(); ++axis) {
      if (tensor->shape[axis] == 1) continue;
      sum.add(tensor->strides[axis] * size_of(tensor->dtype), tensor->shape[axis] - 1);
    }
    sum.add(1, size_of(tensor->dtype) - 1);
  }
  const auto address = [](const Tensor& tensor) {
    return reinterpret_cast<std::intptr_t>(tensor.data);
  };
  return sum.reaches(address(b) + b.byte_range().end - 1 - (address(a) + a.byte_range().begin));
}

bool overlaps_itself(const Tensor& tensor) noexcept {
  if (tensor.is_contiguous()) return false;
  // Two positions collide if they first differ along some axis and the later axes undo that step.
  for (std::size_t first = 0; first < tensor.rank(); ++first) {
    if (tensor.shape[first] < 2) continue;
    BoundedSum sum;
    sum.add(tensor.strides[first], tensor.shape[first] - 2);
    std::int64_t total = -std::abs(tensor.strides[first]);
    for (std::size_t axis = first + 1; axis < tensor.rank(); ++axis) {
      if (tensor.shape[axis] == 1) continue;
      sum.add(tensor.strides[axis], 2 * (tensor.shape[axis] - 1));
      total += std::abs(tensor.strides[axis]) * (tensor.shape[axis] - 1);
    }
    if (sum.reaches(total)) return true;
  }
  return false;
}

}  // namespace opkiln

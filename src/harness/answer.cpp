#include "harness/answer.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "core/fail.hpp"
#include "harness/memory.hpp"
#include "harness/sampling.hpp"

namespace opkiln::harness {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();
/// Shorter rows are too few values to judge by, so they share the whole result's usual size.
constexpr std::int64_t shortest_row = 16;

struct Precision {
  double step = 0;  ///< Zero for integers, which must be exact.
  double smallest_normal = 0;
  double overflow = infinity;  ///< The least value that rounds to infinity.
};

Precision precision_of(DType dtype) {
  switch (dtype) {
    case DType::bfloat16:
      return {.step = 0x1p-7, .smallest_normal = 0x1p-126, .overflow = 0x1.ffp127};
    case DType::float16:
      return {.step = 0x1p-10, .smallest_normal = 0x1p-14, .overflow = 0x1.ffep15};
    case DType::float32:  // Coarser than its spacing, since the arithmetic is float32 too.
      return {.step = 0x1p-14, .smallest_normal = 0x1p-126, .overflow = 0x1.ffffffp127};
    case DType::float8_e4m3fn:
      return {.step = 0x1p-3, .smallest_normal = 0x1p-6};
    case DType::float8_e5m2:
      return {.step = 0x1p-2, .smallest_normal = 0x1p-14, .overflow = 0x1.ep15};
    case DType::float8_e8m0fnu:  // Half its spacing, since a whole one would let any smaller value
                                 // by.
      return {.step = 0x1p-1, .smallest_normal = 0x1p-126};
    default:
      return {};
  }
}

bool same_value(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

double share_of_tolerance(double got, double exact, double allowed, double overflow) {
  if (same_value(got, exact)) return 0;
  if (std::isinf(got) && std::isfinite(exact)) {
    // An infinity stands for every value that rounds to it, so the nearest of those is judged.
    const double shortfall = overflow - (got > 0 ? exact : -exact);
    if (shortfall <= allowed) return std::max(shortfall, 0.0) / allowed;
  }
  if (!std::isfinite(got) || !std::isfinite(exact) || allowed == 0) return infinity;
  return std::abs(got - exact) / allowed;
}

/// One row of a host tensor.
class RowView {
 public:
  RowView(const Tensor& tensor, std::int64_t row) : start_(bytes_of(tensor)), dtype_(tensor.dtype) {
    if (dtype_ == DType::boolean) dtype_ = DType::uint8;  // Poison must not pass for true.
    if (tensor.rank() == 0) return;
    start_ += tensor.row_offset(row) * size_of(dtype_);
    step_ = tensor.stride(-1) * size_of(dtype_);
  }
  double operator[](std::int64_t column) const { return load_element(at(column), dtype_); }
  [[nodiscard]] bool is_poison(std::int64_t column) const {
    return std::all_of(at(column), at(column) + size_of(dtype_),
                       [](std::byte part) { return part == poison; });
  }
  [[nodiscard]] bool has_bits_of(const RowView& other, std::int64_t column) const {
    return std::equal(at(column), at(column) + size_of(dtype_), other.at(column));
  }
  void copy_from(const RowView& other, std::int64_t column) const {
    std::copy_n(other.at(column), size_of(dtype_), at(column));
  }

 private:
  [[nodiscard]] std::byte* at(std::int64_t column) const { return start_ + (column * step_); }

  std::byte* start_;
  std::int64_t step_ = 0;
  DType dtype_;
};

/// Calls `body(i)` for each `i` below `count`, on every thread.
template <class Body>
void for_each_index(std::size_t count, const Body& body) {
  cpu::parallel_for(static_cast<std::int64_t>(count), 1,
                    [&](std::int64_t begin, std::int64_t end, int /*worker*/) {
                      for (auto i = begin; i < end; ++i) body(static_cast<std::size_t>(i));
                    });
}

}  // namespace

Answer::Answer(const Problem& problem, const Call& host, Slot slot, ExactElements exact)
    : problem_(&problem),
      host_(&host),
      slot_(slot),
      width_(grid_of(host.tensor(slot)).columns),
      exact_(std::move(exact)),
      dtype_(host.tensor(slot).dtype),
      tolerance_(problem.op().tolerance ? problem.op().tolerance(problem) : Tolerance{}) {
  for (std::size_t i = 1; i < exact_.size(); ++i) {
    if (exact_[i].index == exact_[i - 1].index) contested_.push_back(exact_[i].index);
  }
  std::erase_if(exact_, [&](ExactElement element) {
    return std::ranges::binary_search(contested_, element.index);
  });
  double usual_squares = 0;
  for (std::span<const ExactElement> rest = exact_; !rest.empty();) {
    const std::int64_t index = rest.front().index / width_;
    std::size_t count = 0;
    double squares = 0;
    for (; count < rest.size() && rest[count].index < (index + 1) * width_; ++count) {
      squares += std::isfinite(rest[count].value) ? rest[count].value * rest[count].value : 0;
    }
    rows_.push_back({index, rest.first(count), std::sqrt(squares / static_cast<double>(count))});
    usual_squares += rows_.back().usual * rows_.back().usual;
    rest = rest.subspan(count);
  }
  if (width_ < shortest_row && !rows_.empty()) {
    shared_usual_ = std::sqrt(usual_squares / static_cast<double>(rows_.size()));
  }
}

double Answer::share_at(const Row& row, ExactElement element, double got, double noise,
                        bool may_excuse) const {
  const Precision precision = precision_of(dtype_);
  const double usual = shared_usual_.value_or(row.usual);
  const double allowed = (precision.step * (std::abs(element.value) + (tolerance_.slack * usual) +
                                            precision.smallest_normal)) +
                         (noise * usual);
  const double share = share_of_tolerance(got, element.value, allowed, precision.overflow);
  const auto& also_accepts = problem_->op().also_accepts;
  const bool is_excused = share > 1 && may_excuse && is_result() && also_accepts &&
                          also_accepts(*problem_, *host_, slot_ - first_result_slot, row.index,
                                       element.index % width_, got);
  return is_excused ? 0 : share;
}

double Answer::noise_allowed(std::size_t rows) const {
  return tolerance_.noise * (1.25 + (tolerance_.noise_spread / std::sqrt(rows)));
}

void Answer::judge_noise(const std::vector<double>& errors, Comparison& comparison) const {
  const auto judge = [&](double error, std::size_t rows, const std::string& what) {
    const double share = error / noise_allowed(rows);
    comparison.worst = std::max(comparison.worst, share);
    if (share <= 1 || !comparison.failure.empty()) return;
    comparison.failure =
        fmt::format("{} is off by {:.1f}% of its usual size: {:.3g} times the tolerance", what,
                    100 * error, share);
  };
  const auto worst = std::ranges::max_element(errors);
  const Row& row = rows_[static_cast<std::size_t>(worst - errors.begin())];
  judge(*worst, 1, "the row of " + element_name(row.index * width_));
  const double squares = std::inner_product(errors.begin(), errors.end(), errors.begin(), 0.0);
  judge(std::sqrt(squares / static_cast<double>(errors.size())), errors.size(),
        host_->slot_name(slot_));
}

Comparison Answer::compare(const Tensor& actual, bool may_quantize) const {
  const double element_noise = may_quantize ? tolerance_.noise_tail * noise_allowed(1) : 0;
  std::vector<double> row_errors(rows_.size());
  struct Worst {
    double share = 0;
    ExactElement element;
    double absolute_error = 0;
    double relative_error = 0;
  };
  std::vector<Worst> worst_of_row(rows_.size());
  for_each_index(rows_.size(), [&](std::size_t i) {
    const Row& row = rows_[i];
    const RowView got(actual, row.index);
    Worst worst;
    double squares = 0;
    for (const ExactElement& element : row.elements) {
      const double value = got[element.index - (row.index * width_)];
      // A row that has failed seeks no more excuses, as each may cost a pass over it.
      const double share = share_at(row, element, value, element_noise, worst.share <= 1);
      if (share == 0) continue;
      if (share > worst.share) {
        worst.share = share;
        worst.element = element;
      }
      const double exact = element.value;
      const bool finite = std::isfinite(value) && std::isfinite(exact);
      const double error = finite ? std::abs(value - exact) : infinity;
      squares += finite ? error * error : 0;
      worst.absolute_error = std::max(worst.absolute_error, error);
      worst.relative_error =
          std::max(worst.relative_error, finite ? error / (std::abs(exact) + 1e-8) : infinity);
    }
    worst_of_row[i] = worst;
    const double usual = shared_usual_.value_or(row.usual) + precision_of(dtype_).smallest_normal;
    row_errors[i] = std::sqrt(squares / static_cast<double>(row.elements.size())) / usual;
  });

  Comparison comparison;
  for (std::size_t i = 0; i < rows_.size(); ++i) {
    const Row& row = rows_[i];
    const auto [share, element, absolute_error, relative_error] = worst_of_row[i];
    comparison.absolute_error = std::max(comparison.absolute_error, absolute_error);
    comparison.relative_error = std::max(comparison.relative_error, relative_error);
    comparison.elements += std::ssize(row.elements);
    comparison.worst = std::max(comparison.worst, share);
    if (share <= 1 || !comparison.failure.empty()) continue;
    const std::int64_t column = element.index % width_;
    const RowView got(actual, row.index);
    const bool is_unchanged =
        !is_result() && got.has_bits_of(RowView(host_->tensor(slot_), row.index), column);
    comparison.failure =
        is_unchanged ? fmt::format("{} was never written; expected {:.9g}",
                                   element_name(element.index), element.value)
                     : fmt::format("{} is {:.9g}, expected {:.9g}: {:.3g} times the tolerance",
                                   element_name(element.index), got[column], element.value, share);
  }
  if (element_noise > 0 && !rows_.empty()) judge_noise(row_errors, comparison);
  return comparison;
}

std::string Answer::find_unwritten(const Tensor& actual) const {
  if (!is_result() || !holds_poison(actual)) return {};
  // The right answer may be all-one bits too: a NaN, or -1.
  std::vector<std::int64_t> unjudged;
  for (std::int64_t row = 0; row < grid_of(actual).rows; ++row) {
    const RowView got(actual, row);
    for (std::int64_t column = 0; column < width_; ++column) {
      if (!got.is_poison(column)) continue;
      const std::int64_t index = (row * width_) + column;
      const bool is_judged = std::ranges::binary_search(exact_, index, {}, &ExactElement::index);
      if (!is_judged) unjudged.push_back(index);
      // One is enough to tell that a kernel left a part out, and all may take long.
      if (!is_judged && unjudged.size() > 1) continue;
      const ExactElements own = is_judged ? ExactElements() : look_up(unjudged);
      std::string failure = find_poison(actual, {&index, 1}, is_judged ? exact_ : own);
      if (!failure.empty()) return failure;
    }
  }
  return unjudged.size() > 1 ? find_poison(actual, unjudged, look_up(unjudged)) : "";
}

ExactElements Answer::look_up(std::span<const std::int64_t> indices) const {
  return exact_elements(*problem_, *host_, slot_, indices);
}

std::string Answer::find_poison(const Tensor& actual, std::span<const std::int64_t> indices,
                                const ExactElements& exact) const {
  for (const std::int64_t index : indices) {
    const auto found = std::ranges::lower_bound(exact, index, {}, &ExactElement::index);
    if (found == exact.end() || found->index != index) {
      return fmt::format("{} was never written, by the reference either", element_name(index));
    }
    if (same_value(RowView(actual, index / width_)[index % width_], found->value)) continue;
    return fmt::format("{} was never written, or came from poisoned memory; expected {:.9g}",
                       element_name(index), found->value);
  }
  return {};
}

void Answer::undo(const Tensor& actual) const {
  const Tensor& before = host_->tensor(slot_);
  if (is_result()) return copy_elements(bytes_of(actual), before);
  for_each_index(rows_.size(), [&](std::size_t i) {
    const RowView from(before, rows_[i].index);
    const RowView to(actual, rows_[i].index);
    for (const ExactElement& element : rows_[i].elements) {
      to.copy_from(from, element.index - (rows_[i].index * width_));
    }
  });
  for (const std::int64_t index : contested_) {
    RowView(actual, index / width_).copy_from(RowView(before, index / width_), index % width_);
  }
}

std::string Answer::element_name(std::int64_t index) const {
  const Tensor& tensor = host_->tensor(slot_);
  Extents position = tensor.shape;
  std::int64_t rest = index;
  for (std::size_t axis = tensor.rank(); axis-- > 0;) {
    position[axis] = rest % tensor.shape[axis];
    rest /= tensor.shape[axis];
  }
  return host_->slot_name(slot_) + to_string(position);
}

}  // namespace opkiln::harness

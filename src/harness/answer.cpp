#include "harness/answer.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "core/fail.hpp"
#include "harness/memory.hpp"
#include "harness/random.hpp"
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
    if (tensor.rank() == 0) return;
    start_ += tensor.row_offset(row) * size_of(dtype_);
    step_ = tensor.stride(-1) * size_of(dtype_);
  }
  double operator[](std::int64_t column) const { return load_element(at(column), dtype_); }
  [[nodiscard]] bool is_poison(std::int64_t column) const {
    return std::all_of(at(column), at(column) + size_of(dtype_),
                       [](std::byte part) { return part == poison; });
  }

 private:
  [[nodiscard]] const std::byte* at(std::int64_t column) const { return start_ + (column * step_); }

  const std::byte* start_;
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

Answer::Answer(const Problem& problem, const Call& host, std::size_t result, std::uint64_t seed)
    : problem_(&problem), host_(&host), result_(result) {
  const Grid whole = grid_of(problem.results()[result]);
  const Grid sample = sample_size(problem, result);
  const std::vector<std::int64_t> indices = sample_indices(whole.rows, sample.rows, seed);
  rows_.resize(indices.size());
  // Each row has columns of its own, so that together they reach every tile.
  for_each_index(rows_.size(), [&](std::size_t i) {
    rows_[i] =
        evaluate(indices[i], sample_indices(whole.columns, sample.columns, random_bits(seed, i)));
  });

  if (whole.columns >= shortest_row) return;
  double squares = 0;
  for (const Row& row : rows_) squares += row.usual * row.usual;
  for (Row& row : rows_) row.usual = std::sqrt(squares / static_cast<double>(rows_.size()));
}

Answer::Row Answer::evaluate(std::int64_t index, std::vector<std::int64_t> columns) const {
  Row row{.index = index, .columns = std::move(columns)};
  row.exact.resize(row.columns.size());
  problem_->op().reference(*problem_, *host_, result_, index, row.columns, row.exact.data());
  double squares = 0;
  for (const double value : row.exact) squares += std::isfinite(value) ? value * value : 0;
  row.usual = std::sqrt(squares / static_cast<double>(row.exact.size()));
  return row;
}

Comparison Answer::compare(const Tensor& actual) const {
  struct Worst {
    double share = 0;
    std::size_t position = 0;
  };
  const Precision precision = precision_of(actual.dtype);
  const auto& tolerance = problem_->op().tolerance;
  const double slack = (tolerance ? tolerance(*problem_) : Tolerance{}).slack;
  std::vector<Worst> worst_of_row(rows_.size());
  for_each_index(rows_.size(), [&](std::size_t i) {
    const Row& row = rows_[i];
    const RowView got(actual, row.index);
    Worst worst;
    for (std::size_t position = 0; position < row.columns.size(); ++position) {
      const double exact = row.exact[position];
      const double allowed =
          precision.step * (std::abs(exact) + (slack * row.usual) + precision.smallest_normal);
      const double share =
          share_of_tolerance(got[row.columns[position]], exact, allowed, precision.overflow);
      if (share > worst.share) worst = {.share = share, .position = position};
    }
    worst_of_row[i] = worst;
  });

  Comparison comparison;
  for (std::size_t i = 0; i < rows_.size(); ++i) {
    const Row& row = rows_[i];
    const auto [share, position] = worst_of_row[i];
    comparison.elements += std::ssize(row.columns);
    comparison.worst = std::max(comparison.worst, share);
    if (share <= 1 || !comparison.failure.empty()) continue;
    const std::int64_t column = row.columns[position];
    comparison.failure =
        fmt::format("{} is {:.9g}, expected {:.9g}: {:.3g} times the tolerance",
                    element_name(row.index, column), RowView(actual, row.index)[column],
                    row.exact[position], share);
  }
  return comparison;
}

std::string Answer::find_unwritten(const Tensor& actual) const {
  if (!holds_poison(actual)) return {};
  const Grid whole = grid_of(actual);
  for (std::int64_t index = 0; index < whole.rows; ++index) {
    const RowView got(actual, index);
    std::vector<std::int64_t> suspects;
    for (std::int64_t column = 0; column < whole.columns; ++column) {
      if (got.is_poison(column)) suspects.push_back(column);
    }
    if (suspects.empty()) continue;
    // The right answer may be all-one bits too: a NaN, or -1.
    const Row row = evaluate(index, std::move(suspects));
    for (std::size_t i = 0; i < row.columns.size(); ++i) {
      if (same_value(got[row.columns[i]], row.exact[i])) continue;
      return fmt::format("{} was never written, or came from poisoned memory; expected {:.9g}",
                         element_name(index, row.columns[i]), row.exact[i]);
    }
  }
  return {};
}

std::string Answer::element_name(std::int64_t row, std::int64_t column) const {
  const Tensor& result = problem_->results()[result_];
  Extents position = result.shape;
  std::int64_t rest = (row * grid_of(result).columns) + column;
  for (std::size_t axis = result.rank(); axis-- > 0;) {
    position[axis] = rest % result.shape[axis];
    rest /= result.shape[axis];
  }
  return host_->slot_name(result_slot(result_)) + to_string(position);
}

}  // namespace opkiln::harness

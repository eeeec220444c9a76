#include "harness/answer.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <mutex>
#include <numeric>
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
/// Values from a whole reference cost only memory, so they are sampled only past this many.
constexpr std::int64_t most_judged_whole = 1 << 24;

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

Answer::Answer(const Problem& problem, const Call& host, Slot slot, std::uint64_t seed,
               std::vector<double> whole)
    : problem_(&problem),
      host_(&host),
      slot_(slot),
      whole_(std::move(whole)),
      writes_(problem, host, slot, whole_),
      dtype_(host.tensor(slot).dtype),
      tolerance_(problem.op().tolerance ? problem.op().tolerance(problem) : Tolerance{}) {
  const Grid all = writes_.grid();
  const bool is_all_known = !whole_.empty() && all.rows * all.columns <= most_judged_whole;
  const Grid sample = is_all_known ? all : sample_size(problem, all);
  const std::vector<std::int64_t> indices = sample_indices(all.rows, sample.rows, seed);
  rows_.resize(indices.size());
  // Each row has columns of its own, so that together they reach every tile.
  for_each_index(rows_.size(), [&](std::size_t i) {
    rows_[i] = evaluate(writes_[indices[i]],
                        sample_indices(all.columns, sample.columns, random_bits(seed, i)));
  });

  if (all.columns >= shortest_row || rows_.empty()) return;
  double squares = 0;
  for (const Row& row : rows_) squares += row.usual * row.usual;
  shared_usual_ = std::sqrt(squares / static_cast<double>(rows_.size()));
}

Answer::Row Answer::evaluate(Writes::Write write, std::vector<std::int64_t> columns) const {
  Row row{.index = write.row, .columns = std::move(columns)};
  row.exact.resize(row.columns.size());
  const Op& op = problem_->op();
  if (op.whole_reference) {
    std::ranges::transform(row.columns, row.exact.begin(), [&](std::int64_t column) {
      return whole_[static_cast<std::size_t>((write.row * writes_.grid().columns) + column)];
    });
  } else {
    const Reference& reference = is_result() ? op.reference : op.mutation.reference;
    reference(*problem_, *host_, is_result() ? slot_ - first_result_slot : slot_, write.source,
              row.columns, row.exact.data());
  }
  double squares = 0;
  for (const double value : row.exact) squares += std::isfinite(value) ? value * value : 0;
  row.usual = std::sqrt(squares / static_cast<double>(row.exact.size()));
  return row;
}

double Answer::share_at(const Row& row, std::size_t position, double got, double noise) const {
  const Precision precision = precision_of(dtype_);
  const double exact = row.exact[position];
  const double usual = shared_usual_.value_or(row.usual);
  const double allowed = (precision.step * (std::abs(exact) + (tolerance_.slack * usual) +
                                            precision.smallest_normal)) +
                         (noise * usual);
  const double share = share_of_tolerance(got, exact, allowed, precision.overflow);
  const auto& also_accepts = problem_->op().also_accepts;
  const bool is_excused = share > 1 && is_result() && also_accepts &&
                          also_accepts(*problem_, *host_, slot_ - first_result_slot, row.index,
                                       row.columns[position], got);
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
  judge(*worst, 1, "the row of " + element_name(row.index, 0));
  const double squares = std::inner_product(errors.begin(), errors.end(), errors.begin(), 0.0);
  judge(std::sqrt(squares / static_cast<double>(errors.size())), errors.size(),
        host_->slot_name(slot_));
}

Comparison Answer::compare(const Tensor& actual, bool may_quantize) const {
  // Among millions of elements, some lie several times further off than their row does.
  const double element_noise = may_quantize ? 4 * noise_allowed(1) : 0;
  std::vector<double> row_errors(rows_.size());
  struct Worst {
    double share = 0;
    std::size_t position = 0;
    double absolute_error = 0;
    double relative_error = 0;
  };
  std::vector<Worst> worst_of_row(rows_.size());
  for_each_index(rows_.size(), [&](std::size_t i) {
    const Row& row = rows_[i];
    const RowView got(actual, row.index);
    Worst worst;
    double squares = 0;
    for (std::size_t position = 0; position < row.columns.size(); ++position) {
      const double value = got[row.columns[position]];
      const double share = share_at(row, position, value, element_noise);
      if (share == 0) continue;
      if (share > worst.share) {
        worst.share = share;
        worst.position = position;
      }
      const double exact = row.exact[position];
      const bool finite = std::isfinite(value) && std::isfinite(exact);
      const double error = finite ? std::abs(value - exact) : infinity;
      squares += finite ? error * error : 0;
      worst.absolute_error = std::max(worst.absolute_error, error);
      worst.relative_error =
          std::max(worst.relative_error, finite ? error / (std::abs(exact) + 1e-8) : infinity);
    }
    worst_of_row[i] = worst;
    const double usual = shared_usual_.value_or(row.usual) + precision_of(dtype_).smallest_normal;
    row_errors[i] = std::sqrt(squares / static_cast<double>(row.columns.size())) / usual;
  });

  Comparison comparison;
  for (std::size_t i = 0; i < rows_.size(); ++i) {
    const Row& row = rows_[i];
    const auto [share, position, absolute_error, relative_error] = worst_of_row[i];
    comparison.absolute_error = std::max(comparison.absolute_error, absolute_error);
    comparison.relative_error = std::max(comparison.relative_error, relative_error);
    comparison.elements += std::ssize(row.columns);
    comparison.worst = std::max(comparison.worst, share);
    if (share <= 1 || !comparison.failure.empty()) continue;
    const std::int64_t column = row.columns[position];
    comparison.failure =
        fmt::format("{} is {:.9g}, expected {:.9g}: {:.3g} times the tolerance",
                    element_name(row.index, column), RowView(actual, row.index)[column],
                    row.exact[position], share);
  }
  if (element_noise > 0 && !rows_.empty()) judge_noise(row_errors, comparison);
  return comparison;
}

std::string Answer::find_unwritten(const Tensor& actual) const {
  if (is_result()) return find_poison(actual);
  std::mutex mutex;
  std::optional<std::pair<std::size_t, std::string>> first;
  for_each_index(static_cast<std::size_t>(writes_.grid().rows), [&](std::size_t i) {
    std::string failure = find_unchanged(actual, writes_[static_cast<std::int64_t>(i)]);
    if (failure.empty()) return;
    const std::scoped_lock lock(mutex);
    if (!first || i < first->first) first.emplace(i, std::move(failure));
  });
  return first ? first->second : std::string();
}

void Answer::undo(const Tensor& actual) const {
  const Tensor& before = host_->tensor(slot_);
  if (is_result()) return copy_elements(bytes_of(actual), before);
  const std::vector<std::int64_t>& rows = writes_.mutated_rows();
  for_each_index(rows.size(), [&](std::size_t i) {
    const RowView from(before, rows[i]);
    const RowView to(actual, rows[i]);
    for (std::int64_t column = 0; column < writes_.grid().columns; ++column) {
      to.copy_from(from, column);
    }
  });
}

std::string Answer::find_unchanged(const Tensor& actual, Writes::Write write) const {
  const RowView before(host_->tensor(slot_), write.row);
  const RowView got(actual, write.row);
  std::optional<Row> row;
  for (std::int64_t column = 0; column < writes_.grid().columns; ++column) {
    if (!got.has_bits_of(before, column)) continue;
    // The new value may equal the old one, and judging that takes the whole row's usual size.
    if (!row) {
      std::vector<std::int64_t> columns(static_cast<std::size_t>(writes_.grid().columns));
      std::iota(columns.begin(), columns.end(), 0);
      row = evaluate(write, std::move(columns));
    }
    const auto position = static_cast<std::size_t>(column);
    if (share_at(*row, position, got[column]) <= 1) continue;
    return fmt::format("{} was never written; expected {:.9g}", element_name(write.row, column),
                       row->exact[position]);
  }
  return {};
}

std::string Answer::find_poison(const Tensor& actual) const {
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
    const Row row = evaluate(writes_[index], std::move(suspects));
    for (std::size_t i = 0; i < row.columns.size(); ++i) {
      if (same_value(got[row.columns[i]], row.exact[i])) continue;
      return fmt::format("{} was never written, or came from poisoned memory; expected {:.9g}",
                         element_name(index, row.columns[i]), row.exact[i]);
    }
  }
  return {};
}

std::string Answer::element_name(std::int64_t row, std::int64_t column) const {
  const Tensor& tensor = host_->tensor(slot_);
  Extents position = tensor.shape;
  std::int64_t rest = (row * grid_of(tensor).columns) + column;
  for (std::size_t axis = tensor.rank(); axis-- > 0;) {
    position[axis] = rest % tensor.shape[axis];
    rest /= tensor.shape[axis];
  }
  return host_->slot_name(slot_) + to_string(position);
}

}  // namespace opkiln::harness

#include "harness/sampling.hpp"

#include <algorithm>
#include <numeric>

#include "harness/random.hpp"

namespace opkiln::harness {
namespace {

// The same on every machine, so that a seed always judges the same elements.
constexpr double reference_flops = 1e8;
constexpr double most_elements = 1 << 22;

constexpr std::int64_t wanted_rows = 128;  // Columns are sampled before rows fall below this.
constexpr std::int64_t fewest_rows = 8;
constexpr std::int64_t fewest_columns = 256;  // Enough to tell a row's usual size.
constexpr std::int64_t widest_edge = 16;

}  // namespace

Grid grid_of(const Tensor& tensor) {
  if (tensor.numel() == 0) return {};
  const std::int64_t columns = tensor.rank() == 0 ? 1 : tensor.size(-1);
  return {.rows = tensor.numel() / columns, .columns = columns};
}

Tasks sample_size(const Problem& problem, Tasks whole) {
  if (whole.rows == 0) return whole;
  double elements = 1;
  for (const Tensor& result : problem.results()) {
    elements = std::max(elements, static_cast<double>(result.numel()));
  }
  const double share = std::min(
      {1.0, reference_flops / std::max(1.0, roofline(problem).flops), most_elements / elements});
  const auto budget =
      static_cast<std::int64_t>(share * static_cast<double>(whole.rows * whole.columns));
  const std::int64_t columns =
      std::min(whole.columns, std::max(fewest_columns, budget / std::min(whole.rows, wanted_rows)));
  return {.rows = std::min(whole.rows, std::max(fewest_rows, budget / columns)),
          .columns = columns};
}

std::vector<std::int64_t> sample_indices(std::int64_t extent, std::int64_t count,
                                         std::uint64_t seed) {
  std::vector<std::int64_t> indices(static_cast<std::size_t>(count));
  std::iota(indices.begin(), indices.end(), 0);
  if (count == extent) return indices;

  const std::int64_t edge = std::min(widest_edge, count / 4);
  const std::int64_t parts = count - (2 * edge);
  const auto start_of = [&](std::int64_t part) {
    return edge + (part * (extent - (2 * edge)) / parts);
  };
  for (std::int64_t& index : indices) {
    const std::int64_t part = index - edge;
    if (part >= parts) {
      index += extent - count;
    } else if (part >= 0) {
      const auto length = static_cast<std::uint64_t>(start_of(part + 1) - start_of(part));
      const std::uint64_t bits = random_bits(seed, static_cast<std::uint64_t>(part));
      index = start_of(part) + static_cast<std::int64_t>(bits % length);
    }
  }
  return indices;
}

}  // namespace opkiln::harness

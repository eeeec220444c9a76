// Which elements of a result are worth the reference's time.
#pragma once

#include <cstdint>
#include <vector>

#include "opkiln/problem.hpp"

namespace opkiln::harness {

/// A tensor as rows and columns.
struct Grid {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
};

Grid grid_of(const Tensor& tensor);

/// How many rows of a reference's tasks to run, and how many of each: all, unless that is slow.
Tasks sample_size(const Problem& problem, Tasks whole);

/// `count` rising indices below `extent`: both edges, and one from each equal part of the rest.
std::vector<std::int64_t> sample_indices(std::int64_t extent, std::int64_t count,
                                         std::uint64_t seed);

}  // namespace opkiln::harness

// What the host and the quantising kernel agree on.
#pragma once

#include "tile/strided_axes.cuh"

namespace opkiln::norm {

/// The tensors that have a row for each row of x, in their order within a RowAxes.
enum RowTensor : tile::u8 { of_x, of_residual, of_y, of_sum, of_scales };

template <class Index>
using RowAxes = tile::StridedAxes<Index, 5, 6>;

struct Parameters {
  // These come first, in a constant cache line that the kernel reads before its PDL wait.
  float* scales;
  tile::i64 scale_stride;
  const void* x;
  const void* residual;
  const void* weight;
  void* codes;
  void* sum;
  float eps;
  float weight_offset;
  tile::u32 rows;
  /// Releases the next kernel before the PDL wait, so a whole chain of kernels can become resident
  /// and prefetch. It pays only while they are tiny: larger ones crowd onto the same SMs.
  bool releases_early;
  RowAxes<tile::u32> axes;
};

}  // namespace opkiln::norm

// Host tensors as doubles, for references. A row counts all axes but the last.
#pragma once

#include <cstdint>
#include <vector>

#include "core/collapse.hpp"

namespace opkiln {

inline double read_offset(const Tensor& tensor, std::int64_t offset) {
  return load_element(static_cast<const std::byte*>(tensor.data) + (offset * size_of(tensor.dtype)),
                      tensor.dtype);
}

inline double read_at(const Tensor& tensor, std::int64_t row, std::int64_t column) {
  return read_offset(tensor, tensor.row_offset(row) + (column * tensor.stride(-1)));
}

inline std::vector<double> read_row(const Tensor& tensor, std::int64_t row) {
  std::vector<double> values(static_cast<std::size_t>(tensor.size(-1)));
  std::int64_t offset = tensor.row_offset(row);
  for (double& value : values) {
    value = read_offset(tensor, offset);
    offset += tensor.stride(-1);
  }
  return values;
}

/// `index` counts in row-major order.
inline void write_element(const Tensor& tensor, std::int64_t index, double value) {
  const std::int64_t offset = offset_at(tensor.shape, tensor.strides, index);
  store_element(static_cast<std::byte*>(tensor.data) + (offset * size_of(tensor.dtype)),
                tensor.dtype, value);
}

inline double rounded_to(DType dtype, double value) {
  std::int64_t element = 0;
  store_element(&element, dtype, value);
  return load_element(&element, dtype);
}

}  // namespace opkiln

// What the host and the elementwise kernels agree on.
#pragma once

#include "tile/strided_axes.cuh"

namespace opkiln::elementwise {

inline constexpr int block_threads = 256;
/// The most bytes in a result's chunk (some kernels use half). All chunks have as many elements.
inline constexpr int full_chunk_bytes = 16;
inline constexpr int max_numbers = 16;
/// The most items that 32-bit indices serve.
inline constexpr tile::i64 max_narrow_items = 0x7fffffff;

/// Parameters are copied at every launch, so the usual call gets a smaller struct.
inline constexpr int few_tensors = 5;
inline constexpr int many_tensors = 20;

/// A kernel counts items, which are chunks or single elements. Strides are elements for each item
/// along an axis. Tensors are the operands and indices that are read, then the results.
template <int capacity>
struct Parameters {
  tile::i64 items;
  int tail;            ///< Elements after the last chunk, where there is a single axis.
  tile::u32 repeated;  ///< A bit for each tensor that has one value throughout a chunk.
  tile::u32 streamed;  ///< A bit for each tensor that no axis broadcasts.
  void* tensors[capacity];
  union {
    tile::StridedAxes<tile::u32, capacity> narrow;  ///< For up to max_narrow_items.
    tile::StridedAxes<tile::i64, capacity> wide;
  };
  union {
    float real;
    tile::i64 integer;
  } numbers[max_numbers];  ///< By input.
};

}  // namespace opkiln::elementwise

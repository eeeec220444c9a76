// The elementwise kernels: one over aligned chunks, and one for any strides, alignment and size.
#pragma once

#include "ops/elementwise/parameters.cuh"
#include "tile/grid.cuh"

namespace opkiln::elementwise {

/// The `tensor`th tensor of the parameters, which is the expression's `input`th input.
template <int tensor_index, int input_index, class T>
struct TensorOperand {
  static constexpr int tensor = tensor_index;
  static constexpr int input = input_index;
  using Element = T;

  static TILE_DEVICE const T* at(const auto& p, const auto& offsets) {
    return static_cast<const T*>(p.tensors[tensor]) + offsets[tensor];
  }
};

/// One chunk of one operand, in registers.
template <class Operand, int width>
struct Chunk {
  using T = typename Operand::Element;

  static TILE_DEVICE bool among(tile::u32 tensors) { return (tensors >> Operand::tensor & 1) != 0; }

  TILE_DEVICE void prefetch(const auto& p, const auto& offsets) const {
    if (among(p.streamed)) tile::prefetch_to_l2(Operand::at(p, offsets));
  }
  TILE_DEVICE void load(const auto& p, const auto& offsets) {
    const T* address = Operand::at(p, offsets);
    if (!among(p.repeated)) {
      values = tile::load_vector<width>(address);
    } else if constexpr (sizeof(T) == 4) {
      single = __float_as_uint(*address);
    } else {
      single = address->bits;
    }
  }
  /// Broadcasts a repeated value over the chunk. Doing so in load() would stall on that value, and
  /// hold up the loads after it.
  TILE_DEVICE void broadcast(const auto& p) {
    if (!among(p.repeated)) return;
    const tile::u32 filled = single * (sizeof(T) == 4 ? 1 : 0x10001);
#pragma unroll
    for (int word = 0; word < values.word_count; ++word) values.words[word] = filled;
  }

  tile::Vector<T, width> values;
  tile::u32 single;  ///< The repeated value. Sharing `values` would stall the vector load on it.
};

template <class Expression, int chunk_bytes, class Out, class... Operands>
struct Kernels {
  using i64 = tile::i64;
  static constexpr int first_result = sizeof...(Operands);
  static constexpr int result_count = Expression::result_count;
  static constexpr int width = chunk_bytes / sizeof(Out);

  struct Chunks : Chunk<Operands, width>... {};

  static TILE_DEVICE Out* result_at(const auto& p, const auto& offsets, int result) {
    return static_cast<Out*>(p.tensors[first_result + result]) + offsets[first_result + result];
  }

  /// `values` are those of the tensor operands.
  static TILE_DEVICE void apply(const auto& p, float* out, auto... values) {
    float in[Expression::input_count];
#pragma unroll
    for (int i = 0; i < Expression::input_count; ++i) in[i] = p.numbers[i];
    ((in[Operands::input] = values), ...);
    Expression::apply(in, out);
  }

  static TILE_DEVICE void map_element(const auto& p, const auto& offsets) {
    float out[result_count];
    apply(p, out, tile::to_float(*Operands::at(p, offsets))...);
#pragma unroll
    for (int r = 0; r < result_count; ++r)
      *result_at(p, offsets, r) = tile::from_float<Out>(out[r]);
  }

  static TILE_DEVICE void finish_chunk(const auto& p, Chunks& chunks, const auto& offsets) {
    (chunks.Chunk<Operands, width>::broadcast(p), ...);
    float out[width][result_count];
#pragma unroll
    for (int i = 0; i < width; ++i) apply(p, out[i], chunks.Chunk<Operands, width>::values[i]...);
#pragma unroll
    for (int r = 0; r < result_count; ++r) {
      tile::store_vector(result_at(p, offsets, r),
                         tile::Vector<Out, width>::generate([&](int i) { return out[i][r]; }));
    }
  }

  /// Each thread takes `count` chunks, a block's width apart.
  template <int count>
  static TILE_DEVICE void map_chunks(const auto& p) {
    const auto items = static_cast<tile::u32>(p.items);
    const auto item = [](int c) { return (blockIdx.x * count + c) * block_threads + threadIdx.x; };
    decltype(p.narrow.locate(0)) offsets[count];
    Chunks chunks[count] = {};

    // Prefetch to L2 before the PDL wait, which then hides the DRAM latency.
#pragma unroll
    for (int c = 0; c < count; ++c) {
      offsets[c] = p.narrow.locate(item(c));
      if (item(c) < items) (chunks[c].Chunk<Operands, width>::prefetch(p, offsets[c]), ...);
    }
    tile::wait_for_predecessor();
    tile::release_successor();

    // Put every load in flight before the first use.
#pragma unroll
    for (int c = 0; c < count; ++c) {
      if (item(c) < items) (chunks[c].Chunk<Operands, width>::load(p, offsets[c]), ...);
    }
#pragma unroll
    for (int c = 0; c < count; ++c) {
      if (item(c) < items) finish_chunk(p, chunks[c], offsets[c]);
    }

    if (item(0) < p.tail) {
      i64 last[first_result + result_count];
#pragma unroll
      for (int t = 0; t < first_result + result_count; ++t) {
        last[t] = p.narrow.outer_strides[t] == 0 ? 0 : p.items * width + threadIdx.x;
      }
      map_element(p, last);
    }
  }

  static TILE_DEVICE void map_elements(const auto& p) {
    tile::wait_for_predecessor();
    tile::release_successor();
#pragma unroll 1
    for (i64 item = i64{blockIdx.x} * block_threads + threadIdx.x; item < p.items;
         item += i64{gridDim.x} * block_threads) {
      map_element(p, p.items <= max_narrow_items ? p.narrow.locate(static_cast<tile::u32>(item))
                                                 : p.wide.locate(item));
    }
  }
};

}  // namespace opkiln::elementwise

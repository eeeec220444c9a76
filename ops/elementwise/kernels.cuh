// The elementwise kernels: one over aligned chunks, and one for any strides, alignment and size.
#pragma once

#include "ops/elementwise/parameters.cuh"
#include "tile/grid.cuh"
#include "tile/scalar.cuh"

namespace opkiln::elementwise {

using tile::i64;
using tile::Scalar;

/// The `index`th stream of the parameters, which is the expression's `place`th input or result. T
/// is void for an index.
template <int index_, int place_, class T>
struct Stream {
  static constexpr int index = index_;
  static constexpr int place = place_;
  static constexpr bool is_index = tile::is_same<T, void>;
  using Element = tile::Conditional<is_index, i64, T>;

  static TILE_DEVICE Element* at(const auto& p, const auto& offsets) {
    return static_cast<Element*>(p.tensors[index]) + offsets[index];
  }
  static TILE_DEVICE Scalar read(const auto& p, const auto& offsets) {
    return is_index ? Scalar::of(offsets[index]) : tile::load_scalar(at(p, offsets));
  }
  static TILE_DEVICE bool among(tile::u32 streams) { return (streams >> index & 1) != 0; }
};

/// One chunk of one input, in registers.
template <class Input, int width>
struct Chunk {
  using Values = tile::ScalarVector<typename Input::Element, width>;

  TILE_DEVICE void prefetch(const auto& p, const auto& offsets) const {
    if (!Input::is_index && Input::among(p.streamed)) tile::prefetch_to_l2(Input::at(p, offsets));
  }
  TILE_DEVICE void load(const auto& p, const auto& offsets) {
    if constexpr (!Input::is_index) {
      if (Input::among(p.repeated)) {
        single = Values::bits_at(Input::at(p, offsets));
      } else {
        values.load(Input::at(p, offsets));
      }
    }
  }
  /// Broadcasts a repeated value over the chunk. Doing so in load() would stall on that value, and
  /// hold up the loads after it.
  TILE_DEVICE void broadcast(const auto& p) {
    if (Input::among(p.repeated)) values = Values::of_bits([&](int) { return single; });
  }
  TILE_DEVICE Scalar get(const auto& p, const auto& offsets, int i) const {
    if (!Input::is_index) return values[i];
    return Scalar::of(offsets[Input::index] + (Input::among(p.repeated) ? 0 : i));
  }

  Values values;
  /// The repeated value. Sharing `values` would stall the vector load on it.
  tile::Conditional<sizeof(typename Values::Bits) == 8, tile::u64, tile::u32> single;
};

template <class Expression, int width, tile::u32 whole_numbers, class Inputs, class Results>
struct Kernels;

/// `whole_numbers` has a bit for each input that is an integer at run time.
template <class Expression, int width, tile::u32 whole_numbers, class... Inputs, class... Results>
struct Kernels<Expression, width, whole_numbers, tile::TypeList<Inputs...>,
               tile::TypeList<Results...>> {
  static constexpr int stream_count = sizeof...(Inputs) + sizeof...(Results);

  struct Chunks : Chunk<Inputs, width>... {};

  /// `values` are those of the streams.
  static TILE_DEVICE void apply(const auto& p, Scalar* out, auto... values) {
    Scalar in[Expression::input_count];
#pragma unroll
    for (int i = 0; i < Expression::input_count; ++i) {
      in[i] = (whole_numbers >> i & 1) != 0 ? Scalar::of(p.numbers[i].integer)
                                            : Scalar{p.numbers[i].real};
    }
    ((in[Inputs::place] = values), ...);
    Expression::apply(in, out);
  }

  static TILE_DEVICE void map_element(const auto& p, const auto& offsets) {
    Scalar out[sizeof...(Results)];
    apply(p, out, Inputs::read(p, offsets)...);
    ((*Results::at(p, offsets) = out[Results::place].template as<typename Results::Element>()),
     ...);
  }

  static TILE_DEVICE void finish_chunk(const auto& p, Chunks& chunks, const auto& offsets) {
    (chunks.Chunk<Inputs, width>::broadcast(p), ...);
    Scalar out[sizeof...(Results)][width];
#pragma unroll
    for (int i = 0; i < width; ++i) {
      Scalar element[sizeof...(Results)];
      apply(p, element, chunks.Chunk<Inputs, width>::get(p, offsets, i)...);
      ((out[Results::place][i] = element[Results::place]), ...);
    }
    (tile::ScalarVector<typename Results::Element, width>::of(out[Results::place])
         .store(Results::at(p, offsets)),
     ...);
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
      if (item(c) < items) (chunks[c].Chunk<Inputs, width>::prefetch(p, offsets[c]), ...);
    }
    tile::wait_for_predecessor();
    tile::release_successor();

    // Put every load in flight before the first use.
#pragma unroll
    for (int c = 0; c < count; ++c) {
      if (item(c) < items) (chunks[c].Chunk<Inputs, width>::load(p, offsets[c]), ...);
    }
#pragma unroll
    for (int c = 0; c < count; ++c) {
      if (item(c) < items) finish_chunk(p, chunks[c], offsets[c]);
    }

    if (item(0) < p.tail) {
      i64 last[stream_count];
#pragma unroll
      for (int s = 0; s < stream_count; ++s) {
        last[s] = p.narrow.outer_strides[s] == 0 ? 0 : p.items * width + threadIdx.x;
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

// sample on the GPU. A staged kernel reads its row once into shared memory, over a cluster if need
// be. The general one reads it again in each pass.
#pragma once

#include "ops/sample/cuda/passes.cuh"

namespace opkiln::sample {

/// The tensor of one setting.
template <class T>
struct Setting : PerRow {
  TILE_DEVICE const T* at(i64 row) const { return static_cast<const T*>(data) + row * stride; }
  TILE_DEVICE void prefetch(i64 row) const { tile::prefetch_to_l2(at(row)); }
  TILE_DEVICE auto get(i64 row) const { return tile::widen(*at(row)); }
};
/// In place of a tensor's type: the call gives a number of type T.
template <class T>
struct Number {};
template <class T>
struct Setting<Number<T>> : PerRow {
  TILE_DEVICE void prefetch(i64 /*row*/) const {}
  TILE_DEVICE T get(i64 /*row*/) const {
    if constexpr (tile::is_integer<T>) return integer;
    return number;
  }
};
/// A setting that the call leaves out. It reads as 0.
template <>
struct Setting<void> : PerRow {
  TILE_DEVICE void prefetch(i64 /*row*/) const {}
  TILE_DEVICE int get(i64 /*row*/) const { return 0; }
};

/// The settings' tensors with their types, as Settings reads them.
template <class Seed, class Offset, class Temperature, class TopK, class TopP, class MinP>
struct SettingTensors {
  static constexpr bool has_temperature = !tile::is_same<Temperature, void>;
  static constexpr bool has_top_p = !tile::is_same<TopP, void>;

  static TILE_DEVICE SettingTensors of(const Parameters& p) {
    return {{p.seeds}, {p.offsets}, {p.temperature}, {p.top_k}, {p.top_p}, {p.min_p}};
  }
  TILE_DEVICE void prefetch(i64 row) const {
    const auto each = [&](const auto&... tensors) { (tensors.prefetch(row), ...); };
    each(seeds, offsets, temperature, top_k, top_p, min_p);
  }

  Setting<Seed> seeds;
  Setting<Offset> offsets;
  Setting<Temperature> temperature;
  Setting<TopK> top_k;
  Setting<TopP> top_p;
  Setting<MinP> min_p;
};

template <class T, class Tensors, int threads, bool may_cluster>
TILE_DEVICE void sample_staged(const Parameters& p) {
  __shared__ Scratch<int> scratch;
  extern __shared__ __align__(16) tile::u8 stage[];
  const i64 row = blockIdx.x >> p.log2_row_blocks;
  Passes<T, int, threads, true, may_cluster> passes(p, row, scratch, stage);
  passes.prefetch();
  // threadIdx.y is zero, but makes the row non-uniform. Otherwise ptxas waits for the settings, to
  // put them in uniform registers, before it loads the logits.
  const i64 own_row = row + threadIdx.y;
  const Tensors tensors = Tensors::of(p);
  tensors.prefetch(own_row);
  tile::wait_for_predecessor();
  tile::release_successor();
  draw(passes, Settings(tensors, own_row));
}

template <class T, class Tensors, int threads, class Id>
TILE_DEVICE void sample_any(const Parameters& p) {
  __shared__ Scratch<Id> scratch;
  tile::wait_for_predecessor();
  tile::release_successor();
  for (i64 row = blockIdx.x; row < p.batch; row += gridDim.x) {
    Passes<T, Id, threads, false, false> passes(p, row, scratch, nullptr);
    draw(passes, Settings(Tensors::of(p), row));
    __syncthreads();
  }
}

}  // namespace opkiln::sample

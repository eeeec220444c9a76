// sample on the GPU. A staged kernel reads its row once into shared memory, over a cluster if need
// be. The others read it again in each pass, and the spread one shares it among blocks without a
// cluster.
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
  static constexpr bool has_top_k = !tile::is_same<TopK, void>;
  static constexpr bool has_top_p = !tile::is_same<TopP, void>;

  static TILE_DEVICE SettingTensors of(const Parameters& p) {
    return {{p.seeds}, {p.offsets}, {p.temperature}, {p.top_k}, {p.top_p}, {p.min_p}};
  }
  /// L2 serves the requests for one line in turn, so only one thread of a block asks.
  TILE_DEVICE void prefetch(i64 row) const {
    if (threadIdx.x != 0) return;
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
  constexpr Link link = may_cluster ? Link::cluster : Link::none;
  __shared__ Scratch<int, link> scratch;
  extern __shared__ __align__(16) tile::u8 stage[];
  const i64 row = blockIdx.x >> p.log2_row_blocks;
  const int blocks = 1 << p.log2_row_blocks;
  const RowShare share{blocks, static_cast<int>(blockIdx.x) & (blocks - 1), p.thread_chunks};
  Passes<T, int, threads, true, link> passes(p, row, share, scratch, stage);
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

/// A row's blocks meet in the workspace. Their parts of it stay in L1 from pass to pass, if they
/// fit.
template <class T, class Tensors, int threads>
struct Spread {
  using RowPasses = Passes<T, int, threads, false, Link::workspace>;

  /// Left out if a row has only one block.
  static TILE_DEVICE void start(const Parameters& p) {
    __shared__ Scratch<int, Link::workspace> scratch;
    const RowPasses passes(p, row(p), share(p), scratch);
    passes.prefetch();
    tile::wait_for_predecessor();
    tile::release_successor();
    passes.start_exchange(Tensors::has_top_k);
  }

  static TILE_DEVICE void finish(const Parameters& p) {
    __shared__ Scratch<int, Link::workspace> scratch;
    // As in sample_staged, a row that is not uniform keeps other loads from waiting for the
    // settings.
    const i64 own_row = row(p) + threadIdx.y;
    const Tensors tensors = Tensors::of(p);
    tensors.prefetch(own_row);
    if (p.row_blocks.value == 1) RowPasses(p, row(p), share(p), scratch).prefetch();
    tile::wait_for_predecessor();
    tile::release_successor();
    // A block that has given up on the others draws from the whole row. The token is the same, so
    // several may write it.
#pragma unroll 1
    for (RowShare own = share(p);; own = {1, 0, own.thread_chunks * own.blocks}) {
      RowPasses passes(p, row(p), own, scratch);
      draw(passes, Settings(tensors, own_row));
      if (!passes.gave_up()) return;
      __syncthreads();
    }
  }

 private:
  static TILE_DEVICE u32 row(const Parameters& p) { return p.row_blocks.quotient(blockIdx.x); }
  static TILE_DEVICE RowShare share(const Parameters& p) {
    const int blocks = p.row_blocks.value;
    return {blocks, static_cast<int>(blockIdx.x - row(p) * blocks), p.thread_chunks,
            p.exchanges + row(p)};
  }
};

template <class T, class Tensors, int threads, class Id>
TILE_DEVICE void sample_any(const Parameters& p) {
  __shared__ Scratch<Id, Link::none> scratch;
  tile::wait_for_predecessor();
  tile::release_successor();
  for (i64 row = blockIdx.x; row < p.batch; row += gridDim.x) {
    Passes<T, Id, threads, false, Link::none> passes(p, row, {1, 0, p.thread_chunks}, scratch);
    draw(passes, Settings(Tensors::of(p), row));
    __syncthreads();
  }
}

}  // namespace opkiln::sample

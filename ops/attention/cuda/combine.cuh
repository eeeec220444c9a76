// The second launch of stream-k: combines the partial results of tiles whose keys were split, in a
// fixed order. The grid has a few warps for each partial result, and a tile's warps divide its
// vectors among them, so a tile that was split more ways gets more warps.
#pragma once

#include "ops/attention/cuda/epilogue.cuh"

namespace opkiln::attention {

template <class T, Config config>
TILE_DEVICE void combine_partials(const SplitParameters& p) {
  constexpr u32 row_vectors = config.dv / 4;
  constexpr int loads_in_flight = 5;
  constexpr int partial_warps = combine_warps_per_partial(config);
  const u32 warp = (blockIdx.x * combine_threads + threadIdx.x) / tile::warp_size;
  const u32 slot = warp / partial_warps;
  const u32 lane = tile::lane_index();
  const u32 slot_floats = p.partial_rows * partial_row_floats(config);
  const u32 worker_floats = 2 * slot_floats << p.team_shift;

  tile::release_successor();
  tile::wait_for_predecessor();
  const auto partial = tile::bit_cast<Partial>(
      tile::load_vector<sizeof(Partial) / 4>(reinterpret_cast<const u32*>(p.partials + slot)));
  const float v_scale = read(p.batch.v_scale, partial.first_head / config.group);

  // This warp takes the vectors [begin, end), `width` at once. If that leaves lanes idle, several
  // lanes share a vector, and each sums it over some of the workers.
  const u32 begin = (partial.rank * partial_warps + warp % partial_warps) * partial.run;
  const u32 end = tile::min(begin + partial.run, partial.vectors);
  const u32 width_shift = tile::min(32 - __clz(partial.run - 1), 5);
  const u32 width = 1 << width_shift;
  const u32 lanes_per_vector = tile::warp_size >> width_shift;

#pragma unroll 1
  for (u32 first = begin; first < end; first += width) {
    const u32 index = tile::min(first + (lane & (width - 1)), end - 1);
    const u32 row = index / row_vectors;
    const u32 column = index % row_vectors * 4;
    const float* first_row = p.sums + (slot / 2 * 2 * slot_floats - partial.rank * worker_floats +
                                       row * partial_row_floats(config));
    tile::SoftmaxState state{tile::lowest_max, 0};
    float sums[4] = {};
    const auto raise_to = [&](float max) {
      const float factor = state.raise_max(max);
#pragma unroll
      for (float& sum : sums) sum *= factor;
    };
#pragma unroll 1
    for (u32 worker = lane >> width_shift; worker < partial.workers;
         worker += loads_in_flight * lanes_per_vector) {
      // Loads past the last worker repeat `worker`, and get zero weight.
      tile::Vector<float, 2> states[loads_in_flight];
      tile::Vector<float, 4> vectors[loads_in_flight];
      float max = state.max;
#pragma unroll
      for (int i = 0; i < loads_in_flight; ++i) {
        const u32 from = worker + i * lanes_per_vector < partial.workers
                             ? worker + i * lanes_per_vector
                             : worker;
        // The worker that began the tile used its second partial result, and the rest their first.
        const float* sums_row = first_row + (from == 0 ? slot_floats : from * worker_floats);
        states[i] = tile::load_vector<2>(sums_row + config.dv);
        vectors[i] = tile::load_vector<4>(sums_row + column);
      }
#pragma unroll
      for (const auto& other : states) max = fmaxf(max, other[0]);
      raise_to(max);
#pragma unroll
      for (int i = 0; i < loads_in_flight; ++i) {
        const bool exists = worker + i * lanes_per_vector < partial.workers;
        const float weight = exists ? tile::fn::quick_exp2(states[i][0] - max) : 0;
        state.sum = fmaf(states[i][1], weight, state.sum);
#pragma unroll
        for (int e = 0; e < 4; ++e) sums[e] = fmaf(vectors[i][e], weight, sums[e]);
      }
    }

    const auto across_lanes = [&](auto combine) {
#pragma unroll
      for (u32 distance = tile::warp_size / 2; distance >= 2; distance /= 2) {
        if (distance < width) break;
        combine(
            [&](float own_value) { return __shfl_xor_sync(tile::all_lanes, own_value, distance); });
      }
    };
    float max = state.max;
    across_lanes([&](auto shuffle) { max = fmaxf(max, shuffle(max)); });
    raise_to(max);
    across_lanes([&](auto shuffle) {
      state.sum += shuffle(state.sum);
#pragma unroll
      for (float& sum : sums) sum += shuffle(sum);
    });

    if (lane >= width || first + lane >= end) continue;
    const u32 place = partial.first_row + row;
    const ResultRow result{partial.sequence,
                           static_cast<int>(partial.q_begin + place / config.group),
                           static_cast<int>(partial.first_head + place % config.group)};
    const float factor = v_scale * result.finish(p.batch, state, column == 0);
    tile::store_vector(result.out<T>(p.batch) + column,
                       tile::Vector<T, 4>::generate([&](int e) { return sums[e] * factor; }));
  }
}

}  // namespace opkiln::attention

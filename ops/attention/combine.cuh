// Finishes the rows whose keys several workers shared. Each part that was left
// brings a few warps, and they divide the rows' columns among them: the more parts a row has, the
// more warps add it up. The order of every sum is fixed.
#pragma once

#include "ops/attention/finish.cuh"

namespace opkiln::attention {

template <class T, Shape shape>
TILE_DEVICE void combine_parts(const SplitParameters& p) {
  constexpr u32 row_quads = shape.dv / 4;
  constexpr int together = 5;
  constexpr int part_warps = combine_warps_per_part(shape);
  const u32 own = (blockIdx.x * combine_threads + threadIdx.x) / tile::warp_size;
  const u32 slot = own / part_warps;
  const u32 lane = tile::lane_index();
  const u32 slot_floats = p.part_rows * part_row_floats(shape);
  const u32 worker_floats = 2 * slot_floats << p.team_shift;

  tile::release_successor();
  tile::wait_for_predecessor();
  const auto part = tile::bit_cast<Part>(
      tile::load_vector<sizeof(Part) / 4>(reinterpret_cast<const u32*>(p.parts + slot)));
  const float v_scale = read(p.view.v_scale);

  // This warp's run of quads. Its lanes take `width` at once, and the rest share their parts.
  const u32 begin = (part.rank * part_warps + own % part_warps) * part.run;
  const u32 end = tile::min(begin + part.run, part.quads);
  const u32 width_shift = tile::min(32 - __clz(part.run - 1), 5);
  const u32 width = 1 << width_shift;
  const u32 sharers = tile::warp_size >> width_shift;

#pragma unroll 1
  for (u32 first = begin; first < end; first += width) {
    const u32 index = tile::min(first + (lane & (width - 1)), end - 1);
    const u32 row = index / row_quads;
    const u32 column = index % row_quads * 4;
    const float* first_row = p.sums + (slot / 2 * 2 * slot_floats - part.rank * worker_floats +
                                       row * part_row_floats(shape));
    Mass mass{no_peak, 0};
    float sums[4] = {};
    const auto raise_to = [&](float peak) {
      const float factor = raise(mass, peak);
#pragma unroll
      for (float& sum : sums) sum *= factor;
    };
#pragma unroll 1
    for (u32 worker = lane >> width_shift; worker < part.workers; worker += together * sharers) {
      // Past the last worker it reads this one's again, and gives that no weight.
      tile::Vector<float, 2> masses[together];
      tile::Vector<float, 4> quads[together];
      float peak = mass.peak;
#pragma unroll
      for (int i = 0; i < together; ++i) {
        const u32 from = worker + i * sharers < part.workers ? worker + i * sharers : worker;
        const float* sums_row = first_row + (from == 0 ? slot_floats : from * worker_floats);
        masses[i] = tile::load_vector<2>(sums_row + shape.dv);
        quads[i] = tile::load_vector<4>(sums_row + column);
      }
#pragma unroll
      for (const auto& other : masses) peak = fmaxf(peak, other[0]);
      raise_to(peak);
#pragma unroll
      for (int i = 0; i < together; ++i) {
        const bool exists = worker + i * sharers < part.workers;
        const float weight = exists ? tile::fn::quick_exp2(masses[i][0] - peak) : 0;
        mass.sum = fmaf(masses[i][1], weight, mass.sum);
#pragma unroll
        for (int e = 0; e < 4; ++e) sums[e] = fmaf(quads[i][e], weight, sums[e]);
      }
    }

    const auto across_sharers = [&](auto combine) {
#pragma unroll
      for (u32 distance = tile::warp_size / 2; distance >= 2; distance /= 2) {
        if (distance < width) break;
        combine(
            [&](float own_value) { return __shfl_xor_sync(tile::all_lanes, own_value, distance); });
      }
    };
    float peak = mass.peak;
    across_sharers([&](auto theirs) { peak = fmaxf(peak, theirs(peak)); });
    raise_to(peak);
    across_sharers([&](auto theirs) {
      mass.sum += theirs(mass.sum);
#pragma unroll
      for (float& sum : sums) sum += theirs(sum);
    });

    if (lane >= width || first + lane >= end) continue;
    const u32 place = part.first_row + row;
    const ResultRow result{part.sequence, static_cast<int>(part.q_begin + place / shape.group),
                           static_cast<int>(part.first_head + place % shape.group)};
    const float factor = v_scale * result.finish(p.view, mass, column == 0);
    tile::store_vector(result.out<T>(p.view) + column,
                       tile::Vector<T, 4>::generate([&](int e) { return sums[e] * factor; }));
  }
}

}  // namespace opkiln::attention

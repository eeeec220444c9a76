#include "ops/norm/arithmetic.cuh"
#include "tile/fp8_scale.cuh"

#ifdef __CUDACC__
/// Folds `add(sum, column)` over a row of these elements, in the order that RowSplit describes.
template <int threads, class T>
TILE_DEVICE float ordered_sum(Team<float, threads> team, Elements<T>, i64 width, auto add) {
  using namespace opkiln::norm;
  constexpr int chunk_size = chunk_bytes / sizeof(T);
  constexpr int count = threads == warp_size ? 1 : max_segment_chunks / threads;
  __shared__ GroupSum<threads> group_sum;
  const RowSplit split = RowSplit::of(width, sizeof(T));
  float total = 0;
  for (i64 segment = 0; segment < split.segments; ++segment) {
    float terms[count] = {};
#pragma unroll 1
    for (int c = 0; c < count; ++c) {
      const int chunk = c * threads + team.member;
      const i64 begin = (segment * split.segment_chunks + chunk) * chunk_size;
      const i64 end = chunk < split.segment_chunks ? tile::min(begin + chunk_size, width) : 0;
#pragma unroll 1
      for (i64 column = begin; column < end; ++column) terms[c] = add(terms[c], column);
    }
    total += group_sum(tree_sum(terms), team.member);
    if constexpr (threads > warp_size) __syncthreads();
  }
  return total;
}
#else
/// On the host this is only the reference, whose float64 needs no particular order.
template <class Real>
Real ordered_sum(Team<Real, 1> team, HostElements /*elements*/, i64 width, auto add) {
  return team.sum(width, [&](i64 column) { return add(0, column); });
}
#endif

template <class Real, class Team>
TILE_PORTABLE void formula(const Arguments& p, i64 row, Team team) {
  using namespace opkiln::norm;
  const auto x = p.x.row(row);
  const auto residual = p.residual.row(row);
  const auto y = p.y.row(row);
  const auto sum = p.sum.row(row);
  const auto input = [&](i64 i) -> Real {
    return p.has_residual ? p.x.rounded(x[i] + residual[i]) : x[i];
  };
  const auto row_sum = [&](auto add) { return ordered_sum(team, p.x.elements, p.n, add); };

  const auto width = static_cast<Real>(p.n);
  const Real mean =
      p.centered ? mean_of<Real>(row_sum([&](Real s, i64 i) { return s + input(i); }), width) : 0;
  const Real squares = row_sum([&](Real s, i64 i) {
    const Real deviation = input(i) - mean;
    return fma(deviation, deviation, s);
  });
  const Real scale = inverse_rms(squares, 1 / width, p.eps);
  const auto result = [&](i64 i) {
    return affine<Real>((input(i) - mean) * scale, Real(p.weight.get(i)) + p.weight_offset,
                        p.bias.get(i), p.has_weight, p.has_bias);
  };
  // Either output may alias an input, so both values are read before the first is written.
  const auto write = [&](Real value, i64 i) {
    if (p.has_sum) sum.set(input(i), i);
    y.set(value, i);
  };
  if (!p.has_scales) return team.each(p.n, [&](i64 i) { write(result(i), i); });

  const i64 side = fp8::side_along(p.block[1], p.n);
  for (i64 block = 0; block < p.blocks; ++block) {
    const i64 first = block * side;
    const i64 count = tile::min(side, p.n - first);
    const auto value = [&](i64 i) { return p.x.rounded(static_cast<float>(result(first + i))); };
    const Real peak = team.max(count, [&](i64 i) { return fp8::finite_magnitude(value(i)); });
    const float block_scale = fp8::scale_for(static_cast<float>(peak));
    team.each(count, [&](i64 i) { write(fp8::code_for(value(i), block_scale), first + i); });
    team.once([&] { p.scales.set(block_scale, row, block); });
  }
}

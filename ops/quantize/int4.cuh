// quantize_int4 is defined by these float32 steps, so even its reference computes in float32.
template <class Real, class Team>
TILE_PORTABLE void formula(const Arguments& p, i64 row, i64 group, Team team) {
  constexpr float largest_code = 15;
  constexpr float least_scale = 0x1P-24F;  // The smallest float16.
  const auto x = p.x.row(row);
  const auto codes = p.codes.row(row);
  const i64 first = group * p.group_size;

  struct Range {
    float low;
    float high;
    float poison;  ///< NaN if a value is not finite, and otherwise 0.
  };
  const auto range_of = [&](i64 i) {
    const float value = x[first + i];
    return Range{value, value, value * 0};
  };
  const Range range = team.reduce(p.group_size, Range{}, range_of, [](Range a, Range b) {
    return Range{tile::min(a.low, b.low), tile::max(a.high, b.high), a.poison + b.poison};
  });
  const float step = (range.high / largest_code) - (range.low / largest_code);
  const float scale = p.x.rounded(tile::max(step, least_scale) + range.poison);

  // NaN gives the code 0.
  const auto code_of = [&](float value, float zero) {
    const float code = rintf(value / scale) + zero;
    return code > 0 ? tile::min(code, largest_code) : 0;
  };
  const float zero = code_of(-range.low, 0);
  team.each(p.group_size, [&](i64 i) { codes.set(code_of(x[first + i], zero), first + i); });
  team.once([&] {
    p.scales.set(scale, row, group);
    p.zeros.set(zero, row, group);
  });
}

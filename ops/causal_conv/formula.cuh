// A task is 32 channels of one sequence.
#include "tile/formula/sequences.cuh"

template <class Real>
TILE_PORTABLE Real activated(const Arguments& p, Real x) {
  if (p.activation == "relu") return x < 0 ? 0 : x;
  if (p.activation == "silu") return x / (1 + exp(-x));
  if (p.activation == "gelu") return x * erfc(x * -sqrt(Real(0.5))) / 2;
  if (p.activation == "gelu_tanh") {
    return x / (1 + exp(Real(-1.5957691216057308) * (x + (Real(0.044715) * x * x * x))));
  }
  return x;
}

template <class Real, class Team>
TILE_PORTABLE void formula(const Arguments& p, i64 index, i64 group, Team team) {
  const Sequence sequence = find_sequence(p, index, team);
  team.each(min<i64>(32, p.channels - (32 * group)), [&](i64 i) {
    const i64 channel = (32 * group) + i;
    sequence.for_each_idle_token([&](i64 token) { p.y.set(0.0F, token, channel); });
    if (!sequence.is_live()) return;
    const auto input = [&](i64 token) -> float {
      if (token >= sequence.begin) return p.x.get(token, channel);
      if (sequence.is_fresh) return 0;
      return p.state.get(sequence.slot, channel, p.past + token - sequence.begin);
    };
    // Oldest first, so the sequence's own row is read only where it is not yet written.
    const auto save = [&](i64 row, i64 end) {
      for (i64 tap = 0; tap < p.past; ++tap) {
        p.state.set(input(end - p.past + tap), row, channel, tap);
      }
    };
    for (i64 token = sequence.begin; token < sequence.end; ++token) {
      Real sum = p.bias.get(channel);
      for (i64 tap = 0; tap < p.width; ++tap) {
        sum += Real(p.weight.get(channel, tap)) * input(token - p.past + tap);
      }
      p.y.set(activated(p, sum), token, channel);
      if (const i64 row = snapshot_row(p, token, sequence.slot); row >= 0) save(row, token + 1);
    }
    save(sequence.slot, sequence.end);
  });
}

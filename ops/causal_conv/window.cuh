// The tuned causal_conv1d. A thread keeps `run` channels' weights and last inputs in registers.
//
// The first blocks each take the start of one sequence. Only they read states, and each also writes
// its sequence's last one, so no two blocks race for a row. The others take the remaining tokens
// in equal tiles, and need only x.
#include "ops/causal_conv/taps.cuh"
#include "tile/sequence_scan.cuh"

/// The tokens at the start of a sequence: all that see its state, and most drafts.
constexpr int leading_tokens = 8;

TILE_DEVICE float activated(float x) {
  if constexpr (same_text(activation, "relu")) return fn::relu(x);
  if constexpr (same_text(activation, "silu")) return fn::silu(x);
  if constexpr (same_text(activation, "gelu")) return fn::gelu(x);
  return same_text(activation, "gelu_tanh") ? fn::gelu_tanh(x) : x;
}

struct Window {
  TILE_DEVICE Window(const Arguments& p, int channel)
      : weights(weight_taps(p, channel).load()), bias(load<Channels>(p.bias, channel)) {}

  TILE_DEVICE Channels push(const Channels& input) {
    Channels sum = bias;
#pragma unroll
    for (int tap = 0; tap < width; ++tap) {
      sum = map(fmaf, weights.of[tap], tap < past ? inputs.of[tap] : input, sum);
      if (tap < past) inputs.of[tap] = tap + 1 < past ? inputs.of[tap + 1] : input;
    }
    return map(activated, sum);
  }

  Taps<width> weights;
  Channels bias;
  Taps<past> inputs;
};

TILE_DEVICE auto row_of(const Arguments& p, int token, int channel) {
  return load_packed<Channels>(p.x(token, whole), channel);
}

/// Rows of x, whose loads are in flight together. From `end` on they are zeros.
template <int count>
struct Rows {
  TILE_DEVICE Rows(const Arguments& p, int first, int end, int channel) {
#pragma unroll
    for (int i = 0; i < count; ++i) of[i] = row_of(p, first + i < end ? first + i : -1, channel);
  }

  Packed<x_type, Channels> of[count];
};

TILE_DEVICE Taps<past> inputs_before(const Arguments& p, int end, int channel) {
  Taps<past> inputs;
#pragma unroll
  for (int tap = 0; tap < past; ++tap)
    inputs.of[tap] = unpack(row_of(p, end - past + tap, channel));
  return inputs;
}

TILE_DEVICE void start_sequence(const Arguments& p, int index, int channel) {
  const Sequence sequence = find_sequence(p, index, WarpTeam());
  const int begin = sequence.begin;
  const int end = sequence.end;
  constexpr int most = has_offsets ? leading_tokens : 1;
  Rows<most> ahead(p, begin, end, channel);
  Window window(p, channel);
  if (!sequence.is_live()) {
    if (!has_offsets) store(p.y(begin, whole), Channels(0), channel);
    return;
  }
  window.inputs = state_taps(p, sequence.slot, channel).load();
#pragma unroll
  for (Channels& input : window.inputs.of) input = sequence.is_fresh ? Channels(0) : input;

  const int count = has_offsets ? min(end - begin, most) : 1;
  const int rows = snapshot_row(p, begin + lane_index() % leading_tokens, sequence.slot);
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    const Channels input = unpack(ahead.of[0]);
#pragma unroll
    for (int j = 1; j < most; ++j) ahead.of[j - 1] = ahead.of[j];
    store(p.y(begin + i, whole), window.push(input), channel);
    const int row = has_snapshots ? __shfl_sync(all_lanes, rows, i) : -1;
    if (row >= 0) state_taps(p, row, channel).store(window.inputs);
  }
  if (begin + count < end) window.inputs = inputs_before(p, end, channel);
  state_taps(p, sequence.slot, channel).store(window.inputs);
}

TILE_DEVICE void continue_sequences(const Arguments& p, int first, int channel) {
  // These loads are in flight while the warp finds out whose tokens it has.
  const Rows<tile_tokens> rows_of_x(p, first, p.tokens, channel);
  const Taps<past> earlier = inputs_before(p, first, channel);
  Window window(p, channel);
  window.inputs = earlier;

  const int token = first + lane_index();
  int slot = -1;
  int position = leading_tokens;
  scan_sequences(p, [&](const LaneSequence& each) {
    const bool overlaps = each.length() > 0 && each.end > first && each.begin - first < tile_tokens;
    for (u32 lanes = __ballot_sync(all_lanes, overlaps); lanes != 0; lanes &= lanes - 1) {
      const auto its = [&](int value) { return __shfl_sync(all_lanes, value, __ffs(lanes) - 1); };
      const LaneSequence sequence{0, its(each.begin), its(each.end), its(each.slot)};
      if (token < sequence.begin || token >= sequence.end) continue;
      slot = sequence.slot;
      position = token - sequence.begin;
    }
    return !__any_sync(all_lanes, each.end - first >= tile_tokens);
  });
  const bool is_mine = lane_index() < tile_tokens && position >= leading_tokens;
  const int rows = is_mine && slot >= 0 ? snapshot_row(p, token, slot) : -1;
  const u32 mine = __ballot_sync(all_lanes, is_mine);
  const u32 live = __ballot_sync(all_lanes, slot >= 0);

  if (mine == 0) return;
#pragma unroll
  for (int i = 0; i < tile_tokens; ++i) {
    const Channels y = window.push(unpack(rows_of_x.of[i]));
    if ((mine & live) >> i & 1) store(p.y(first + i, whole), y, channel);
  }
  for (u32 idle = mine & ~live; idle != 0; idle &= idle - 1) {
    store(p.y(first + __ffs(idle) - 1, whole), Channels(0), channel);
  }
  if constexpr (has_snapshots) {
    for (u32 wanted = __ballot_sync(all_lanes, rows >= 0); wanted != 0; wanted &= wanted - 1) {
      const int row = __shfl_sync(all_lanes, rows, __ffs(wanted) - 1);
      state_taps(p, row, channel).store(inputs_before(p, first + __ffs(wanted), channel));
    }
  }
}

TILE_DEVICE void kernel(const Arguments& p, Predecessor& predecessor) {
  constexpr int across = ceil_div(channels, Channels::columns);
  const int channel = blockIdx.x % across * Channels::columns;
  const int job = blockIdx.x / across;
  const int sequences = sequence_count(p);
  if (job < sequences) {
    // The slot may still change, so here it is only a hint.
    const i64 hint = has_slots ? p.slots.get(job) : job;
    weight_taps(p, channel).prefetch();
    if (hint >= 0 && hint < p.pool) state_taps(p, hint, channel).prefetch();
  }
  predecessor.wait();
  if (!has_offsets || job < sequences) {
    start_sequence(p, job, channel);
  } else {
    continue_sequences(p, (job - sequences) * tile_tokens, channel);
  }
}

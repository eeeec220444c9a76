// The rules and examples of a batch of sequences over a pool of states. causal_conv1d shares them.
#include <algorithm>
#include <numeric>
#include <random>

#include "core/fail.hpp"
#include "core/reading.hpp"
#include "ops/linear_attention/declared.hpp"

namespace opkiln::linear_attention {

using tile::i64;

namespace {

/// The two ops call their first tensor differently.
i64 tokens_of(const Call& call) { return call.tensor(call.tensor_slots()[0]).size(0); }

}  // namespace

void check_sequences(Inference& inference) {
  const CallView call(inference);
  const Op& op = *inference.call.op;
  if (call.offsets && call.bounds == 0) {
    op.refuse("offsets has 0 elements, expected one more than there are sequences");
  }
  if (!call.slots && !call.fresh) return;
  const std::string_view name = call.slots ? "slots" : "fresh";
  if (call.offsets && call.batch != call.bounds - 1) {
    op.refuse(fmt::format("{} has {} elements, expected one less than the {} of offsets", name,
                          call.batch, call.bounds));
  }
  if (!call.offsets && call.batch != call.tokens) {
    op.refuse(fmt::format("{} has {} elements, expected one for each of the {} tokens, or offsets",
                          name, call.batch, call.tokens));
  }
}

/// Sizes what follows from the batch, and exchanges the state's strides for `transposed`.
void complete_sequences(const Workload& workload, Call& example) {
  const CallView call(example);
  const auto batch =
      std::ranges::find(workload.axes, "batch", &std::pair<std::string, std::int64_t>::first);
  const i64 sequences = call.offsets ? batch->second : tokens_of(example);
  for (const TensorArgument& indices : {call.offsets, call.slots, call.fresh}) {
    if (!indices) continue;
    example.find_tensor(indices.slot)->shape[0] = sequences + (indices.slot == call.offsets.slot);
  }
  if (workload.layout != "transposed") return;
  Tensor& state = *example.find_tensor(call.state.slot);
  state.strides[state.rank() - 2] = 1;
  state.strides.back() = state.size(-2);
}

/// Sequences of equal length. They and then their snapshots take shuffled rows, while those last.
void fill_sequences(const Call& host, std::uint64_t seed) {
  const CallView call(host);
  const i64 tokens = tokens_of(host);
  const i64 sequences = call.offsets ? call.offsets->size(0) - 1 : tokens;
  for (i64 i = 0; call.offsets && i <= sequences; ++i) {
    const i64 offset = tokens * i / std::max<i64>(sequences, 1);
    write_element(*call.offsets, i, static_cast<double>(offset));
  }
  std::mt19937_64 random(seed);
  std::vector<i64> rows(static_cast<std::size_t>(call.state->size(0)));
  std::iota(rows.begin(), rows.end(), 0);
  if (call.slots) std::ranges::shuffle(rows, random);
  const auto row = [&](i64 i) {
    return i < std::ssize(rows) ? static_cast<double>(rows[static_cast<std::size_t>(i)]) : -1;
  };
  for (i64 i = 0; call.slots && i < sequences; ++i) write_element(*call.slots, i, row(i));
  if (!call.snapshots) return;
  std::vector<i64> turns(static_cast<std::size_t>(tokens));
  std::iota(turns.begin(), turns.end(), sequences);
  std::ranges::shuffle(turns, random);
  for (i64 token = 0; token < tokens; ++token) {
    write_element(*call.snapshots, token, row(turns[static_cast<std::size_t>(token)]));
  }
}

}  // namespace opkiln::linear_attention

// linear_attention on the CPU, token by token in float32. A task is one head of one sequence.
#include <algorithm>
#include <cmath>

#include "cpu/general.hpp"
#include "cpu/simd_targets.hpp"
#include "cpu/subnormals.hpp"
#include "cpu/thread_pool.hpp"
#include "formula/arguments.hpp"
#include "opkiln/internal/interruption.hpp"
#include "tile/formula/team.cuh"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/linear_attention/cpu/kernel.cpp"
#include <hwy/foreach_target.h>

#include "ops/linear_attention/cpu/prepare-inl.hpp"
#include "ops/linear_attention/cpu/strip-inl.hpp"

#include "ops/linear_attention/cpu/decode-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::linear_attention::HWY_NAMESPACE {
namespace {

/// The next head's state, which is most of what a decode waits for.
Lookahead next_state(const Arguments& p, const tile::Sequence& sequence, i64 head) {
  const i64* const strides = p.state.strides;
  const bool is_dense =
      (strides[2] == p.dv && strides[3] == 1) || (strides[2] == 1 && strides[3] == p.d);
  if (!is_dense || head + 1 == p.heads) return {};
  const Matrix state = Matrix::in(p.state, {sequence.slot, head + 1}, 2, 0, 3, 0);
  return {static_cast<const std::byte*>(state.data), p.d * p.dv * p.state.elements.bytes};
}

/// Runs a prepared block on a float32 copy of the state, which lasts from one block to the next.
HWY_NOINLINE void run_strips(const Arguments& p, const tile::Sequence& sequence, const Block& block,
                             const Scratch& s) {
  const i64 end = block.first + block.count;
  const bool is_first = block.first == sequence.begin;
  const bool is_last = end == sequence.end;
  const Block next{.first = is_last ? block.first : end,
                   .count = std::min(block_tokens, sequence.end - end)};
  const Matrix upcoming[] = {
      next.of(p.q, block.key_head), next.of(p.k, block.key_head), next.of(p.v, block.head),
      p.has_decay ? next.of(p.decay, block.head) : Matrix{}, block.of(p.y, block.head)};

  Strip<float> strip{
      .pitch = strip_columns, .d = p.d, .delta = p.delta, .skip = p.skip.get(block.head)};
  if (is_last) strip.ahead = next_state(p, sequence, block.head);
  for (i64 column = 0; column < p.dv; column += strip_columns) {
    const auto stored = [&](i64 row) {
      return Matrix::in(p.state, {row, block.head, 0, column}, 2, p.d, 3,
                        std::min(strip_columns, p.dv - column));
    };
    // The strips of a short sequence take turns in one place, which then never leaves the cache.
    strip.state = s.state + (is_first && is_last ? 0 : column * p.d);
    strip.column = column;
    if (is_first && sequence.is_fresh) {
      std::fill_n(strip.state, p.d * strip_columns, 0);
    } else if (is_first) {
      strip.ahead = widen(stored(sequence.slot), strip.state, strip_columns, strip.ahead);
    }
    for (i64 t = 0; t < block.count;) {
      const i64 passed = strip.advance(s, t);
      if (const i64 row = s.snapshot_rows[passed - 1]; row >= 0) {
        narrow(strip.state, strip_columns, stored(row));
      }
      for (; t < passed; ++t) {
        if (column > 0) continue;
        for (const Matrix& matrix : upcoming) {
          Lookahead row = matrix.lookahead(t);
          row.advance(row.size);
        }
      }
    }
    if (is_last) {
      strip.ahead = narrow(strip.state, strip_columns, stored(sequence.slot), strip.ahead);
    }
  }
}

HWY_NOINLINE void run_block(const Arguments& p, const tile::Sequence& sequence, const Block& block,
                            Scratch& s) {
  const cpu::FlushSubnormals flush;
  prepare(p, block, sequence.slot, s);
  const Matrix state = Matrix::in(p.state, {sequence.slot, block.head}, 2, p.d, 3, p.dv);
  const bool is_decode =
      sequence.end - sequence.begin == 1 && !sequence.is_fresh && s.snapshot_rows[0] < 0;
  if (is_decode && steps_in_place(state)) {
    step_in_place(state, p.delta, p.skip.get(block.head), s, next_state(p, sequence, block.head));
  } else {
    run_strips(p, sequence, block, s);
  }
  narrow(s.values, s.value_pitch, block.of(p.y, block.head));
}

void run_head(const Arguments& p, const tile::Sequence& sequence, i64 head, Scratch& s) {
  if (!sequence.is_live()) {
    std::fill_n(s.values, s.value_pitch, 0);
    return sequence.for_each_idle_token([&](i64 token) HWY_ATTR {
      narrow(s.values, 0, Block{.first = token, .count = 1}.of(p.y, head));
    });
  }
  for (i64 first = sequence.begin; first < sequence.end; first += block_tokens) {
    if (first > sequence.begin) Interruption::poll();
    const i64 count = std::min(block_tokens, sequence.end - first);
    run_block(p, sequence, {head, head / (p.heads / p.key_heads), first, count}, s);
  }
}

}  // namespace

/// Task i is head i % heads of sequence i / heads.
void run_heads(const Arguments& p, i64 begin, i64 end, float* memory) {
  Scratch scratch(memory, p.d, p.dv);
  tile::Sequence sequence{};
  for (i64 task = begin; task < end; ++task) {
    const i64 head = task % p.heads;
    if (task == begin) {
      sequence = tile::find_sequence(p, task / p.heads, tile::Team<float, 1>{});
    } else if (head == 0) {
      sequence = tile::sequence_from(p, task / p.heads, sequence.end);
    }
    run_head(p, sequence, head, scratch);
  }
}

}  // namespace opkiln::linear_attention::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::linear_attention {
namespace {

HWY_EXPORT(run_heads);

class SimdKernel final : public CpuKernel {
 public:
  explicit SimdKernel(const Op& op)
      : CpuKernel({.name = "cpu_simd", .op = op.name, .batch_invariant = true}) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& /*target*/) const override {
    const Cost cost = roofline(problem);
    return std::max(cost.bytes / 1e4, cost.flops / 1e5);
  }

  [[nodiscard]] WorkspaceNeed workspace(const Problem& problem,
                                        const Target& /*target*/) const override {
    const CallView call(problem);
    const i64 floats = Scratch::size(call.d, call.dv) * cpu::thread_count();
    return {static_cast<std::size_t>(floats) * sizeof(float)};
  }

  void run(const Problem& problem, const Bindings& bindings) const override {
    const formula::HostArguments arguments(problem, bindings);
    const auto& p = arguments.as<Arguments>();
    const i64 sequences = tile::sequence_count(p) + 1;
    const i64 work = std::max<i64>(p.d * p.dv, 1) * ceil_div(p.tokens + 1, sequences);
    cpu::parallel_for(sequences * p.heads, ceil_div(8 * cpu::task_size, work),
                      [&](i64 begin, i64 end, int worker) {
                        float* const memory = static_cast<float*>(bindings.workspace) +
                                              (worker * Scratch::size(p.d, p.dv));
                        HWY_DYNAMIC_DISPATCH(run_heads)(p, begin, end, memory);
                      });
  }
};

}  // namespace

void provide_cpu_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  kernels.push_back(std::make_unique<SimdKernel>(op));
}

}  // namespace opkiln::linear_attention
#endif

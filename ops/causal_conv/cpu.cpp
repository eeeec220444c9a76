// causal_conv1d on the CPU. A task is a group of channels of one sequence.
#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cpu/general.hpp"
#include "cpu/simd_targets.hpp"
#include "cpu/thread_pool.hpp"
#include "formula/arguments.hpp"
#include "ops/causal_conv/declared.hpp"
#include "tile/formula/sequences.cuh"
#include "tile/formula/team.cuh"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/causal_conv/cpu.cpp"
#include <hwy/foreach_target.h>

#include "cpu/matrix-inl.hpp"
#include "expression/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::causal_conv::HWY_NAMESPACE {
namespace {

using namespace cpu::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)
namespace fn = expression::HWY_NAMESPACE::fn;
using tile::i64;

constexpr i64 group_channels = 512;
constexpr i64 max_width = 8;
constexpr i64 block_tokens = 4;

/// A group's channels as rows of floats.
struct Group {
  i64 first;
  i64 count;
  HWY_ALIGN float bias[group_channels];
  HWY_ALIGN float weights[max_width][group_channels];
  /// The earlier inputs, and then a block's. Each result replaces the oldest input that it reads.
  HWY_ALIGN float inputs[max_width - 1 + block_tokens][group_channels];
};

/// Calls `body` with the activation as a function of a vector.
template <class Body>
HWY_INLINE void with_activation(tile::Text name, const Body& body) {
  if (name == "relu") return body([](Floats x) HWY_ATTR { return fn::relu(x); });
  if (name == "silu") return body([](Floats x) HWY_ATTR { return fn::silu(x); });
  if (name == "gelu") return body([](Floats x) HWY_ATTR { return fn::gelu(x); });
  if (name == "gelu_tanh") return body([](Floats x) HWY_ATTR { return fn::gelu_tanh(x); });
  body([](Floats x) HWY_ATTR { return x; });
}

HWY_FLATTEN void convolve(const Arguments& p, Group& group, i64 t, Lookahead x, Lookahead y) {
  const i64 count = group.count;
  const i64 width = p.width;
  const i64 vector_bytes = lanes * p.x.elements.bytes;
  with_activation(p.activation, [&](auto activate) HWY_ATTR {
    for (i64 i = 0; i < count; i += lanes) {
      x.advance(vector_bytes);
      y.advance(vector_bytes);
      Floats sum = load(&group.bias[i]);
      for (i64 tap = 0; tap < width; ++tap) {
        sum = hn::MulAdd(load(&group.weights[tap][i]), load(&group.inputs[t + tap][i]), sum);
      }
      store(activate(sum), &group.inputs[t][i]);
    }
  });
}

void run_sequence(const Arguments& p, const tile::Sequence& sequence, Group& group) {
  const auto tokens = [&](const auto& tensor, i64 first, i64 count) {
    return Matrix::in(tensor, {first, group.first}, 0, count, 1, group.count);
  };
  const auto stored = [&](i64 row) {
    return Matrix::in(p.state, {row, group.first}, 2, p.past, 1, group.count);
  };
  static constexpr float zeros[group_channels] = {};
  sequence.for_each_idle_token([&](i64 token)
                                   HWY_ATTR { narrow(zeros, 0, tokens(p.y, token, 1)); });
  if (!sequence.is_live()) return;

  const std::size_t past_bytes = static_cast<std::size_t>(p.past) * sizeof(group.inputs[0]);
  if (sequence.is_fresh) {
    std::memset(group.inputs, 0, past_bytes);
  } else {
    widen(stored(sequence.slot), group.inputs[0], group_channels);
  }
  for (i64 first = sequence.begin; first < sequence.end; first += block_tokens) {
    const i64 count = std::min(block_tokens, sequence.end - first);
    const Matrix x = tokens(p.x, first, p.tokens - first);
    const Matrix y = tokens(p.y, first, count);
    widen(tokens(p.x, first, count), group.inputs[p.past], group_channels);
    for (i64 t = 0; t < count; ++t) {
      convolve(p, group, t, x.lookahead(count + t), y.lookahead(t));
      if (const i64 row = tile::snapshot_row(p, first + t, sequence.slot); row >= 0) {
        narrow(group.inputs[t + 1], group_channels, stored(row));
      }
    }
    narrow(group.inputs[0], group_channels, y);
    if (first + count < sequence.end) {
      std::memmove(group.inputs, &group.inputs[count], past_bytes);
    } else {
      narrow(group.inputs[count], group_channels, stored(sequence.slot));
    }
  }
}

}  // namespace

/// A group's tasks are neighbours, so its weights are converted once for many sequences.
void run_groups(const Arguments& p, i64 begin, i64 end) {
  const i64 sequences = tile::sequence_count(p) + 1;
  Group group;
  tile::Sequence sequence{};
  for (i64 task = begin; task < end; ++task) {
    if (task == begin || task % sequences == 0) {
      group.first = task / sequences * group_channels;
      group.count = std::min(group_channels, p.channels - group.first);
      widen(Matrix::in(p.weight, {group.first}, 1, p.width, 0, group.count), group.weights[0],
            group_channels);
      std::ranges::fill(group.bias, 0);
      if (p.has_bias) widen(Matrix::in(p.bias, {group.first}, 0, 1, 0, group.count), group.bias, 0);
      sequence = tile::find_sequence(p, task % sequences, tile::Team<float, 1>{});
    } else {
      sequence = tile::sequence_from(p, task % sequences, sequence.end);
    }
    run_sequence(p, sequence, group);
  }
}

}  // namespace opkiln::causal_conv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::causal_conv {
namespace {

HWY_EXPORT(run_groups);
using HWY_NAMESPACE::group_channels;
using HWY_NAMESPACE::max_width;
using tile::i64;

class SimdKernel final : public CpuKernel {
 public:
  explicit SimdKernel(const Op& op)
      : CpuKernel({.name = "cpu_simd", .op = op.name, .batch_invariant = true}) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& /*target*/) const override {
    return roofline(problem).bytes / 1e4;
  }

  void run(const Problem& problem, const Bindings& bindings) const override {
    const formula::HostArguments arguments(problem, bindings);
    const auto& p = arguments.as<Arguments>();
    const i64 sequences = tile::sequence_count(p) + 1;
    const i64 work = group_channels * p.width * ceil_div(p.tokens + 1, sequences);
    cpu::parallel_for(sequences * ceil_div(p.channels, group_channels),
                      ceil_div(cpu::task_size, work), [&](i64 begin, i64 end, int /*worker*/) {
                        HWY_DYNAMIC_DISPATCH(run_groups)(p, begin, end);
                      });
  }

 private:
  Status accepts(const Problem& problem, const Target& /*target*/) const override {
    const i64 width = CallView(problem).width;
    if (width <= max_width) return {};
    return decline("weight has a width of {}, expected at most {}", width, max_width);
  }
};

}  // namespace

void provide_cpu_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  kernels.push_back(std::make_unique<SimdKernel>(op));
}

}  // namespace opkiln::causal_conv
#endif

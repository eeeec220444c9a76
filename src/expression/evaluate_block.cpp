// An expression on the CPU: each node in turn over a strip of elements that stays in the L1 cache.
#include <algorithm>
#include <utility>

#include "cpu/simd_targets.hpp"
#include "expression/expression.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "expression/evaluate_block.cpp"
#include <hwy/foreach_target.h>

#include "expression/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::expression::HWY_NAMESPACE {
namespace {

using fn::f32;
namespace hn = fn::hn;

constexpr std::size_t lanes = fn::lanes;
constexpr std::size_t scratch_size = 8192;
static_assert(scratch_size / max_nodes >= lanes && block_size % lanes == 0);

using Arguments = std::array<const float*, max_arity>;

/// Rounds `count` up to whole vectors.
template <auto function, std::size_t... argument>
HWY_NOINLINE void transform(Arguments from, float* to, std::size_t count,
                            std::index_sequence<argument...> /*arity*/) {
  for (std::size_t i = 0; i < count; i += lanes) {
    hn::Store(function(hn::LoadU(f32, from[argument] + i)...), f32, to + i);
  }
}

void compute(Operation operation, const Arguments& from, float* to, std::size_t count) {
  switch (operation) {
#define OPKILN_ROW(name, arity, formula) \
  case Operation::name:                  \
    return transform<fn::name>(from, to, count, std::make_index_sequence<arity>());
    OPKILN_EXPRESSION_OPERATIONS(OPKILN_ROW)
#undef OPKILN_ROW
    case Operation::input:
    case Operation::constant:
      break;
  }
}

}  // namespace

void evaluate_strips(const Expression& expression, std::span<const float* const> inputs,
                     std::span<float* const> results, std::size_t count) {
  const std::span<const Node> nodes = expression.nodes();
  const std::size_t strip = std::min(block_size, scratch_size / nodes.size() / lanes * lanes);
  HWY_ALIGN float scratch[scratch_size];
  std::array<const float*, max_nodes> values;

  for (std::size_t begin = 0; begin < count; begin += strip) {
    const std::size_t size = std::min(strip, count - begin);
    for (std::size_t index = 0; index < nodes.size(); ++index) {
      const Node& node = nodes[index];
      float* own = scratch + (index * strip);
      values[index] = own;
      if (node.operation == Operation::constant) {
        const auto value = fn::all(static_cast<float>(node.constant));
        for (std::size_t i = 0; i < size; i += lanes) hn::Store(value, f32, own + i);
      } else if (node.operation != Operation::input) {
        const auto [a, b, c] = node.arguments;
        compute(node.operation, {values[a], values[b], values[c]}, own, size);
      } else if (std::ranges::count(expression.results(), index) > 0) {
        std::copy_n(inputs[node.input] + begin, size, own);  // An earlier result may replace it.
      } else {
        values[index] = inputs[node.input] + begin;
      }
    }
    for (std::size_t result = 0; result < expression.result_count(); ++result) {
      std::copy_n(values[expression.results()[result]], size, results[result] + begin);
    }
  }
}

}  // namespace opkiln::expression::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::expression {

HWY_EXPORT(evaluate_strips);

void evaluate_block(const Expression& expression, std::span<const float* const> inputs,
                    std::span<float* const> results, std::size_t count) {
  HWY_DYNAMIC_DISPATCH(evaluate_strips)(expression, inputs, results, count);
}

}  // namespace opkiln::expression
#endif

// elementwise on the CPU. A block may span several rows, so that short rows still fill the vectors.
#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/collapse.hpp"
#include "cpu/general.hpp"
#include "cpu/thread_pool.hpp"
#include "ops/elementwise/declared.hpp"
#include "ops/elementwise/operands.hpp"

namespace opkiln::elementwise {
namespace {

using expression::NodeIndex;

/// Elements `begin` to `end` of the results, in row-major order.
void map_range(const Problem& problem, const Bindings& bindings, const Layout& layout,
               std::int64_t begin, std::int64_t end) {
  const expression::Expression& parsed = expression_of(problem);
  expression::Blocks blocks(parsed, end - begin);
  layout.fill_numbers(problem, bindings, blocks);
  std::array<NodeIndex, Layout::max_streams> nodes{};
  for (NodeIndex node = 0; node < parsed.nodes().size(); ++node) {
    if (const auto stream = layout.stream_of(parsed.nodes()[node])) nodes[*stream] = node;
  }
  std::ranges::transform(parsed.results(), &nodes[layout.input_count], &expression::Result::node);

  const std::int64_t width = layout.shape.back();
  for (; begin < end; begin += blocks.size()) {
    const std::int64_t count = std::min(blocks.size(), end - begin);
    const auto for_each_run = [&](std::size_t first_stream, std::size_t end_stream, auto action) {
      for (std::int64_t at = 0, column = begin % width; at < count; column = 0) {
        const std::int64_t length = std::min(count - at, width - column);
        for (std::size_t s = first_stream; s < end_stream; ++s) {
          const std::int64_t offset = offset_at(layout.shape, layout.strides[s], begin + at);
          (blocks.*action)(nodes[s], layout.run(s, bindings, offset, layout.strides[s].back()),
                           length, at);
        }
        at += length;
      }
    };
    for_each_run(0, layout.input_count, &expression::Blocks::load);
    blocks.compute_all(count);
    for_each_run(layout.input_count, layout.streams.size(), &expression::Blocks::store);
  }
}

class GeneralKernel final : public cpu::GeneralKernel {
 public:
  using cpu::GeneralKernel::GeneralKernel;

  void run(const Problem& problem, const Bindings& bindings) const override {
    const Layout layout = flat_layout(problem);
    const std::int64_t count = product_of(layout.shape);
    cpu::parallel_for(ceil_div(count, cpu::task_size), 1,
                      [&](std::int64_t begin, std::int64_t end, int /*worker*/) {
                        map_range(problem, bindings, layout, begin * cpu::task_size,
                                  std::min(end * cpu::task_size, count));
                      });
  }
};

}  // namespace

void provide_cpu_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  kernels.push_back(std::make_unique<GeneralKernel>(op));
}

}  // namespace opkiln::elementwise

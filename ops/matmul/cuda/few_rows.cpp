#include "ops/matmul/cuda/few_rows.hpp"

#include <algorithm>
#include <numeric>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"

namespace opkiln::matmul {

FewRowsConfig specialized(FewRowsConfig config, const Product& product, int budget) {
  const bool has_zeros = product.b.format == Format::int4;
  config.k = static_cast<int>(product.k);
  config.factor_bytes = has_zeros ? 16 : 4;
  config.budget = budget;
  // Each of int4's groups takes registers, so small ones shorten the span.
  if (has_zeros && product.b.block_k % 64 != 0) config.span = 128;
  // A shorter span must save a tenth of the padded k, for the waits that it adds.
  const auto padded = [&](int span) {
    return round_up(config.k, std::int64_t{config.warps} * span);
  };
  for (const int span : {192, 128}) {
    if (span < config.span && 10 * padded(span) <= 9 * padded(config.span)) config.span = span;
  }
  config.group = int4::group_within(product.b.block_k, std::gcd(config.span, 128));
  while (config.stages() < 5 && config.pass_slabs > 2) config.pass_slabs -= 2;
  return config;
}

std::string few_rows_source(const Problem& problem, const Product& product,
                            const FewRowsConfig& config, std::string_view epilogue) {
  const auto [rows, warps, span, pass_slabs, k, group, factor_bytes, budget] = config;
  return templated("tile::gemm::int4::FewRows", product.a.dtype, format_source(problem, product),
                   fmt::format("tile::gemm::int4::FewRowsConfig{{{}, {}, {}, {}, {}, {}, {}, {}}}",
                               rows, warps, span, pass_slabs, k, group, factor_bytes, budget),
                   epilogue);
}

std::int64_t block_slabs(const Product& product, const FewRowsConfig& config,
                         const Target& target) {
  const std::int64_t row_blocks = std::max<std::int64_t>(ceil_div(product.m, config.rows), 1);
  const auto blocks_across = std::max<std::int64_t>(target.sm_count / row_blocks, 1);
  return std::max<std::int64_t>(ceil_div(product.n, int4::slab_rows * blocks_across), 1);
}

Launch& add_few_rows_launch(LaunchList& launches, const Product& product,
                            const FewRowsConfig& config, const Target& target) {
  const std::int64_t columns = block_slabs(product, config, target) * int4::slab_rows;
  Launch& launch =
      add_launch(launches, ceil_div(product.n, columns), config.threads(), config.shared_bytes());
  launch.grid.y =
      static_cast<tile::u32>(std::max<std::int64_t>(ceil_div(product.m, config.rows), 1));
  return launch;
}

void bind(Launch& launch, FewRowsParameters<max_views>& p, const Product& product,
          const FewRowsConfig& config, const Target& target) {
  p.x_row_stride = product.a.row_stride;
  p.m = static_cast<int>(product.m);
  p.n = static_cast<int>(product.n);
  p.block_slabs = static_cast<int>(block_slabs(product, config, target));
  p.codes = {nullptr, product.b.row_stride, int4::brick_bytes, 1};
  p.codes_batch_stride = product.batch.empty() ? 0 : product.b.batch_strides[0];
  p.constant_weight = product.constant_b;
  bind(launch, p.x, product.a);
  bind(launch, p.codes.data, product.b);
  bind(launch, p.scales, product.b.scales);
  if (product.b.format == Format::int4) bind(launch, p.zeros, product.b.zeros);
  bind_epilogue(launch, p.views, product);
}

}  // namespace opkiln::matmul

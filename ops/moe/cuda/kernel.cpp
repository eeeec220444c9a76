// The launches around the products, and the grouped product that takes every call.
#include "ops/moe/cuda/kernel.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/general.hpp"

namespace opkiln::moe {
namespace {

using cuda::templated;
using matmul::add_launch;

void bind_integers(Launch& launch, Integers& view, const Matrix& matrix) {
  bind(launch, view.values, matrix);
  view.is_wide = matrix.dtype == DType::int64;
}

void add_sort(LaunchList& launches, const Steps& steps) {
  const Routing& routing = steps.routing.value();
  const GroupedProduct& product = steps.products[0];
  const std::int64_t threads = std::clamp<std::int64_t>(product.m, 1, max_sort_threads);
  Launch& launch = add_launch(launches, product.groups() + 1, round_up(threads, tile::warp_size));
  auto& p = launch.parameters<SortParameters>();
  bind_picks(launch, p.picks, steps);
  p.is_dense = routing.ids.row_stride == routing.top_k &&
               (routing.ids.column_stride == 1 || routing.top_k == 1);
  p.warp_picks = static_cast<int>(ceil_div(product.m, launch.block.x)) * tile::warp_size;
  bind(launch, p.offsets, product.offsets);
  bind(launch, p.sources, routing.sources);
  bind(launch, p.rows, routing.rows);
}

Status accepts_rows(const Problem& problem, const Matrix& matrix, std::int64_t width,
                    bool may_repeat = true) {
  // A gathered row's offset is a product of two 32-bit numbers.
  if (has_vector_rows(problem, matrix, width) && (may_repeat || matrix.row_stride != 0) &&
      matrix.row_stride * size_of(matrix.dtype) < std::int64_t{1} << 32) {
    return {};
  }
  return decline("{} needs contiguous rows that are aligned to 16 bytes and a multiple of 8 long",
                 matrix.in_workspace ? "each expert" : problem.call().slot_name(matrix.slot));
}

Status accepts_product(const Problem& problem, const GroupedProduct& product) {
  constexpr std::int64_t limit = std::int64_t{1} << 29;
  const auto [least, most] = std::minmax({product.m, product.n, product.k, product.groups()});
  if (least == 0 || most > limit || product.k > limit / 16 ||
      (ceil_div(product.m, 16) + product.groups()) * ceil_div(product.n, 64) > limit) {
    return decline(
        "the product needs sizes from 1 to 2^29, no more tiles than that, and k up to 2^25");
  }
  if (product.groups() > GroupedConfig::max_groups) {
    return decline("there are {} groups, needs at most {}", product.groups(),
                   GroupedConfig::max_groups);
  }
  const Status status =
      accepts_rows(problem, product.a, product.k, product.gathers || product.m == 1);
  return status ? accepts_rows(problem, product.results[0], product.n) : status;
}

class GeneralKernel final : public GroupedKernel {
 public:
  explicit GeneralKernel(const Op& op)
      : GroupedKernel(cuda::general_metadata(op, general_threads), true) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target&) const override {
    const Cost cost = roofline(problem);
    return 100 + (cost.flops / 1e7) + (cost.bytes / 1e5);
  }

 private:
  [[nodiscard]] KernelSource empty_module(const GroupedProduct&) const override {
    return matmul::module_of({"ops/moe/cuda/general.cuh", "ops/moe/cuda/picks.cuh"});
  }
  [[nodiscard]] cuda::Entry product_entry(const GroupedProduct& product, std::string_view name,
                                          std::string_view epilogue) const override {
    return {cuda::entry_name(name, "general", {product.a.dtype, product.b.dtype}),
            templated("multiply_groups", reader_source(product.a), reader_source(product.b),
                      epilogue, product.gathers),
            fmt::format("GroupedGeneralParameters<{}::view_count>", epilogue), general_threads, 1};
  }
  void add_product(LaunchList& launches, const GroupedProduct& product, const Steps& steps,
                   const Target& target) const override {
    Launch& launch = add_launch(launches, 4L * target.sm_count, general_threads);
    auto& p = launch.parameters<GroupedGeneralParameters<max_views>>();
    bind_general(launch, p.product, product);
    bind_groups(launch, p.groups, product, steps);
  }
};

}  // namespace

void bind_picks(Launch& launch, Picks& picks, const Steps& steps) {
  const Routing& routing = steps.routing.value();
  bind_integers(launch, picks.ids, routing.ids);
  picks.first_expert = routing.first_expert;
  picks.experts = static_cast<int>(steps.products[0].groups());
  picks.count = static_cast<int>(steps.products[0].m);
  picks.top_k = tile::Divisor::of(std::max<std::int64_t>(routing.top_k, 1));
}

void bind_groups(Launch& launch, Groups& groups, const GroupedProduct& product,
                 const Steps& steps) {
  bind_integers(launch, groups.offsets, product.offsets);
  if (product.gathers) bind(launch, groups.sources, steps.routing.value().sources);
  groups.count = product.groups();
  groups.clears_rest = !steps.routing;
}

Status GroupedKernel::accepts_steps(const Problem& problem, const Steps& steps) const {
  if (problem.is_empty()) return {};
  if (steps.routing) {
    const GroupedProduct& down = steps.products[1];
    if (!sorts_ && down.m > Picks::most_unsorted) {
      return decline("there are {} picks, needs at most {}", down.m, Picks::most_unsorted);
    }
    for (const Matrix& x = steps.routing->x; const Matrix& rows : {x, steps.routing->y}) {
      if (Status status = accepts_rows(problem, rows, down.n); !status) return status;
    }
  }
  for (const GroupedProduct& product : steps.products) {
    if (Status status = accepts_product(problem, product); !status) return status;
  }
  return {};
}

WorkspaceNeed GroupedKernel::workspace(const Problem& problem, const Target&) const {
  return {.bytes = static_cast<std::size_t>(steps_of(problem).workspace_bytes)};
}

KernelSource GroupedKernel::source(const Problem& problem, const Target& target) const {
  const Steps steps = steps_of(problem);
  KernelSource source = empty_module(steps.products[0]);
  const auto add_product = [&](std::size_t index, std::string_view name) {
    const std::string epilogue = fmt::format("E{}", index);
    source.module += product_types(problem, steps.products[index], target, epilogue);
    add_entry(source, product_entry(steps.products[index], name, epilogue));
  };
  if (!steps.routing) {
    add_product(0, "grouped_matmul");
    return source;
  }
  const Routing& routing = *steps.routing;
  const DType dtype = routing.y.dtype;
  const auto add_quantizer = [&](std::size_t index, std::string_view name) {
    if (!steps.quantizes) return;
    const matmul::Input& from = steps.products[index].source_of_a.value();
    cuda::add_entry(source, {cuda::entry_name("moe", name, {from.dtype}),
                             templated("quantize_picks", from.dtype, from.scales.dtype),
                             "QuantizeParameters", QuantizedRows::threads, 1});
  };
  if (sorts_) {
    cuda::add_entry(source, {cuda::entry_name("moe", "sort", {routing.ids.dtype}),
                             templated("sort_picks", routing.ids.dtype), "SortParameters",
                             max_sort_threads, 1});
  }
  add_quantizer(0, "quantize_x");
  add_product(0, "moe_gate_up");
  add_quantizer(1, "quantize_hidden");
  add_product(1, "moe_down");
  cuda::add_entry(
      source, {cuda::entry_name("moe", "combine", {dtype}),
               templated("combine_picks", dtype, routing.weights.dtype, combine_width(), sorts_),
               "CombineParameters", row_threads, 1});
  return source;
}

std::string GroupedKernel::product_types(const Problem& problem, const GroupedProduct& product,
                                         const Target& /*target*/,
                                         std::string_view epilogue) const {
  return epilogue_source(problem, product, epilogue);
}

void GroupedKernel::describe(const Problem& problem, const Target& target,
                             LaunchList& launches) const {
  const Steps steps = steps_of(problem);
  if (steps.routing && sorts_) add_sort(launches, steps);
  for (const GroupedProduct& product : steps.products) {
    if (steps.quantizes) add_quantize(launches, steps, product);
    add_product(launches, product, steps, target);
  }
  if (steps.routing) add_combine(launches, steps);
}

void GroupedKernel::add_quantize(LaunchList& launches, const Steps& steps,
                                 const GroupedProduct& product) const {
  const Routing& routing = steps.routing.value();
  Launch& launch = add_quantizing_launch(launches, product);
  auto& p = launch.parameters<QuantizeParameters>();
  p.by_token = &product == steps.products.data();
  bind(launch, p.rows, product);
  bind_picks(launch, p.picks, steps);
  if (!sorts_) return;
  if (p.by_token) bind(launch, p.sources, routing.sources);
  Matrix last_offset = product.offsets;
  last_offset.offset += product.groups();
  bind(launch, p.live_rows, last_offset);
}

void GroupedKernel::add_combine(LaunchList& launches, const Steps& steps) const {
  const Routing& routing = steps.routing.value();
  const GroupedProduct& down = steps.products[1];
  Launch& launch = add_launch(launches, routing.tokens, row_threads);
  launch.grid.y = static_cast<u32>(std::min<std::int64_t>(
      ceil_div(down.n, std::int64_t{row_threads} * combine_width()), 0xffff));
  auto& p = launch.parameters<CombineParameters>();
  bind(launch, p.results, down.results[0]);
  bind(launch, p.weights, routing.weights);
  bind(launch, p.out, routing.y);
  sorts_ ? bind(launch, p.rows, routing.rows) : bind_picks(launch, p.picks, steps);
  p.tokens = routing.tokens;
  p.width = down.n;
  p.top_k = static_cast<int>(routing.top_k);
}

void provide_general_kernel(const Op& op, const Target& target, KernelList& kernels) {
  if (target.backend == Backend::cuda) kernels.push_back(std::make_unique<GeneralKernel>(op));
}

}  // namespace opkiln::moe

// The CPU kernels of grouped_matmul and moe. A thread takes some columns of one group, and runs
// them as one of matmul's tiles.
#include <algorithm>
#include <array>

#include "core/arithmetic.hpp"
#include "cpu/thread_pool.hpp"
#include "ops/matmul/cpu/tile.hpp"
#include "ops/moe/steps.hpp"

namespace opkiln::moe {
namespace {

using matmul::Tile;

constexpr std::int64_t tile_rows = 256;
constexpr std::int64_t tile_columns = matmul::max_packed_columns;
/// Up to this many rows, reading b in place beats packing it.
constexpr std::int64_t few_rows = 6;
constexpr std::int64_t few_rows_of_codes = 16;

/// Sums a tile with the method that best suits its row count and this processor.
void sum_adaptively(const Tile& tile) {
  const matmul::Product& product = tile.product;
  if (product.b.format == matmul::Format::dense) {
    if (tile.place.rows <= few_rows && product.b.column_stride == 1) return sum_streaming_k(tile);
  } else if (tile.place.rows <= few_rows_of_codes && can_stream_codes(product)) {
    return sum_streaming_codes(tile);
  }
  const matmul::MicroKernel* micro_kernel = nullptr;
  if (may_sum_in_bfloat16(product)) {
    micro_kernel = matmul::amx_micro_kernel();
    if (micro_kernel == nullptr && matmul::bfloat16_dot_is_fast()) {
      micro_kernel = matmul::bfloat16_dot_micro_kernel();
    }
  }
  sum_packed(tile, micro_kernel);
}

static_assert(matmul::packed_scratch_floats(tile_rows) >=
              std::max(matmul::streaming_scratch_floats(few_rows),
                       matmul::streaming_codes_scratch_floats(few_rows_of_codes)));

Integers integers(const Matrix& matrix, const Bindings& bindings) {
  return {{matrix.at(bindings), matrix.row_stride, matrix.column_stride},
          matrix.dtype == DType::int64};
}

/// A counting sort, which keeps each expert's picks in their order.
void sort_picks(const Routing& routing, const GroupedProduct& product, const Bindings& bindings) {
  const Integers ids = integers(routing.ids, bindings);
  const std::int64_t experts = product.groups();
  auto* const offsets = reinterpret_cast<int*>(product.offsets.at(bindings));
  auto* const rows = reinterpret_cast<int*>(routing.rows.at(bindings));
  std::fill_n(offsets, experts + 1, 0);
  for (std::int64_t pick = 0; pick < product.m; ++pick) {
    const std::int64_t id = ids.at(pick / routing.top_k, pick % routing.top_k);
    const bool is_here = id >= routing.first_expert && id - routing.first_expert < experts;
    rows[pick] = is_here ? static_cast<int>(id - routing.first_expert) : -1;
    if (is_here) ++offsets[rows[pick]];
  }
  for (std::int64_t expert = 0; expert < experts; ++expert) offsets[expert + 1] += offsets[expert];
  for (std::int64_t pick = product.m; pick-- > 0;) {
    if (rows[pick] >= 0) rows[pick] = --offsets[rows[pick]];
  }
}

/// Calls `body(token, column, count, rows)` for each run of columns, with the token's sorted rows.
template <class Body>
void for_each_run(const Routing& routing, std::int64_t width, const Bindings& bindings,
                  const Body& body) {
  constexpr std::int64_t elements_per_task = 32768;  // The least work worth another thread.
  const auto* const rows = reinterpret_cast<const int*>(routing.rows.at(bindings));
  const std::int64_t grain = ceil_div(elements_per_task, width * (routing.top_k + 1));
  cpu::parallel_for(routing.tokens, grain, [&](auto begin, auto end, int /*worker*/) {
    for (std::int64_t token = begin; token < end; ++token) {
      for (std::int64_t column = 0; column < width; column += tile_columns) {
        body(token, column, std::min(tile_columns, width - column), rows + (token * routing.top_k));
      }
    }
  });
}

class GroupedKernel final : public CpuKernel {
 public:
  GroupedKernel(const Op& op, bool adapts)
      : CpuKernel({.name = adapts ? "cpu_adaptive" : "cpu_general",
                   .op = op.name,
                   .batch_invariant = !adapts}),
        runner_({adapts ? sum_adaptively : +[](const Tile& tile) { sum_packed(tile, nullptr); },
                 matmul::packed_scratch_floats, tile_rows, tile_columns},
                tile_rows, 2) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target&) const override {
    return (roofline(problem).flops / 8e4) + (metadata().is_general() ? 2 : 1);
  }

  [[nodiscard]] WorkspaceNeed workspace(const Problem& problem, const Target&) const override {
    Steps steps(problem);
    allocate_starts(steps);
    return {.bytes = static_cast<std::size_t>(steps.workspace_bytes) + runner_.workspace_bytes()};
  }

  void run(const Problem& problem, const Bindings& bindings) const override {
    Steps steps(problem);
    auto* const starts = reinterpret_cast<i64*>(allocate_starts(steps).at(bindings));
    void* const scratch = static_cast<std::byte*>(bindings.workspace) + steps.workspace_bytes;
    if (!steps.routing) return multiply(steps.products[0], bindings, true, starts, scratch);

    // x is gathered into the place where the second product later leaves its results.
    const Routing& routing = *steps.routing;
    const Matrix sorted = steps.products[1].results[0];
    const std::int64_t width = steps.products[1].n;
    sort_picks(routing, steps.products[0], bindings);
    for_each_run(routing, width, bindings, [&](auto token, auto column, auto count, auto rows) {
      alignas(64) std::array<float, tile_columns> values;
      matmul::decode({steps.products[0], bindings, routing.x, {0, token, column, 1, count}},
                     values.data(), 0);
      for (std::int64_t pick = 0; pick < routing.top_k; ++pick) {
        if (rows[pick] < 0) continue;
        write_row(values.data(), count, sorted, sorted.at(bindings, rows[pick], column));
      }
    });
    steps.products[0].a = {sorted};
    for (const auto& product : steps.products) multiply(product, bindings, false, starts, scratch);
    for_each_run(routing, width, bindings, [&](auto token, auto column, auto count, auto rows) {
      alignas(64) std::array<float, tile_columns> values{};
      alignas(64) std::array<float, tile_columns> sums{};
      for (std::int64_t pick = 0; pick < routing.top_k; ++pick) {
        if (rows[pick] < 0) continue;
        const auto weight = static_cast<float>(
            load_element(routing.weights.at(bindings, token, pick), routing.weights.dtype));
        read_row(sorted, sorted.at(bindings, rows[pick], column), count, values.data());
        for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += weight * values[i];
      }
      write_row(sums.data(), count, routing.y, routing.y.at(bindings, token, column));
    });
  }

 private:
  /// Room for the clamped offsets, with 0 before them and m after them.
  static Matrix allocate_starts(Steps& steps) {
    return steps.allocate(DType::int64, 1, steps.products[0].groups() + 3);
  }

  /// With `clears_rest`, rows outside all groups are zeroed, as two more groups with k = 0.
  void multiply(const GroupedProduct& product, const Bindings& bindings, bool clears_rest,
                i64* starts, void* scratch) const {
    const Integers offsets = integers(product.offsets, bindings);
    const std::int64_t groups = product.groups();
    std::int64_t busy = 0;
    starts[0] = 0;
    for (std::int64_t i = 0; i <= groups; ++i) {
      starts[i + 1] = std::clamp<i64>(offsets.at(0, i), starts[i], product.m);
      if (i > 0 && starts[i + 1] > starts[i]) ++busy;
    }
    starts[groups + 2] = product.m;
    GroupedProduct zeros = product;
    zeros.k = 0;
    // With few tiles, narrower ones balance the threads better.
    const bool many = busy * ceil_div(product.n, tile_columns) >= 8L * cpu::thread_count();
    const std::int64_t width = many ? tile_columns : matmul::strip_width;
    const std::int64_t across = ceil_div(product.n, width);
    cpu::parallel_for((groups + 2) * across, 1, [&](auto begin, auto end, int worker) {
      for (std::int64_t index = begin; index < end; ++index) {
        const std::int64_t group = (index / across) - 1;
        const bool is_rest = group < 0 || group == groups;
        const std::int64_t column = index % across * width;
        const std::int64_t rows = starts[group + 2] - starts[group + 1];
        if (rows == 0 || (is_rest && !clears_rest)) continue;
        const std::int64_t height = ceil_div(rows, ceil_div(rows, tile_rows));
        for (std::int64_t row = 0; row < rows; row += height) {
          runner_.run(is_rest ? zeros : product, bindings,
                      {group, starts[group + 1] + row, column, std::min(height, rows - row),
                       std::min(width, product.n - column)},
                      scratch, worker);
        }
      }
    });
  }

  matmul::TileRunner runner_;
};

}  // namespace

void provide_cpu_kernels(const Op& op, const Target& target, KernelList& kernels) {
  if (target.backend != Backend::cpu) return;
  for (const bool adapts : {false, true}) {
    kernels.push_back(std::make_unique<GroupedKernel>(op, adapts));
  }
}

}  // namespace opkiln::moe

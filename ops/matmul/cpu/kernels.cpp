// The CPU kernels of the products. They differ only in how a tile is summed; this file cuts
// the result into tiles, shares them among the threads and ranks the kernels.
#include <algorithm>
#include <limits>
#include <utility>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cpu/thread_pool.hpp"
#include "ops/matmul/cpu/tile.hpp"

namespace opkiln::matmul {
namespace {

/// The least multiply-adds that pay for handing them to another thread.
constexpr double work_per_task = 1 << 19;

/// A tile's cost model, in units of one multiply-add of the vector micro-kernel.
struct Costs {
  std::int64_t column_multiple;  ///< Fewer columns take as long as this many.
  double per_b_element;
  double per_a_element;
  double per_product;
  double per_sum = 0;

  [[nodiscard]] double of(std::int64_t rows, std::int64_t columns, std::int64_t k) const {
    const auto height = static_cast<double>(rows);
    const auto width = static_cast<double>(round_up(columns, column_multiple));
    const double per_k =
        (per_a_element * height) + (per_b_element * width) + (per_product * height * width);
    return (per_k * static_cast<double>(k)) + (per_sum * height * width);
  }
};

/// The tile size with which the last thread finishes soonest.
class Tiling {
 public:
  Tiling(const Product& product, const Method& method, const Costs& costs, int threads)
      : product_(product) {
    const std::int64_t tallest = ceil_div(product.m, ceil_div(product.m, method.max_rows));
    const std::int64_t widest = std::min(method.max_columns, round_up(product.n, tile_step));
    for (std::int64_t rows = tallest;; rows = round_up(ceil_div(rows, 2), tile_step)) {
      for (std::int64_t columns = widest; columns > 0; columns -= tile_step) {
        const double cost = costs.of(rows, std::min(columns, product.n), product.k + 1) *
                            product.epilogue.accumulators;
        const double time = cost * static_cast<double>(ceil_div(count(rows, columns), threads));
        if (time >= time_) continue;
        rows_ = rows;
        columns_ = columns;
        tile_cost_ = cost;
        time_ = time;
      }
      if (rows <= tile_step) break;
    }
  }

  [[nodiscard]] std::int64_t count() const { return count(rows_, columns_); }
  [[nodiscard]] double time() const { return time_; }
  [[nodiscard]] std::int64_t tiles_per_task() const {
    return 1 + static_cast<std::int64_t>(work_per_task / tile_cost_);
  }
  /// Consecutive tiles share their columns, so that b comes from memory once.
  [[nodiscard]] Place operator[](std::int64_t index) const {
    const std::int64_t down = ceil_div(product_.m, rows_);
    const std::int64_t across = ceil_div(product_.n, columns_);
    const std::int64_t row = index % down * rows_;
    const std::int64_t column = index / down % across * columns_;
    return {.batch = index / down / across,
            .row = row,
            .column = column,
            .rows = std::min(rows_, product_.m - row),
            .columns = std::min(columns_, product_.n - column)};
  }

 private:
  [[nodiscard]] std::int64_t count(std::int64_t rows, std::int64_t columns) const {
    return product_.batch_count() * ceil_div(product_.m, rows) * ceil_div(product_.n, columns);
  }

  const Product& product_;
  std::int64_t rows_ = 0;
  std::int64_t columns_ = 0;
  double tile_cost_ = 0;
  double time_ = std::numeric_limits<double>::infinity();
};

class TiledKernel final : public CpuKernel {
 public:
  /// A test of the problem, for needs that the metadata cannot express.
  using Check = Status (*)(const Problem& problem);

  TiledKernel(KernelMetadata metadata, const Method& method, const Costs& costs,
              Check check = nullptr)
      : CpuKernel(std::move(metadata)), method_(method), costs_(costs), check_(check) {}

  /// Estimates for one thread, so that the choice of kernel, and with it the result's bits, does
  /// not depend on the thread count.
  [[nodiscard]] double estimate(const Problem& problem, const Target&) const override {
    constexpr double multiply_adds_per_microsecond = 40'000;
    return Tiling(Product(problem), method_, costs_, 1).time() / multiply_adds_per_microsecond;
  }

  [[nodiscard]] WorkspaceNeed workspace(const Problem& problem, const Target&) const override {
    return {.bytes = runner_for(Product(problem)).workspace_bytes()};
  }

  void run(const Problem& problem, const Bindings& bindings) const override {
    const Product product(problem);
    const Tiling tiling(product, method_, costs_, cpu::thread_count());
    const TileRunner runner = runner_for(product);
    cpu::parallel_for(tiling.count(), tiling.tiles_per_task(),
                      [&](auto begin, auto end, int worker) {
                        for (std::int64_t index = begin; index < end; ++index) {
                          runner.run(product, bindings, tiling[index], bindings.workspace, worker);
                        }
                      });
  }

 private:
  /// Sized from all the rows rather than m, since a smaller batch may fold into m and enlarge it.
  [[nodiscard]] TileRunner runner_for(const Product& product) const {
    const std::int64_t rows = round_up(product.m * product.batch_count(), tile_step);
    return {method_, std::min(method_.max_rows, rows), product.epilogue.accumulators};
  }
  Status accepts(const Problem& problem, const Target&) const override {
    return check_ != nullptr ? check_(problem) : Status{};
  }

  Method method_;
  Costs costs_;
  Check check_;
};

template <const MicroKernel* (*micro_kernel)()>
constexpr Method packed{[](const Tile& tile) { sum_packed(tile, micro_kernel()); },
                        packed_scratch_floats, 256, max_packed_columns};
const MicroKernel* vector_micro_kernel() { return nullptr; }
// Narrow tiles balance the load: a thread that gets more bandwidth takes more of them.
constexpr Method streaming_k{sum_streaming_k, streaming_scratch_floats, 12, 128};
constexpr Method streaming_codes{sum_streaming_codes, streaming_codes_scratch_floats, 16, 256};
// Wide tiles read b in long runs, which matters because each run starts on another page.
constexpr Method streaming_n{sum_streaming_n, streaming_scratch_floats, 4, max_streaming_columns};

Status needs_bfloat16(const Problem& problem, const MicroKernel* micro_kernel,
                      std::string_view instructions) {
  if (!may_sum_in_bfloat16(Product(problem))) {
    return decline("it would round the float8 weight to bfloat16, which a finer result would show");
  }
  if (micro_kernel != nullptr) return {};
  return decline("it needs {}, which this machine does not offer", instructions);
}

Status needs_streamable_codes(const Problem& problem) {
  const Product product(problem);
  if (can_stream_codes(product)) return {};
  return decline(
      "{} has stride {} along k and a scale for each {}, expected 1 and a multiple of {}",
      problem.call().slot_name(product.b.slot), product.b.column_stride, product.b.block_k,
      fp8_step_columns);
}

template <bool along_k>
Status needs_contiguous_b(const Problem& problem) {
  const Product product(problem);
  const std::int64_t stride = along_k ? product.b.column_stride : product.b.row_stride;
  if (stride == 1 || (along_k ? product.k : product.n) <= 1) return {};
  return decline("{} has stride {} along {}, expected 1", problem.call().slot_name(product.b.slot),
                 stride, along_k ? "k" : "n");
}

/// The kernels that pack their inputs. Decoding adds `per_element` to the cost of packing.
void add_packed_kernels(const Op& op, double per_element, KernelList& kernels) {
  const auto add = [&](KernelMetadata metadata, const Method& method, Costs costs,
                       TiledKernel::Check check) {
    costs.per_a_element += per_element;
    costs.per_b_element += per_element;
    kernels.push_back(std::make_unique<TiledKernel>(std::move(metadata), method, costs, check));
  };
  const auto for_bfloat16 = [&](const char* name) {
    return KernelMetadata{.name = name,
                          .op = op.name,
                          .needs = {{.slot = CallView(op).a.slot, .dtypes = {DType::bfloat16}}}};
  };
  // Each of these is batch-invariant alone, but no two sum in the same order, so only one claims
  // it.
  add({.name = "cpu_general", .op = op.name, .batch_invariant = true}, packed<vector_micro_kernel>,
      {tile_step, 14, 7, 1}, nullptr);
  add(for_bfloat16("cpu_bf16_dot"), packed<bfloat16_dot_micro_kernel>,
      {tile_step, 10, 5, bfloat16_dot_is_fast() ? 0.5 : 2}, [](const Problem& problem) {
        return needs_bfloat16(problem, bfloat16_dot_micro_kernel(), "AVX512-BF16");
      });
  add(for_bfloat16("cpu_amx"), packed<amx_micro_kernel>, {tile_step, 13, 6.5, 0.1},
      [](const Problem& problem) {
        return needs_bfloat16(problem, amx_micro_kernel(), "AMX-BF16");
      });
}

}  // namespace

void provide_decoding_cpu_kernels(const Op& op, const Target& target, KernelList& kernels) {
  if (target.backend != Backend::cpu) return;
  add_packed_kernels(op, 6, kernels);
  kernels.push_back(std::make_unique<TiledKernel>(KernelMetadata{"cpu_stream_k", op.name},
                                                  streaming_codes, Costs{16, 2, 8, 1.45, 100},
                                                  needs_streamable_codes));
}

void provide_cpu_kernels(const Op& op, const Target& target, KernelList& kernels) {
  if (target.backend != Backend::cpu) return;
  add_packed_kernels(op, 0, kernels);
  kernels.push_back(std::make_unique<TiledKernel>(KernelMetadata{"cpu_stream_k", op.name},
                                                  streaming_k, Costs{4, 4, 2, 1.3, 100},
                                                  needs_contiguous_b<true>));
  kernels.push_back(std::make_unique<TiledKernel>(KernelMetadata{"cpu_stream_n", op.name},
                                                  streaming_n, Costs{tile_step, 4, 100, 2.5},
                                                  needs_contiguous_b<false>));
}

}  // namespace opkiln::matmul

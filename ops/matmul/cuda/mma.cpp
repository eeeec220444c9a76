// The portable tensor-core kernels of matmul and int4: their shapes, checks and estimates.
#include "ops/matmul/cuda/mma.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/general.hpp"

namespace opkiln::matmul {
namespace {

constexpr MmaConfig dense_shapes[] = {
    {16, 32, 12, 1, 2}, {64, 64, 4, 2, 2}, {128, 128, 3, 2, 2}, {128, 256, 3, 2, 4}};
/// Promotion needs registers for a second set of sums, so a warp has at most 64 x 32.
constexpr MmaConfig fp8_shapes[] = {{16, 32, 4, 1, 2, 4, 128, 2}, {16, 64, 4, 1, 2, 2, 128, 2},
                                    {32, 32, 8, 1, 1, 4, 64, 2},  {32, 64, 6, 1, 4, 1, 128, 2},
                                    {64, 64, 4, 2, 2, 1, 128, 2}, {64, 128, 3, 1, 4, 1, 128, 2}};
/// No two warps take the same rows of the weight and the same k, so each code is decoded once.
constexpr MmaConfig packed_shapes[] = {
    {32, 64, 3, 1, 2, 2, 128, 2}, {64, 128, 3, 1, 4, 1, 128, 2}, {128, 128, 4, 1, 4, 1, 64, 2}};

/// The most neighbouring scales, or zeros, of a row that always lie in one aligned word.
int run_of(const Matrix& values, std::int64_t groups) {
  if (values.column_stride != 1) return 1;
  std::int64_t run = std::gcd(std::gcd(4 / size_of(values.dtype), groups), values.row_stride);
  for (const std::int64_t stride : values.batch_strides) run = std::gcd(run, stride);
  return static_cast<int>(run);
}

void fit_packed_scales(MmaConfig& config, const Product& product) {
  const Input& b = product.b;
  config.has_zeros = b.format == Format::int4;
  config.scale_depth = static_cast<int>(std::gcd(b.block_k, config.depth()));
  const std::int64_t groups =
      config.scale_depth == b.block_k ? std::gcd(product.k, config.depth()) / b.block_k : 1;
  config.scale_run = run_of(b.scales, groups);
  if (config.has_zeros) config.scale_run = std::min(config.scale_run, run_of(b.zeros, groups));
}

void fit_fp8_scales(MmaConfig& config, const Product& product) {
  const Input& b = product.b;
  const int blocks = std::gcd(config.a.scale_block, config.b.scale_block);
  config.scale_depth = std::gcd(std::gcd(config.span, scale_block), blocks);
  std::int64_t rows = config.columns();
  if (b.scales.row_stride != 0) {
    rows = std::gcd(std::gcd(rows, b.block_rows), config.parts > 1 ? product.n : 0);
  }
  config.shared_rows = rows < 16 ? 1 : static_cast<int>(rows);
}

bool ends_on_a_word(const Problem& problem, const Matrix& scales) {
  const Tensor& tensor = problem.tensor(scales.slot);
  std::int64_t reach = 1;
  for (std::size_t axis = 0; axis < tensor.rank(); ++axis) {
    reach += std::max<std::int64_t>((tensor.shape[axis] - 1) * tensor.strides[axis], 0);
  }
  return tensor.alignment() >= 4 && reach * size_of(scales.dtype) % 4 == 0;
}

Status accepts_scales_of(const Problem& problem, const Product& product, const Input& input,
                         const Matrix& scales, int run) {
  const auto name = [&] { return problem.call().slot_name(scales.slot); };
  const std::int64_t rows = &input == &product.a ? product.m : product.b_rows();
  const auto [down, along] = spans_of(scales, input, rows, product.k);
  if (std::abs(down) + std::abs(along) >= (std::int64_t{1} << 29) - 2) {
    return decline("{} needs to span under 2 GiB", name());
  }
  if (run > 1 && problem.tensor(scales.slot).alignment() < run * size_of(scales.dtype)) {
    return decline("{} needs its start aligned as its rows are", name());
  }
  return {};
}

std::string to_source(const MmaConfig& config) {
  const auto input = [](const MmaInput& its) {
    return fmt::format("{{{}, {}, {}, {}, {}, {}}}", its.bits, its.k_major, its.has_whole_chunks,
                       its.has_scales, its.scale_block, its.scales_fill_words);
  };
  return fmt::format("MmaConfig{{{}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}}}",
                     config.tile_m, config.tile_n, config.stages, config.warps_m, config.warps_n,
                     config.warps_k, config.span, config.blocks, config.alignment, config.parts,
                     input(config.a), input(config.b), config.has_zeros, config.scale_depth,
                     config.scale_run, config.shared_rows);
}

TileGrid grid_of(const Product& product, const MmaConfig& config) {
  return tile_grid(product, {.tile_m = config.tile_m, .tile_n = config.tile_n});
}

class MmaKernel final : public CudaKernel {
 public:
  MmaKernel(const Op& op, const MmaConfig& shape, bool batch_invariant)
      : CudaKernel(
            {.name = fmt::format("mma_{}x{}{}", shape.tile_m, shape.tile_n,
                                 shape.alignment < 16 ? fmt::format("_a{}", shape.alignment) : ""),
             .op = op.name,
             .targets = every_gpu,
             .design = {{"tile_m", shape.tile_m},
                        {"tile_n", shape.tile_n},
                        {"tile_k", shape.depth()},
                        {"stages", shape.stages}},
             .needs = {{.slot = CallView(op).a.slot,
                        .dtypes = half_dtypes | DTypeSet{DType::float8_e4m3fn}}},
             .batch_invariant = batch_invariant}),
        shape_(shape) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    const Product product(problem);
    const std::int64_t row_tiles = product.batch_count() * ceil_div(product.m, shape_.tile_m);
    const double time =
        mma_microseconds(product, specialized(shape_, product), static_cast<double>(row_tiles),
                         roofline(problem).bytes, target);
    if (!hopper.contains(target)) return time;
    // It takes few 16-bit rows there, which the tiled kernels would quantise in one more launch.
    const bool widens = product.is_fp8() && product.a.format == Format::dense;
    return widens && product.m > 1 && product.m <= most_unquantized_rows
               ? time / 2
               : time * mma_handicap_on_hopper;
  }

  [[nodiscard]] KernelSource source(const Problem& problem, const Target&) const override {
    const Product product(problem);
    const MmaConfig config = specialized(shape_, product);
    return instantiate(
        problem, product, is_packed(product.b.format) ? "int4" : "matmul",
        {mma_decoder_header(product)},
        {metadata().name,
         templated("portable::multiply", mma_decoder_source(problem, product, config), "E"),
         "MmaParameters", config.threads(), config.blocks});
  }

  void describe(const Problem& problem, const Target& target, LaunchList& launches) const override {
    const Product product(problem);
    const MmaConfig config = specialized(shape_, product);
    Launch& launch = add_mma_launch(launches, grid_of(product, config).count, config, target);
    bind_mma(launch, launch.parameters<MmaParameters<max_views>>(), product, config, product.m);
  }

 private:
  Status accepts(const Problem& problem, const Target& target) const override {
    const Product product(problem);
    return accepts_mma(problem, product, specialized(shape_, product), target);
  }

  MmaConfig shape_;
};

}  // namespace

MmaConfig specialized(MmaConfig shape, const Product& product) {
  const auto layout_of = [&](const Input& input) -> MmaInput {
    const auto block = static_cast<int>(std::min<std::int64_t>(input.block_k, 1 << 30));
    if (is_packed(input.format)) return {.bits = 4, .has_scales = true, .scale_block = block};
    const bool has_scales = input.format == Format::fp8;
    const bool k_major = input.column_stride == 1 || product.k == 1;
    // The rows of a are never compiled in.
    const std::int64_t length = k_major ? product.k : (&input == &product.b ? product.n : 1);
    return {.bits = has_scales ? 8 : 16,
            .k_major = k_major,
            .has_whole_chunks = length * size_of(input.dtype) % 16 == 0 && shape.alignment == 16,
            .has_scales = has_scales,
            .scale_block = has_scales && input.scales.column_stride != 0 ? block : 0};
  };
  MmaConfig config = shape;
  config.parts = product.epilogue.accumulators;
  config.a = layout_of(product.a);
  config.b = layout_of(product.b);
  if (product.b.format == Format::dense) return config;
  product.is_fp8() ? fit_fp8_scales(config, product) : fit_packed_scales(config, product);
  // Each thread keeps an offset for each run of scales that it copies, and small groups have many.
  if (config.warps_k > 1 && config.b.bits == 4 && config.scale_runs(config.b) > 8) {
    config.span /= 2;
    fit_packed_scales(config, product);
  }
  while (config.stages > 2 && config.shared_bytes() > tile::portable_shared_bytes) --config.stages;
  return config;
}

Status accepts_mma(const Problem& problem, const Product& product, const MmaConfig& config,
                   const Target& target) {
  if (product.is_fp8() && config.scale_depth < 32) {
    const Input& input = config.a.scale_block % 32 != 0 ? product.a : product.b;
    return decline("{} needs blocks that are a multiple of 32 along k",
                   problem.call().slot_name(input.scales.slot));
  }
  if (product.is_fp8() && config.scale_depth < scale_block &&
      config.tile_m * config.tile_n > 64 * 64) {
    return decline("its sums leave no registers for blocks of under {} along k", scale_block);
  }
  if (config.shared_bytes() > target.shared_memory_per_block) {
    return decline("it needs {} bytes of shared memory, and {} has {}", config.shared_bytes(),
                   to_string(target), target.shared_memory_per_block);
  }
  const Input& a = product.a;
  const Input& b = product.b;
  for (const Input* input : {&a, &b}) {
    const auto name = [&] { return problem.call().slot_name(input->slot); };
    const std::int64_t stride = std::max(input->row_stride, input->column_stride);
    if (stride * size_of(input->dtype) >= std::int64_t{1} << 32) {
      return decline("{} needs strides under 4 GiB", name());
    }
    // An empty call launches nothing, but its kernel may still be compiled.
    const int rows = input == &a ? config.tile_m : config.columns();
    if (!(input == &a ? config.a : config.b).k_major &&
        (b.format != Format::dense || rows % tile::tile_depth != 0)) {
      return decline("{} needs to be contiguous along k for this tile", name());
    }
  }
  if (b.format == Format::dense) {
    return accepts_tiled(problem, product, {.tile_m = config.tile_m, .tile_n = config.tile_n}, 1,
                         config.alignment);
  }
  if (problem.is_empty()) return {};
  constexpr std::int64_t limit = std::int64_t{1} << 27;
  if (product.k == 0 || product.batch.size() > tiled_batch_axes ||
      std::max({product.m, product.b_rows(), product.k}) > limit ||
      product.batch_count() * ceil_div(product.m, config.tile_m) >
          8 * limit / ceil_div(product.b_rows(), config.tile_n)) {
    return decline("the product needs sizes from 1 to 2^27, at most 2^30 tiles and {} batch axes",
                   tiled_batch_axes);
  }
  Status status = accepts_input(problem, product, a, product.m, config.tile_m);
  if (status && config.a.has_scales) status = accepts_scales_of(problem, product, a, a.scales, 1);
  if (status) status = accepts_scales_of(problem, product, b, b.scales, config.scale_run);
  if (status && config.has_zeros) {
    status = accepts_scales_of(problem, product, b, b.zeros, config.scale_run);
  }
  if (!status) return status;
  return product.is_fp8() ? accepts_input(problem, product, b, product.b_rows(), config.columns())
                          : accepts_packed(problem, product);
}

std::string_view mma_decoder_header(const Product& product) {
  if (is_packed(product.b.format)) return "tile/product/mma_packed.cuh";
  return product.is_fp8() ? "tile/product/mma_fp8.cuh" : "tile/product/mma_loop.cuh";
}

std::string mma_decoder_source(const Problem& problem, const Product& product, MmaConfig config) {
  const Input& a = product.a;
  const Input& b = product.b;
  // Where the scales of a end depends on its rows, which are never compiled in.
  config.a.scales_fill_words = false;
  config.b.scales_fill_words = config.b.has_scales && ends_on_a_word(problem, b.scales) &&
                               (!config.has_zeros || ends_on_a_word(problem, b.zeros));
  if (is_packed(b.format)) {
    return templated("portable::PackedDecoder", a.dtype, b.scales.dtype, zeros_source(b),
                     to_source(config));
  }
  if (!product.is_fp8()) return templated("portable::DenseDecoder", a.dtype, to_source(config));
  return templated("portable::Fp8Decoder", a.dtype,
                   config.a.has_scales ? cuda::device_type(a.scales.dtype) : "void", b.scales.dtype,
                   to_source(config));
}

Launch& add_mma_launch(LaunchList& launches, std::int64_t blocks, const MmaConfig& config,
                       const Target& target) {
  // Blocks that start early, under PDL, would pile onto the SMs that the previous kernel left idle.
  // So if there is an SM for each, each asks for over half of one.
  const bool spreads = target.supports_pdl() && blocks <= target.sm_count;
  const int least = spreads ? cuda::over_half_an_sm(target) : 0;
  return add_launch(launches, blocks, config.threads(), std::max(config.shared_bytes(), least));
}

void bind_mma(Launch& launch, MmaParameters<max_views>& p, const Product& product,
              const MmaConfig& config, std::int64_t a_rows) {
  p.grid = grid_of(product, config);
  bind(launch, p.a, product.a);
  bind(launch, p.b, product.b);
  const auto reach_of = [&](const Matrix& scales, const Input& input, std::int64_t rows) {
    const auto [down, along] = spans_of(scales, input, rows, product.k);
    return static_cast<int>(
        (std::max<std::int64_t>(down, 0) + std::max<std::int64_t>(along, 0) + 1) *
        size_of(scales.dtype));
  };
  p.a_scale_reach = reach_of(product.a.scales, product.a, a_rows);
  p.b_scale_reach = reach_of(product.b.scales, product.b, product.b_rows());
  p.zero_reach = reach_of(product.b.zeros, product.b, product.b_rows());
  p.constant_b = product.constant_b;
  bind_epilogue(launch, p.views, product);
}

double mma_microseconds(const Product& product, const MmaConfig& config, double row_tiles,
                        double bytes, const Target& target) {
  // Fitted on an H100, as the estimates of the other kernels are. Rates are for one SM and one
  // microsecond. Within a step the times add up, since they compete for the same issue slots.
  constexpr double multiply_adds = 3.7e6;
  constexpr double widened_codes = 2.5e5;
  constexpr double dequantized_codes = 7.1e4;
  constexpr double copied_bytes = 1.26e5;
  constexpr double finished_sums = 4.4e3;
  constexpr double barrier = 0.09;  // Another block on the SM hides it.
  constexpr double launch = 2.5;
  // For the whole GPU. DRAM is slower if a step takes only one line of each row.
  const double dram_bytes =
      config.b.bits > 4 && config.depth() * config.b.bits <= 8 * tile::line_bytes ? 2.8e6 : 3e6;

  const bool is_native =
      config.a.bits == 8 && (target.architecture == 89 || target.architecture >= 120);
  const double sums = config.tile_m * config.tile_n;
  // Each warp decodes its operands for itself.
  const double codes = (config.b.bits < 16 ? config.tile_n * config.warps_m : 0) +
                       (config.a.bits < 16 ? config.tile_m * config.warps_n : 0);
  const double for_each_k =
      is_native ? sums / (2 * multiply_adds)
                : (sums / multiply_adds) +
                      (codes / (config.b.bits == 4 ? dequantized_codes : widened_codes));
  const double step = (for_each_k * config.depth()) +
                      (config.stage_bytes() * (16.0 / config.alignment) / copied_bytes);
  const auto steps = static_cast<double>(ceil_div(product.k, config.depth()));
  const auto column_tiles = static_cast<double>(ceil_div(product.b_rows(), config.tile_n));
  const double rounds = std::ceil(row_tiles * column_tiles / target.sm_count);
  const double busiest_sm =
      (rounds * ((steps * step) + (sums * config.warps_k / finished_sums))) + (steps * barrier);
  // A soft maximum, as the two overlap, but not perfectly.
  return launch + std::pow(std::pow(busiest_sm, 4) + std::pow(bytes / dram_bytes, 4), 0.25);
}

void provide_mma_kernels(const Op& op, const Target& target, KernelList& kernels) {
  const auto add = [&](const MmaConfig& shape, bool batch_invariant) {
    kernels.push_back(std::make_unique<MmaKernel>(op, shape, batch_invariant));
  };
  const CallView call(op);
  if (call.has_a_scale) {
    // Hopper's own kernels round their sums otherwise.
    for (const MmaConfig& shape : fp8_shapes) {
      add(shape, shape.warps_k == 1 && !hopper.contains(target));
    }
  } else if (call.has_b_scale) {
    // The batch-invariant choice is a few-rows kernel, which sums in another order.
    for (const MmaConfig& shape : packed_shapes) add(shape, false);
  } else {
    for (const int alignment : {16, 8, 4}) {
      for (MmaConfig shape : dense_shapes) {
        shape.alignment = alignment;
        if (alignment == 16 || shape.tile_n <= 128) add(shape, true);
      }
    }
  }
}

}  // namespace opkiln::matmul

#include "ops/matmul/cuda/support.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "cuda/general.hpp"
#include "expression/emit.hpp"
#include "tile/product/int4_layout.cuh"

namespace opkiln::matmul {
namespace {

static_assert(max_result_maps == expression::max_results);
static_assert(max_views == expression::max_results + max_operands);

using cuda::device_type;

/// Tensor-core kernels need an input to be contiguous along k or else along its rows.
bool is_k_major(const Matrix& input, const Product& product) {
  return input.column_stride == 1 || product.k == 1;
}

/// Whether the start, the batches and `line_stride` all fall on a multiple of `bytes`.
bool is_aligned(const Problem& problem, const Matrix& matrix, std::int64_t line_stride, int bytes) {
  const auto aligned = [&](std::int64_t elements) {
    return elements * size_of(matrix.dtype) % bytes == 0;
  };
  return (matrix.in_workspace || problem.tensor(matrix.slot).alignment() >= bytes) &&
         aligned(matrix.offset) && aligned(line_stride) &&
         std::ranges::all_of(matrix.batch_strides, aligned);
}

/// TMA takes no stride that is negative, or a terabyte or more.
bool runs_forward(const Matrix& matrix) {
  const auto fits = [](std::int64_t stride) {
    return stride >= 0 && stride < cuda::map_stride_limit;
  };
  return fits(matrix.row_stride) && fits(matrix.column_stride) &&
         std::ranges::all_of(matrix.batch_strides, fits);
}

/// A matrix as four axes: its contiguous one, the other, and the two batch axes. A broadcast batch
/// axis has one entry, and its coordinate is always 0.
TensorMapSpec map_of(const Product& product, const Matrix& matrix, std::int64_t rows,
                     std::int64_t columns, int box_lines, bool row_major) {
  TensorMapSpec spec{
      .dtype = matrix.dtype,
      .box = {static_cast<int>(tile::line_bytes / size_of(matrix.dtype)), box_lines, 1, 1},
      .swizzle_bytes = tile::line_bytes};
  const auto add = [&](std::int64_t extent, std::int64_t stride) {
    // Even the stride of an axis with one entry has to be a multiple of 16 bytes.
    spec.shape.push_back(stride == 0 ? 1 : extent);
    spec.strides.push_back(stride == 0 ? 16 : stride);
  };
  add(row_major ? columns : rows, 1);
  add(row_major ? rows : columns, row_major ? matrix.row_stride : matrix.column_stride);
  for (std::size_t axis = product.batch.size(); axis-- > 0;) {
    add(product.batch[axis], matrix.batch_strides[axis]);
  }
  while (spec.shape.size() < spec.box.size()) add(1, 0);
  return spec;
}

/// The tensor map of 4-bit codes. A box is one stage's bricks for `slabs` slabs. Its elements are
/// 32-bit words, since a box can be only 256 elements wide.
TensorMapSpec brick_map_of(const Product& product, int slabs, int bricks) {
  constexpr int brick_words = int4::brick_bytes / 4;
  Matrix words{.dtype = DType::int32, .row_stride = product.b.row_stride / 4};
  for (const std::int64_t stride : product.b.batch_strides)
    words.batch_strides.push_back(stride / 4);
  TensorMapSpec spec = map_of(product, words, ceil_div(product.b_rows(), int4::slab_rows),
                              ceil_div(product.k, int4::brick_columns) * brick_words, slabs, true);
  spec.box[0] = bricks * brick_words;
  spec.swizzle_bytes = 0;
  return spec;
}

/// The input has `parts` runs of `part_rows` rows.
void bind_tma_input(Launch& launch, TmaInput& to, const Product& product, const Input& input,
                    const InputLayout& layout, int stage_lines, int parts, std::int64_t part_rows) {
  const auto bind_boxes = [&](tile::TensorMap& map, std::int64_t lines) {
    bind_map(launch, map, product, input, parts * part_rows, product.k, static_cast<int>(lines),
             layout.k_major);
  };
  const int lines = layout.box_rows;
  if (is_packed(input.format)) {
    launch.bind_tensor_map(to.whole, input.slot,
                           brick_map_of(product, lines / int4::slab_rows, stage_lines));
  } else {
    if (!layout.k_major || part_rows >= lines) bind_boxes(to.whole, lines);
    if (layout.k_major && part_rows % lines != 0) bind_boxes(to.edge, part_rows % lines);
  }
  const std::size_t axes = product.batch.size();
  for (std::size_t axis = 0; axis < axes; ++axis) {
    to.batch_steps[axis] = input.batch_strides[axes - 1 - axis] != 0 ? 1 : 0;
  }
  bind(launch, to.scales, input);
}

TensorMapSpec row_scale_map_of(const Product& product, const TileConfig& config) {
  const std::int64_t last_line = (product.k - 1) / scale_block;
  return {.dtype = DType::float32,
          .shape = {(last_line * product.a.scales.column_stride) + product.m, 1, 1, 1},
          .strides = {1, 4, 4, 4},
          .box = {config.row_scale_box(), 1, 1, 1}};
}

void bind_map(Launch& launch, tile::TensorMap& map, const Matrix& matrix,
              const TensorMapSpec& spec) {
  matrix.in_workspace ? launch.bind_workspace_map(map, spec, matrix.offset * size_of(matrix.dtype))
                      : launch.bind_tensor_map(map, matrix.slot, spec);
}

TileConfig for_streaming(TileConfig config, const Product& product) {
  config.scales_in_ring = product.is_fp8();
  return specialized(config, product, 1, product.epilogue.accumulators);
}

bool is_whole(const Product& product, std::size_t operand) {
  const std::size_t input = static_cast<std::size_t>(product.epilogue.accumulators) + operand;
  return ((product.epilogue.expression.integer_inputs() >> input) & 1U) != 0;
}

std::string operand_source(const Problem& problem, const Product& product, std::size_t index) {
  constexpr std::array names{"number", "index", "per_row", "per_column", "full"};
  const Epilogue& epilogue = product.epilogue;
  const Matrix& matrix = product.operands[index];
  const bool used =
      epilogue.expression.uses(static_cast<std::size_t>(epilogue.accumulators) + index);
  const Variation variation = used ? epilogue.operands[index].variation : Variation::number;
  const DType of_number = used && is_whole(product, index) ? DType::int64 : DType::float32;
  return fmt::format(
      ",\n    Operand<{}, Variation::{}, {}>",
      device_type(variation == Variation::number ? of_number : matrix.dtype),
      names[static_cast<std::size_t>(variation)],
      variation >= Variation::per_column && has_vector_rows(problem, matrix, product.n));
}

}  // namespace

// ---- What a kernel takes ------------------------------------------------------------------------

std::vector<OperandNeed> tensor_core_needs(const Op& op) {
  const CallView call(op);
  const DTypeSet dtypes = call.has_a_scale ? DTypeSet{DType::float8_e4m3fn} : half_dtypes;
  return {{.slot = call.a.slot, .dtypes = dtypes | half_dtypes},
          {.slot = call.b.slot, .dtypes = dtypes}};
}

KernelMetadata tiled_metadata(const Op& op, std::string name, TargetRange targets,
                              const TileConfig& config) {
  const int line_depth = CallView(op).has_a_scale ? tile::line_bytes : tile::tile_depth;
  return {.name = std::move(name),
          .op = op.name,
          .targets = targets,
          .design = {{"tile_m", config.tile_m},
                     {"tile_n", config.tile_n},
                     {"tile_k", config.stage_lines * line_depth},
                     {"stages", config.stages}},
          .needs = tensor_core_needs(op),
          .batch_invariant = true};
}

bool has_vector_rows(const Problem& problem, const Matrix& matrix, std::int64_t width) {
  return matrix.column_stride == 1 && width % 8 == 0 && runs_forward(matrix) &&
         is_aligned(problem, matrix, matrix.row_stride, 16);
}

bool has_packed_results(const Problem& problem, const Product& product) {
  return std::ranges::all_of(product.results, [&](const Matrix& result) {
    return has_vector_rows(problem, result, product.n);
  });
}

Status accepts_input(const Problem& problem, const Product& product, const Input& input,
                     std::int64_t rows, int tile_rows, int alignment) {
  const auto name = [&] { return problem.call().slot_name(input.slot); };
  const bool k_major = is_k_major(input, product);
  const std::int64_t line_stride = k_major ? input.row_stride : input.column_stride;
  const bool repeats = line_stride == 0 && (k_major ? rows : product.k) > 1;
  if ((!k_major && input.row_stride != 1 && rows > 1) || repeats || !runs_forward(input)) {
    return decline(
        "{} has strides {}, needs a contiguous axis and a positive stride along the other", name(),
        to_string(problem.tensor(input.slot).strides));
  }
  if (!is_aligned(problem, input, line_stride, alignment)) {
    return decline("{} needs its start and its strides aligned to {} bytes", name(), alignment);
  }
  if (!k_major && product.is_fp8()) return decline("{} needs to be contiguous along k", name());
  if (!k_major && tile_rows % tile::tile_depth != 0) {
    return decline("{} needs to be contiguous along k for a tile of {} rows", name(), tile_rows);
  }
  return {};
}

Status accepts_packed(const Problem& problem, const Product& product) {
  const Input& b = product.b;
  const bool repeats = b.row_stride == 0 && product.b_rows() > int4::slab_rows;
  if (b.byte_stride != 1 || repeats || !runs_forward(b) ||
      (product.k > int4::brick_columns && b.column_stride != int4::brick_bytes)) {
    return decline("{} has strides {}, needs contiguous slabs and positive strides between them",
                   problem.call().slot_name(b.slot), to_string(problem.tensor(b.slot).strides));
  }
  if (!is_aligned(problem, b, b.row_stride, 16)) {
    return decline("{} needs its start and its strides aligned to 16 bytes",
                   problem.call().slot_name(b.slot));
  }
  for (const Matrix* values : {&b.scales, &b.zeros}) {
    if ((std::abs(values->row_stride) * product.b_rows()) +
            (std::abs(values->column_stride) * (product.k / b.block_k)) >=
        std::int64_t{1} << 31) {
      return decline("{} needs to span fewer than 2^31 elements",
                     problem.call().slot_name(values->slot));
    }
  }
  if (product.epilogue.accumulators > 1 && product.n % int4::slab_rows != 0) {
    return decline("the halves of a gated weight have {} rows, need a multiple of {}", product.n,
                   int4::slab_rows);
  }
  return {};
}

std::array<std::int64_t, 2> spans_of(const Matrix& scales, const Input& input, std::int64_t rows,
                                     std::int64_t k) {
  return {scales.row_stride * ((rows - 1) / input.block_rows),
          scales.column_stride * ((k - 1) / input.block_k)};
}

Status accepts_scales(const Problem& problem, const Product& product) {
  if (!product.is_fp8()) return {};
  for (const Input* input : {&product.a, &product.b}) {
    const Matrix& scales = input->scales;
    const auto name = [&] {
      return scales.in_workspace ? "the quantised input" : problem.call().slot_name(scales.slot);
    };
    if (input->format != Format::fp8) continue;
    if (input->block_k % scale_block != 0) {
      return decline("{} needs at most one scale for each 128 of k", name());
    }
    const std::int64_t rows = input == &product.a ? product.m : product.b_rows();
    const auto [down, along] = spans_of(scales, *input, rows, product.k);
    if (std::abs(down) + std::abs(along) >= std::int64_t{1} << 29) {
      return decline("{} needs to span at most 2 GiB", name());
    }
  }
  return {};
}

Status accepts_tiled(const Problem& problem, const Product& product, const TileConfig& config,
                     int split, int alignment) {
  if (problem.is_empty()) return {};
  if (product.k == 0) return decline("k is 0, needs at least 1");
  // Tensor cores truncate as they accumulate. Over a longer run, a float32 result would show it.
  constexpr std::int64_t longest_exact_run = 16384;
  if (!product.is_fp8() && finest_dtype(product.results) == DType::float32 &&
      product.k > longest_exact_run * split) {
    return decline("k is {}, needs at most {} for a float32 result", product.k,
                   longest_exact_run * split);
  }
  if (product.batch.size() > tiled_batch_axes) {
    return decline("{} batch axes do not merge, needs at most {}", product.batch.size(),
                   tiled_batch_axes);
  }
  // With room to spare for a last partial tile, and for the blocks that split one.
  constexpr std::int64_t limit = std::int64_t{1} << 30;
  const int width = config.tile_n / product.epilogue.accumulators;
  if (std::max({product.m, product.b_rows(), product.k}) > limit ||
      product.batch_count() * ceil_div(product.m, config.tile_m) * ceil_div(product.n, width) >
          limit / 8) {
    return decline("the product needs sizes below 2^30, and fewer than 2^27 tiles");
  }
  if (product.epilogue.accumulators > 1 && !is_k_major(product.b, product) &&
      product.n * 2 % alignment != 0) {
    return decline("the second half of a gated weight needs to be aligned to {} bytes", alignment);
  }
  if (Status status = accepts_scales(problem, product); !status) return status;
  Status status = accepts_input(problem, product, product.a, product.m, config.tile_m, alignment);
  return status ? accepts_input(problem, product, product.b, product.b_rows(), width, alignment)
                : status;
}

// ---- Its source ---------------------------------------------------------------------------------

bool has_row_scales(const Input& a) {
  if (a.format != Format::fp8) return false;
  return a.scales.in_workspace ||
         (a.scales.dtype == DType::float32 && a.has_aligned_scales && a.block_rows == 1 &&
          a.block_k == scale_block && a.scales.row_stride == 1 && a.scales.column_stride > 0 &&
          std::ranges::all_of(a.scales.batch_strides, std::logical_not{}));
}

TileConfig specialized(TileConfig config, const Product& product, int a_boxes, int b_boxes) {
  config.parts = product.epilogue.accumulators;
  if (is_packed(product.b.format)) config.b.row_bytes = int4::brick_bytes / int4::slab_rows;
  const auto fit = [&](InputLayout& layout, const Input& input, int box_rows) {
    layout.k_major = product.b.format != Format::dense || is_k_major(input, product);
    // A box that is not k-major is always one line wide and 64 lines deep.
    layout.box_rows = layout.k_major ? box_rows : tile::tile_depth;
  };
  fit(config.a, product.a, config.tile_m / a_boxes);
  fit(config.b, product.b, config.tile_n / b_boxes);
  if (!product.is_fp8()) return config;
  // Every tile applies the scales at the same points, so that all give the same bits.
  config.b.scales_each_step = product.b.scales.column_stride != 0;
  config.a.scales_each_step = product.a.scales.column_stride != 0 || config.b.scales_each_step;
  // a's rows_per_scale always stays 1, since its scale blocking can change with the row count.
  config.a.rows_per_scale = config.b.rows_per_scale = 1;
  if (product.b.block_rows > 1) {
    const bool has_halves = config.parts > 1 && product.b.scales.row_stride != 0;
    const auto rows =
        std::gcd(std::gcd(config.columns(), product.b.block_rows), has_halves ? product.n : 0);
    if (rows % 16 == 0) config.b.rows_per_scale = static_cast<int>(rows);
  }
  // Registers hold the scales of a few blocks of columns.
  config.scales_in_ring |= config.b.scales_each_step && config.tile_n > 4 * config.b.rows_per_scale;
  config.stages_row_scales =
      !config.scales_in_ring && config.b.scales_each_step && has_row_scales(product.a);
  return config;
}

TileConfig for_persistent(TileConfig config, const Product& product) {
  // A tile is loaded in halves, so that each block of a cluster can load one.
  config = specialized(config, product, 2, 2);
  // The widest tile would spill.
  if (config.tile_n > 192) config.stages_row_scales = false;
  return config;
}

std::string to_source(const TileConfig& config) {
  const auto layout = [](const InputLayout& input) {
    return fmt::format("{{{}, {}, {}, {}, {}}}", input.k_major, input.box_rows, input.row_bytes,
                       input.rows_per_scale, input.scales_each_step);
  };
  return fmt::format("TileConfig{{{}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}}}", config.tile_m,
                     config.tile_n, config.stages, config.stage_lines, config.waves, config.parts,
                     config.is_batched, layout(config.a), layout(config.b), config.scales_in_ring,
                     config.stages_row_scales);
}

std::string zeros_source(const Input& input) {
  if (input.format == Format::fp4) return "tile::gemm::int4::NoZeros";
  return std::string(device_type(input.zeros.dtype));
}

std::string_view decoder_header(const Product& product) {
  if (is_packed(product.b.format)) return "tile/product/int4_decoder.cuh";
  return product.is_fp8() ? "tile/product/fp8_decoder.cuh" : "tile/product/main_loop.cuh";
}

std::string format_source(const Problem& problem, const Product& product) {
  const Input& b = product.b;
  const auto run_of = [&](const Matrix& values) {
    if (values.column_stride != 1) return values.column_stride == 0 ? 0 : 1;
    const int size = size_of(values.dtype);
    int run = 16 / size;
    while (run > 1 && (product.k / b.block_k % run != 0 ||
                       !is_aligned(problem, values, values.row_stride, run * size))) {
      run /= 2;
    }
    return run;
  };
  return templated("tile::gemm::int4::PackedFormat", b.scales.dtype, zeros_source(b), b.block_k,
                   run_of(b.scales), run_of(b.zeros));
}

std::string decoder_source(const Problem& problem, const Product& product,
                           const TileConfig& config) {
  const Input& b = product.b;
  if (is_packed(b.format)) {
    return templated("tile::gemm::int4::Decoder", product.a.dtype, format_source(problem, product),
                     to_source(config));
  }
  if (!product.is_fp8()) return templated("DenseDecoder", b.dtype, to_source(config));
  const std::string_view outside_ring = config.stages_row_scales ? "TmaScales" : "HeldScales";
  return templated("Fp8Decoder",
                   templated(config.scales_in_ring ? "RingScales" : outside_ring,
                             product.a.scales.dtype, b.scales.dtype, to_source(config)));
}

std::string reader_source(const Input& input) {
  if (is_packed(input.format)) {
    return templated("PackedReader", input.scales.dtype, zeros_source(input));
  }
  return input.format == Format::fp8 ? templated("Fp8Reader", input.scales.dtype)
                                     : templated("DenseReader", input.dtype);
}

std::string epilogue_source(const Problem& problem, const Product& product, std::string_view name) {
  std::string operands;
  for (std::size_t index = 0; index < product.operands.size(); ++index) {
    operands += operand_source(problem, product, index);
  }
  std::vector<std::string> outputs;
  for (const Matrix& result : product.results) outputs.emplace_back(device_type(result.dtype));
  const std::string expression = fmt::format("{}Expression", name);
  return fmt::format("{}using {} = FusedEpilogue<{}, {}, {}, {}{}>;\n",
                     emit_device_code(product.epilogue.expression, expression), name, expression,
                     product.epilogue.accumulators, templated("tile::TypeList", join(outputs)),
                     has_packed_results(problem, product), operands);
}

KernelSource module_of(std::initializer_list<std::string_view> headers) {
  KernelSource source;
  for (const std::string_view header : headers) {
    source.module += header.starts_with("ops/") ? cuda::instantiate(header, {}).module
                                                : fmt::format("#include \"{}\"\n", header);
  }
  source.module += "using namespace tile::gemm;\n";
  return source;
}

KernelSource instantiate(const Problem& problem, const Product& product, std::string_view family,
                         std::initializer_list<std::string_view> headers, cuda::Entry entry,
                         std::int64_t fixed_k) {
  KernelSource source = module_of(headers);
  if (const auto& from = product.source_of_a) {
    source.module += "#include \"tile/product/quantize_rows.cuh\"\n";
    cuda::add_entry(source, {cuda::entry_name(family, "quantize", {from->dtype}),
                             templated("quantize_rows", from->dtype), "QuantizedRows",
                             QuantizedRows::threads, 1});
  }
  source.module += fmt::format("using T = {};\n{}", device_type(product.a.dtype),
                               epilogue_source(problem, product, "E"));
  entry.name =
      cuda::entry_name(family, entry.name + (product.epilogue.accumulators > 1 ? "_gated" : ""),
                       {product.a.dtype, product.results[0].dtype}, {{"k", fixed_k}});
  entry.parameters += "<E::view_count>";
  add_entry(source, entry);
  return source;
}

KernelSource persistent_source(const Problem& problem, const Product& product,
                               const TileConfig& config, std::string_view family) {
  const TileConfig fit = for_persistent(config, product);
  return instantiate(
      problem, product, family, {decoder_header(product), "tile/product/persistent.cuh"},
      {fmt::format("persistent_{}x{}", fit.tile_m, fit.tile_n),
       templated("PersistentProduct", decoder_source(problem, product, fit), "E") + "::run",
       "PersistentParameters", PersistentBlock(fit).threads, 1});
}

KernelSource stream_source(const Problem& problem, const Product& product, const TileConfig& config,
                           std::string_view family, std::string_view name) {
  const TileConfig fit = for_streaming(config, product);
  return instantiate(problem, product, family, {decoder_header(product), "tile/product/stream.cuh"},
                     {fmt::format("{}_{}x{}", name, fit.tile_m, fit.tile_n),
                      templated("multiply_streaming", decoder_source(problem, product, fit), "E"),
                      "StreamParameters", fit.stream_threads(), fit.stream_blocks_per_sm()});
}

// ---- Its launch ---------------------------------------------------------------------------------

Launch& add_launch(LaunchList& launches, std::int64_t blocks, std::int64_t threads,
                   int shared_bytes) {
  Launch& launch = cuda::add_launch(launches, std::clamp<std::int64_t>(blocks, 1, cuda::max_grid),
                                    static_cast<int>(threads));
  launch.entry = launches.size() - 1;
  launch.shared_bytes = static_cast<std::size_t>(shared_bytes);
  return launch;
}

void bind(Launch& launch, MatrixView& view, const Matrix& matrix) {
  view = {nullptr, matrix.row_stride, matrix.column_stride};
  bind(launch, view.data, matrix);
}

void bind(Launch& launch, View& view, const Matrix& matrix) {
  bind(launch, static_cast<MatrixView&>(view), matrix);
  std::ranges::reverse_copy(matrix.batch_strides, view.batch_strides);
}

void bind(Launch& launch, Scales& scales, const Input& input) {
  if (input.format == Format::dense) return;
  bind(launch, scales.view, input.scales);
  scales.rows = Blocks::of(input.block_rows);
  scales.k = Blocks::of(input.block_k);
}

void bind(Launch& launch, StridedInput& to, const Input& input) {
  bind(launch, to.values, input);
  bind(launch, to.scales, input);
  if (input.format == Format::int4) bind(launch, to.zeros, input.zeros);
  to.byte_stride = input.byte_stride;
}

Launch& add_quantizing_launch(LaunchList& launches, const Product& product) {
  using Rows = QuantizedRows;
  Launch& launch =
      add_launch(launches, ceil_div(product.m, Rows::threads / tile::warp_size), Rows::threads);
  launch.grid.y = static_cast<tile::u32>(
      ceil_div(product.k, std::int64_t{Rows::passes} * tile::warp_size * Rows::vector_width));
  return launch;
}

void bind(Launch& launch, QuantizedRows& rows, const Product& product) {
  const Input& from = product.source_of_a.value();
  bind(launch, rows.from, from);
  bind(launch, rows.from_scales, from);
  bind(launch, rows.codes, product.a);
  bind(launch, rows.scales, product.a.scales);
  rows.m = static_cast<int>(product.m);
  rows.k = static_cast<int>(product.k);
}

void bind_epilogue(Launch& launch, View* views, const Product& product) {
  for (const Matrix& result : product.results) bind(launch, *views++, result);
  for (std::size_t index = 0; index < product.operands.size(); ++index, ++views) {
    const Matrix& matrix = product.operands[index];
    const Variation variation = product.epilogue.operands[index].variation;
    if (variation == Variation::index) {
      *views = {{nullptr, matrix.row_stride, matrix.column_stride}};
      std::ranges::reverse_copy(matrix.batch_strides, views->batch_strides);
    } else if (variation != Variation::number) {
      bind(launch, *views, matrix);
    } else if (is_whole(product, index)) {
      launch.bind_integer(views->integer, matrix.slot);
    } else {
      launch.bind_number(views->number, matrix.slot);
    }
  }
}

void bind_map(Launch& launch, tile::TensorMap& map, const Product& product, const Matrix& matrix,
              std::int64_t rows, std::int64_t columns, int box_lines, bool row_major) {
  bind_map(launch, map, matrix, map_of(product, matrix, rows, columns, box_lines, row_major));
}

void bind_loop(Launch& launch, LoopInputs& in, const Product& product, const TileConfig& config,
               const Cluster& cluster, bool maps_a) {
  if (maps_a)
    bind_tma_input(launch, in.a, product, product.a, config.a, config.stage_lines, 1, product.m);
  bind_tma_input(launch, in.b, product, product.b, config.b, config.stage_lines, config.parts,
                 product.n);
  if (product.b.format == Format::int4) bind(launch, in.b_zeros, product.b.zeros);
  if (config.stages_row_scales) {
    bind_map(launch, in.row_scales, product.a.scales, row_scale_map_of(product, config));
  }
  in.grid = tile_grid(product, config, cluster);
  in.constant_b = product.constant_b;
  const bool once = in.grid.tiles_m == 1 && product.batch.empty();
  if (once) in.b.mode = LoadMode::once;
  if (cluster.n > 1) in.a.mode = LoadMode::multicast;
  if (cluster.m > 1) in.b.mode = once ? LoadMode::multicast_once : LoadMode::multicast;
  in.cluster_m = static_cast<tile::u32>(cluster.m);
  in.cluster_n = static_cast<tile::u32>(cluster.n);
  in.cluster_k = tile::Divisor::of(cluster.k);
  launch.cluster.x = static_cast<std::uint32_t>(cluster.blocks());
}

TileGrid tile_grid(const Product& product, const TileConfig& config, const Cluster& cluster) {
  constexpr int rows_in_l2 = 2048;  // Rows of a that stay in L2 while the columns of b pass.
  const std::int64_t tiles_m = ceil_div(product.m, std::int64_t{config.tile_m} * cluster.m);
  const std::int64_t tiles_n = ceil_div(product.b_rows(), std::int64_t{config.tile_n} * cluster.n);
  // Make the groups equally tall: a thin last one would read all of b again for little work.
  const auto groups = std::max<std::int64_t>((product.m + (rows_in_l2 / 2)) / rows_in_l2, 1);
  const auto some = [](std::int64_t count) { return std::max<std::int64_t>(count, 1); };
  return {.m = static_cast<int>(product.m),
          .n = static_cast<int>(product.n),
          .k = static_cast<int>(product.k),
          .tiles_m = static_cast<tile::u32>(tiles_m),
          .count = static_cast<tile::u32>(tiles_m * tiles_n * product.batch_count()),
          .order =
              tile::GroupedOrder::of(some(tiles_m), some(tiles_n), some(ceil_div(tiles_m, groups))),
          .matrix_tiles = tile::Divisor::of(some(tiles_m * tiles_n)),
          .inner_batch = tile::Divisor::of(some(product.batch.empty() ? 1 : product.batch.back()))};
}

void describe_persistent(const Problem& problem, const Product& product, const TileConfig& config,
                         const Cluster& cluster, const Target& target, LaunchList& launches) {
  const TileConfig fit = for_persistent(config, product);
  const PersistentBlock block(fit);
  // A cluster that splits k computes only one tile, so its grid is not persistent.
  const std::int64_t tiles = tile_grid(product, fit, cluster).count;
  const std::int64_t resident = target.sm_count / cluster.blocks();
  const std::int64_t halved = fit.is_packed() ? halved_tiles(tiles, resident) : 0;
  const std::int64_t clusters = cluster.k > 1 ? tiles : std::min(tiles + halved, resident);
  Launch& launch =
      add_launch(launches, clusters * cluster.blocks(), block.threads, block.shared_bytes);
  auto& p = launch.parameters<PersistentParameters<max_views>>();
  p.whole_tiles = static_cast<tile::u32>(tiles - halved);
  bind_loop(launch, p.inputs, product, fit, cluster);
  bind_epilogue(launch, p.views, product);
  const bool are_halves = std::ranges::all_of(
      product.results, [](const Matrix& result) { return half_dtypes.contains(result.dtype); });
  if (stores_by_boxes(has_packed_results(problem, product), are_halves, fit.columns())) {
    for (tile::TensorMap* map = p.results; const Matrix& result : product.results) {
      bind_map(launch, *map++, product, result, product.m, product.n, fit.result_box_rows());
    }
  }
}

void describe_stream(const Product& product, const TileConfig& config, int split,
                     LaunchList& launches) {
  const TileConfig fit = for_streaming(config, product);
  Launch& launch = add_launch(launches, std::int64_t{tile_grid(product, fit).count} * split,
                              fit.stream_threads(), fit.stream_bytes());
  auto& p = launch.parameters<StreamParameters<max_views>>();
  bind_loop(launch, p.inputs, product, fit, {.k = split});
  bind_epilogue(launch, p.views, product);
}

}  // namespace opkiln::matmul

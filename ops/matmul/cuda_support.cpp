#include "ops/matmul/cuda_support.hpp"
#include "cuda/general.hpp"

#include <algorithm>
#include <array>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/entry_name.hpp"
#include "cuda/source.hpp"

namespace opkiln::matmul {
namespace {

static_assert(max_views == max_result_maps + max_operands &&
              max_result_maps == expression::max_results);

constexpr int vector_bytes = 16;

/// Whether the start, the batches and `line_stride` all fall on a multiple of `bytes`.
bool is_aligned(const Problem& problem, const Matrix& matrix, std::int64_t line_stride, int bytes) {
  const auto aligned = [&](std::int64_t elements) {
    return elements * size_of(matrix.dtype) % bytes == 0;
  };
  return problem.tensor(matrix.slot).alignment() >= bytes && aligned(matrix.offset) &&
         aligned(line_stride) && std::ranges::all_of(matrix.batch_strides, aligned);
}

/// The copy engine takes no stride that is negative, or of a terabyte.
bool runs_forward(const Matrix& matrix) {
  const auto fits = [](std::int64_t stride) {
    return stride >= 0 && stride < cuda::map_stride_limit;
  };
  return fits(matrix.row_stride) && fits(matrix.column_stride) &&
         std::ranges::all_of(matrix.batch_strides, fits);
}

bool is_packed(const Problem& problem, const Product& product, const Matrix& matrix) {
  return matrix.column_stride == 1 && product.n % 8 == 0 && runs_forward(matrix) &&
         is_aligned(problem, matrix, matrix.row_stride, vector_bytes);
}

Status accepts_input(const Problem& problem, const Product& product, const Matrix& input,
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
  if (!k_major && product.is_scaled()) return decline("{} needs to be contiguous along k", name());
  if (!k_major && tile_rows % tile::tile_depth != 0) {
    return decline("{} needs to be contiguous along k for a tile of {} rows", name(), tile_rows);
  }
  return {};
}

std::string operand_type(const Problem& problem, const Product& product, std::size_t index) {
  constexpr std::array names{"number", "per_row", "per_column", "full"};
  const Epilogue& epilogue = product.epilogue;
  const Matrix& matrix = product.operands[index];
  const bool used =
      epilogue.expression.uses(static_cast<std::size_t>(epilogue.accumulators) + index);
  const Variation variation = used ? epilogue.operands[index].variation : Variation::number;
  const bool has_columns = variation >= Variation::per_column;
  return fmt::format("Operand<{}, Variation::{}, {}>",
                     variation == Variation::number ? "float" : cuda::device_type(matrix.dtype),
                     names[static_cast<std::size_t>(variation)],
                     has_columns && is_packed(problem, product, matrix));
}

}  // namespace

bool is_k_major(const Matrix& input, const Product& product) {
  return input.column_stride == 1 || product.k == 1;
}

bool has_packed_results(const Problem& problem, const Product& product) {
  return std::ranges::all_of(
      product.results, [&](const Matrix& result) { return is_packed(problem, product, result); });
}

DTypeSet tiled_dtypes(const Op& op) {
  return takes_float8(op) ? DTypeSet{DType::float8_e4m3fn} : half_dtypes;
}

int line_depth(const Op& op) { return takes_float8(op) ? tile::line_bytes : tile::tile_depth; }

Status accepts_scales(const Problem& problem, const Product& product) {
  if (!product.is_scaled()) return {};
  for (const ScaleMatrix* scales : {&product.a_scale, &product.b_scale}) {
    const auto name = [&] { return problem.call().slot_name(scales->slot); };
    if (scales->k_shift == 0)
      return decline("{} needs at most one scale for each 128 of k", name());
    const auto [begin, end] = problem.tensor(scales->slot).byte_range();
    if (end - begin > std::int64_t{1} << 31)
      return decline("{} needs to span at most 2 GiB", name());
  }
  return {};
}

KernelMetadata tiled_metadata(const Op& op, std::string name, TargetRange targets,
                              const Design& design) {
  return {.name = std::move(name),
          .op = op.name,
          .targets = targets,
          .design = {{"tile_m", design.tile_m},
                     {"tile_n", design.tile_n},
                     {"tile_k", design.stage_tiles * line_depth(op)},
                     {"stages", design.stages}},
          .needs = {{.slot = a_slot, .dtypes = tiled_dtypes(op)},
                    {.slot = b_slot, .dtypes = tiled_dtypes(op)}},
          .batch_invariant = true};
}

Status accepts_tiled(const Problem& problem, const Product& product, const Design& design,
                     int split, int alignment) {
  if (problem.is_empty()) return {};
  if (product.k == 0) return decline("k is 0, needs at least 1");
  // Tensor cores truncate as they accumulate. Over a longer run, a float32 result would show it.
  constexpr std::int64_t longest_exact_run = 16384;
  if (!product.is_scaled() && product.results[0].dtype == DType::float32 &&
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
  const int width = design.tile_n / product.epilogue.accumulators;
  if (std::max({product.m, product.b_rows(), product.k}) > limit ||
      product.batch_count() * ceil_div(product.m, design.tile_m) * ceil_div(product.n, width) >
          limit / 8) {
    return decline("the product needs sizes below 2^30, and fewer than 2^27 tiles");
  }
  if (product.epilogue.accumulators > 1 && !is_k_major(product.b, product) &&
      product.n * 2 % alignment != 0) {
    return decline("the second half of a gated weight needs to be aligned to {} bytes", alignment);
  }
  if (Status status = accepts_scales(problem, product); !status) return status;
  Status status = accepts_input(problem, product, product.a, product.m, design.tile_m, alignment);
  return status ? accepts_input(problem, product, product.b, product.b_rows(), width, alignment)
                : status;
}

KernelSource instantiate(const Problem& problem, const Product& product, const Entry& entry) {
  std::string operands;
  for (std::size_t index = 0; index < product.operands.size(); ++index) {
    operands += ",\n    ";
    operands += operand_type(problem, product, index);
  }
  const std::string name = cuda::entry_name(
      entry.family, entry.kernel + (product.epilogue.accumulators > 1 ? "_gated" : ""),
      {product.a.dtype, product.results[0].dtype}, {{"k", entry.fixed_k}});
  return {fmt::format(
              "#include \"ops/{}/{}\"\n"
              "{}\n"
              "using namespace opkiln::matmul;\n"
              "using T = {};\n"
              "using E = FusedEpilogue<Formula, {}, {}, {}{}>;\n"
              "extern \"C\" __global__ void __launch_bounds__({})\n"
              "{}(const __grid_constant__ {}<E::view_count> p) {{\n  {}(p);\n}}\n",
              entry.family, entry.header, emit_device_code(product.epilogue.expression, "Formula"),
              cuda::device_type(product.a.dtype), product.epilogue.accumulators,
              cuda::device_type(product.results[0].dtype), has_packed_results(problem, product),
              operands, entry.launch_bounds, name, entry.parameters, entry.function),
          {name}};
}

std::string to_source(const Design& design) {
  return fmt::format("Design{{{}, {}, {}, {}, {}, {}}}", design.tile_m, design.tile_n,
                     design.stages, design.stage_tiles, design.barrier_bytes, design.scale_warps);
}

void bind_view(Launch& launch, View& view, const Matrix& matrix) {
  launch.bind_pointer(view.data, matrix.slot, matrix.offset * size_of(matrix.dtype));
  view.row_stride = matrix.row_stride;
  view.column_stride = matrix.column_stride;
  std::ranges::reverse_copy(matrix.batch_strides, view.batch_strides);
}

void bind_scales(Launch& launch, Scales& a, Scales& b, const Product& product) {
  if (!product.is_scaled()) return;
  for (const auto& [scales, matrix] :
       {std::pair(&a, &product.a_scale), std::pair(&b, &product.b_scale)}) {
    bind_view(launch, scales->view, *matrix);
    scales->row_shift = matrix->row_shift;
    scales->k_shift = matrix->k_shift;
  }
}

void bind_epilogue(Launch& launch, View* views, const Product& product) {
  for (const Matrix& result : product.results) bind_view(launch, *views++, result);
  for (std::size_t index = 0; index < product.operands.size(); ++index, ++views) {
    if (product.epilogue.operands[index].variation == Variation::number) {
      launch.bind_number(views->number, product.operands[index].slot);
    } else {
      bind_view(launch, *views, product.operands[index]);
    }
  }
}

TileGrid tile_grid(const Product& product, int rows, int b_rows, int group_rows) {
  const std::int64_t tiles_m = ceil_div(product.m, rows);
  const std::int64_t tiles_n = ceil_div(product.n, b_rows / product.epilogue.accumulators);
  // Groups of even height: a thin last one would read all of b again for little work.
  const std::int64_t groups =
      std::max<std::int64_t>((product.m + (group_rows / 2)) / group_rows, 1);
  return {.m = static_cast<int>(product.m),
          .n = static_cast<int>(product.n),
          .k = static_cast<int>(product.k),
          .tiles_m = static_cast<u32>(tiles_m),
          .tiles_n = static_cast<u32>(tiles_n),
          .group_m = static_cast<u32>(ceil_div(tiles_m, groups)),
          .inner_batch = static_cast<u32>(product.batch.empty() ? 1 : product.batch.back()),
          .count = static_cast<u32>(tiles_m * tiles_n * product.batch_count())};
}

}  // namespace opkiln::matmul

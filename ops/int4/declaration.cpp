// int4_linear, which is linear over 4-bit codes, and pack_int4, which lays the codes out for it.
#include <algorithm>
#include <bit>
#include <cmath>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/reading.hpp"
#include "ops/int4/int4.hpp"
#include "ops/matmul/linear.hpp"

namespace opkiln::int4 {
namespace {

Extents packed_shape(std::int64_t features, std::int64_t k) {
  return {ceil_div(features, slab_rows), ceil_div(k, brick_columns), brick_bytes};
}

Parameter layout_parameter(const char* doc) {
  return {.name = "layout",
          .kind = ParameterKind::integer,
          .keyword_only = true,
          .default_value = std::int64_t{1},
          .doc = doc};
}

void check_layout(const Call& call) {
  const auto layout = call.get<std::int64_t>(call.op->slot_of("layout"));
  if (layout != 1) call.op->refuse(fmt::format("layout is {}, expected 1", layout));
}

// ---- pack_int4 ----------------------------------------------------------------------------------

void refine_packing(Inference& inference) {
  check_layout(inference.call);
  const Tensor& codes = inference.call.tensor(loose_slot);
  inference.results = {Tensor::fake(packed_shape(codes.size(0), codes.size(1)), DType::uint8)};
}

void packing_reference(const Problem& problem, const Call& host, std::size_t /*result*/,
                       std::int64_t row, std::span<const std::int64_t> columns, double* values) {
  const LooseCodes codes = loose_codes_of(host.tensor(loose_slot), host.tensor(loose_slot).data);
  const std::int64_t bricks = problem.tensor(packed_slot).size(1);
  for (const std::int64_t byte : columns) {
    *values++ = codes.packed(row / bricks, row % bricks, static_cast<int>(byte));
  }
}

Op declare_packing() {
  return {
      .name = "pack_int4",
      .doc =
          "Packs codes from 0 to 15, two to a byte, for `int4_linear`.\n"
          "The bytes are the same on every device and may be stored: a layout's number never\n"
          "changes its meaning. Shard a weight before packing it.",
      .axes = {{"features", false, "The rows of the weight."},
               {"k", false, "Its columns."},
               {"slabs", false, "features / 16, rounded up."},
               {"bricks", false, "k / 64, rounded up."},
               {"bytes", false, "512."}},
      .parameters = {{.name = "codes",
                      .shape = "features, k",
                      .dtypes = {DType::uint8},
                      .doc = "One code in each byte, whose high four bits are ignored."},
                     layout_parameter("The stored format to write. Only 1 exists.")},
      .results = {{.name = "packed",
                   .shape = "slabs, bricks, bytes",
                   .dtype = DType::uint8,
                   .doc = "The packed codes."}},
      .refine = refine_packing,
      .reference = packing_reference,
      .workloads = {{"smollm2-135m-qkv", {{"features", 960}, {"k", 576}}, {}, {}, DType::uint8},
                    {"llama-8b-down", {{"features", 4096}, {"k", 14336}}, {}, {}, DType::uint8}}};
}

// ---- int4_linear --------------------------------------------------------------------------------

bool divides_into_groups(std::int64_t k, std::int64_t groups) {
  return k == 32 * groups || k == 64 * groups || k == 128 * groups;
}

void refine_product(Inference& inference) {
  const Call& call = inference.call;
  check_layout(call);
  const std::int64_t k = call.tensor(x_slot).size(-1);
  const Tensor& scales = call.tensor(scales_slot);
  if (!divides_into_groups(k, scales.size(1))) {
    call.op->refuse(fmt::format("scales has {} groups for k = {}, expected groups of 32, 64 or 128",
                                scales.size(1), k));
  }
  const Extents expected = packed_shape(scales.size(0), k);
  if (call.tensor(codes_slot).shape != expected) {
    call.op->refuse(fmt::format("codes has shape {}, expected {}, as pack_int4 gives for [{}, {}]",
                                to_string(call.tensor(codes_slot).shape), to_string(expected),
                                scales.size(0), k));
  }
}

/// A kernel may round the weight to the dtype of x. A gate's error grows with the value.
Tolerance tolerance(const Problem& problem) {
  const auto bits = [](DType dtype) {
    if (dtype == DType::float32) return 14;
    return dtype == DType::float16 ? 10 : 7;
  };
  const int finer = bits(problem.results()[0].dtype) - bits(problem.tensor(x_slot).dtype);
  const double steps = problem.details<matmul::Settings>().epilogue.accumulators > 1 ? 8 : 2;
  return {.slack = std::ldexp(steps, std::max(finer, 0))};
}

/// The codes follow from the other axes, and so do the groups if k was changed without them.
void complete_example(const Workload& /*workload*/, Call& call) {
  const Tensor scales = call.tensor(scales_slot);
  const std::int64_t k = call.tensor(x_slot).size(-1);
  call.set("codes", Tensor::fake(packed_shape(scales.size(0), k), DType::uint8));
  if (divides_into_groups(k, scales.size(1))) return;
  const std::int64_t group = std::int64_t{1} << std::countr_zero(static_cast<unsigned>(k | 128));
  const Tensor fitting = Tensor::fake({scales.size(0), k / group}, scales.dtype);
  call.set("scales", fitting).set("zeros", fitting);
}

template <class Change>
void change_each(const Tensor& tensor, Change change) {
  for (std::int64_t row = 0; row < tensor.size(0); ++row) {
    for (std::int64_t column = 0; column < tensor.size(1); ++column) {
      const std::int64_t offset = (row * tensor.stride(0)) + (column * tensor.stride(1));
      store_element(static_cast<std::byte*>(tensor.data) + (offset * size_of(tensor.dtype)),
                    tensor.dtype, change(read_offset(tensor, offset)));
    }
  }
}

/// Uses all sixteen codes, centres the zeros among them and brings the products near one.
void make_valid(const Call& host, std::uint64_t /*seed*/) {
  const Tensor& packed = host.tensor(codes_slot);
  const auto codes = bricks_of<tile::u8>(packed, packed.data);
  for (std::int64_t slab = 0; slab < packed.size(0); ++slab) {
    for (std::int64_t brick = 0; brick < packed.size(1); ++brick) {
      for (int byte = 0; byte < brick_bytes; ++byte) {
        codes.at(slab, brick, byte) ^= static_cast<tile::u8>(codes.at(slab, brick, byte ^ 1) << 7);
      }
    }
  }
  const double unit = 0.2 / std::sqrt(static_cast<double>(host.tensor(x_slot).size(-1)));
  change_each(host.tensor(scales_slot), [&](double drawn) { return unit * (1 + (drawn / 4)); });
  change_each(host.tensor(zeros_slot), [](double drawn) { return 7.5 + drawn; });
}

Workload workload(const char* name, std::int64_t rows, std::int64_t features, std::int64_t k,
                  std::int64_t group, std::string_view fusion = {}) {
  Workload made{name,
                {{"rows", rows}, {"features", features}, {"k", k}, {"groups", k / group}},
                {},
                {{"constant_weight", true}}};
  if (fusion == "gated") {
    made.settings.emplace_back("gated", true);
  } else if (!fusion.empty()) {
    made.optional_tensors.emplace_back(fusion);
  }
  return made;
}

Op declare_product() {
  Op op = matmul::with_linear_epilogue(
      {.name = "int4_linear",
       .doc = "`linear` with the weight (codes - zeros) * scales, whose codes have four bits.\n"
              "Each group of 32, 64 or 128 columns of a row has a scale and a zero. A kernel may\n"
              "round the weight to the dtype of x. `constant_weight` covers all three tensors.",
       .axes = {{"packed", false, "The axes that pack_int4 gives."},
                {"groups", false, "k divided by 32, 64 or 128."}},
       .parameters =
           {{.name = "x", .shape = "rows..., k", .dtypes = floating_dtypes, .doc = "The rows."},
            {.name = "codes",
             .shape = "packed...",
             .dtypes = {DType::uint8},
             .doc = "What `pack_int4` made of the codes [features, k]."},
            {.name = "scales",
             .shape = "features, groups",
             .dtypes = floating_dtypes,
             .doc = "The step between two codes."},
            {.name = "zeros",
             .shape = "features, groups",
             .dtype_of = "scales",
             .doc = "The code that stands for 0. It need not be a whole number."}},
       .refine = refine_product,
       .reference = matmul::exact_product,
       .workloads = {workload("llama-8b-qkv-decode", 1, 6144, 4096, 128),
                     workload("llama-8b-gate-up-decode", 16, 28672, 4096, 128, "gated"),
                     workload("llama-8b-down-decode", 4, 4096, 14336, 128, "residual"),
                     workload("smollm2-135m-qkv-prefill", 512, 960, 576, 64),
                     workload("llama-8b-gate-up-prefill", 4096, 28672, 4096, 128, "gated")},
       .complete_example = complete_example,
       .make_valid = make_valid});
  op.parameters.push_back(layout_parameter("The one that the codes were packed in."));
  op.tolerance = tolerance;
  op.tuning_class = [product = op.tuning_class](const Problem& problem) {
    return fmt::format("{} group={}", product(problem), group_size(problem.call()));
  };
  return op;
}

}  // namespace

void register_ops(Registry& registry) {
  registry.add_op(declare_packing());
  registry.add_provider("pack_int4", provide_cuda_packing);
  registry.add_provider("pack_int4", provide_cpu_packing);
  registry.add_op(declare_product());
  registry.add_provider("int4_linear", provide_cuda_products);
  registry.add_provider("int4_linear", matmul::provide_general_kernel);
  registry.add_provider("int4_linear", matmul::provide_decoding_cpu_kernels);
}

}  // namespace opkiln::int4

// check_all runs every kernel that the processor supports, so the bfloat16 dot and AMX kernels are
// covered wherever they exist, behind the packing of each instruction set.
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <limits>
#include <string>
#include <vector>

#include "core/arithmetic.hpp"
#include "opkiln/harness.hpp"
#include "opkiln/plan.hpp"
#include "opkiln/registry.hpp"
#include "opkiln/selection.hpp"
#include "ops/matmul/cpu/tile.hpp"
#include "tests/each_simd_target.hpp"
#include "tests/support/allocations.hpp"

namespace opkiln {
namespace {

using namespace std::string_view_literals;

constexpr DType bf16 = DType::bfloat16;
constexpr DType fp8 = DType::float8_e4m3fn;
constexpr DType e8m0 = DType::float8_e8m0fnu;
constexpr DType dtypes[] = {bf16, DType::float16, DType::float32};

Tensor fake(const Extents& shape, DType dtype, const Extents& strides = {}) {
  return Tensor::fake(shape, dtype, strides, size_of(dtype));
}

Call matmul_of(const Tensor& a, const Tensor& b) {
  return Call(registry().op("matmul")).set("a", a).set("b", b);
}

Call linear_of(const Tensor& x, const Tensor& weight) {
  return Call(registry().op("linear")).set("x", x).set("weight", weight);
}

Call fp8_linear_of(const Tensor& x, const Tensor& weight, const Tensor& scales) {
  return Call(registry().op("fp8_linear"))
      .set("x", x)
      .set("weight", weight)
      .set("weight_scale", scales);
}

/// An int4 product if it has zeros, and otherwise an fp4 one.
Call packed_linear_of(const Tensor& x, const Tensor& scales, const Tensor* zeros = nullptr) {
  Call call(registry().op(zeros != nullptr ? "int4_linear" : "fp4_linear"));
  call.set("x", x).set("scales", scales);
  call.set("codes", fake(matmul::packed_shape({scales.size(0), x.size(-1)}), DType::uint8));
  if (zeros != nullptr) call.set("zeros", *zeros);
  return call;
}

/// Products with an fp8, an int4 and an fp4 weight, that have a scale for each `group` of a row.
std::vector<Call> quantised_linears(const Tensor& x, std::int64_t n, std::int64_t group) {
  const Extents groups{n, x.size(-1) / group};
  const Tensor zeros = fake(groups, DType::float16);
  return {fp8_linear_of(x, fake({n, x.size(-1)}, fp8), fake(groups, DType::float32)),
          packed_linear_of(x, fake(groups, bf16), &zeros),
          packed_linear_of(x, fake(groups, group == 16 ? fp8 : e8m0))};
}

std::vector<const Kernel*> kernels_for(const Call& call) {
  return kernels(Problem(call), Target::cpu());
}

void expect_every_kernel_passes(const Call& call) {
  const std::vector<CheckReport> reports = check_all(call, {.device = Device::cpu()});
  EXPECT_FALSE(reports.empty());
  for (const CheckReport& report : reports) {
    EXPECT_TRUE(report.passed) << report.kernel->metadata().name << " on "
                               << to_string(Problem(call)) << ": " << report.failure;
  }
}

/// The bytes of the dense result.
std::vector<std::byte> result_of(Call call, const Kernel& kernel) {
  const Tensor shape = Problem(call).results()[0];
  std::vector<std::byte> bytes(shape.numel() * size_of(shape.dtype));
  call.add_output(Tensor::view(bytes.data(), shape.dtype, shape.shape));
  const Plan plan(Problem(call), {.kernel = &kernel});
  std::vector<std::byte> workspace(plan.workspace_size(), std::byte{0xFF});
  plan.run(call, {.workspace = workspace.data(), .workspace_size = workspace.size()});
  return bytes;
}

/// The arithmetic of AMX and of the dot instruction, on any processor.
void multiply_pairs(const matmul::MicroKernel::Step& step) {
  const auto half = [](const float* cell, std::int64_t which) {
    return load_element(reinterpret_cast<const std::byte*>(cell) + (2 * which), bf16);
  };
  for (std::int64_t row = 0; row < step.rows; ++row) {
    for (std::int64_t column = 0; column < matmul::tile_step; ++column) {
      float& sum = step.sums[(row * matmul::packed_sums_stride) + column];
      double total = step.first ? 0 : sum;
      for (std::int64_t k = 0; k < 2 * round_up(step.cells, matmul::depth_step); ++k) {
        total += half(step.a + (row * matmul::packed_a_stride), k) *
                 half(step.b + (k / 2 * matmul::tile_step) + column, k % 2);
      }
      sum = static_cast<float>(total);
    }
  }
}

/// Runs a small product as one tile, on multiply_pairs.
class PairsKernel final : public CpuKernel {
 public:
  explicit PairsKernel(const Op& op) : CpuKernel({.name = "pairs", .op = op.name}) {}

  [[nodiscard]] double estimate(const Problem&, const Target&) const override { return 1; }
  [[nodiscard]] WorkspaceNeed workspace(const Problem&, const Target&) const override {
    return {.bytes = runner_.workspace_bytes()};
  }
  void run(const Problem& problem, const Bindings& bindings) const override {
    const matmul::Product product(problem);
    runner_.run(product, bindings, {0, 0, 0, product.m, product.n}, bindings.workspace, 0);
  }

 private:
  static constexpr std::int64_t step = matmul::tile_step;
  static constexpr matmul::MicroKernel micro_kernel{step, step, step, true, multiply_pairs};
  matmul::TileRunner runner_{{[](const matmul::Tile& tile) { sum_packed(tile, &micro_kernel); },
                              matmul::packed_scratch_floats, 2 * step, matmul::max_packed_columns},
                             2 * step,
                             2};
};

class CpuMatmul : public EachSimdTarget {
 protected:
  Tensor filled(const Extents& shape, DType dtype, double (*value)(double index)) {
    const std::int64_t count = Tensor::fake(shape, dtype).numel();
    auto& bytes = memory_.emplace_back(count * size_of(dtype));
    for (std::int64_t i = 0; i < count; ++i) {
      store_element(&bytes[i * size_of(dtype)], dtype, value(static_cast<double>(i)));
    }
    return Tensor::view(bytes.data(), dtype, shape);
  }
  Tensor varied(const Extents& shape, DType dtype) {
    return filled(shape, dtype, [](double i) { return std::sin(i * i); });
  }
  /// Bytes that take all 256 values in turn.
  Tensor every_byte(const Extents& shape, DType dtype) {
    Tensor bytes = filled(shape, DType::uint8, [](double i) { return std::fmod(i, 256); });
    bytes.dtype = dtype;
    return bytes;
  }

 private:
  std::deque<std::vector<std::byte>> memory_;
};

TEST_P(CpuMatmul, EveryRowCountOfAMicroKernel) {
  for (std::int64_t m = 1; m <= 33; ++m) {
    expect_every_kernel_passes(linear_of(fake({m, 70}, bf16), fake({37, 70}, bf16)));
  }
}

TEST_P(CpuMatmul, FourLayoutsAcrossTheEdgesOfTilesAndBlocks) {
  const std::int64_t shapes[][3] = {{1, 1, 1},      {2, 300, 33},  {45, 65, 513}, {290, 31, 17},
                                    {64, 128, 512}, {7, 19, 4111}, {5, 4500, 11}};
  for (const DType dtype : dtypes) {
    for (const auto& [m, n, k] : shapes) {
      for (const Tensor& a : {fake({m, k}, dtype), fake({k, m}, dtype).transposed()}) {
        expect_every_kernel_passes(matmul_of(a, fake({k, n}, dtype)));
        expect_every_kernel_passes(matmul_of(a, fake({n, k}, dtype).transposed()));
      }
    }
  }
}

TEST_P(CpuMatmul, OddZeroAndNegativeStrides) {
  const Extents layouts[] = {{-41, 1}, {1, -41}, {83, -2}, {-3, 127}, {0, 1}, {1, 0}, {0, 0}};
  for (const DType dtype : dtypes) {
    for (const Extents& strides : layouts) {
      const Tensor strided = fake({39, 39}, dtype, strides);
      const Tensor dense = fake({39, 39}, dtype);
      expect_every_kernel_passes(matmul_of(strided, dense));
      expect_every_kernel_passes(
          matmul_of(dense, strided).add_output(fake({39, 39}, dtype, {-2, 81})));
    }
  }
}

TEST_P(CpuMatmul, BatchesWithEveryKindOfOperandAndSeveralResults) {
  for (const std::int64_t k : {0, 50}) {
    Call call = matmul_of(fake({2, 1, 14, k}, bf16), fake({3, k, 270}, bf16));
    call.set("epilogue", "z = scale * acc + column; relu(z) * row, z - full, 2"sv)
        .set("out_dtype", DType::float16)
        .add_operand("scale", 0.25)
        .add_operand("column", fake({270}, DType::float32, {-3}))
        .add_operand("row", fake({3, 14, 1}, DType::float16))
        .add_operand("full", fake({2, 1, 14, 270}, bf16, {5000, 0, 1, 15}));
    expect_every_kernel_passes(call);
  }
}

TEST_P(CpuMatmul, AnEpilogueWithoutArithmeticNeedNotBeTheProduct) {
  for (const std::string_view text : {"c", "3", "acc, acc", "-acc"}) {
    Call call = matmul_of(fake({3, 20}, bf16), fake({20, 20}, bf16));
    expect_every_kernel_passes(call.set("epilogue", text).add_operand("c", fake({20}, bf16)));
  }
}

TEST_P(CpuMatmul, GatedWithBiasAndResidual) {
  for (const DType dtype : dtypes) {
    for (const Tensor& weight : {fake({602, 530}, dtype), fake({602, 530}, dtype, {1, 602})}) {
      Call call = linear_of(fake({13, 530}, dtype), weight).set("gated", true);
      call.set("bias", fake({602}, DType::float32, {2})).set("residual", fake({13, 301}, bf16));
      expect_every_kernel_passes(call);
    }
  }
}

TEST_P(CpuMatmul, LongSumsOfEqualTermsDoNotDrift) {
  for (const DType dtype : dtypes) {
    const Tensor a = filled({2, 65536}, dtype, [](double) { return 0.7; });
    const Tensor b = filled({3, 65536}, dtype, [](double) { return 0.011; });
    const Tensor along_n = Tensor::view(b.data, dtype, b.shape, {}, {1, 3});
    for (const Tensor& weight : {b, along_n}) {
      expect_every_kernel_passes(linear_of(a, weight).set("out_dtype", DType::float32));
    }
  }
}

TEST_P(CpuMatmul, BitsDependOnNeitherTheOtherRowsNorTheTiles) {
  const Tensor x = varied({270, 600}, bf16);
  const Tensor square = varied({600, 600}, bf16);
  for (const Tensor& weight : {square, square.transposed()}) {
    const Call whole = linear_of(x, weight).set("out_dtype", DType::float32);
    // One row and a few columns, which another number of threads might cut out as a tile.
    Call part = whole;
    Tensor row = Tensor::view(static_cast<std::byte*>(x.data) + (269 * 600 * 2), bf16, {1, 600});
    Tensor narrow = weight;
    narrow.shape[0] = 35;
    part.set("x", row).set("weight", narrow);
    for (const Kernel* kernel : kernels_for(whole)) {
      const std::vector<std::byte> expected = result_of(part, *kernel);
      const std::vector<std::byte> all = result_of(whole, *kernel);
      EXPECT_EQ(std::memcmp(&all[269 * 600 * 4], expected.data(), expected.size()), 0)
          << kernel->metadata().name;
    }
  }
}

TEST_P(CpuMatmul, ReadsNothingPastTheEndOfATensor) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  auto* pages = static_cast<std::byte*>(
      mmap(nullptr, 3 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  ASSERT_NE(pages, MAP_FAILED);
  ASSERT_EQ(mprotect(pages + (2 * page), page, PROT_NONE), 0);
  for (const DType dtype : dtypes) {
    const Tensor values = varied({35, 35}, dtype);
    const auto size = static_cast<std::size_t>(values.numel() * size_of(dtype));
    Tensor last = values;
    last.data = std::memcpy(pages + (2 * page) - size, values.data, size);
    for (const int axis : {-1, -2}) {
      const auto square = [&](const Tensor& each) {
        const Tensor turned = each.transposed(-1, axis);
        return linear_of(turned, turned).set("residual", turned);
      };
      for (const Kernel* kernel : kernels_for(square(last))) {
        EXPECT_EQ(result_of(square(last), *kernel), result_of(square(values), *kernel));
      }
    }
  }
  // Each tensor of a quantised weight in turn, whose last slab and last step are short.
  const Tensor scales = varied({35, 3}, bf16);
  const Tensor codes = every_byte({3, 1, 512}, DType::uint8);
  const Tensor x = varied({1, 48}, bf16);
  for (const Call& call : {fp8_linear_of(x, varied({35, 48}, fp8), varied({35, 1}, bf16)),
                           packed_linear_of(x, scales, &scales).set("codes", codes)}) {
    for (Slot slot = 0; slot < call.inputs.size(); ++slot) {
      if (call.find_tensor(slot) == nullptr) continue;
      Tensor last = call.tensor(slot);
      const auto size = static_cast<std::size_t>(last.numel() * size_of(last.dtype));
      last.data = std::memcpy(pages + (2 * page) - size, last.data, size);
      Call moved = call;
      moved.inputs[slot] = last;
      for (const Kernel* kernel : kernels_for(call)) {
        EXPECT_EQ(result_of(moved, *kernel), result_of(call, *kernel));
      }
    }
  }
  munmap(pages, 3 * page);
}

TEST_P(CpuMatmul, ARunAllocatesNothing) {
  Call call = linear_of(varied({40, 90}, bf16), varied({80, 90}, bf16)).set("gated", true);
  call.set("bias", varied({80}, bf16)).add_output(varied({40, 40}, bf16));
  for (const Kernel* kernel : kernels_for(call)) {
    const Plan plan(Problem(call), {.kernel = kernel});
    std::vector<std::byte> workspace(plan.workspace_size());
    const auto once = [&] {
      plan.run(call, {.workspace = workspace.data(), .workspace_size = workspace.size()});
    };
    once();  // The thread pool may start here.
    EXPECT_EQ(test::allocations_in(once), 0) << kernel->metadata().name;
  }
}

TEST_P(CpuMatmul, EveryRowCountOfAQuantisedWeight) {
  for (std::int64_t m = 1; m <= 17; ++m) {
    for (const std::int64_t group : {32, 64}) {
      for (const Call& call : quantised_linears(fake({m, 17 * group}, bf16), 19, group)) {
        expect_every_kernel_passes(call);
      }
    }
  }
}

TEST_P(CpuMatmul, GroupsOfAnySizeAcrossTheEdgesOfBricksAndBlocks) {
  const std::int64_t shapes[][2] = {{16, 16},   {4112, 16},  {4176, 48},  {4128, 96},
                                    {704, 704}, {4224, 128}, {8640, 2880}};
  for (const auto& [k, group] : shapes) {
    for (const std::int64_t m : {1, 3}) {
      // The second half of this weight starts inside a slab.
      for (Call& call : quantised_linears(fake({m, k}, DType::float32), 42, group)) {
        expect_every_kernel_passes(call.set("gated", true));
      }
    }
  }
}

TEST_P(CpuMatmul, Float8ScalesOfEveryDtypeAndBlock) {
  const Extents counts[] = {{1, 1}, {300, 1}, {3, 3}, {1, 330}, {300, 330}, {60, 10}, {2, 1}};
  for (const DType dtype : {bf16, DType::float16, DType::float32, e8m0}) {
    for (const Extents& count : counts) {
      Call call = fp8_linear_of(fake({2, 330}, fp8), fake({300, 330}, fp8), fake(count, dtype));
      expect_every_kernel_passes(call.set("x_scale", fake({2, count[1]}, dtype)));
    }
  }
}

TEST_P(CpuMatmul, QuantisedWeightsWithAnyStrides) {
  const Tensor x = fake({2, 192}, DType::float16, {1, -3});
  for (const Extents& strides : {Extents{1, 40}, {-7, 1}, {0, 1}, {1, 0}, {13, -2}}) {
    const Tensor scales = fake({40, 6}, bf16, strides);
    const Tensor zeros = fake({40, 6}, DType::float32);
    for (const Extents& apart : {Extents{-1600, 513, 1}, {512, -1536, 1}, {1, 3, 9}}) {
      const Tensor codes = fake({3, 3, 512}, DType::uint8, apart);
      expect_every_kernel_passes(packed_linear_of(x, scales, &zeros).set("codes", codes));
    }
    for (const Extents& apart : {Extents{-193, 1}, {1, 40}}) {
      expect_every_kernel_passes(fp8_linear_of(x, fake({40, 192}, fp8, apart), scales));
    }
  }
}

TEST_P(CpuMatmul, EveryFloat8CodeIsExactAtEveryPosition) {
  const Tensor one = filled({1, 1}, DType::float32, [](double) { return 1.0; });
  // Row i holds the codes from i on, so those near 127 and 255 hold a NaN.
  const Tensor weight = Tensor::view(every_byte({288}, fp8).data, fp8, {256, 32}, {}, {1, 1});
  const Tensor x =
      filled({32, 32}, DType::float32, [](double i) { return std::fmod(i, 33) == 0 ? 1.0 : 0.0; });
  for (const CheckReport& report : check_all(fp8_linear_of(x, weight, one))) {
    EXPECT_TRUE(report.passed) << report.failure;
    EXPECT_EQ(report.max_absolute_error, 0) << report.kernel->metadata().name;
  }
}

TEST_P(CpuMatmul, EveryOneByteScaleNanIncluded) {
  for (const std::int64_t m : {1, 2}) {
    const Tensor x = filled({m, 32}, DType::float32, [](double i) { return i == 3 ? 0x1p-4 : 0; });
    // The codes stand for 0.5, which not even the largest scale takes past float32.
    const Tensor codes = filled({16, 1, 512}, DType::uint8, [](double) { return 17.0; });
    for (const DType dtype : {fp8, e8m0}) {
      const Call call = packed_linear_of(x, every_byte({256, 1}, dtype)).set("codes", codes);
      for (const CheckReport& report : check_all(call)) {
        EXPECT_TRUE(report.passed) << report.failure;
        EXPECT_EQ(report.max_absolute_error, 0) << report.kernel->metadata().name;
      }
    }
  }
}

TEST_P(CpuMatmul, ANanScaleReachesOnlyItsOwnRow) {
  // The last brick is half padding, whose scale would be the next row's first.
  const Tensor scales = filled({32, 3}, bf16, [](double i) {
    return std::fmod(i, 7) == 0 ? std::numeric_limits<double>::quiet_NaN() : 0.5;
  });
  const Tensor zeros = varied({32, 3}, bf16);
  for (const std::int64_t m : {1, 2}) {
    for (const Tensor* given : {&zeros, static_cast<const Tensor*>(nullptr)}) {
      Call call = packed_linear_of(varied({m, 96}, bf16), scales, given);
      expect_every_kernel_passes(call.set("codes", every_byte({2, 2, 512}, DType::uint8)));
    }
  }
}

TEST_P(CpuMatmul, QuantisedWeightsPackAsBfloat16Pairs) {
  for (Call& call : quantised_linears(fake({34, 560}, bf16), 70, 16)) {
    const PairsKernel kernel(*call.op);
    const CheckReport report =
        check(call.set("gated", true), {.kernel = &kernel, .device = Device::cpu()});
    EXPECT_TRUE(report.passed) << call.op->name << ": " << report.failure;
  }
}

TEST_P(CpuMatmul, QuantisedBitsOfTheGeneralKernelDependOnNoOtherRow) {
  const Tensor x = varied({37, 608}, bf16);
  const Tensor last =
      Tensor::view(static_cast<std::byte*>(x.data) + (36 * 608 * 2), bf16, {1, 608});
  const Tensor scales = varied({48, 19}, bf16);
  const Tensor codes = every_byte({3, 10, 512}, DType::uint8);
  for (Call call : {fp8_linear_of(x, varied({48, 608}, fp8), scales),
                    packed_linear_of(x, scales, &scales).set("codes", codes)}) {
    const Kernel& general = find_kernel(*call.op, Target::cpu(), "cpu_general");
    const std::vector<std::byte> all = result_of(call.set("out_dtype", DType::float32), general);
    const std::vector<std::byte> alone = result_of(call.set("x", last), general);
    EXPECT_EQ(std::memcmp(&all[36 * 48 * 4], alone.data(), alone.size()), 0) << call.op->name;
  }
}

OPKILN_ON_EACH_SIMD_TARGET(CpuMatmul);

TEST(CpuMatmulSelection, FewRowsStreamAndManyArePacked) {
  const auto best = [](std::int64_t m, const Tensor& b) {
    return kernels_for(matmul_of(fake({m, 4096}, b.dtype), b)).front()->metadata().name;
  };
  const Tensor b = fake({4096, 4096}, DType::float32);
  EXPECT_EQ(best(1, b.transposed()), "cpu_stream_k");
  EXPECT_EQ(best(1, b), "cpu_stream_n");
  EXPECT_EQ(best(512, b.transposed()), "cpu_general");
}

TEST(CpuMatmulSelection, FewRowsStreamAQuantisedWeight) {
  for (const std::int64_t m : {1, 8, 512}) {
    for (const Call& call : quantised_linears(fake({m, 4096}, DType::float16), 4096, 32)) {
      EXPECT_EQ(kernels_for(call).front()->metadata().name,
                m <= 8 ? "cpu_stream_k" : "cpu_general");
    }
  }
}

TEST(CpuMatmulSelection, Bfloat16KernelsAreOfferedExactlyWhereTheyCanRun) {
  const auto offered = [](std::string_view name, DType dtype) {
    return std::ranges::any_of(kernels_for(linear_of(fake({9, 9}, dtype), fake({9, 9}, dtype))),
                               [&](const Kernel* each) { return each->metadata().name == name; });
  };
  EXPECT_EQ(offered("cpu_amx", bf16), matmul::amx_micro_kernel() != nullptr);
  EXPECT_EQ(offered("cpu_bf16_dot", bf16), matmul::bfloat16_dot_micro_kernel() != nullptr);
  EXPECT_FALSE(offered("cpu_amx", DType::float16));
  EXPECT_FALSE(offered("cpu_bf16_dot", DType::float32));
}

TEST(CpuMatmulSelection, ASmallerCallNeedsNoMoreWorkspace) {
  const auto call_of = [](std::int64_t m, std::int64_t b_count) {
    return matmul_of(fake({6, m, 64}, bf16), fake({b_count, 64, 96}, bf16));
  };
  for (const Kernel* kernel : kernels_for(call_of(1, 6))) {
    const auto bytes = [&](const Call& call) {
      return workspace_need(*kernel, Problem(call), Target::cpu()).bytes;
    };
    for (std::int64_t m = 1; m < 300; ++m) {
      EXPECT_LE(bytes(call_of(m, 6)), bytes(call_of(m + 1, 6)));
      EXPECT_LE(bytes(call_of(m, 1)), bytes(call_of(m, 6)));
    }
  }
}

TEST(MatmulTuning, ReachesALinearWithTheSameProductAndNoOther) {
  const Tensor x = fake({1, 1096}, DType::float32);
  const Tensor weight = fake({344, 1096}, DType::float32);
  const Call biased = linear_of(x, weight).set("bias", fake({344}, DType::float32));
  const auto first = [](const Call& call) { return kernels_for(call).front()->metadata().name; };
  ASSERT_NE(first(biased), "cpu_general");

  const Problem tuned(matmul_of(x, weight.transposed()));
  prefer_kernel(tuned, Target::cpu(), find_kernel(tuned.op(), Target::cpu(), "cpu_general"));
  EXPECT_EQ(first(biased), "cpu_general");
  EXPECT_NE(first(linear_of(x, fake({352, 1096}, DType::float32))), "cpu_general");
}

}  // namespace
}  // namespace opkiln

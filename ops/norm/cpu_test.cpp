#include <gtest/gtest.h>
#include <sys/mman.h>

#include <cmath>
#include <cstring>
#include <deque>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "opkiln/plan.hpp"
#include "opkiln/registry.hpp"
#include "opkiln/selection.hpp"
#include "tests/each_simd_target.hpp"

namespace opkiln {
namespace {

constexpr DType dtypes[] = {DType::bfloat16, DType::float16, DType::float32};
constexpr const char* ops[] = {"rms_norm", "add_rms_norm", "layer_norm"};

std::byte* address(const Tensor& tensor, std::int64_t row, std::int64_t column) {
  return static_cast<std::byte*>(tensor.data) +
         ((tensor.row_offset(row) + (column * tensor.stride(-1))) * size_of(tensor.dtype));
}

/// In row-major order.
std::vector<double> values_of(const Tensor& tensor) {
  std::vector<double> values(tensor.numel());
  const std::int64_t width = tensor.size(-1);
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    values[i] = load_element(address(tensor, i / width, i % width), tensor.dtype);
  }
  return values;
}

Tensor rows_of(Tensor tensor, std::int64_t first, std::int64_t count) {
  tensor.data = address(tensor, first, 0);
  tensor.shape[0] = count;
  return tensor;
}

/// The tensors of any of the three ops.
struct Inputs {
  Tensor x;
  Tensor residual;
  std::optional<Tensor> weight;
  std::optional<Tensor> bias;
  double weight_offset = 0;
};

Call call_of(const std::string& op, const Inputs& inputs, const Tensor& y, const Tensor& sum = {}) {
  Call call(registry().op(op));
  call.set("x", inputs.x).set("weight", argument_from(inputs.weight)).set("eps", 1e-5);
  call.add_output(y);
  if (op == "layer_norm") return call.set("bias", argument_from(inputs.bias));
  if (op == "add_rms_norm") call.set("residual", inputs.residual).add_output(sum);
  return call.set("weight_offset", inputs.weight_offset);
}

/// Keeps the exact values of one row of each result.
struct ExactRow final : ExactValues {
  void set(Slot slot, std::int64_t /*index*/, double value) override {
    results[slot - first_result_slot].push_back(value);
  }

  std::vector<double> results[2];
};

/// Within one step of the dtype, plus a quarter step of the row's usual size.
void expect_close_to_reference(const Call& call) {
  const Problem problem(call);
  const std::int64_t width = call.outputs[0].size(-1);
  for (std::int64_t row = 0; row < call.outputs[0].numel() / width; ++row) {
    ExactRow exact_row;
    call.op->reference.run(problem, call, row, std::array<std::int64_t, 1>{}, exact_row);
    for (std::size_t result = 0; result < call.outputs.size(); ++result) {
      const Tensor& out = call.outputs[result];
      const std::vector<double>& exact = exact_row.results[result];
      ASSERT_EQ(std::ssize(exact), width);
      const double step = out.dtype == DType::bfloat16  ? 0x1p-7
                          : out.dtype == DType::float16 ? 0x1p-10
                                                        : 0x1p-14;
      double squares = 0;
      for (const double value : exact) squares += value * value;
      const double usual = std::sqrt(squares / static_cast<double>(width));
      for (std::int64_t i = width - 1; i >= 0; i -= 1 + (width / 20000)) {
        ASSERT_NEAR(load_element(address(out, row, i), out.dtype), exact[i],
                    step * (std::abs(exact[i]) + (usual / 4)))
            << to_string(problem) << " at " << row << ", " << i;
      }
    }
  }
}

class CpuNorm : public EachSimdTarget {
 protected:
  /// At an odd multiple of the element size, with NaN in and around it.
  Tensor blank(DType dtype, const Extents& shape, const Extents& strides = {}) {
    const ByteRange range = Tensor::fake(shape, dtype, strides).byte_range();
    auto& bytes = memory_.emplace_back(range.end - range.begin + 128, std::byte{0xFF});
    return Tensor::view(&bytes[size_of(dtype) - range.begin], dtype, shape, {}, strides);
  }

  Tensor random(DType dtype, const Extents& shape, const Extents& strides = {}, double mean = 0) {
    const Tensor tensor = blank(dtype, shape, strides);
    std::uniform_real_distribution<double> spread(mean - 1, mean + 1);
    for (std::int64_t row = 0; row < tensor.numel() / shape.back(); ++row) {
      for (std::int64_t column = 0; column < shape.back(); ++column) {
        store_element(address(tensor, row, column), dtype, spread(generator_));
      }
    }
    return tensor;
  }

  Tensor copy_of(const Tensor& tensor, const Extents& strides = {}) {
    const Tensor copy = blank(tensor.dtype, tensor.shape, strides);
    const std::int64_t width = tensor.size(-1);
    for (std::int64_t i = 0; i < tensor.numel(); ++i) {
      std::memcpy(address(copy, i / width, i % width), address(tensor, i / width, i % width),
                  size_of(tensor.dtype));
    }
    return copy;
  }

  Inputs random_inputs(DType dtype, const Extents& shape, const Extents& strides = {}) {
    return {random(dtype, shape, strides), random(dtype, shape, strides),
            random(dtype, {shape.back()}), random(dtype, {shape.back()})};
  }

  /// Into fresh outputs, which the call that comes back holds.
  Call ran(const std::string& op, const Inputs& inputs, const Extents& strides = {}) {
    const Tensor& x = inputs.x;
    const Call call =
        call_of(op, inputs, blank(x.dtype, x.shape, strides), blank(x.dtype, x.shape, strides));
    run(call);
    return call;
  }

  std::vector<double> y_of(const std::string& op, const Inputs& inputs) {
    return values_of(ran(op, inputs).outputs[0]);
  }

  /// Bytes that no longer hold what `blank` put there, over all tensors.
  [[nodiscard]] std::int64_t written_bytes() const {
    std::int64_t count = 0;
    for (const auto& bytes : memory_) {
      for (const std::byte byte : bytes) count += static_cast<int>(byte != std::byte{0xFF});
    }
    return count;
  }

 private:
  std::deque<std::vector<std::byte>> memory_;
  std::mt19937 generator_;
};
OPKILN_ON_EACH_SIMD_TARGET(CpuNorm);

TEST_P(CpuNorm, MatchesTheReferenceAtAnyWidth) {
  for (const DType dtype : dtypes) {
    for (const std::int64_t width : {1, 2, 15, 16, 17, 63, 65, 1536, 4096, 4097, 9001}) {
      const Inputs inputs = random_inputs(dtype, {2, width});
      for (const char* op : ops) expect_close_to_reference(ran(op, inputs));
    }
  }
}

TEST_P(CpuNorm, WeightAndBiasAreEachOptionalAndOfAnyDtypeAndStride) {
  std::vector<std::optional<Tensor>> choices{std::nullopt};
  for (const DType dtype : dtypes) {
    for (const std::int64_t stride : {1, 0, -2}) {
      choices.emplace_back(random(dtype, {37}, {stride}));
    }
  }
  for (const DType dtype : dtypes) {
    Inputs inputs = random_inputs(dtype, {2, 37});
    inputs.weight_offset = 1;
    for (const auto& weight : choices) {
      inputs.weight = weight;
      expect_close_to_reference(ran("rms_norm", inputs));
      expect_close_to_reference(ran("add_rms_norm", inputs));
      for (const auto& bias : choices) {
        inputs.bias = bias;
        expect_close_to_reference(ran("layer_norm", inputs));
      }
    }
  }
}

TEST_P(CpuNorm, EveryLayoutGivesTheSameBits) {
  constexpr std::int64_t n = 4111;
  const Extents shape{2, 2, n};
  const Extents layouts[] = {{1, 2, 4}, {-2 * n, n, -1}, {5 * n, 2 * n, 1}, {0, n, 1}, {2, 1, 0}};
  for (const DType dtype : {DType::bfloat16, DType::float32}) {
    for (const Extents& strides : layouts) {
      const Inputs strided = random_inputs(dtype, shape, strides);
      const Inputs packed{copy_of(strided.x), copy_of(strided.residual), strided.weight,
                          strided.bias};
      for (const char* op : ops) {
        const Call expected = ran(op, packed);
        const Call actual = ran(op, strided, {-1, 2, -5});
        for (std::size_t result = 0; result < actual.outputs.size(); ++result) {
          ASSERT_EQ(values_of(actual.outputs[result]), values_of(expected.outputs[result]))
              << op << " with strides " << to_string(strides);
        }
      }
    }
  }
}

TEST_P(CpuNorm, ARowDoesNotDependOnItsBatch) {
  const Inputs whole = random_inputs(DType::float32, {130, 531});
  for (const char* op : ops) {
    const Tensor y = ran(op, whole).outputs[0];
    for (const std::int64_t count : {1, 7, 70}) {
      const Inputs part{rows_of(whole.x, 60, count), rows_of(whole.residual, 60, count),
                        whole.weight, whole.bias};
      EXPECT_EQ(y_of(op, part), values_of(rows_of(y, 60, count))) << op;
    }
  }
}

TEST_P(CpuNorm, TheFusedAddEqualsTheTwoStepsEvenInPlace) {
  constexpr std::int64_t n = 4111;
  for (const DType dtype : dtypes) {
    const Inputs inputs = random_inputs(dtype, {2, n});
    const Call apart = ran("add_rms_norm", inputs);
    const std::vector<double> y = values_of(apart.outputs[0]);
    EXPECT_EQ(y, y_of("rms_norm", {.x = apart.outputs[1], .weight = inputs.weight}));
    for (const Extents& strides : {Extents{n, 1}, Extents{1, 2}}) {
      for (const bool swapped : {false, true}) {
        const Inputs own{copy_of(inputs.x, strides), copy_of(inputs.residual), inputs.weight};
        const Call call = swapped ? call_of("add_rms_norm", own, own.residual, own.x)
                                  : call_of("add_rms_norm", own, own.x, own.residual);
        run(call);
        EXPECT_EQ(values_of(call.outputs[0]), y);
        EXPECT_EQ(values_of(call.outputs[1]), values_of(apart.outputs[1]));
      }
    }
  }
}

TEST_P(CpuNorm, ALoneRowsOutputMayReplaceTheWeight) {
  for (const std::size_t result : {0, 1}) {
    const Inputs inputs = random_inputs(DType::float32, {4111});
    const Call apart = ran("add_rms_norm", inputs);
    Call call = call_of("add_rms_norm", inputs, inputs.x, inputs.residual);
    call.outputs[result] = *inputs.weight;
    run(call);
    EXPECT_EQ(values_of(call.outputs[0]), values_of(apart.outputs[0]));
    EXPECT_EQ(values_of(call.outputs[1]), values_of(apart.outputs[1]));
  }
}

TEST_P(CpuNorm, WorksInPlace) {
  for (const char* op : {"rms_norm", "layer_norm"}) {
    for (const Extents& strides : {Extents{4111, 1}, Extents{1, -2}}) {
      const Inputs inputs = random_inputs(DType::float16, {2, 4111}, strides);
      const std::vector<double> expected = y_of(op, inputs);
      run(call_of(op, inputs, inputs.x));
      EXPECT_EQ(values_of(inputs.x), expected) << op;
    }
  }
}

TEST_P(CpuNorm, WritesNothingAroundItsOutputs) {
  const Inputs inputs = random_inputs(DType::bfloat16, {3, 21});
  const std::int64_t before = written_bytes();
  for (const char* op : ops) {
    for (const Extents& strides : {Extents{40, 1}, Extents{50, 2}}) {
      const Call call = ran(op, inputs, strides);
      for (const Tensor& out : call.outputs) {
        for (int i = 0; i < 3 * 21; ++i) std::memset(address(out, i / 21, i % 21), 0xFF, 2);
      }
      EXPECT_EQ(written_bytes(), before) << op;
    }
  }
}

TEST_P(CpuNorm, NanStaysInItsRow) {
  for (const DType dtype : dtypes) {
    for (const char* op : ops) {
      const Inputs inputs = random_inputs(dtype, {3, 21});
      const std::vector<double> clean = y_of(op, inputs);
      store_element(address(inputs.x, 1, 0), dtype, NAN);
      const std::vector<double> y = y_of(op, inputs);
      for (int i = 0; i < 3 * 21; ++i) {
        ASSERT_TRUE(i / 21 == 1 ? std::isnan(y[i]) : y[i] == clean[i]) << op << " at " << i;
      }
    }
  }
}

TEST_P(CpuNorm, StaysAccurateOverFourMillionElementsWithALargeMean) {
  const Inputs inputs{.x = random(DType::float32, {1, (1 << 22) + 3}, {}, 10000)};
  expect_close_to_reference(ran("rms_norm", inputs));
  expect_close_to_reference(ran("layer_norm", inputs));
}

TEST_P(CpuNorm, AConstantRowCentresToExactlyZero) {
  const Inputs inputs{.x = random(DType::float32, {3, 5001}, {1, 0}, 100)};
  EXPECT_EQ(y_of("layer_norm", inputs), std::vector<double>(3 * 5001, 0));
}

TEST_P(CpuNorm, ReachesPastTwoToThe32Elements) {
  constexpr std::int64_t far = (std::int64_t{1} << 32) + 8;
  constexpr std::size_t size = 2 * (far + 8);
  void* sparse = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (sparse == MAP_FAILED) GTEST_SKIP() << "cannot reserve 8 GiB of address space";
  for (const Extents& strides : {Extents{far, 1}, Extents{1, far}}) {
    const Inputs inputs{.x = Tensor::view(sparse, DType::float16, {2, 2}, {}, strides)};
    for (int i = 0; i < 4; ++i) store_element(address(inputs.x, i / 2, i % 2), DType::float16, i);
    expect_close_to_reference(ran("rms_norm", inputs));
  }
  munmap(sparse, size);
}

TEST(CpuNormSelection, PrefersTheContiguousKernelWhereItApplies) {
  const auto chosen = [](const char* op, const Extents& strides) {
    const Tensor x = Tensor::fake({4, 64}, DType::bfloat16, strides);
    const Problem problem(call_of(op, {x, x}, x, x));
    const KernelMetadata& metadata = select_kernel(problem, Target::cpu()).metadata();
    EXPECT_TRUE(metadata.batch_invariant);
    return metadata.name;
  };
  for (const char* op : ops) {
    EXPECT_EQ(chosen(op, {100, 1}), "cpu_rows");
    EXPECT_EQ(chosen(op, {1, 4}), "cpu_general");
  }
}

}  // namespace
}  // namespace opkiln

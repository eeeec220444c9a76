#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "opkiln/harness.hpp"
#include "opkiln/options.hpp"
#include "opkiln/plan.hpp"
#include "opkiln/registry.hpp"
#include "opkiln/selection.hpp"
#include "tests/each_simd_target.hpp"
#include "tests/support/allocations.hpp"
#include "tests/support/process.hpp"

namespace opkiln {
namespace {

constexpr DType f32 = DType::float32;
constexpr DType dtypes[] = {DType::bfloat16, DType::float16, f32};

struct Sizes {
  std::int64_t sq;
  std::int64_t sk;
  std::int64_t heads = 2;
  std::int64_t kv_heads = 1;
  std::int64_t d = 16;
  std::int64_t dv = d;
  std::int64_t batch = 1;
};

Tensor slice(Tensor tensor, int axis, std::int64_t first, std::int64_t count) {
  tensor.data =
      static_cast<std::byte*>(tensor.data) + (first * tensor.stride(axis) * size_of(tensor.dtype));
  tensor.shape[axis] = count;
  return tensor;
}

template <class Value>
void fill(const Tensor& tensor, Value value) {
  for (std::int64_t i = 0; i < tensor.numel(); ++i) {
    const std::int64_t width = tensor.size(-1);
    const std::int64_t offset = tensor.row_offset(i / width) + (i % width * tensor.stride(-1));
    store_element(static_cast<std::byte*>(tensor.data) + (offset * size_of(tensor.dtype)),
                  tensor.dtype, value());
  }
}

void poison(const Tensor& tensor) {
  fill(tensor, [] { return NAN; });
}

Call call_of(const char* op, const Tensor& q, const Tensor& k, const Tensor& v) {
  Call call(registry().op(op));
  call.inputs[0] = q;
  call.inputs[1] = k;
  call.inputs[2] = v;
  return call.set("return_lse", true);
}

const Kernel& kernel_named(const Call& call, const std::string& name) {
  for (const Kernel* kernel : kernels(Problem(call), Target::cpu())) {
    if (kernel->metadata().name == name) return *kernel;
  }
  throw std::invalid_argument("no kernel " + name);
}

void expect_every_kernel_passes(const Call& call) {
  const std::vector<CheckReport> reports = check_all(call, {.device = Device::cpu()});
  EXPECT_EQ(reports.size(), 2);
  for (const CheckReport& report : reports) {
    EXPECT_TRUE(report.passed) << report.kernel->metadata().name << " on "
                               << to_string(Problem(call)) << ": " << report.failure;
  }
}

/// The bytes of the dense output and of the log-sum-exp.
std::vector<std::string> results_of(Call call, const std::string& kernel) {
  const Problem inferred(call);
  std::vector<std::string> results(2);
  for (std::size_t i = 0; i < results.size(); ++i) {
    const Tensor result = inferred.results()[i];
    results[i].resize(result.numel() * size_of(result.dtype), '\xFF');
    call.add_output(Tensor::view(results[i].data(), result.dtype, result.shape));
  }
  const Plan plan(Problem(call), {.kernel = &kernel_named(call, kernel)});
  std::vector<std::byte> workspace(plan.workspace_size(), std::byte{0xFF});
  plan.run(call, {.workspace = workspace.data(), .workspace_size = workspace.size()});
  return results;
}

/// Of each result's `whole` equal pieces, `count` from `first` on.
std::vector<std::string> pieces_of(std::vector<std::string> results, std::size_t first,
                                   std::size_t count, std::size_t whole) {
  for (std::string& bytes : results)
    bytes = bytes.substr(bytes.size() / whole * first, bytes.size() / whole * count);
  return results;
}

class CpuAttention : public EachSimdTarget {
 protected:
  /// At an odd multiple of the element size, with NaN around it.
  Tensor random(DType dtype, const Extents& shape, const Extents& strides = {}) {
    const Tensor tensor = blank(dtype, shape, strides);
    fill(tensor, [&] { return (static_cast<double>(generator_() % 4096) / 1024) - 2; });
    return tensor;
  }

  Tensor indices(const std::vector<int>& values, const Extents& shape = {}) {
    const Tensor tensor = blank(DType::int32, shape.empty() ? Extents{std::ssize(values)} : shape);
    std::memcpy(tensor.data, values.data(), values.size() * sizeof(int));
    return tensor;
  }

  Call dense(const Sizes& n, DType dtype = f32) {
    return call_of("attention", random(dtype, {n.batch, n.sq, n.heads, n.d}),
                   random(dtype, {n.batch, n.sk, n.kv_heads, n.d}),
                   random(dtype, {n.batch, n.sk, n.kv_heads, n.dv}));
  }

  /// Sequences of any length over a small cache, whose pages they all share.
  Call paged(const std::vector<int>& q_lens, const std::vector<int>& kv_lens, const Sizes& n) {
    constexpr int pages = 7;
    constexpr int page_size = 12;
    const std::int64_t longest = 1 + (std::ranges::max(kv_lens) / page_size);
    std::vector<int> table(kv_lens.size() * longest);
    for (int& page : table) page = static_cast<int>(generator_() % pages);
    std::vector<int> offsets{0};
    for (const int length : q_lens) offsets.push_back(offsets.back() + length);
    return call_of("paged_attention", random(f32, {offsets.back(), n.heads, n.d}),
                   random(f32, {pages, page_size, n.kv_heads, n.d}),
                   random(f32, {pages, page_size, n.kv_heads, n.dv}))
        .set("page_table", indices(table, {std::ssize(kv_lens), longest}))
        .set("kv_lens", indices(kv_lens))
        .set("q_offsets", indices(offsets));
  }

 private:
  Tensor blank(DType dtype, const Extents& shape, const Extents& strides = {}) {
    const ByteRange range = Tensor::fake(shape, dtype, strides).byte_range();
    auto& bytes = memory_.emplace_back(range.end - range.begin + 128, std::byte{0xFF});
    return Tensor::view(&bytes[size_of(dtype) - range.begin], dtype, shape, {}, strides);
  }

  std::deque<std::vector<std::byte>> memory_;
  std::mt19937 generator_;
};
OPKILN_ON_EACH_SIMD_TARGET(CpuAttention);

TEST_P(CpuAttention, MatchesTheReferenceAtAnyWidth) {
  for (const DType dtype : dtypes) {
    for (const auto& [d, dv] : {std::pair{0, 3}, {3, 0}, {1, 1}, {19, 7}, {32, 80}}) {
      for (const std::int64_t sq : {1, 9}) {
        expect_every_kernel_passes(dense({.sq = sq, .sk = 21, .d = d, .dv = dv}, dtype));
      }
    }
  }
}

TEST_P(CpuAttention, MatchesTheReferenceAtAnyHeadRatio) {
  for (const std::int64_t group : {1, 2, 3, 4, 5, 6, 7, 15, 16, 33}) {
    expect_every_kernel_passes(dense({.sq = 1, .sk = 19, .heads = 5 * group, .kv_heads = 5}));
  }
}

TEST_P(CpuAttention, MasksHoldAcrossBlocksAndParts) {
  for (const auto& [sq, sk] : {std::pair{3, 0}, {5, 2}, {40, 9}, {20, 110}, {4, 600}, {9, 600}}) {
    for (const std::int64_t window : {0, 1, 13, 550}) {
      expect_every_kernel_passes(
          dense({.sq = sq, .sk = sk, .d = 3}).set("causal", true).set("window", window));
    }
  }
}

TEST_P(CpuAttention, SpansMasksAndTwoSidedWindowsHoldAcrossBlocksAndParts) {
  for (const auto& [sq, sk] : {std::pair{40, 9}, {20, 110}, {4, 600}, {70, 600}}) {
    std::vector<int> spans;
    for (int i = 0; i < sq; ++i) spans.insert(spans.end(), {i % 2 * (sk - 9), (i * 37 % sk) + 5});
    Call call = dense({.sq = sq, .sk = sk, .d = 3});
    expect_every_kernel_passes(Call(call).set("window", std::int64_t{13}));
    expect_every_kernel_passes(call.set("spans", indices(spans, {1, sq, 2})));
    expect_every_kernel_passes(call.set("mask", random(DType::float16, {1, sq, 2, 101})));
  }
}

TEST_P(CpuAttention, GathersSlotsFromSplitCaches) {
  std::vector<int> slots(1200);
  for (int i = 0; i < 1200; ++i) slots[i] = i % 400 < 200 ? -1 : (i * 7 % 90) - 3;
  for (const auto& [dk, d_rope] : {std::pair{16, 0}, {43, 5}, {1, 15}}) {
    Call call = call_of("sparse_attention", random(f32, {2, 4, dk + d_rope}),
                        random(f32, {7, 12, 2, dk}), random(f32, {7, 12, 2, 9}));
    if (d_rope > 0) call.set("k_rope_cache", random(f32, {7, 12, 2, d_rope}));
    expect_every_kernel_passes(call.set("slots", indices(slots, {2, 600})));
  }
}

TEST_P(CpuAttention, AppliesScalesSoftcapAndSinks) {
  const Call call = paged({1, 9, 2, 1}, {600, 100, 1, 0}, {.d = 4})
                        .set("k_scale", random(DType::bfloat16, {1}))
                        .set("v_scale", -3.0);
  for (const double scale : {0.0, -0.7, 9.0}) {
    expect_every_kernel_passes(Call(call).set("scale", scale).set("softcap", 0.0));
    expect_every_kernel_passes(Call(call)
                                   .set("scale", scale)
                                   .set("softcap", 2.5)
                                   .set("sinks", random(DType::float16, {2})));
  }
}

TEST_P(CpuAttention, ReadsAndWritesAnyLayout) {
  for (const std::int64_t sq : {2, 9}) {
    for (const Extents& strides :
         {Extents{0, 16, 400, 1}, Extents{1, -2, 50, 200}, Extents{3, 1, 0, -30}}) {
      const auto strided = [&](std::int64_t rows, std::int64_t heads) {
        return random(DType::bfloat16, {2, rows, heads, 16}, strides);
      };
      Call call = call_of("attention", strided(sq, 4), strided(20, 2), strided(20, 2));
      call.add_output(random(DType::bfloat16, {2, sq, 4, 16}, {1, 8, 2, -80}));
      expect_every_kernel_passes(call.add_output(random(f32, {2, sq, 4}, {-1, 2, 20})));
    }
  }
}

TEST_P(CpuAttention, TakesMoreSequencesAndPartsThanRunAtOnce) {
  expect_every_kernel_passes(dense({.sq = 1, .sk = 2, .d = 2, .batch = 300}));
  // Each of these alone has more than half of the partials. Alone is also how each must come out.
  const Call call = dense({.sq = 1, .sk = 513, .heads = 1100, .d = 1, .batch = 3});
  const std::vector<std::string> together = results_of(call, "cpu_adaptive");
  for (int i = 0; i < 3; ++i) {
    const auto own = [&](Slot slot) { return slice(call.tensor(slot), 0, i, 1); };
    EXPECT_EQ(results_of(call_of("attention", own(0), own(1), own(2)), "cpu_adaptive"),
              pieces_of(together, i, 1, 3));
  }
}

TEST_P(CpuAttention, RowsOutsideEverySequenceSeeNoKey) {
  Call call = call_of("varlen_attention", random(f32, {40, 2, 8}), random(f32, {30, 1, 8}),
                      random(f32, {30, 1, 8}));
  poison(slice(call.tensor(0), 0, 0, 2));
  poison(slice(call.tensor(0), 0, 14, 26));
  call.set("q_offsets", indices({2, 2, 3, 14})).set("kv_offsets", indices({0, 4, 9, 30}));
  expect_every_kernel_passes(call);
  expect_every_kernel_passes(call.set("sinks", random(f32, {2})));
}

TEST_P(CpuAttention, NanReachesOnlyTheSequenceThatSeesIt) {
  for (const std::int64_t sq : {1, 20}) {
    const Call call = dense({.sq = sq, .sk = 130, .batch = 2})
                          .set("causal", true)
                          .set("window", std::int64_t{30});
    const std::vector<std::string> clean[] = {results_of(call, "cpu_general"),
                                              results_of(call, "cpu_adaptive")};
    for (const Slot slot : {1, 2}) poison(slice(call.tensor(slot), 1, 0, 130 - 30 - sq + 1));
    poison(slice(slice(call.tensor(1), 0, 1, 1), 1, 105, 1));
    const std::vector<std::string>* expected = clean;
    for (const char* kernel : {"cpu_general", "cpu_adaptive"}) {
      const std::vector<std::string> results = results_of(call, kernel);
      EXPECT_EQ(pieces_of(results, 0, 1, 2), pieces_of(*expected++, 0, 1, 2)) << kernel;
      for (const std::string& bytes : results) {
        EXPECT_TRUE(std::isnan(load_element(&bytes[bytes.size() - sizeof(float)], f32))) << kernel;
      }
    }
  }
}

TEST_P(CpuAttention, TheGeneralKernelGivesAQueryTheSameBitsInDecodeAndPrefill) {
  constexpr std::int64_t length = 300;
  const Call inputs = dense({.sq = length, .sk = length, .heads = 3, .d = 9});
  for (const std::int64_t window : {0, 110}) {
    const auto chunk = [&](std::int64_t first, std::int64_t count) {
      const auto cached = [&](Slot slot) {
        return slice(inputs.tensor(slot), 1, 0, first + count);
      };
      Call call =
          call_of("attention", slice(inputs.tensor(0), 1, first, count), cached(1), cached(2));
      return results_of(call.set("causal", true).set("window", window), "cpu_general");
    };
    const std::vector<std::string> whole = chunk(0, length);
    for (const auto& [first, count] : {std::pair{0, 1}, {95, 2}, {101, 77}, {299, 1}}) {
      EXPECT_EQ(chunk(first, count), pieces_of(whole, first, count, length)) << first;
    }
  }
}

TEST_P(CpuAttention, TheThreadCountChangesNoBit) {
  const Call calls[] = {
      paged({1}, {9000}, {.heads = 8, .d = 32}),
      paged({1, 70, 0, 5, 2}, {3000, 400, 9, 1500, 2}, {.heads = 12, .kv_heads = 3})};
  const auto bytes = [&] {
    std::string all;
    for (const Call& call : calls) {
      for (const char* kernel : {"cpu_general", "cpu_adaptive"}) {
        for (const std::string& result : results_of(call, kernel)) all += result;
      }
    }
    return all;
  };
  const std::filesystem::path file = test::scratch_folder() / "results";
  test::in_new_process({{"OPKILN_NUM_THREADS", "1"}}, [&] { test::replace_file(file, bytes()); });
  for (const char* threads : {"3", "16"}) {
    test::in_new_process({{"OPKILN_NUM_THREADS", threads}},
                         [&] { EXPECT_TRUE(bytes() == test::file_bytes(file)); });
  }
}

TEST_P(CpuAttention, ARunAllocatesNothing) {
  Call call = paged({1, 20}, {3000, 700}, {}).set("sinks", random(f32, {2}));
  call.add_output(random(f32, {21, 2, 16})).add_output(random(f32, {21, 2}));
  for (const Kernel* kernel : kernels(Problem(call), Target::cpu())) {
    const Plan plan(Problem(call), {.kernel = kernel});
    std::vector<std::byte> workspace(plan.workspace_size());
    const auto once = [&] {
      plan.run(call, {.workspace = workspace.data(), .workspace_size = workspace.size()});
    };
    once();  // The thread pool may start here.
    EXPECT_EQ(test::allocations_in(once), 0) << kernel->metadata().name;
  }
}

TEST(CpuAttentionSelection, IsAdaptiveUnlessBatchInvarianceIsAskedFor) {
  const Tensor kv = Tensor::fake({1, 4096, 8, 128}, f32);
  const Problem problem(call_of("attention", Tensor::fake({1, 1, 32, 128}, f32), kv, kv));
  EXPECT_EQ(select_kernel(problem, Target::cpu()).metadata().name, "cpu_adaptive");
  const ScopedOptions invariant({.batch_invariant = true});
  EXPECT_EQ(select_kernel(problem, Target::cpu()).metadata().name, "cpu_general");
}

}  // namespace
}  // namespace opkiln

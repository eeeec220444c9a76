#include "opkiln/definition.hpp"
#include "opkiln/opkiln.h"
#include "tests/cuda/gpu_affine.hpp"
#include "tests/support/allocations.hpp"

namespace opkiln::test {
namespace {

using UserOps = StandinTest;

struct Global {
  const void* data;
  std::array<std::int64_t, 2> strides;
  std::array<std::int64_t, 2> extents;
};

struct MappedGlobal {
  standin::TensorMap map;
  alignas(128) Global global;
};

const Op& define_copy(const std::string& name, KernelDefinition kernel) {
  kernel.source.text = R"(struct Shared { float words[1000]; };
      TILE_DEVICE void kernel(const Arguments&, Shared&) {})";
  kernel.threads = 96;
  return define_op(
      {.signature = name + "(x: half[m, n], by: number = 2) -> (y: x[m, n])", .kernel = kernel});
}

TEST_F(UserOps, LaunchWithTheirRulesAndArguments) {
  struct Arguments {
    Global x, y;
    const void* prefetched;
    std::uint32_t share, total;
    std::byte *grid_counters, *workspace;
    float by;
    int m, n, releases_early;
  };
  const Op& copy =
      define_copy("waits", {.grid = "m, 2", .workspace = "4 * n", .cooperative = true});
  const Tensor x = tensor(h100, {6, 72}, DType::float16);
  const Tensor y = tensor(h100, {6, 72}, DType::float16);
  const Tensor scratch = tensor(h100, {76});
  run(Call(copy).set("x", x).set("by", 0.5).add_output(y),
      {.workspace = scratch.data, .workspace_size = 16 + (4 * 72)});

  const standin::Launch launch = only_launch();
  EXPECT_EQ(launch.grid, (standin::Dims{6, 2, 1}));
  EXPECT_EQ(launch.block, (standin::Dims{96, 1, 1}));
  EXPECT_EQ(launch.shared_bytes, 4000);
  EXPECT_TRUE(launch.cooperative);
  ASSERT_EQ(launch.parameter_size, sizeof(Arguments));
  const auto p = launch.parameters<Arguments>();
  EXPECT_EQ(std::tuple(p.x.data, p.y.data, p.prefetched), std::tuple(x.data, y.data, x.data));
  EXPECT_EQ(p.y.strides, (std::array<std::int64_t, 2>{72, 1}));
  EXPECT_EQ(p.y.extents, (std::array<std::int64_t, 2>{6, 72}));
  EXPECT_EQ(std::pair(p.share, p.total), std::pair(512U, 6U * 72 * 2));
  EXPECT_EQ(p.grid_counters, scratch.data);
  EXPECT_EQ(p.workspace, p.grid_counters + 16);
  EXPECT_EQ(std::tuple(p.by, p.m, p.n, p.releases_early), std::tuple(0.5F, 6, 72, 1));

  const Problem crowded(Call(copy).set("x", Tensor::fake({100'000, 72}, DType::float16)));
  EXPECT_ERROR(Plan(crowded, {.target = target_of(h100)}), unsupported, "waits", "resident");
}

TEST_F(UserOps, RunASmallerCallOnlyOnCodeThatSuitsItsLayout) {
  const Op& copy = define_copy("tiled", {.grid = "m", .tiles = {{"x", "m"}}});
  const auto call_of = [&](std::int64_t m, std::int64_t n) {
    return Call(copy)
        .set("x", tensor(h100, {m, n}, DType::bfloat16))
        .add_output(tensor(h100, {m, n}, DType::bfloat16));
  };
  const Plan plan(Problem(call_of(8, 128)), {.up_to = true});

  const Call aligned = call_of(1, 64);
  EXPECT_EQ(allocations_in([&] { plan.run(aligned); }), 0);
  const standin::Launch launch = only_launch();
  EXPECT_TRUE(launch.pdl);
  const auto x = launch.parameters<MappedGlobal>();
  EXPECT_EQ(x.map.address, aligned.tensor(0).data);
  EXPECT_EQ(x.map.box, (std::array{64U, 64U}));
  EXPECT_EQ(x.global.extents, (std::array<std::int64_t, 2>{1, 64}));

  const Call ragged = call_of(3, 37);
  EXPECT_EQ(allocations_in([&] { plan.run(ragged); }), 0);
  EXPECT_EQ(only_launch().parameters<Global>().data, ragged.tensor(0).data);
}

TEST_F(UserOps, AreDefinedFromC) {
  const char* const json = R"json({"signature": "from_c(mut x: float32[n])", "kernel": {
      "source": "TILE_DEVICE void kernel(const Arguments&) {}", "threads": 64, "grid": ["n", 3]}})json";
  const opkiln_value definition = {
      .name = "definition", .tag = OPKILN_VALUE_TEXT, .as = {.text = json}};
  const char* answer = nullptr;
  ASSERT_EQ(opkiln_request("define", nullptr, &definition, 1, &answer), OPKILN_OK);
  EXPECT_STREQ(answer, R"({"op":"from_c"})");
  run(Call(registry().op("from_c")).set("x", tensor(a100, {5})));
  EXPECT_EQ(only_launch().grid, (standin::Dims{5, 3, 1}));
}

}  // namespace
}  // namespace opkiln::test

// With a part missing, the library does what it still can and doctor() names the cure.
#include "opkiln/doctor.hpp"
#include "tests/cuda/gpu_affine.hpp"
#include "tests/support/process.hpp"

namespace opkiln::test {
namespace {

namespace fs = std::filesystem;

Finding finding(std::string_view subject) {
  for (const Finding& found : doctor()) {
    if (found.subject == subject) return found;
  }
  throw std::runtime_error("doctor() says nothing of " + std::string(subject));
}

void expect_cure(std::string_view subject, Fragments fragments) {
  const Finding found = finding(subject);
  EXPECT_FALSE(found.ok) << found.state;
  EXPECT_FALSE(found.cure.empty());
  EXPECT_TRUE(mentions(found.state + '\n' + found.cure, fragments));
}

class Degraded : public GpuTest {
 protected:
  Degraded() { provide({.salt = "fixed"}); }

  /// In a new process, with a cache of this test's own unless `environment` names another.
  void with(Environment environment, const std::function<void()>& body) const {
    environment.emplace("OPKILN_CACHE_DIR", cache);
    in_new_process(environment, body);
  }

  void expect_everything_but_the_gpu(Fragments fragments) const {
    EXPECT_EQ(gpu_count(), 0);
    EXPECT_EQ(best_device(), Device::cpu());
    expect_cure("driver", fragments);
    EXPECT_ERROR(parse_target("cuda"), unavailable, finding("driver").cure);
    const Problem fakes(affine::fake_call(op, 4));
    EXPECT_ERROR(Plan(fakes, {.target = Target::cuda(90)}), unavailable, finding("driver").cure);
    EXPECT_FALSE(
        compile(select_kernel(fakes, Target::cuda(90)), fakes, Target::cuda(90))->cubin.empty());

    std::array values{3.0F, -3.0F};
    const Tensor x = Tensor::view(values.data(), DType::float32, {2});
    run(Call(registry().op("rms_norm")).set("x", x).add_output(x));
    EXPECT_FLOAT_EQ(values[1], -1);
  }

  const fs::path cache = scratch_folder() / "cache";
};

TEST_F(Degraded, NotAtAllOnAWholeMachine) {
  with({}, [] {
    for (const char* subject : {"cpu", "driver", "cuda:0", "cuda:1", "nvrtc", "cache"}) {
      EXPECT_TRUE(finding(subject).ok) << finding(subject).state;
    }
    EXPECT_TRUE(mentions(finding("cuda:1").state, {"A100", "sm_80"}));
  });
}

TEST_F(Degraded, WithoutADriver) {
  // An empty library hides the stand-in, and any real driver behind it.
  replace_file(scratch_folder() / "libcuda.so.1", "");
  with({{"LD_LIBRARY_PATH", scratch_folder()}},
       [&] { expect_everything_but_the_gpu({"libcuda", "driver"}); });
}

TEST_F(Degraded, WithAnOldDriver) {
  with({{"STANDIN_DRIVER_VERSION", "11040"}}, [&] { expect_everything_but_the_gpu({"11.4"}); });
}

TEST_F(Degraded, WithoutAGpu) {
  with({{"STANDIN_DEVICES", "0"}}, [&] { expect_everything_but_the_gpu({"GPU"}); });
}

TEST_F(Degraded, WithoutNvrtcAWarmCacheStillServes) {
  with({}, [&] { run(call(h100, 4, 8)); });
  with({{"OPKILN_NVRTC", "/nonexistent"}}, [&] {
    run(call(h100, 4, 8));
    EXPECT_EQ(driver().take_launches().size(), 1);
    expect_cure("nvrtc", {"/nonexistent", "nvidia-cuda-nvrtc"});
    EXPECT_ERROR(run(call(h100, 4, 16)), unavailable, op.name, "nvidia-cuda-nvrtc");
  });
}

TEST_F(Degraded, WithTheJitOffAWarmCacheStillServes) {
  with({}, [&] { run(call(h100, 4, 8)); });
  with({{"OPKILN_JIT", "0"}}, [&] {
    run(call(h100, 4, 8));
    EXPECT_EQ(driver().take_launches().size(), 1);
    EXPECT_ERROR(run(call(h100, 4, 16)), unavailable, op.name, "OPKILN_JIT");
    EXPECT_EQ(stats().compiles, 0);
    const ScopedOptions scope({.jit = true});
    run(call(h100, 4, 16));
    EXPECT_EQ(stats().compiles, 1);
  });
}

TEST_F(Degraded, WithAnUnwritableCacheItCompilesOnceInMemory) {
  // Permissions would not stop root; a file in the folder's place stops anyone.
  replace_file(cache, "");
  with({}, [&] {
    run(call(h100, 4));
    run(call(h100, 5));
    EXPECT_EQ(driver().take_launches().size(), 2);
    EXPECT_EQ(stats().compiles, 1);
    expect_cure("cache", {cache.native(), "OPKILN_CACHE_DIR"});
  });
}

TEST_F(Degraded, ADamagedCacheEntryIsCompiledAgainAndMended) {
  const auto run_compiling = [&](std::uint64_t compiles) {
    run(call(h100));
    EXPECT_EQ(stats().compiles, compiles);
  };
  with({}, [&] {
    run_compiling(1);
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(cache)) {
      if (entry.is_regular_file()) fs::resize_file(entry, entry.file_size() / 2);
    }
  });
  with({}, [&] { run_compiling(1); });
  with({}, [&] { run_compiling(0); });
}

}  // namespace
}  // namespace opkiln::test

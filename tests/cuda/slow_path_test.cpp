// A large call that only the general kernel takes is warned of, once.
#include "tests/cuda/gpu_affine.hpp"

namespace opkiln::test {
namespace {

class SlowPaths : public StandinTest {
 protected:
  SlowPaths() {
    set_warning_handler([this](const std::string& message) { warnings.push_back(message); });
  }
  ~SlowPaths() override { set_warning_handler({}); }

  void plan(std::int64_t rows, const PlanOptions& options = {}) {
    const Plan made(Problem(affine::fake_call(op, rows)), options);
  }

  static constexpr std::int64_t many = 1 << 20;
  std::vector<std::string> warnings;
};

TEST_F(SlowPaths, ALargeCallWarnsOnceWithTheReason) {
  provide({.cost = 100}, {"cuda_general"});
  provide({.most_rows = 4}, {"quick"});
  plan(8);
  EXPECT_TRUE(warnings.empty());
  plan(many);
  plan(2 * many);
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_TRUE(mentions(warnings[0], {op.name, "cuda_general", "quick: too many rows"}));
}

TEST_F(SlowPaths, ChoosingTheGeneralKernelIsNoCause) {
  provide({.cost = 100}, {"cuda_general"});
  provide({.most_rows = 4}, {"quick"});
  plan(many, {.kernel = &find_kernel(op, target_of(h100), "cuda_general")});
  const ScopedOptions named({.kernels = {{op.name, "cuda_general"}}});
  plan(many);
  EXPECT_TRUE(warnings.empty());
}

TEST_F(SlowPaths, NorIsAGeneralKernelThatNoneWouldBeat) {
  provide({.cost = 1}, {"cuda_general"});
  plan(many);
  provide({.cost = 100}, {"slower"});
  plan(many);
  EXPECT_TRUE(warnings.empty());
}

}  // namespace
}  // namespace opkiln::test

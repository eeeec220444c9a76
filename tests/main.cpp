#include <gtest/gtest.h>

#include <cstdlib>

int main(int argc, char** argv) {
  // A test binary that is run by hand stays out of the user's own cache too.
  setenv("OPKILN_CACHE_DIR", OPKILN_TEST_CACHE, /*replace=*/0);
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}

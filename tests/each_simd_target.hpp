#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <string>

#include "cpu/simd_targets.hpp"

namespace opkiln {

/// Makes Highway dispatch to one instruction set for the length of a test.
class EachSimdTarget : public ::testing::TestWithParam<std::int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

}  // namespace opkiln

/// Runs a suite on every instruction set that is compiled in and that this processor has.
#define OPKILN_ON_EACH_SIMD_TARGET(suite)                                   \
  INSTANTIATE_TEST_SUITE_P(                                                 \
      Cpu, suite, ::testing::ValuesIn(hwy::SupportedAndGeneratedTargets()), \
      [](const auto& test) { return std::string(hwy::TargetName(test.param)); })

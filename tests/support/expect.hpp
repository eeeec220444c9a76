#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <initializer_list>
#include <string_view>

#include "opkiln/error.hpp"

namespace opkiln::test {

using Fragments = std::initializer_list<std::string_view>;

testing::AssertionResult mentions(std::string_view text, Fragments fragments);
testing::AssertionResult throws(const std::function<void()>& action, ErrorCode code,
                                Fragments fragments);

}  // namespace opkiln::test

/// Expects `expression` to throw an Error with this code and each fragment in its message.
#define EXPECT_ERROR(expression, code, ...)                                  \
  EXPECT_TRUE(::opkiln::test::throws([&] { static_cast<void>(expression); }, \
                                     ::opkiln::ErrorCode::code, {__VA_ARGS__}))

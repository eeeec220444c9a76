#include "tests/support/expect.hpp"

namespace opkiln::test {

testing::AssertionResult mentions(std::string_view text, Fragments fragments) {
  for (const std::string_view fragment : fragments) {
    if (text.find(fragment) == std::string_view::npos) {
      return testing::AssertionFailure() << '"' << text << "\" lacks \"" << fragment << '"';
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult throws(const std::function<void()>& action, ErrorCode code,
                                Fragments fragments) {
  try {
    action();
  } catch (const Error& error) {
    if (error.code() == code) return mentions(error.what(), fragments);
    return testing::AssertionFailure()
           << '"' << error.what() << "\" has code " << static_cast<int>(error.code())
           << ", expected " << static_cast<int>(code);
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace opkiln::test

#include "opkiln/target.hpp"

#include <array>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace opkiln {
namespace {

constexpr Target part(int architecture, int sm_count, int shared_kib) {
  return {Backend::cuda, architecture, sm_count, shared_kib * 1024};
}

constexpr std::array known_targets{
    part(80, 108, 163), part(86, 84, 99),    part(87, 16, 163),   part(89, 142, 99),
    part(90, 132, 227), part(100, 148, 227), part(103, 148, 227), part(110, 20, 227),
    part(120, 170, 99), part(121, 48, 99),
};

}  // namespace

Target Target::cuda(int architecture) {
  std::vector<std::string> names;
  for (const Target& target : known_targets) {
    if (target.architecture == architecture) return target;
    names.push_back(to_string(target));
  }
  fail(ErrorCode::invalid_argument, "target is sm_{}, expected {}", architecture, one_of(names));
}

std::string to_string(const Target& target) {
  if (target.backend == Backend::cpu) return "cpu";
  return fmt::format("sm_{}{}", target.architecture, target.architecture == 90 ? "a" : "");
}

}  // namespace opkiln

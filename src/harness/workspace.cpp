#include "harness/workspace.hpp"

#include <algorithm>
#include <vector>

#include "core/fail.hpp"
#include "harness/memory.hpp"

namespace opkiln::harness {
namespace {

constexpr auto guard = static_cast<std::size_t>(guard_bytes);

}  // namespace

GuardedWorkspace::GuardedWorkspace(const Subject& subject, const Plan& plan)
    : run_options_{.stream = subject.stream.handle(), .workspace_size = plan.workspace_size()} {
  const std::size_t size = plan.workspace_size();
  if (size == 0) return;
  memory_ = Buffer(subject.device, size + (2 * guard));
  run_options_.workspace = memory_.data() + guard;
  zeroed_bytes_ = plan.kernel().workspace(subject.problem, subject.target).zeroed_bytes;
  fill_bytes(subject.device, memory_.data(), canary, memory_.size(), run_options_.stream);
  fill_bytes(subject.device, run_options_.workspace, poison, size, run_options_.stream);
  plan.initialize_workspace(run_options_);
}

std::string GuardedWorkspace::find_damage() const {
  const std::size_t size = run_options_.workspace_size;
  if (size == 0) return {};
  if (!holds(canary, 0, guard)) return "wrote before the start of the workspace";
  if (!holds(canary, guard + size, guard)) {
    return fmt::format("wrote past the end of the workspace, which has {} bytes", size);
  }
  if (zeroed_bytes_ != 0 && !holds(std::byte{0}, guard, zeroed_bytes_)) {
    return fmt::format("did not leave the first {} bytes of the workspace zero", zeroed_bytes_);
  }
  return {};
}

bool GuardedWorkspace::holds(std::byte value, std::size_t offset, std::size_t size) const {
  std::vector<std::byte> seen(size);
  copy_bytes(memory_.device(), seen.data(), memory_.data() + offset, size, run_options_.stream);
  synchronize(memory_.device(), run_options_.stream);
  return std::ranges::all_of(seen, [&](std::byte part) { return part == value; });
}

}  // namespace opkiln::harness

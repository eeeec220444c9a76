#include "harness/subject.hpp"

#include <algorithm>
#include <future>

#include "core/fail.hpp"
#include "cpu/thread_pool.hpp"
#include "opkiln/internal/interruption.hpp"
#include "opkiln/options.hpp"
#include "opkiln/selection.hpp"
#include "runtime/eligibility.hpp"

namespace opkiln::harness {
namespace {

Device ready_device(const Problem& problem, const HarnessOptions& options, std::string_view verb) {
  const std::optional<Device> home = problem.device();
  if (home && options.device && *home != *options.device) {
    problem.op().refuse(fmt::format("cannot {} on {}: the tensors are on {}", verb,
                                    to_string(*options.device), to_string(*home)));
  }
  const std::optional<Device> given = home ? home : options.device;
  const Device device = given ? *given : best_device();
  refuse_during_capture(problem.op(), verb, device, options.stream);
  synchronize(device, options.stream);
  return device;
}

}  // namespace

void refuse_during_capture(const Op& op, std::string_view verb, Device device,
                           StreamHandle stream) {
  if (!is_capturing(device, stream)) return;
  fail(ErrorCode::capturing,
       "[{0}] cannot {1} during graph capture; to warm up, call {1} with the same shapes and "
       "dtypes before the capture begins",
       op.name, verb);
}

void compile_side_by_side(const Problem& problem, const Target& whole_target,
                          const std::vector<const Kernel*>& kernels) {
  // Options belong to a thread, so the other threads would not know of this one.
  if (whole_target.backend == Backend::cpu || problem.is_empty() || !current_options().jit) return;
  const Target target = limited(whole_target);
  // This thread stays free, as only it can notice an interruption.
  std::future<void> compiling = std::async(std::launch::async, [&, interruption =
                                                                       Interruption::current()] {
    const Interruption::Scope scope(interruption);
    cpu::parallel_for(std::ssize(kernels), 1, [&](std::int64_t begin, std::int64_t end, int) {
      std::for_each(kernels.begin() + begin, kernels.begin() + end, [&](const Kernel* kernel) {
        try {
          compile(*kernel, problem, target);
        } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the caller's own try reports it
        }
      });
    });
  });
  while (compiling.wait_for(Interruption::interval) != std::future_status::ready) {
    Interruption::poll();
  }
  compiling.get();
}

Subject::Subject(const Call& call, const HarnessOptions& options, std::string_view verb)
    : call(call),
      options(options),
      problem(call),
      device(ready_device(problem, options, verb)),
      target(target_of(device)),
      stream(device) {}

Plan Subject::plan() const {
  const Kernel* kernel =
      options.kernel != nullptr ? options.kernel : &select_kernel(problem, target);
  compile_side_by_side(problem, target, {kernel});
  return plan_for(kernel);
}

Plan Subject::plan_for(const Kernel* kernel) const {
  Interruption::poll();
  return Plan(problem, {.kernel = kernel, .target = target, .record = false});
}

std::vector<const Kernel*> Subject::candidates() const {
  if (options.kernel != nullptr) return {options.kernel};
  std::vector<const Kernel*> found = kernels(problem, target);
  // With none, selection throws an error that says why.
  if (found.empty()) found.push_back(&select_kernel(problem, target));
  return found;
}

}  // namespace opkiln::harness

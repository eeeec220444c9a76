#include <algorithm>

#include "harness/stopwatch.hpp"

namespace opkiln {

ProfileReport profile(const Call& call, const HarnessOptions& options) {
  const harness::Subject subject(call, options, "profile");
  const Plan plan = subject.plan();
  ProfileReport report{.kernel = &plan.kernel()};
  if (subject.problem.is_empty()) return report;

  report.microseconds = time_plans(subject, harness::Scratch(subject), {&plan, 1}).front();
  const Cost cost = roofline(subject.problem);
  report.tflops = cost.flops / report.microseconds / 1e6;
  report.gigabytes_per_second = cost.bytes / report.microseconds / 1e3;

  // After the timing, since the probes heat the device.
  const DeviceLimits limits = device_limits(subject.device);
  const double peak_tflops = cost.matrix_units ? limits.matrix_tflops : limits.vector_tflops;
  report.roofline_share = std::max(report.tflops / peak_tflops,
                                   report.gigabytes_per_second / limits.gigabytes_per_second);
  return report;
}

}  // namespace opkiln

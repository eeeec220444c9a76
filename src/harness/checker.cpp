#include "harness/checker.hpp"

#include <algorithm>
#include <utility>

#include "core/call_key.hpp"
#include "core/fail.hpp"
#include "harness/memory.hpp"
#include "harness/workspace.hpp"

namespace opkiln::harness {

Checker::Checker(const Subject& subject, const Scratch& scratch)
    : subject_(subject), scratch_(scratch) {
  auto exact = run_reference(subject.problem, scratch.host, subject.options.seed);
  for (const Slot slot : scratch.host.tensor_slots()) {
    if (!is_written(subject.problem.op(), slot)) continue;
    answers_.emplace_back(subject.problem, scratch.host, slot, std::move(exact[slot]));
  }
  const std::size_t size = scratch.arena.size();
  working_ = Buffer(subject.device, size);
  if (subject.device.backend == Backend::cpu) {
    pristine_ = scratch.image;
    outcome_ = working_;
  } else {
    pristine_ = Buffer(subject.device, size);
    outcome_ = Buffer(Device::cpu(), size);
    // Faults the pages in on every thread, which the driver's copy would do on one.
    fill_host(outcome_.data(), poison, static_cast<std::int64_t>(size));
    copy_bytes(subject.device, pristine_.data(), scratch.image.data(), size,
               subject.stream.handle());
    synchronize(subject.device, subject.stream.handle());
  }
}

CheckReport Checker::check(const Plan& plan) {
  const GuardedWorkspace workspace(subject_, plan);
  run(plan, workspace.run_options());

  CheckReport report{.kernel = &plan.kernel(), .failure = workspace.find_damage()};
  const auto note = [&](std::string failure) {
    if (report.failure.empty()) report.failure = std::move(failure);
  };
  const Call outcome = scratch_.arena.bind(outcome_);
  const bool may_quantize =
      subject_.device.backend != Backend::cpu && !plan.kernel().metadata().is_general();
  for (const Answer& answer : answers_) {
    const Tensor& actual = outcome.tensor(answer.slot());
    Comparison comparison = answer.compare(actual, may_quantize);
    report.worst = std::max(report.worst, comparison.worst);
    report.max_absolute_error = std::max(report.max_absolute_error, comparison.absolute_error);
    report.max_relative_error = std::max(report.max_relative_error, comparison.relative_error);
    report.elements_compared += comparison.elements;
    if (report.failure.empty()) note(answer.find_unwritten(actual));
    note(std::move(comparison.failure));
  }
  for (const Arena::Region& region : scratch_.arena.regions()) note(find_stray_write(region));
  report.passed = report.failure.empty();
  return report;
}

std::vector<CheckReport> Checker::check_candidates() {
  const std::vector<const Kernel*> kernels = subject_.candidates();
  compile_side_by_side(subject_.problem, subject_.target, kernels);
  std::vector<CheckReport> reports;
  for (const Kernel* kernel : kernels) {
    try {
      reports.push_back(check(subject_.plan_for(kernel)));
    } catch (const Error& error) {
      if (!is_kernels_fault(error)) throw;
      reports.push_back({.kernel = kernel, .failure = error.what()});
    }
  }
  return reports;
}

void Checker::run(const Plan& plan, const RunOptions& options) {
  const Device device = subject_.device;
  copy_bytes(device, working_.data(), pristine_.data(), working_.size(), options.stream);
  plan.run(scratch_.arena.bind(working_), options);
  if (device.backend == Backend::cpu) return;
  try {
    copy_bytes(device, outcome_.data(), working_.data(), working_.size(), options.stream);
    synchronize(device, options.stream);
  } catch (const Error& error) {
    // A fault surfaces here, and the driver cannot say whose it was.
    fail(error.code(), "[{}] kernel {} failed: {}", subject_.problem.op().name,
         plan.kernel().metadata().name, error.what());
  }
}

std::string Checker::find_stray_write(const Arena::Region& region) {
  const Tensor& tensor = scratch_.host.tensor(region.slot);
  const std::string name = scratch_.host.slot_name(region.slot);
  const auto first_change = [&](std::int64_t from, std::int64_t to) {
    return first_difference(scratch_.image.data() + from, outcome_.data() + from, to - from);
  };
  const std::int64_t begin = region.pointer + tensor.byte_range().begin;
  const std::int64_t end = region.pointer + tensor.byte_range().end;
  if (const auto at = first_change(region.begin, begin)) {
    return fmt::format("wrote {} bytes before the start of {}", begin - region.begin - *at, name);
  }
  if (const auto at = first_change(end, region.end)) {
    return fmt::format("wrote past the end of {}, from byte {} after it", name, *at);
  }
  const bool is_result = region.slot >= first_result_slot;
  if (is_result && Footprint(tensor).is_dense()) return {};
  if (region.is_written) {
    Tensor actual = tensor;
    actual.data = outcome_.data() + region.pointer;
    std::ranges::find(answers_, region.slot, &Answer::slot)->undo(actual);
  }
  const auto at = first_change(begin, end);
  if (!at) return {};
  const char* to_input = region.is_written ? "wrote outside its rows of" : "changed the input";
  return fmt::format("{} {}, at byte {}", is_result ? "wrote into a gap of" : to_input, name,
                     begin + *at - region.pointer);
}

}  // namespace opkiln::harness

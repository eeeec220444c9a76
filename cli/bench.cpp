#include <fmt/core.h>

#include <optional>

#include "batch.hpp"
#include "opkiln/selection.hpp"
#include "output_file.hpp"
#include "progress.hpp"

namespace opkiln::cli {
namespace {

/// A Trace record claims a correct result, so the kernel is checked too.
std::string trace_records(const Case& one, HarnessOptions options, const ProfileReport& timing,
                          Report& report) {
  const std::string& name = timing.kernel->metadata().name;
  const std::string solution = options.kernel != nullptr ? "opkiln_" + name : "opkiln";
  options.kernel = timing.kernel;
  const flashinfer::Evaluation evaluation{.solution = solution,
                                          .device = options.device.value_or(Device()),
                                          .check = check(one.call, options),
                                          .timing = timing};
  if (!evaluation.check.passed) {
    report.ok = false;
    report.notes.push_back(
        fmt::format("FAILED {}, {}: {}", label_of(one), name, evaluation.check.failure));
  }
  std::string records;
  for (const flashinfer::Origin& origin : one.origins) records += trace_record(origin, evaluation);
  return records;
}

}  // namespace

Report bench_command(const Request& request) {
  Batch batch(request);
  const Device device = *batch.options.device;
  Table table{
      .key = "timings",
      .columns = case_columns({{"kernel"},
                               {"microseconds", "us"},
                               {"gigabytes_per_second", "GB/s", 1},
                               {"tflops", "TFLOP/s", 3},
                               {.key = "roofline_share", .heading = "roofline", .percent = true}})};

  Report& report = batch.report;
  std::optional<OutputFile> trace_file;
  if (!request.trace.empty()) trace_file.emplace("trace", request.trace, request.html);
  std::string trace;

  Progress progress(batch.cases.size());
  for (const Case& one : batch.cases) {
    progress.begin_step(label_of(one));
    const ScopedOptions recorded(options_of(one, batch.target));
    HarnessOptions options = batch.options;
    for (const Kernel* kernel :
         request.all_kernels ? kernels(Problem(one.call), batch.target) : std::vector{one.kernel}) {
      options.kernel = kernel;
      const ProfileReport timing = profile(one.call, options);
      table.rows.push_back(
          case_row(one, {timing.kernel->metadata().name, timing.microseconds,
                         timing.gigabytes_per_second, timing.tflops, timing.roofline_share}));
      if (trace_file) trace += trace_records(one, options, timing, report);
    }
  }

  const DeviceLimits limits = device_limits(device);
  report.facts.insert(report.facts.end(),
                      {{{"peak_gigabytes_per_second", "peak GB/s", 1}, limits.gigabytes_per_second},
                       {{"peak_vector_tflops", "peak vector TFLOP/s"}, limits.vector_tflops},
                       {{"peak_matrix_tflops", "peak matrix TFLOP/s"}, limits.matrix_tflops}});
  report.tables = {table};
  try {
    if (trace_file && !trace.empty()) trace_file->write(trace);
  } catch (const Error& error) {
    // The timings are still worth printing.
    report.ok = false;
    report.notes.emplace_back(error.what());
  }
  return report;
}

}  // namespace opkiln::cli

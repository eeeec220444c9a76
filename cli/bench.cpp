#include "batch.hpp"
#include "opkiln/selection.hpp"
#include "progress.hpp"

namespace opkiln::cli {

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

  Progress progress(batch.cases.size());
  for (const Case& one : batch.cases) {
    progress.begin_step(label_of(one));
    HarnessOptions options = batch.options;
    for (const Kernel* kernel : request.all_kernels ? kernels(Problem(one.call), target_of(device))
                                                    : std::vector{batch.options.kernel}) {
      options.kernel = kernel;
      const ProfileReport timing = profile(one.call, options);
      table.rows.push_back(
          case_row(one, {timing.kernel->metadata().name, timing.microseconds,
                         timing.gigabytes_per_second, timing.tflops, timing.roofline_share}));
    }
  }

  const DeviceLimits limits = device_limits(device);
  Report& report = batch.report;
  report.facts.insert(report.facts.end(),
                      {{{"peak_gigabytes_per_second", "peak GB/s", 1}, limits.gigabytes_per_second},
                       {{"peak_vector_tflops", "peak vector TFLOP/s"}, limits.vector_tflops},
                       {{"peak_matrix_tflops", "peak matrix TFLOP/s"}, limits.matrix_tflops}});
  report.tables = {table};
  return report;
}

}  // namespace opkiln::cli

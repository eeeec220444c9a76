#include "call_files.hpp"

#include "opkiln/error.hpp"
#include "opkiln/internal/call_identity.hpp"
#include "output_file.hpp"

namespace opkiln::cli {

CallFile read_call_file(const std::string& path, const Request& request) {
  require_not_written(request, path);
  CallFile file;
  flashinfer::WorkloadReader workloads(path, request.definition);
  file.calls = read_calls(path, [&](std::string_view line) {
    if (line == "{") {
      refuse(
          "the JSON spans several lines, expected one call on each; if this is a "
          "FlashInfer-Bench Definition, name its Workload file instead");
    }
    std::optional<flashinfer::WorkloadCall> workload = workloads.read(line);
    if (!workload) return parse_call(line);
    file.origins[identity_of(workload->call)].push_back(std::move(workload->origin));
    return std::move(workload->call);
  });
  for (const std::string& definition : workloads.definitions_read()) {
    require_not_written(request, definition);
  }
  if (file.calls.empty()) refuse("{} holds no calls", path);
  return file;
}

}  // namespace opkiln::cli

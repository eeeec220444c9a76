// FlashInfer-Bench's formats: Workload records in, Trace records out.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "opkiln/harness.hpp"
#include "opkiln/recorded_call.hpp"

namespace opkiln::cli::flashinfer {

/// What a Trace record repeats of the Workload record that it answers.
struct Origin {
  std::string definition;
  std::string workload;  ///< As JSON.
};

struct WorkloadCall {
  RecordedCall call;
  Origin origin;
};

class Definition;

/// Turns the lines of one file into calls.
class WorkloadReader {
 public:
  /// With no `definition_path`, each line's Definition is sought beside the file.
  WorkloadReader(std::string path, std::string definition_path)
      : path_(std::move(path)), definition_path_(std::move(definition_path)) {}

  /// Nothing if the line is no Workload record. Throws Error if it is one that cannot run.
  std::optional<WorkloadCall> read(std::string_view line);
  /// Their paths.
  [[nodiscard]] const std::vector<std::string>& definitions_read() const { return read_; }

 private:
  const Definition& definition_named(const std::string& name);

  std::string path_;
  std::string definition_path_;
  std::map<std::string, std::shared_ptr<const Definition>> definitions_;
  std::vector<std::string> read_;
};

struct Evaluation {
  std::string solution;
  Device device;
  CheckReport check;
  ProfileReport timing;
};

/// One line, with its end.
std::string trace_record(const Origin& origin, const Evaluation& evaluation);

}  // namespace opkiln::cli::flashinfer

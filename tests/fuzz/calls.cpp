// Recorded calls, the definitions of ops and kernels, and FlashInfer-Bench files.
#include <fmt/core.h>

#include "cli/flashinfer.hpp"
#include "deploy/call_line.hpp"
#include "fuzzer.hpp"
#include "opkiln/definition.hpp"
#include "opkiln/recorded_call.hpp"
#include "problems.hpp"
#include "runtime/size_sweep.hpp"

namespace opkiln::fuzz {
namespace {

constexpr std::string_view definition = R"json({
  "version": 1, "doc": "Halves.", "static": ["n"], "derived": {"h": "n / 2"}, "slack": 0.5,
  "signature": "f(x: half[rows..., n], b: float[n]?, *, k: integer = 1) -> (y: x[rows..., h])",
  "flops": "rows * n", "workloads": {"small": {"rows": 3, "n": 64, "k": 2}},
  "kernel": {"name": "tiled", "source": {"name": "f.cuh", "text": "//"}, "threads": "32 * warps",
             "headers": [{"name": "g.cuh", "text": "//"}], "grid": ["ceil(rows / 4)", 1],
             "constants": {"warps": [1, "stages"], "stages": "where(has_b == 1, 2, k)"},
             "tiles": {"x": "rows"}, "requires": ["n <= 4096"], "workspace": "rows * sm_count",
             "handles": ["b", "k=2"], "cooperative": true, "portable": false, "preferred": true}})json";

/// A line that the library writes must read back as the same call.
void require_round_trip(const RecordedCall& call) {
  const std::string line = to_line(call);
  std::string again;
  require(attempt([&] { again = to_line(parse_call(line)); }) && again == line, line);
}

/// With the strides, alignments and outputs that a usual line leaves out.
Json spelt_out(const Problem& problem) {
  Json line = Json::parse(to_line({problem}));
  const Call& call = problem.call();
  for (const Slot slot : call.tensor_slots()) {
    const Tensor& tensor = call.tensor(slot);
    const Json whole{{"dtype", to_string(tensor.dtype)},
                     {"shape", std::vector(tensor.shape.begin(), tensor.shape.end())},
                     {"strides", std::vector(tensor.strides.begin(), tensor.strides.end())},
                     {"alignment", tensor.alignment()}};
    if (slot < call.op->parameters.size()) line["arguments"][call.slot_name(slot)] = whole;
    if (slot >= first_result_slot) line["outputs"][slot - first_result_slot] = whole;
  }
  for (const Parameter& parameter : call.op->parameters) {
    if (parameter.kind == ParameterKind::operands) continue;
    const Json usual = Json::parse(to_string(parameter.default_value), nullptr, false);
    line["arguments"].emplace(parameter.name, usual.is_discarded() ? Json() : usual);
  }
  return line;
}

Seeds call_seeds() {
  Seeds seeds;
  for (const Problem& problem : example_problems()) {
    seeds.push_back(to_line({problem, {.kernels = {{problem.op().name, "cpu_general"}}}}));
    if (is_small(problem)) seeds.push_back(text_of(spelt_out(problem)));
  }
  seeds.push_back(fmt::format("\xef\xbb\xbf{}\r\n\n{}\n", seeds[0], seeds[1]));
  return seeds;
}

void run_calls(std::string_view input) {
  static_cast<void>(is_unfinished_line(input));
  for (const RecordedCall& call : read_calls(write_scratch("calls.jsonl", input))) {
    require_round_trip(call);
    static_cast<void>(options_for(call, Target::cpu()));
    static_cast<void>(sweep_key(call));
    exercise(call.problem);
  }
}

Seeds definition_seeds() {
  set_warning_handler([](const std::string& /*message*/) {});
  return {std::string(definition)};
}

void run_definition(std::string_view input) {
  OpDefinition parsed = parse_op_definition(input);
  parsed.reference = [](ExactCall& /*call*/) {};
  const Op& op = define_op(parsed);
  if (parsed.kernel) {
    KernelDefinition added = *parsed.kernel;
    added.name = "added";
    attempt([&] { add_kernel(op, added); });
  }
  for (const Workload& workload : op.workloads) {
    const Problem problem(example_call(op, workload));
    require_round_trip({problem});
    static_cast<void>(identity_of_line(to_line({problem})));
    exercise(problem);
  }
}

/// An input is a Definition and a line of its Workload file.
Seeds flashinfer_seeds() {
  Json pair = Json::parse(R"([
    {"name": "d", "op_type": "rmsnorm", "reference": "EPS = 1e-5",
     "axes": {"M": {"type": "var"}, "K": {"type": "const", "value": 64}},
     "inputs": {"a": {"shape": ["M", "K"], "dtype": "float16"},
                "b": {"shape": ["K"], "dtype": "float16"}, "eps": {"shape": null, "dtype": "float32"}},
     "outputs": {"c": {"shape": ["M", "K"], "dtype": "float16"}}},
    {"definition": "d", "workload": {"axes": {"M": 7}, "inputs": {"eps": {"value": 1e-6}}}}])");
  Seeds seeds{text_of(pair)};
  pair[0]["op_type"] = "gemm";
  pair[0]["inputs"].erase("eps");
  pair[0]["inputs"]["b"]["shape"].push_back("K");
  seeds.push_back(text_of(pair));
  return seeds;
}

void run_flashinfer(std::string_view input) {
  const Json pair = Json::parse(input, nullptr, false);
  const bool is_pair = pair.is_array() && pair.size() == 2;
  cli::flashinfer::WorkloadReader reader(
      scratch_path("d.jsonl"), write_scratch("d.json", is_pair ? text_of(pair[0]) : input));
  if (const auto read = reader.read(is_pair ? text_of(pair[1]) : input)) {
    require_round_trip(read->call);
  }
}

}  // namespace

std::vector<Fuzzer> call_fuzzers() {
  return {{"calls", Syntax::json, call_seeds, run_calls},
          {"definition", Syntax::json, definition_seeds, run_definition},
          {"flashinfer", Syntax::json, flashinfer_seeds, run_flashinfer}};
}

}  // namespace opkiln::fuzz

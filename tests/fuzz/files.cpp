// The sealed formats. An input is a payload, which is sealed here so that it passes the checksum.
#include <fmt/core.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>

#include "core/digest.hpp"
#include "cuda/block_shape.hpp"
#include "deploy/tuning_store.hpp"
#include "fuzzer.hpp"
#include "opkiln/bundle.hpp"
#include "opkiln/program.hpp"
#include "opkiln/registry.hpp"
#include "opkiln/selection.hpp"
#include "problems.hpp"
#include "storage/sealed_file.hpp"
#include "storage/tuning_file.hpp"

namespace opkiln::fuzz {
namespace {

std::string sealed(std::string_view kind, std::string_view payload,
                   std::string_view name = "file") {
  return write_scratch(
      name, fmt::format("opkiln {} 1 {} {}\n{}", kind, payload.size(), digest(payload), payload));
}

template <class Stored>
std::string saved(const Stored& stored) {
  stored.save(scratch_path("saved"));
  return read_file(scratch_path("saved"));
}

std::string payload_of(const std::string& file) { return file.substr(file.find('\n') + 1); }

Artifact small_artifact() {
  return {.recipe = "recipe",
          .key = "key",
          .target = "sm_90a",
          .entries = {"entry"},
          .cubin = "_Z18opkiln_block_shapeILi384ELj1024ELi0EE",
          .registers = 40};
}

Problem tuned_problem() {
  return Problem(Call(registry().op("softmax")).set("x", Tensor::fake({4, 64}, DType::float32)));
}

TuningResult tuning_result() {
  return {.device = "H100",
          .target = "sm_90a",
          .sm_count = 132,
          .op = "softmax",
          .problem_class = problem_class(tuned_problem()),
          .kernel = "cuda_general",
          .microseconds = 1.5};
}

Seeds envelope_seeds() { return {saved(small_artifact())}; }

void run_envelope(std::string_view input) {
  const std::string payload = read_sealed(write_scratch("file", input), {"artifact", 1});
  require(read_file(sealed("artifact", payload)) == input, "a payload has two envelopes");
}

Seeds artifact_seeds() { return {payload_of(saved(small_artifact()))}; }

void run_artifact(std::string_view input) {
  static_cast<void>(cuda::block_shapes_of(Artifact::load(sealed("artifact", input))));
}

Seeds bundle_seeds() {
  return {payload_of(saved(Bundle{.release = "0.1.0",
                                  .targets = {"sm_90a"},
                                  .calls = {to_line({tuned_problem()})},
                                  .kernels = {{"softmax", "cuda_general", small_artifact()}},
                                  .tuning = {tuning_result()}}))};
}

void run_bundle(std::string_view input) {
  load_bundle(sealed("bundle", input));
  static_cast<void>(select_kernel(tuned_problem(), Target::cuda(90)));
}

Seeds tuning_seeds() {
  umask(077);  // Or else the cache might not be trusted.
  setenv("OPKILN_CACHE_DIR", scratch_path("cache").c_str(), /*replace=*/1);
  return {write_tuning_result(tuning_result()).dump()};
}

void run_tuning(std::string_view input) {
  sealed("tuning", input, "cache/tuning/result.okt");
  const std::vector<TuningResult> results = stored_tuning_results();
  if (results.empty()) throw Error(ErrorCode::io, "the result was passed over");
  adopt_tuning_results(results);
  static_cast<void>(select_kernel(tuned_problem(), Target::cuda(90)));
}

/// A norm, a product with a constant weight, and a softmax.
Program recorded_layer(const Target& target, const Tensor& weight) {
  const auto layer = [&](Recorder& recorder, std::span<const Tensor> inputs) {
    Tensor x = inputs[0];
    for (const std::string_view op : {"rms_norm", "linear", "softmax"}) {
      Call call(registry().op(op));
      call.set("x", x);
      if (op == "linear") call.set("weight", recorder.constants()[0]);
      x = recorder.empty(x.shape, x.dtype);
      run(call.add_output(x));
    }
    return std::vector{x};
  };
  return record(layer, {Tensor::fake({weight.size(0), weight.size(0)}, weight.dtype)},
                {.constants = {weight}, .target = target});
}

/// The weight is left out for the GPU, and so is the code: the device has it already, by its key.
Seeds program_seeds() {
  TightMemory memory;
  const auto weight = [&](std::int64_t n) {
    return memory.like(Tensor::fake({n, n}, DType::bfloat16));
  };
  const Program on_gpu = recorded_layer(Target::cuda(90), weight(256));
  on_gpu.prepare(Device::cuda(0));
  Json map = Json::from_cbor(payload_of(saved(on_gpu)));
  map["constants"] = Json::array({map["lists"][0]["inputs"][0]});
  for (Json& artifact : map["artifacts"]) {
    artifact["cubin"] = Json::binary({});
    artifact["module_source"] = artifact["device_source"] = artifact["log"] = "";
  }
  std::string stripped;
  Json::to_cbor(map, stripped);
  return {payload_of(saved(recorded_layer(Target::cpu(), weight(8)))), stripped};
}

void run_list(const Program& program, const Program::Interface& interface, Device device) {
  TightMemory memory;
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  for (const Tensor& fake : interface.inputs) inputs.push_back(memory.like(fake, device));
  for (const Tensor& fake : interface.outputs) outputs.push_back(memory.like(fake, device));
  const RunOptions options{.workspace = memory.bytes(program.workspace_size()),
                           .workspace_size = program.workspace_size()};
  program.run(inputs, outputs, options);
}

void run_program(std::string_view input) {
  Program program = Program::load(sealed("program", input));
  static_cast<void>(program.host_source());
  const bool on_cpu = program.target().backend == Backend::cpu;
  const Device device = on_cpu ? Device::cpu() : Device::cuda(0);
  TightMemory memory;
  if (!on_cpu) {
    const Tensor weight = memory.like(Tensor::fake({256, 256}, DType::bfloat16), device);
    program = program.with_constants({&weight, 1});
  }
  const auto fit = [&](const std::vector<Tensor>& tensors) {
    return std::ranges::all_of(tensors, [&](const Tensor& tensor) {
      const auto [begin, end] = tensor.byte_range();
      return on_cpu ? is_small(tensor) : end - begin < 1 << 20;
    });
  };
  for (std::size_t list = 0; list < program.list_count(); ++list) {
    const Program::Interface& interface = program.interface(list);
    if (program.workspace_size() < 1 << 24 && fit(interface.inputs) && fit(interface.outputs)) {
      run_list(program, interface, device);
    }
  }
}

}  // namespace

std::vector<Fuzzer> file_fuzzers() {
  return {{"envelope", Syntax::bytes, envelope_seeds, run_envelope},
          {"artifact", Syntax::cbor, artifact_seeds, run_artifact},
          {"bundle", Syntax::cbor, bundle_seeds, run_bundle},
          {"tuning", Syntax::json, tuning_seeds, run_tuning},
          {"program", Syntax::cbor, program_seeds, run_program}};
}

}  // namespace opkiln::fuzz

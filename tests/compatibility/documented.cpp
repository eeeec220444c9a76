// A program with the C++ that the user docs of every release show. Lines are added, never changed.
#include <cmath>
#include <iostream>
#include <opkiln/cache.hpp>
#include <opkiln/definition.hpp>
#include <opkiln/opkiln.hpp>
#include <opkiln/recorded_call.hpp>
#include <opkiln/rope.hpp>
#include <opkiln/tuning.hpp>
#include <opkiln/tuning_result.hpp>

namespace {

void calls_and_plans() {
  const opkiln::Device device = opkiln::best_device();
  const opkiln::Stream stream(device);
  const opkiln::Buffer memory(device, std::size_t{64} * 1536 * 2);
  opkiln::fill_bytes(device, memory.data(), std::byte{0}, memory.size(), stream.handle());
  const auto x = opkiln::Tensor::view(memory.data(), opkiln::DType::bfloat16, {64, 1536}, device);
  opkiln::rms_norm({.x = x, .eps = 1e-5}, x, {.stream = stream.handle()});

  const opkiln::Problem problem(make_call(opkiln::RmsNormArguments{.x = x}));
  const opkiln::Plan plan(problem, {.up_to = true});
  plan.run({x}, {x}, {.stream = stream.handle()});
  opkiln::synchronize(device, stream.handle());
}

bool rope_tables() {
  const auto parsed = opkiln::parse_rope_scaling(R"({"rope_type": "linear", "factor": 4})");
  const opkiln::RopeScaling filled{.type = opkiln::RopeScaling::Type::linear, .factor = 4};
  const std::vector<float> cos_sin = opkiln::rope_table(64, 128, 5e5, parsed);
  const char* json = R"({"head_dim": 128, "rope_theta": 5e5,
                         "rope_scaling": {"rope_type": "linear", "factor": 4}})";
  const opkiln::RopeConfig config = opkiln::parse_rope_config(json, "full_attention");
  return cos_sin == opkiln::rope_table(64, 128, 5e5, filled) && config.width == 128 &&
         cos_sin == opkiln::rope_table(64, config) && opkiln::rope_pair_axes(json).empty();
}

bool programs() {
  std::vector<float> values(256, 1.0F);
  std::vector<float> result(256);
  const auto x = opkiln::Tensor::view(values.data(), opkiln::DType::float32, {2, 128});
  const auto y = opkiln::Tensor::view(result.data(), x.dtype, x.shape);
  const opkiln::Program program = opkiln::record(
      [](opkiln::Recorder& recorder, std::span<const opkiln::Tensor> inputs) {
        const opkiln::Tensor out = recorder.empty(inputs[0].shape, inputs[0].dtype);
        if (recorder.constants().empty()) opkiln::softmax({.x = inputs[0]}, out);
        return std::vector{out};
      },
      {x});
  const opkiln::Buffer workspace(x.device, program.workspace_size());
  const opkiln::RunOptions options{.workspace = workspace.data(),
                                   .workspace_size = workspace.size()};
  program.initialize_workspace(x.device, options);
  program.run({&x, 1}, {&y, 1}, options);
  return std::abs((result[0] * 128) - 1) < 1e-5;
}

/// These need files or take long, so they only have to build.
[[maybe_unused]] void tools(const opkiln::Call& call, const std::string& path) {
  opkiln::autotune(call);
  std::cout << opkiln::tune(call).dropped.size();
  const auto calls = opkiln::read_calls(path);
  std::cout << opkiln::parse_call(opkiln::to_line(calls[0])).line;
  opkiln::Bundle::build(calls, {.targets = {opkiln::Target::cuda(90)}}).save(path);
  opkiln::load_bundle(path);
  std::cout << opkiln::cache_contents().artifacts.size() << opkiln::Artifact::load(path).cubin;
  opkiln::prune_cache(0);
  opkiln::clear_cache();

  opkiln::set_warning_handler([](const std::string& text) { std::cerr << text; });
  const opkiln::KernelDefinition kernel{
      .source = {.text = ""}, .threads = 128, .grid = "rows", .batch_invariant = true};
  const opkiln::Op& op = opkiln::define_op(opkiln::OpDefinition{
      .signature = "my_copy(x: float32[rows, n]) -> (y: x[rows, n])",
      .kernel = kernel,
      .reference = [](opkiln::ExactCall& exact) { exact.tensor("y") = exact.tensor("x"); }});
  opkiln::add_kernel(op, kernel);
}

}  // namespace

int main() try {
  calls_and_plans();
  return rope_tables() && programs() ? 0 : 1;
} catch (const opkiln::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

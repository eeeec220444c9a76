#include "harness/stopwatch.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "harness/workspace.hpp"

namespace opkiln::harness {
namespace {

constexpr std::int64_t rotated_input_bytes = 256 << 20;  // Several times the largest L2.
constexpr std::int64_t most_rotated_bytes = std::int64_t{2} << 30;
constexpr std::int64_t most_copies = 256;     // Tiny problems stop here, and do stay in cache.
constexpr std::int64_t fewest_gpu_calls = 8;  // Spreads the cost of launching the graph.

constexpr std::size_t most_rounds = 9;
constexpr std::size_t fewest_rounds = 3;
constexpr double patience_microseconds = 3e5;  // For each plan.

std::int64_t copies_needed(const Problem& problem, const Scratch& scratch) {
  std::int64_t input_bytes = 0;
  for (const Slot slot : input_slots(scratch.host)) {
    const Tensor& tensor = scratch.host.tensor(slot);
    const ByteRange range = tensor.byte_range();
    input_bytes += std::min(tensor.numel() * size_of(tensor.dtype), range.end - range.begin);
  }
  // A call may touch little of its inputs, as when it appends to a large cache.
  input_bytes = std::min(input_bytes, static_cast<std::int64_t>(roofline(problem).bytes));
  const std::int64_t wanted = ceil_div(rotated_input_bytes, std::max<std::int64_t>(input_bytes, 1));
  const auto affordable = most_rotated_bytes / static_cast<std::int64_t>(scratch.arena.size());
  return std::clamp<std::int64_t>(std::min(wanted, affordable), 2, most_copies);
}

/// Copies of a call's tensors on the device, outputs included.
struct Rotation {
  Rotation(const Subject& subject, const Scratch& scratch) {
    const Stream& stream = subject.stream;
    const std::size_t size = scratch.arena.size();
    const auto copies = static_cast<std::size_t>(copies_needed(subject.problem, scratch));
    memory = Buffer(stream.device(), copies * size);
    for (std::size_t copy = 0; copy < copies; ++copy) {
      const std::byte* source = copy == 0 ? scratch.image.data() : memory.data();
      copy_bytes(stream.device(), memory.data() + (copy * size), source, size, stream.handle());
      calls.push_back(scratch.arena.bind(memory, copy));
    }
  }

  Buffer memory;
  std::vector<Call> calls;
};

double median(std::vector<double> samples) {
  std::ranges::sort(samples);
  return (samples[(samples.size() - 1) / 2] + samples[samples.size() / 2]) / 2;
}

}  // namespace

std::vector<double> time_plans(const Subject& subject, const Scratch& scratch,
                               std::span<const Plan> plans) {
  const Stream& stream = subject.stream;
  const bool on_gpu = subject.device.backend != Backend::cpu;
  const Rotation rotation(subject, scratch);
  const std::int64_t laps = on_gpu ? ceil_div(fewest_gpu_calls, std::ssize(rotation.calls)) : 1;
  const auto calls = static_cast<double>(laps * std::ssize(rotation.calls));

  std::vector<GuardedWorkspace> workspaces;
  std::vector<Graph> graphs;
  for (const Plan& plan : plans) {
    const RunOptions options = workspaces.emplace_back(subject, plan).run_options();
    plan.run(rotation.calls.back(), options);
    synchronize(subject.device, stream.handle());
    graphs.emplace_back(stream, [&rotation, plan, options, laps] {
      for (std::int64_t lap = 0; lap < laps; ++lap) {
        for (const Call& call : rotation.calls) plan.run(call, options);
      }
    });
  }

  std::vector<std::vector<double>> samples(plans.size());
  double patience = patience_microseconds * static_cast<double>(plans.size());
  for (std::size_t round = 0; round < (patience > 0 ? most_rounds : fewest_rounds); ++round) {
    for (std::size_t turn = 0; turn < plans.size(); ++turn) {
      // Clocks drift, so each round starts with another plan.
      const std::size_t which = (round + turn) % plans.size();
      const Graph& graph = graphs[which];
      if (on_gpu) graph.launch();  // Keeps the GPU busy while the timed replay is queued.
      const double microseconds = stream.time([&] { graph.launch(); });
      samples[which].push_back(microseconds / calls);
      patience -= microseconds;
    }
  }
  std::vector<double> medians(plans.size());
  std::ranges::transform(samples, medians.begin(), median);
  return medians;
}

}  // namespace opkiln::harness

#include "harness/stopwatch.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "harness/workspace.hpp"
#include "opkiln/internal/interruption.hpp"

namespace opkiln::harness {
namespace {

constexpr std::int64_t rotated_input_bytes = 256 << 20;  // Several times the largest L2.
constexpr std::int64_t most_rotated_bytes = std::int64_t{2} << 30;
constexpr std::int64_t most_copies = 256;     // Tiny problems stop here, and do stay in cache.
constexpr std::int64_t fewest_gpu_calls = 8;  // Spreads the cost of launching the graph.

constexpr std::size_t most_rounds = 9;
constexpr std::size_t fewest_rounds = 3;
constexpr double patience_microseconds = 3e5;  // For each plan.
/// A graph's replay cannot be interrupted, so the slower the call, the fewer a replay holds.
constexpr double longest_replay_microseconds = 1e5;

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
      Interruption::poll();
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

/// One plan's calls over the rotation, as a graph.
class Replay {
 public:
  Replay(const Subject& subject, const Rotation& rotation, const Plan& plan)
      : stream_(subject.stream),
        workspace_(subject, plan),
        call_microseconds_(try_out(rotation, plan)),
        calls_(count_calls(rotation)),
        graph_(stream_, [&rotation, plan, options = workspace_.run_options(), calls = calls_] {
          for (std::size_t call = 0; call < calls; ++call) {
            plan.run(rotation.calls[call % rotation.calls.size()], options);
          }
        }) {}

  [[nodiscard]] double calls() const { return static_cast<double>(calls_); }

  [[nodiscard]] double microseconds() const {
    Interruption::poll();
    // Slicing the CPU's work would show in the time of a short call.
    const Interruption::Scope scope(is_slow() ? Interruption::current() : nullptr);
    if (is_on_gpu() && !is_slow()) graph_.launch();  // Keeps it busy while the timed one is queued.
    return stream_.time([&] { graph_.launch(); });
  }

 private:
  [[nodiscard]] bool is_on_gpu() const { return stream_.device().backend != Backend::cpu; }
  [[nodiscard]] bool is_slow() const { return call_microseconds_ > longest_replay_microseconds; }

  /// A first call also loads code and faults pages in.
  [[nodiscard]] double try_out(const Rotation& rotation, const Plan& plan) const {
    const auto time = [&] {
      Interruption::poll();
      return stream_.time([&] { plan.run(rotation.calls.back(), workspace_.run_options()); });
    };
    const double first = time();
    return first > 10 * longest_replay_microseconds ? first : time();
  }

  [[nodiscard]] std::size_t count_calls(const Rotation& rotation) const {
    const std::int64_t copies = std::ssize(rotation.calls);
    const auto wanted =
        static_cast<double>(is_on_gpu() ? round_up(fewest_gpu_calls, copies) : copies);
    return static_cast<std::size_t>(
        std::clamp(longest_replay_microseconds / call_microseconds_, 1.0, wanted));
  }

  Stream stream_;
  GuardedWorkspace workspace_;
  double call_microseconds_;
  std::size_t calls_;
  Graph graph_;
};

}  // namespace

std::vector<double> time_plans(const Subject& subject, const Scratch& scratch,
                               std::span<const Plan> plans) {
  const Rotation rotation(subject, scratch);
  std::vector<Replay> replays;
  replays.reserve(plans.size());
  for (const Plan& plan : plans) replays.emplace_back(subject, rotation, plan);

  std::vector<std::vector<double>> samples(plans.size());
  double patience = patience_microseconds * static_cast<double>(plans.size());
  for (std::size_t round = 0; round < (patience > 0 ? most_rounds : fewest_rounds); ++round) {
    for (std::size_t turn = 0; turn < plans.size(); ++turn) {
      // Clocks drift, so each round starts with another plan.
      const std::size_t which = (round + turn) % plans.size();
      const double microseconds = replays[which].microseconds();
      samples[which].push_back(microseconds / replays[which].calls());
      patience -= microseconds;
    }
  }
  std::vector<double> medians(plans.size());
  std::ranges::transform(samples, medians.begin(), median);
  return medians;
}

}  // namespace opkiln::harness

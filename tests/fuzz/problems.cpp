#include "problems.hpp"

#include <algorithm>
#include <limits>
#include <set>

#include "core/arithmetic.hpp"
#include "deploy/tuning_store.hpp"
#include "fuzzer.hpp"
#include "opkiln/cuda_kernel.hpp"
#include "opkiln/harness.hpp"
#include "opkiln/plan.hpp"
#include "opkiln/registry.hpp"
#include "opkiln/selection.hpp"

namespace opkiln::fuzz {
namespace {

constexpr std::int64_t most_elements = 1 << 15;
constexpr double most_flops = 1 << 20;
constexpr std::size_t most_workspace = 1 << 24;

void describe_on_gpu(const Problem& problem, const Target& target) {
  const std::vector<const Kernel*> supporting = kernels(problem, target);
  if (supporting.empty() || problem.is_empty()) return;
  for (const Kernel* kernel : {supporting.front(), supporting.back()}) {
    const auto& on_gpu = dynamic_cast<const CudaKernel&>(*kernel);
    LaunchList launches;
    static_cast<void>(on_gpu.workspace(problem, target));
    static_cast<void>(on_gpu.source(problem, target));
    on_gpu.describe(problem, target, launches);
  }
}

void run_on_cpu(const Problem& problem) {
  const std::vector<const Kernel*> supporting = kernels(problem, Target::cpu());
  if (!is_small(problem)) return;
  TightMemory memory;
  Call call = problem.call();
  for (const Slot slot : call.tensor_slots())
    *call.find_tensor(slot) = memory.like(call.tensor(slot));
  fill_random(call);
  for (const Kernel* kernel : supporting) {
    const Plan plan(problem, {.kernel = kernel, .target = Target::cpu()});
    const std::size_t size = plan.workspace_size();
    if (size > most_workspace) continue;
    plan.run(call, {.workspace = memory.bytes(size), .workspace_size = size});
  }
}

}  // namespace

std::vector<Problem> example_problems() {
  std::vector<Problem> problems;
  for (const Op* op : registry().ops()) {
    // One of each size for each set of arguments is enough.
    std::set<std::string> known;
    for (const Workload& whole : op->workloads) {
      for (const std::int64_t most : {4, 16, 128, std::numeric_limits<int>::max()}) {
        Workload workload = whole;
        for (auto& [axis, size] : workload.axes) size = std::min(size, most);
        attempt([&] {
          const Problem problem(example_call(*op, workload));
          std::string kind = std::to_string(most);
          for (const Slot slot : problem.call().tensor_slots()) {
            kind += std::to_string(slot).append(to_string(problem.tensor(slot).dtype));
          }
          if (known.insert(kind).second) problems.push_back(problem);
        });
      }
    }
  }
  return problems;
}

bool is_small(const Tensor& tensor) {
  const auto [begin, end] = tensor.byte_range();
  const auto is_short = [](std::int64_t extent) { return extent <= most_elements; };
  return std::ranges::all_of(tensor.shape, is_short) && tensor.numel() <= most_elements &&
         end - begin <= 8 * most_elements;
}

bool is_small(const Problem& problem) {
  return roofline(problem).flops <= most_flops &&
         std::ranges::all_of(problem.call().tensor_slots(),
                             [&](Slot slot) { return is_small(problem.tensor(slot)); });
}

void* TightMemory::bytes(std::size_t size) { return blocks_.emplace_back(size).data(); }

Tensor TightMemory::like(const Tensor& fake, Device device) {
  const auto [begin, end] = fake.byte_range();
  const std::int64_t first = round_up(-begin, max_alignment) + (fake.alignment() % max_alignment);
  const auto* start = static_cast<std::byte*>(bytes(static_cast<std::size_t>(first + end)));
  return Tensor::view(start + first, fake.dtype, fake.shape, device, fake.strides);
}

void exercise(const Problem& problem) {
  static_cast<void>(to_string(problem));
  static_cast<void>(problem_class(problem));
  for (const int architecture : {80, 90}) {
    attempt([&] { describe_on_gpu(problem, Target::cuda(architecture)); });
  }
  run_on_cpu(problem);
}

}  // namespace opkiln::fuzz

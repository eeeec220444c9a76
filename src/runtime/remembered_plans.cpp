// The table behind the one-line call. Each thread has its own, so a hit takes no lock.
#include <algorithm>
#include <array>

#include "core/call_key.hpp"
#include "core/per_thread.hpp"
#include "opkiln/internal/interceptor.hpp"
#include "opkiln/plan.hpp"
#include "runtime/eligibility.hpp"

namespace opkiln {
namespace {

struct Entry {
  std::uint64_t key = 0;
  std::optional<Plan> plan;
};

/// Most recently used first.
using Bucket = std::array<Entry, 4>;
using Table = std::array<Bucket, 256>;

std::optional<Device> first_device(const Call& call) {
  for (Slot slot = 0; slot < call.inputs.size(); ++slot) {
    const Tensor* tensor = call.find_tensor(slot);
    if (tensor != nullptr && !tensor->is_fake()) return tensor->device;
  }
  return std::nullopt;
}

std::uint64_t key_of(const Call& call) {
  const Device device = first_device(call).value_or(Device());
  const auto place = static_cast<std::uint64_t>(device.index) + (device == Device::cpu() ? 0 : 1);
  return (key_hash(call) ^ options_fingerprint() ^ (selection_revision() << 32U)) + place;
}

Bucket& bucket_of(std::uint64_t key) {
  auto& table = per_thread<Table>();
  return table[key % table.size()];
}

const Plan* find(Bucket& bucket, std::uint64_t key, const Call& call) {
  for (auto* entry = bucket.begin(); entry != bucket.end(); ++entry) {
    if (entry->key == key && entry->plan && same_key(call, entry->plan->problem().call()) &&
        first_device(call) == entry->plan->problem().device()) {
      std::rotate(bucket.begin(), entry, entry + 1);
      return &*bucket.front().plan;  // NOLINT(bugprone-unchecked-optional-access): just moved there
    }
  }
  return nullptr;
}

}  // namespace

const Plan* find_remembered_plan(const Call& call) {
  const std::uint64_t key = key_of(call);
  return find(bucket_of(key), key, call);
}

const Plan& remembered_plan(const Call& call, StreamHandle stream) {
  const std::uint64_t key = key_of(call);
  Bucket& bucket = bucket_of(key);
  if (const Plan* plan = find(bucket, key, call)) return *plan;
  Plan plan(Problem(call), {.stream = stream});
  std::shift_right(bucket.begin(), bucket.end(), 1);
  bucket.front().key = key;
  return bucket.front().plan.emplace(std::move(plan));
}

void run(const Call& call, const RunOptions& options) {
  if (Interceptor* recorder = Interceptor::current();
      recorder != nullptr && !recorder->runs_calls()) {
    recorder->add(call, {}, {});
    return;
  }
  // A copy, since a CPU kernel may call an op itself and so evict the entry.
  const Plan plan = remembered_plan(call, options.stream);
  if (plan.workspace_size() == 0) {
    plan.run(call, options);
    return;
  }
  Buffer scratch;
  RunOptions complete = options;
  if (options.workspace == nullptr && plan.device().backend == Backend::cpu) {
    scratch = Buffer(plan.device(), plan.workspace_size());
    complete.workspace = scratch.data();
    complete.workspace_size = scratch.size();
  }
  plan.initialize_workspace(complete);
  plan.run(call, complete);
}

}  // namespace opkiln

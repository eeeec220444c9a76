// The CPU kernels of the attention ops. This file cuts sequences into tasks and shares them among
// the threads. Only the cut of keys changes a result's bits, and it depends on the sequence alone.
#include <algorithm>
#include <atomic>
#include <memory>
#include <utility>

#include "cpu/thread_pool.hpp"
#include "opkiln/internal/interruption.hpp"
#include "ops/attention/cpu_task.hpp"

namespace opkiln::attention {
namespace {

constexpr std::size_t cache_line = floats_per_cache_line * sizeof(float);
/// The least multiply-adds that pay for waking another thread.
constexpr double work_per_thread = 1 << 19;
/// What bringing an element from memory costs, in multiply-adds.
constexpr double work_per_element = 4;
/// Tasks differ in length, so threads finish together only if each has several.
constexpr i64 tasks_per_thread = 4;
constexpr i64 keys_per_part = 512;
/// Parts are multiples of this, so that few of them end in a short block.
constexpr i64 key_step = 32;
/// The most rows, over all parts, that wait for a merge. More rows than this need no cut of their
/// keys to keep the threads busy.
constexpr i64 max_partials = 4096;

double real(i64 count) { return static_cast<double>(count); }

enum class Method : tile::u8 {
  uniform,   ///< Every row is summed alike, as one of many and over all its keys.
  adaptive,  ///< A sequence with few rows streams its keys, and has them cut into parts.
};

i64 parts_for(Method method, i64 rows, i64 keys) {
  if (method == Method::uniform) return 1;
  return std::max<i64>(std::min<i64>(ceil_div(keys, keys_per_part), max_partials / rows), 1);
}

/// The workspace: each thread's scratch, then the partials.
struct Memory {
  Memory(const View& view, Method method) : scratch_floats(many_rows_scratch_floats(view)) {
    if (method == Method::uniform) return;
    scratch_floats = std::max(scratch_floats, few_rows_scratch_floats(view));

    const i64 parts = parts_for(method, 1, view.kv_rows * view.page_size);
    const i64 rows = std::min(max_partials, result_rows(view));
    if (parts > 1) partials = std::min(max_partials, rows * parts);
    floats_per_partial = partial_floats(view.dv);
  }

  [[nodiscard]] i64 partials_start() const { return scratch_floats * cpu::thread_count(); }
  [[nodiscard]] std::size_t bytes() const {
    return static_cast<std::size_t>(partials_start() + (partials * floats_per_partial)) *
           sizeof(float);
  }

  i64 scratch_floats;
  i64 partials = 0;
  i64 floats_per_partial = 0;
};

/// How one sequence is cut along its KV heads, its rows and its keys.
struct Cut {
  Cut() = default;
  Cut(const View& view, Method method, const Sequence<i64>& whole) : sequence(whole) {
    const Keys<i64> seen = view.seen_by<i64>(sequence, 0, sequence.q_len - 1);
    keys = {seen.begin, std::max(seen.begin, seen.end)};
    rows = sequence.q_len * (view.heads / view.kv_heads);
    parts = parts_for(method, rows * view.kv_heads, keys.size());
    streams = method == Method::adaptive && rows <= max_few_rows;
    // The rows in a task if the whole call is to make just enough tasks.

    const i64 fair = ceil_div(result_rows(view), tasks_per_thread * cpu::thread_count()) * parts;
    if (streams) {
      rows_per_task = rows;
      heads_per_task = std::max<i64>(std::min(fair, max_streamed_rows) / rows, 1);
    } else {
      rows_per_task = std::min<i64>(round_up(fair, tile_row_step), max_tile_rows);
      heads_per_task = 1;
    }
    tasks = ceil_div(view.kv_heads, heads_per_task) * ceil_div(rows, rows_per_task) * parts;
  }

  [[nodiscard]] i64 partials(const View& view) const {
    return parts > 1 ? rows * view.kv_heads * parts : 0;
  }
  [[nodiscard]] double work(const View& view) const {
    const double moved = real(rows + keys.size()) * work_per_element;
    return ((real(rows) * real(keys.size())) + moved) * real(view.kv_heads * (view.d + view.dv));
  }

  /// Neighbours share their keys. The last rows come first, since a causal mask leaves them most.
  [[nodiscard]] Task task(const View& view, i64 index, float* partials, float* scratch) const {
    const i64 tiles = ceil_div(rows, rows_per_task);
    const i64 row = (tiles - 1 - (index % tiles)) * rows_per_task;
    const i64 part = index / tiles % parts;
    const i64 kv_head = index / tiles / parts * heads_per_task;
    const i64 part_keys = round_up(ceil_div(keys.size(), parts), key_step);
    const i64 key = keys.begin + (part * part_keys);
    return {.view = view,
            .sequence = sequence,
            .kv_heads = {kv_head, std::min(kv_head + heads_per_task, view.kv_heads)},
            .rows = {row, std::min(row + rows_per_task, rows)},
            .keys = {key, std::min(key + part_keys, keys.end)},
            .part = part,
            .parts = parts,
            .partials = partials,
            .scratch = scratch};
  }

  Sequence<i64> sequence;
  Range keys;
  i64 rows;  ///< Of each KV head.
  i64 parts;
  i64 rows_per_task;
  i64 heads_per_task;
  i64 tasks;
  bool streams;
};

/// Gathers sequences until their list or their partials are full, then runs them together. So
/// neither grows with the batch.
class Scheduler {
 public:
  Scheduler(const View& view, DType dtype, const Memory& memory, float* workspace)
      : view_(view), dtype_(dtype), memory_(memory), workspace_(workspace) {}

  void add(const Cut& cut) {
    const bool fits =
        count_ < std::ssize(entries_) && partials_ + cut.partials(view_) <= memory_.partials;
    if (!fits) flush();
    entries_[count_++] = {cut, tasks_, partials_};
    tasks_ += cut.tasks;
    partials_ += cut.partials(view_);
    work_ += cut.work(view_);
  }

  void flush() {
    for_each_task(work_, [&](const Cut& cut, const Task& task) {
      cut.streams ? attend_few_rows(task, dtype_) : attend_many_rows(task, dtype_);
    });
    if (partials_ > 0) {
      for_each_task(real(partials_ * memory_.floats_per_partial) * work_per_element,
                    [&](const Cut& /*cut*/, const Task& task) {
                      if (task.parts > 1 && task.part == 0) merge_parts(task, dtype_);
                    });
    }
    count_ = tasks_ = partials_ = 0;
    work_ = 0;
  }

 private:
  struct Entry {
    Cut cut;
    i64 first_task;
    i64 first_partial;
  };

  /// Threads claim one task at a time, since a run of them may hold nearly all the work.
  template <class Body>
  void for_each_task(double work, const Body& body) const {
    const double worth = std::min(1 + (work / work_per_thread), real(cpu::thread_count()));
    std::atomic<i64> next = 0;
    cpu::parallel_for(
        std::min(static_cast<i64>(worth), tasks_), 1, [&](i64 /*begin*/, i64 /*end*/, int worker) {
          float* const scratch = workspace_ + (worker * memory_.scratch_floats);
          const Entry* entry = entries_;
          for (i64 index = next++; index < tasks_; index = next++) {
            Interruption::poll();
            while (index >= entry->first_task + entry->cut.tasks) ++entry;
            float* const partials = workspace_ + memory_.partials_start() +
                                    (entry->first_partial * memory_.floats_per_partial);
            body(entry->cut, entry->cut.task(view_, index - entry->first_task, partials, scratch));
          }
        });
  }

  const View& view_;
  DType dtype_;
  const Memory& memory_;
  float* workspace_;
  Entry entries_[128];
  i64 count_ = 0;
  i64 tasks_ = 0;
  i64 partials_ = 0;
  double work_ = 0;
};

class CpuAttention final : public CpuKernel {
 public:
  CpuAttention(KernelMetadata metadata, const Roles& roles, Method method)
      : CpuKernel(std::move(metadata)), roles_(roles), method_(method) {}

  /// Lengths are not known here, and the adaptive kernel leaves the uniform way only to gain.
  [[nodiscard]] double estimate(const Problem& problem, const Target& /*target*/) const override {
    constexpr double flops_per_microsecond = 80'000;
    const double bytes_per_microsecond = method_ == Method::adaptive ? 10'000 : 2'500;
    const Cost cost = problem.op().cost(problem);
    return (cost.flops / flops_per_microsecond) + (cost.bytes / bytes_per_microsecond);
  }

  [[nodiscard]] WorkspaceNeed workspace(const Problem& problem,
                                        const Target& /*target*/) const override {
    return {.bytes = Memory(shape_of(problem, roles_), method_).bytes() + cache_line};
  }

  void run(const Problem& problem, const Bindings& bindings) const override {
    const View view = view_of(problem, roles_, bindings);
    const Memory memory(view, method_);
    void* start = bindings.workspace;
    std::size_t room = memory.bytes() + cache_line;
    Scheduler scheduler(view, problem.tensor(q_slot).dtype, memory,
                        static_cast<float*>(std::align(cache_line, memory.bytes(), start, room)));
    Floors<i64> floors;
    for (i64 index = 0; index < view.sequence_count(); ++index) {
      const Sequence<i64> sequence = view.next_sequence(index, floors);
      if (sequence.q_len > 0) scheduler.add(Cut(view, method_, sequence));
    }
    scheduler.flush();
  }

 private:
  Roles roles_;
  Method method_;
};

}  // namespace

void provide_cpu_kernels(const Op& op, const Target& target, KernelList& kernels) {
  if (target.backend != Backend::cpu) return;
  const Roles roles(op);
  kernels.push_back(std::make_unique<CpuAttention>(
      KernelMetadata{.name = "cpu_adaptive", .op = op.name}, roles, Method::adaptive));
  kernels.push_back(std::make_unique<CpuAttention>(
      KernelMetadata{.name = "cpu_general", .op = op.name, .batch_invariant = true}, roles,
      Method::uniform));
}

}  // namespace opkiln::attention

// The CPU kernels of the attention ops, which cut sequences into tasks for the thread pool. Only
// the split of the keys changes a result's bits, and it depends on the sequence alone.
#include <algorithm>
#include <atomic>
#include <memory>
#include <utility>

#include "cpu/thread_pool.hpp"
#include "opkiln/internal/interruption.hpp"
#include "ops/attention/cpu/task.hpp"

namespace opkiln::attention {
namespace {

constexpr std::size_t cache_line = floats_per_cache_line * sizeof(float);
/// The least multiply-adds that pay for waking another thread.
constexpr double work_per_thread = 1 << 19;
/// What bringing an element from memory costs, in multiply-adds.
constexpr double work_per_element = 4;
/// Tasks differ in length, so threads finish together only if each has several.
constexpr i64 tasks_per_thread = 4;
constexpr i64 keys_per_split = 512;
/// Splits are multiples of this, so that few of them end in a short block.
constexpr i64 key_step = 32;
/// The most partial results, of one row each, that wait for a merge. A sequence with more rows than
/// this keeps the threads busy without splitting its keys.
constexpr i64 max_partials = 4096;

enum class Method : tile::u8 {
  uniform,   ///< Batch-invariant: always the many_rows loop, with no split of the keys.
  adaptive,  ///< A sequence with few rows takes the few_rows loop. Keys may be split.
};

i64 splits_for(Method method, i64 rows, i64 keys) {
  if (method == Method::uniform) return 1;
  return std::max<i64>(std::min<i64>(ceil_div(keys, keys_per_split), max_partials / rows), 1);
}

/// The least range that holds the keys of all of a sequence's queries.
Range<i64> keys_seen(const Batch& batch, const Sequence<i64>& sequence) {
  const Range<i64> none{};
  if (!batch.masking.has_spans) {
    return none.hull(batch.visible_keys<i64>(sequence, 0, sequence.q_len - 1, batch.masking));
  }
  Range<i64> keys = none;
  for (i64 query = 0; query < sequence.q_len; ++query) {
    keys = keys.hull(batch.keys_of(sequence, query, batch.masking));
  }
  return keys;
}

/// The workspace: each thread's scratch, then the partials.
struct Workspace {
  Workspace(const Batch& batch, Method method)
      : scratch_floats(attention::scratch_floats(batch, method == Method::adaptive)),
        floats_per_partial(partial_floats(batch.dv)) {
    const i64 splits = splits_for(method, 1, batch.most_keys());
    const i64 rows = std::min(max_partials, result_rows(batch));
    if (splits > 1) partials = std::min(max_partials, rows * splits);
  }

  [[nodiscard]] i64 partials_start() const { return scratch_floats * cpu::thread_count(); }
  [[nodiscard]] std::size_t bytes() const {
    return static_cast<std::size_t>(partials_start() + (partials * floats_per_partial)) *
           sizeof(float);
  }

  i64 scratch_floats;
  i64 floats_per_partial;
  i64 partials = 0;
};

/// How one sequence is cut along its KV heads, its rows and its keys.
struct Partition {
  Partition() = default;
  Partition(const Batch& batch, Method method, const Sequence<i64>& whole)
      : sequence(whole), keys(keys_seen(batch, whole)) {
    rows = sequence.q_len * (batch.heads / batch.kv_heads);
    splits = splits_for(method, rows * batch.kv_heads, keys.size());
    // The few_rows loop reads a key in place, so it needs it in one piece.
    has_few_rows = method == Method::adaptive && rows <= max_few_rows && batch.d_rope == 0;
    // The rows for each task that would give the whole call tasks_per_thread tasks a thread.
    const i64 fair = ceil_div(result_rows(batch), tasks_per_thread * cpu::thread_count()) * splits;
    if (has_few_rows) {
      rows_per_task = rows;
      heads_per_task = std::max<i64>(std::min(fair, max_task_few_rows) / rows, 1);
    } else {
      rows_per_task = std::min<i64>(round_up(fair, tile_row_step), max_tile_rows);
      heads_per_task = 1;
    }
    tasks = ceil_div(batch.kv_heads, heads_per_task) * ceil_div(rows, rows_per_task) * splits;
  }

  [[nodiscard]] i64 partials(const Batch& batch) const {
    return splits > 1 ? rows * batch.kv_heads * splits : 0;
  }
  [[nodiscard]] double work(const Batch& batch) const {
    const double moved = real(rows + keys.size()) * work_per_element;
    return ((real(rows) * real(keys.size())) + moved) * real(batch.kv_heads * (batch.d + batch.dv));
  }

  /// Neighbouring tasks share their keys. The last rows come first, since under a causal mask they
  /// take longest.
  [[nodiscard]] Task task(const Batch& batch, DTypes dtypes, i64 index, float* partials,
                          float* scratch) const {
    const i64 tiles = ceil_div(rows, rows_per_task);
    const i64 row = (tiles - 1 - (index % tiles)) * rows_per_task;
    const i64 split = index / tiles % splits;
    const i64 kv_head = index / tiles / splits * heads_per_task;
    const i64 split_keys = round_up(ceil_div(keys.size(), splits), key_step);
    const i64 key = keys.begin + (split * split_keys);
    return {.batch = batch,
            .dtypes = dtypes,
            .sequence = sequence,
            .kv_heads = {kv_head, std::min(kv_head + heads_per_task, batch.kv_heads)},
            .rows = {row, std::min(row + rows_per_task, rows)},
            .keys = {key, std::min(key + split_keys, keys.end)},
            .split = split,
            .splits = splits,
            .has_few_rows = has_few_rows,
            .partials = partials,
            .scratch = scratch};
  }

  Sequence<i64> sequence;
  Range<i64> keys;
  i64 rows;  ///< The rows for each KV head.
  i64 splits;
  i64 rows_per_task;
  i64 heads_per_task;
  i64 tasks;
  bool has_few_rows;
};

/// Queues sequences until the queue or the space for partial results is full, then runs their tasks
/// together. So neither has to grow with the batch.
class Scheduler {
 public:
  Scheduler(const Batch& batch, DTypes dtypes, const Workspace& layout, float* workspace)
      : batch_(batch), dtypes_(dtypes), layout_(layout), workspace_(workspace) {}

  void add(const Partition& partition) {
    const bool fits =
        count_ < std::ssize(entries_) && partials_ + partition.partials(batch_) <= layout_.partials;
    if (!fits) flush();
    entries_[count_++] = {partition, tasks_, partials_};
    tasks_ += partition.tasks;
    partials_ += partition.partials(batch_);
    work_ += partition.work(batch_);
  }

  void flush() {
    for_each_task(work_, attend);
    if (partials_ > 0) {
      const double work = real(partials_ * layout_.floats_per_partial) * work_per_element;
      for_each_task(work, [](const Task& task) {
        if (task.splits > 1 && task.split == 0) merge_splits(task);
      });
    }
    count_ = tasks_ = partials_ = 0;
    work_ = 0;
  }

 private:
  struct Entry {
    Partition partition;
    i64 first_task;
    i64 first_partial;
  };

  /// Threads claim one task at a time, since a few adjacent tasks may hold nearly all the work.
  void for_each_task(double work, void (*body)(const Task&)) const {
    const double worth = std::min(1 + (work / work_per_thread), real(cpu::thread_count()));
    std::atomic<i64> next = 0;
    cpu::parallel_for(
        std::min(static_cast<i64>(worth), tasks_), 1, [&](i64 /*begin*/, i64 /*end*/, int worker) {
          float* const scratch = workspace_ + (worker * layout_.scratch_floats);
          const Entry* entry = entries_;
          for (i64 index = next++; index < tasks_; index = next++) {
            Interruption::poll();
            while (index >= entry->first_task + entry->partition.tasks) ++entry;
            float* const partials = workspace_ + layout_.partials_start() +
                                    (entry->first_partial * layout_.floats_per_partial);
            body(entry->partition.task(batch_, dtypes_, index - entry->first_task, partials,
                                       scratch));
          }
        });
  }

  const Batch& batch_;
  DTypes dtypes_;
  const Workspace& layout_;
  float* workspace_;
  Entry entries_[128];
  i64 count_ = 0;
  i64 tasks_ = 0;
  i64 partials_ = 0;
  double work_ = 0;
};

class CpuAttention final : public CpuKernel {
 public:
  CpuAttention(const Op& op, const char* name, Method method)
      : CpuKernel({.name = name, .op = op.name, .batch_invariant = method == Method::uniform}),
        method_(method) {}

  /// The lengths are unknown here, but the adaptive kernel is never the slower one.
  [[nodiscard]] double estimate(const Problem& problem, const Target& /*target*/) const override {
    constexpr double flops_per_microsecond = 80'000;
    const double bytes_per_microsecond = method_ == Method::adaptive ? 10'000 : 2'500;
    const Cost cost = problem.op().cost(problem);
    return (cost.flops / flops_per_microsecond) + (cost.bytes / bytes_per_microsecond);
  }

  [[nodiscard]] WorkspaceNeed workspace(const Problem& problem,
                                        const Target& /*target*/) const override {
    return {.bytes = Workspace(batch_of(CallView(problem)), method_).bytes() + cache_line};
  }

  void run(const Problem& problem, const Bindings& bindings) const override {
    const CallView call(problem);
    Batch batch = batch_of(call);
    for_each_value(
        batch, call, [&](auto*& field, Slot slot) { field = bindings.pointer(slot); },
        [&](float& field, Slot slot) { field = bindings.number(slot); });
    const Workspace layout(batch, method_);
    void* start = bindings.workspace;
    std::size_t room = layout.bytes() + cache_line;
    const DTypes dtypes{.q = call.q->dtype,
                        .cache = call.k->dtype,
                        .mask = call.mask ? call.mask->dtype : DType::boolean,
                        .out = call.output->dtype};
    Scheduler scheduler(batch, dtypes, layout,
                        static_cast<float*>(std::align(cache_line, layout.bytes(), start, room)));
    MinOffsets<i64> least;
    for (i64 index = 0; index < batch.padded_sequences(); ++index) {
      const Sequence<i64> sequence = batch.next_sequence(index, least);
      if (sequence.q_len > 0) scheduler.add(Partition(batch, method_, sequence));
    }
    scheduler.flush();
  }

 private:
  Method method_;
};

}  // namespace

void provide_cpu_kernels(const Op& op, const Target& target, KernelList& kernels) {
  if (target.backend != Backend::cpu) return;
  kernels.push_back(std::make_unique<CpuAttention>(op, "cpu_adaptive", Method::adaptive));
  kernels.push_back(std::make_unique<CpuAttention>(op, "cpu_general", Method::uniform));
}

}  // namespace opkiln::attention

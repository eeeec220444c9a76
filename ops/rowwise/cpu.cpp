// rowwise on the CPU. One kernel fills its vectors from one row, and the other from several.
#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cpu/thread_pool.hpp"
#include "expression/exact.hpp"
#include "ops/rowwise/declared.hpp"
#include "ops/rowwise/rows.hpp"

namespace opkiln::rowwise {
namespace {

using expression::Node;
using expression::NodeIndex;
using expression::Operation;
using expression::Stage;
using Totals = std::array<expression::Scalar, expression::max_folds>;

/// The least work that pays for handing it to another thread, in elements.
constexpr std::int64_t task_size = 16384;

/// What one thread needs to work on rows. A block runs along a row or across rows, so `strides`
/// has each stream's step within a block.
class Worker {
 public:
  Worker(const Problem& problem, const Bindings& bindings, const Rows& rows, std::int64_t wanted,
         bool across)
      : parsed(expression_of(problem)), rows(rows), blocks(parsed, wanted) {
    rows.fill_numbers(problem, bindings, blocks);
    for (NodeIndex index = 0; const Node& node : parsed.nodes()) {
      if (node.operation == Operation::width) {
        blocks.fill(index, {static_cast<double>(rows.n)}, blocks.size());
      }
      streams_[index++] = static_cast<std::uint8_t>(rows.stream_of(node).value_or(no_stream));
    }
    for (std::size_t s = 0; s < rows.streams.size(); ++s) {
      runs_.push_back(
          rows.run(s, bindings, 0, across ? rows.strides[s].back() : rows.column_strides[s]));
    }
  }

  void move_to(std::int64_t row) {
    for (std::size_t s = 0; s < runs_.size(); ++s) {
      runs_[s].offset = rows.streams[s].start + rows.offset_of(s, row);
    }
  }

  /// Returns false, and does nothing, if the node is no tensor or index.
  bool load(NodeIndex node, std::int64_t column, std::int64_t count) {
    if (streams_[node] == no_stream) return false;
    blocks.load(node, run_at(streams_[node], column), count);
    return true;
  }

  /// The results that vary along the row, or else the others.
  void store(bool varies, std::int64_t column, std::int64_t count) const {
    for (std::size_t s = rows.input_count; const expression::Result& result : parsed.results()) {
      if (rows.varies[s] == varies) blocks.store(result.node, run_at(s, column), count);
      ++s;
    }
  }

  const expression::Expression& parsed;
  const Rows& rows;
  expression::Blocks blocks;

 private:
  static constexpr std::size_t no_stream = 255;

  [[nodiscard]] expression::Run run_at(std::size_t stream, std::int64_t column) const {
    expression::Run run = runs_[stream];
    run.offset += column * rows.column_strides[stream];
    return run;
  }

  std::array<std::uint8_t, expression::max_nodes> streams_;
  InlineVector<expression::Run, Rows::max_streams> runs_;
};

/// Takes one row at a time, a block after another.
class AlongRows : public Worker {
 public:
  AlongRows(const Problem& problem, const Bindings& bindings, const Rows& rows)
      : Worker(problem, bindings, rows, rows.n, false) {
    for (const Node& node : parsed.nodes()) {
      if (node.is_fold()) identities[node.number] = identity_of(node.combine);
    }
  }

  /// Works out the values that are constant along the row, from the totals of earlier stages.
  void begin(const Stage& stage, const Totals& totals) {
    for (const NodeIndex index : stage.row_nodes) {
      const Node& node = parsed.nodes()[index];
      if (node.operation == Operation::reduce) {
        blocks.fill(index, totals[node.number], blocks.size());
      } else if (!load(index, 0, blocks.size()) && !node.used_arguments().empty()) {
        blocks.compute_once(index, blocks.size());
      }
    }
  }

  /// Passes over some columns. The totals of the stage's folds and of earlier scans run on.
  void pass(const Stage& stage, std::int64_t column, std::int64_t end, Totals& totals) {
    for (; column < end && !stage.element_nodes.empty(); column += blocks.size()) {
      const std::int64_t count = std::min(blocks.size(), end - column);
      for (const NodeIndex index : stage.element_nodes) {
        const Node& node = parsed.nodes()[index];
        if (node.operation == Operation::scan) {
          blocks.scan(index, count, totals[node.number]);
        } else if (!load(index, column, count)) {
          blocks.compute(index, count);
        }
      }
      for (const NodeIndex index : stage.folds) {
        const Node& fold = parsed.nodes()[index];
        blocks.reduce(fold, count, totals[fold.number]);
      }
      if (&stage == &parsed.stages().back()) store(true, column, count);
    }
  }

  void run_whole(std::int64_t row) {
    move_to(row);
    Totals totals;
    for (const Stage& stage : parsed.stages()) {
      begin(stage, totals);
      std::copy_n(identities.begin(), fold_count_, totals.begin());
      pass(stage, 0, rows.n, totals);
    }
    store(false, 0, 1);
  }

  Totals identities;

 private:
  std::size_t fold_count_ = parsed.fold_count();
};

/// A long row is cut into segments that threads share out, a stage at a time. The cuts follow from
/// its width alone, and so does the order of its sums.
void run_in_segments(const Problem& problem, const Bindings& bindings, const Rows& rows,
                     std::int64_t row) {
  constexpr std::int64_t most_segments = 64;
  const std::int64_t length = round_up(ceil_div(rows.n, most_segments), 2 * task_size);
  const std::int64_t segments = ceil_div(rows.n, length);
  AlongRows leader(problem, bindings, rows);
  const std::span stages = leader.parsed.stages();
  Totals totals = leader.identities;
  // Each segment's own totals, which then become those of the segments before it.
  std::array<Totals, most_segments> partials;
  partials.fill(leader.identities);
  for (std::size_t stage = 0; stage < stages.size(); ++stage) {
    if (stages[stage].element_nodes.empty()) continue;
    cpu::parallel_for(segments, 1, [&](std::int64_t begin, std::int64_t end, int /*worker*/) {
      AlongRows worker(problem, bindings, rows);
      worker.move_to(row);
      for (const Stage& earlier : stages.first(stage + 1)) worker.begin(earlier, totals);
      for (std::int64_t segment = begin; segment < end; ++segment) {
        Totals own = partials[segment];
        worker.pass(stages[stage], segment * length, std::min((segment + 1) * length, rows.n), own);
        for (const NodeIndex fold : stages[stage].folds) {
          const std::size_t number = worker.parsed.nodes()[fold].number;
          partials[segment][number] = own[number];
        }
      }
    });
    for (const NodeIndex index : stages[stage].folds) {
      const Node& fold = leader.parsed.nodes()[index];
      for (Totals& partial : std::span(partials).first(static_cast<std::size_t>(segments))) {
        const auto own = std::exchange(partial[fold.number], totals[fold.number]);
        totals[fold.number] = apply(fold.combine, totals[fold.number], own);
      }
    }
  }
  leader.move_to(row);
  for (const Stage& stage : stages) leader.begin(stage, totals);
  leader.store(false, 0, 1);
}

class GeneralKernel final : public CpuKernel {
 public:
  explicit GeneralKernel(const Op& op)
      : CpuKernel({.name = "cpu_general", .op = op.name, .batch_invariant = true}) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& /*target*/) const override {
    return roofline(problem).bytes / 1e4;
  }

  void run(const Problem& problem, const Bindings& bindings) const override {
    const Rows rows(problem);
    const auto run_rows = [&](std::int64_t begin, std::int64_t end, int /*worker*/) {
      if (rows.n > 4 * task_size) {
        for (; begin < end; ++begin) run_in_segments(problem, bindings, rows, begin);
        return;
      }
      AlongRows worker(problem, bindings, rows);
      for (; begin < end; ++begin) worker.run_whole(begin);
    };
    // While the pool is free, the threads share each long row.
    if (rows.n > 4 * task_size && rows.count < 4 * cpu::thread_count()) {
      return run_rows(0, rows.count, 0);
    }
    cpu::parallel_for(rows.count, ceil_div(task_size, rows.n + 16), run_rows);
  }
};

/// A block has one column of neighbouring rows, so a reduction needs no work across lanes.
class ColumnsKernel final : public CpuKernel {
 public:
  explicit ColumnsKernel(const Op& op) : CpuKernel({.name = "cpu_columns", .op = op.name}) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& /*target*/) const override {
    return roofline(problem).bytes / 2e4;
  }

  void run(const Problem& problem, const Bindings& bindings) const override {
    Rows rows(problem);
    rows.turn_to_columns();
    // Groups of rows lie within the last leading axis, and are small enough to go round.
    const std::int64_t line = rows.shape.back();
    const std::int64_t share = ceil_div(rows.count, cpu::thread_count());
    const std::int64_t group = std::clamp<std::int64_t>(round_up(share, 32), 32, 512);
    const std::int64_t line_groups = ceil_div(line, group);
    const auto run_groups = [&](std::int64_t begin, std::int64_t end, int /*worker*/) {
      Worker worker(problem, bindings, rows, std::min(group, line), true);
      for (std::int64_t task = begin; task < end; ++task) {
        const std::int64_t first = task % line_groups * group;
        const std::int64_t last = std::min(first + group, line);
        for (std::int64_t row = first; row < last; row += worker.blocks.size()) {
          worker.move_to((task / line_groups * line) + row);
          run_block(worker, std::min(worker.blocks.size(), last - row));
        }
      }
    };
    cpu::parallel_for(rows.count / line * line_groups,
                      ceil_div(task_size, std::min(group, line) * (rows.n + 1)), run_groups);
  }

 private:
  static void run_block(Worker& worker, std::int64_t count) {
    expression::Blocks& blocks = worker.blocks;
    const std::span nodes = worker.parsed.nodes();
    const auto compute = [&](NodeIndex node, std::int64_t column) {
      if (nodes[node].operation == Operation::scan) blocks.add_to_totals(node, count);
      if (nodes[node].is_fold()) return blocks.read_totals(node, count);
      if (!worker.load(node, column, count)) blocks.compute(node, count);
    };
    for (const Stage& stage : worker.parsed.stages()) {
      for (const NodeIndex node : stage.row_nodes) compute(node, 0);
      for (NodeIndex node = 0; node < nodes.size(); ++node) {
        if (nodes[node].is_fold()) blocks.reset_totals(node);
      }
      for (std::int64_t column = 0; column < worker.rows.n && !stage.element_nodes.empty();
           ++column) {
        for (const NodeIndex node : stage.element_nodes) compute(node, column);
        for (const NodeIndex fold : stage.folds) blocks.add_to_totals(fold, count);
        if (&stage == &worker.parsed.stages().back()) worker.store(true, column, count);
      }
    }
    worker.store(false, 0, count);
  }

  Status accepts(const Problem& problem, const Target& /*target*/) const override {
    constexpr std::int64_t narrow = 16;
    Rows rows(problem);
    if (!rows.turn_to_columns() && rows.n > narrow) {
      return decline("it is for transposed operands, and for rows of up to {} elements", narrow);
    }
    if (rows.shape.back() >= 8) return {};
    return decline("{} rows lie side by side, needs at least 8", rows.shape.back());
  }
};

}  // namespace

void provide_cpu_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  kernels.push_back(std::make_unique<ColumnsKernel>(op));
  kernels.push_back(std::make_unique<GeneralKernel>(op));
}

}  // namespace opkiln::rowwise

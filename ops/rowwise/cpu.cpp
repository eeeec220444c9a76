// rowwise on the CPU. One kernel fills its vectors along rows, and the other across them.
#include <algorithm>
#include <bitset>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cpu/general.hpp"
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

  [[nodiscard]] bool is_stream(NodeIndex node) const { return streams_[node] != no_stream; }

  /// Loads the node if it is a tensor or an index, and else computes it.
  void update(NodeIndex node, std::int64_t column, std::int64_t count) {
    is_stream(node) ? blocks.load(node, run_at(streams_[node], column), count)
                    : blocks.compute(node, count);
  }

  /// The results that vary along the row, or else the others.
  void store(bool varies, std::int64_t column, std::int64_t count) const {
    for (std::size_t s = rows.input_count; const expression::Result& result : parsed.results()) {
      if (rows.varies[s] == varies) blocks.store(result.node, run_at(s, column), count);
      ++s;
    }
  }

  /// The same for `count` whole rows, one after another in the block.
  void load_rows(NodeIndex node, std::int64_t count) {
    for_each_run(streams_[node], count, [&](auto... run) { blocks.load(node, run...); });
  }
  void store_rows(std::int64_t count) const {
    for (std::size_t s = rows.input_count; const expression::Result& result : parsed.results()) {
      if (rows.varies[s])
        for_each_run(s, count, [&](auto... run) { blocks.store(result.node, run...); });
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

  void for_each_run(std::size_t stream, std::int64_t count, const auto& action) const {
    expression::Run run = runs_[stream];
    const std::int64_t step = rows.strides[stream].back();
    if (step == rows.n * run.stride) return action(run, count * rows.n, 0);
    for (std::int64_t row = 0; row < count; ++row, run.offset += step)
      action(run, rows.n, row * rows.n);
  }

  std::array<std::uint8_t, expression::max_nodes> streams_;
  InlineVector<expression::Run, Rows::max_streams> runs_;
};

/// Takes as many whole rows as a block holds, so that each node is worked out once. What is
/// constant along a row is worked out in a second block, which has an element for each row.
class ShortRows {
 public:
  ShortRows(const Problem& problem, const Bindings& bindings, const Rows& rows, std::int64_t count)
      : elements_(problem, bindings, rows, count * rows.n, false),
        per_row_(problem, bindings, rows, count, true) {
    const std::span nodes = elements_.parsed.nodes();
    for (const Node& node : nodes) {
      for (const NodeIndex argument : node.used_arguments()) {
        const bool is_filled =
            nodes[argument].used_arguments().empty() && !elements_.is_stream(argument);
        if (node.varies && !nodes[argument].varies && !is_filled) is_spread_[argument] = true;
      }
    }
  }

  void run(std::int64_t row, std::int64_t end) {
    const Rows& rows = elements_.rows;
    const std::int64_t line = rows.shape.back();
    while (row < end) {
      const std::int64_t count =
          std::min({elements_.blocks.size() / rows.n, end - row, line - (row % line)});
      elements_.move_to(row);
      per_row_.move_to(row);
      for (NodeIndex node = 0; node < elements_.parsed.nodes().size(); ++node) update(node, count);
      elements_.store_rows(count);
      per_row_.store(false, 0, count);
      row += count;
    }
  }

 private:
  void update(NodeIndex index, std::int64_t count) {
    const Node& node = elements_.parsed.nodes()[index];
    const std::int64_t n = elements_.rows.n;
    expression::Blocks& blocks = elements_.blocks;
    if (node.operation == Operation::reduce) {
      blocks.reduce_rows(index, count, n, per_row_.blocks);
    } else if (node.operation == Operation::scan) {
      for (std::int64_t row = 0; row < count; ++row) {
        expression::Scalar total = identity_of(node.combine);
        blocks.scan(index, n, total, row * n);
      }
    } else if (!node.varies) {
      per_row_.update(index, 0, count);
    } else if (elements_.is_stream(index)) {
      elements_.load_rows(index, count);
    } else {
      blocks.compute(index, count * n);
    }
    if (is_spread_[index]) blocks.spread_rows(index, count, n, per_row_.blocks);
  }

  Worker elements_;
  Worker per_row_;
  std::bitset<expression::max_nodes> is_spread_;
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
      } else if (is_stream(index)) {
        update(index, 0, blocks.size());
      } else if (!node.used_arguments().empty()) {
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
        } else {
          update(index, column, count);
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
  const std::int64_t length = round_up(ceil_div(rows.n, most_segments), cpu::task_size / 2);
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

class GeneralKernel final : public cpu::GeneralKernel {
 public:
  using cpu::GeneralKernel::GeneralKernel;

  void run(const Problem& problem, const Bindings& bindings) const override {
    const Rows rows(problem);
    const auto run_rows = [&](std::int64_t begin, std::int64_t end, int /*worker*/) {
      if (rows.n > 4 * cpu::task_size) {
        for (; begin < end; ++begin) run_in_segments(problem, bindings, rows, begin);
        return;
      }
      if (rows.n > 0 && rows.n <= expression::Blocks::most_for(expression_of(problem))) {
        return ShortRows(problem, bindings, rows, end - begin).run(begin, end);
      }
      AlongRows worker(problem, bindings, rows);
      for (; begin < end; ++begin) worker.run_whole(begin);
    };
    // While the pool is free, the threads share each long row.
    if (rows.n > 4 * cpu::task_size && rows.count < 4 * cpu::thread_count()) {
      return run_rows(0, rows.count, 0);
    }
    cpu::parallel_for(rows.count, ceil_div(cpu::task_size, rows.n + 16), run_rows);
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
                      ceil_div(cpu::task_size, std::min(group, line) * (rows.n + 1)), run_groups);
  }

 private:
  static void run_block(Worker& worker, std::int64_t count) {
    expression::Blocks& blocks = worker.blocks;
    const std::span nodes = worker.parsed.nodes();
    const auto compute = [&](NodeIndex node, std::int64_t column) {
      if (nodes[node].operation == Operation::scan) blocks.add_to_totals(node, count);
      if (nodes[node].is_fold()) return blocks.read_totals(node, count);
      worker.update(node, column, count);
    };
    for (const Stage& stage : worker.parsed.stages()) {
      for (const NodeIndex node : stage.row_nodes) compute(node, 0);
      for (const Stage& each : worker.parsed.stages()) {
        for (const NodeIndex fold : each.folds) blocks.reset_totals(fold);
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

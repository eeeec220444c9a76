// The CUDA kernels of rowwise: how each splits a call among threads, and which calls it takes.
//
// A split follows from the width, the dtypes and the expression, and it fixes the order of the
// arithmetic. So a row has the same bits in any batch and any layout, unless it is read by columns.
#include "ops/rowwise/cuda/kernels.hpp"
#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/general.hpp"
#include "ops/rowwise/declared.hpp"

namespace opkiln::rowwise {
namespace {

constexpr std::array thread_vector_choices{1, 2, 4, 8, 16};
constexpr int least_block_threads = 128;
constexpr int streaming_threads = 256;
constexpr int max_cluster_blocks = 8;
constexpr int usual_block_vectors = 2048;

/// The widest chunk that divides the row, so that the rows of a dense tensor are aligned to it.
int chunk_width(const Rows& rows) {
  int width = vector_length(rows);
  while (rows.n % width != 0) width /= 2;
  return width;
}

/// The registers for one total of each scan.
int scan_words(const Problem& problem) {
  int words = 0;
  for (const expression::Node& node : expression_of(problem).nodes()) {
    if (node.operation != expression::Operation::scan) continue;
    words += node.kind == expression::Kind::integer ? 2 : 1;
  }
  return words;
}

Split held_split(const Rows& rows, int thread_vectors, const Target& target) {
  const int width = chunk_width(rows);
  const int per_vector = vector_length(rows) / width;
  const auto n = static_cast<int>(std::min<std::int64_t>(rows.n, 1 << 30));
  const int chunks = std::max(n / width, 1);
  const int blocks = std::min(tile::ceil_div(chunks, usual_block_vectors * per_vector),
                              target.supports_clusters() ? max_cluster_blocks : 1);
  const int block_chunks = tile::ceil_div(chunks, blocks);
  int members = tile::ceil_power_of_two(tile::ceil_div(block_chunks, thread_vectors * per_vector));
  // Neighbours cover 64 contiguous bytes, the least that DRAM serves well.
  members = std::clamp(
      members, std::min(4 * per_vector, tile::ceil_power_of_two(std::min(chunks, 32))), 1024);
  members = std::min(members, static_cast<int>(round_up(block_chunks, tile::warp_size)));
  return {.width = width,
          .chunks = tile::ceil_div(block_chunks, members),
          .members = members,
          .spans = blocks > 1 ? 1 : std::max(least_block_threads / members, 1),
          .blocks = blocks,
          .tile_columns = block_chunks * width,
          .n = n};
}

/// `call` has the held_split() of `thread_vectors`.
bool can_hold(const Problem& problem, const SplitRows& call, int thread_vectors) {
  const Rows& rows = call.rows;
  const Split& split = call.split;
  // For narrow rows, more vectors a thread gain nothing and would be more kernels to compile.
  if (thread_vectors > 4 && split.tile_columns <= 128 * thread_vectors * vector_length(rows)) {
    return false;
  }
  const int totals = 2 * static_cast<int>(expression_of(problem).fold_count());
  // Each chunk keeps what a scan has before it.
  const int words = split.chunks * (held_words(rows, split.width) + scan_words(problem));
  return split.chunks <= 128 / split.width && words + totals <= free_registers(split) &&
         call.fits_shared_memory(problem);
}

/// The most vectors for each thread with which a row can be held, or 0.
int most_thread_vectors(const Problem& problem, const Rows& rows, const Target& target) {
  int most = 0;
  for (const int vectors : thread_vector_choices) {
    if (can_hold(problem, {rows, held_split(rows, vectors, target)}, vectors)) most = vectors;
  }
  return most;
}

/// Cuts rows into at most `most` segments of whole tiles.
void cut_into_segments(SplitRows& call, std::int64_t most) {
  Split& split = call.split;
  split.tile_columns = split.chunks * split.members * split.width;
  const std::int64_t tiles = std::max<std::int64_t>(ceil_div(call.rows.n, split.tile_columns), 1);
  const std::int64_t segment_tiles = ceil_div(tiles, most);
  call.segment_columns = segment_tiles * split.tile_columns;
  call.segments = ceil_div(tiles, segment_tiles);
}

double moving_time(const Problem& problem, const Target& target) {
  return roofline(problem).bytes / (2.3e4 * target.sm_count);
}

KernelMetadata metadata_of(const Op& op, std::string name, bool batch_invariant) {
  return {.name = std::move(name),
          .op = op.name,
          .targets = {Backend::cuda, oldest_architecture},
          .batch_invariant = batch_invariant};
}

/// What all but the general kernel need.
Status accepts_split(const Problem& problem, const SplitRows& call) {
  const std::int64_t most = cuda::max_grid / call.split.blocks;
  if (call.rows.count <= most) return call.fits_shared_memory(problem);
  return decline("there are {} rows, needs at most {}", call.rows.count, most);
}

class SegmentsKernel final : public RowKernel {
 public:
  SegmentsKernel(const Op& op, bool is_general)
      : RowKernel(is_general ? cuda::general_metadata(op, streaming_threads)
                             : metadata_of(op, "cuda_segments", true)) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    return (4 + moving_time(problem, target)) * (metadata().is_general() ? 8 : 2);
  }

 private:
  [[nodiscard]] SplitRows split_of(const Problem& problem,
                                   const Target& /*target*/) const override {
    SplitRows call{Rows(problem), {.members = streaming_threads}, metadata().is_general()};
    if (!call.is_general) call.split.width = chunk_width(call.rows);
    const int words = std::max(held_words(call.rows, call.split.width), 1);
    call.split.chunks = std::clamp(16 / words, 1, call.is_general ? 4 : 32 / call.split.width);
    cut_into_segments(call, 1024);
    return call;
  }

  Status accepts(const Problem& problem, const Target& target) const override {
    if (metadata().is_general()) return {};
    const SplitRows call = split_of(problem, target);
    if (most_thread_vectors(problem, call.rows, target) > 0) {
      return decline("it is for rows too long to hold, and these have {} elements", call.rows.n);
    }
    return accepts_split(problem, call);
  }
};

/// For a transposed operand. A thread has a square of neighbouring rows and columns, so it can read
/// or write vectors either way.
class ColumnsKernel final : public RowKernel {
 public:
  explicit ColumnsKernel(const Op& op) : RowKernel(metadata_of(op, "cuda_columns", false)) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    return 0.7 + moving_time(problem, target);
  }

  /// Fewer rows are cut into more segments, so it leaves room for those.
  [[nodiscard]] WorkspaceNeed workspace(const Problem& problem,
                                        const Target& target) const override {
    const SplitRows call = split_of(problem, target);
    if (call.split.n >= 0) return {};
    const std::int64_t items = std::max(call.items(), busy_blocks(target) * 2 * line_lanes);
    return {.bytes = static_cast<std::size_t>(items * call.split.rows) *
                     expression_of(problem).fold_count() * sizeof(i64)};
  }

 private:
  static constexpr int line_lanes = 8;  ///< Their vectors fill a cache line.
  static constexpr int least_rows = 16;

  /// Enough to keep memory busy. More would only add exchanges.
  static std::int64_t busy_blocks(const Target& target) {
    return std::int64_t{2} * target.sm_count;
  }

  [[nodiscard]] SplitRows split_of(const Problem& problem, const Target& target) const override {
    SplitRows call{Rows(problem)};
    call.rows.turn_to_columns();
    const std::int64_t n = call.rows.n;
    Split& split = call.split;
    split = {.rows = vector_length(call.rows), .width = 8, .lanes = line_lanes};
    const auto registers = [&] {
      const auto totals = static_cast<int>(expression_of(problem).fold_count());
      return held_words(call.rows, split.rows * split.width) + (4 * totals * split.rows);
    };
    while (registers() > 100 && split.rows * split.width > 1) {
      (split.rows > 2 || split.width == 1 ? split.rows : split.width) /= 2;
    }
    while (split.width / 2 >= std::max<std::int64_t>(n, 1)) split.width /= 2;
    split.is_ragged = n % split.width != 0;
    if (n > std::int64_t{streaming_threads / line_lanes} * split.width) {
      // DRAM serves two neighbouring lines better than one.
      if (call.rows.shape.back() >= 2 * line_lanes * split.rows) split.lanes *= 2;
      split.members = streaming_threads / split.lanes;
      cut_into_segments(call,
                        std::max<std::int64_t>(
                            busy_blocks(target) / std::max<std::int64_t>(call.groups(), 1), 1));
      return call;
    }
    split.n = split.tile_columns = static_cast<int>(n);
    split.members = tile::ceil_power_of_two(tile::ceil_div(split.n, split.width));
    split.lanes = std::max(line_lanes, tile::warp_size / split.members);
    split.spans = std::max(least_block_threads / split.span(), 1);
    return call;
  }

  Status accepts(const Problem& problem, const Target& target) const override {
    if (!Rows(problem).turn_to_columns()) return decline("it is for transposed operands");
    const SplitRows call = split_of(problem, target);
    if (call.rows.shape.back() < least_rows) {
      return decline("{} rows lie side by side, needs at least {}", call.rows.shape.back(),
                     least_rows);
    }
    return accepts_split(problem, call);
  }
};

}  // namespace

HeldKernel::HeldKernel(const Op& op, int thread_vectors, std::vector<OperandNeed> needs)
    : RowKernel({.name = fmt::format("cuda_rows_x{}", thread_vectors),
                 .op = op.name,
                 .targets = {Backend::cuda, oldest_architecture},
                 .design = {{"thread_chunks", thread_vectors}},
                 .needs = std::move(needs),
                 .batch_invariant = true}),
      thread_vectors_(thread_vectors) {}

double HeldKernel::estimate(const Problem& problem, const Target& target) const {
  const SplitRows call = split_of(problem, target);
  // A kernel that leaves half the threads of the GPU free lets the next one prefetch beside it.
  const bool overlaps = call.rows.count * call.split.blocks * call.split.members <=
                        std::int64_t{1024} * target.sm_count;
  // Latency comes from a thread's own chunks, and from each exchange across warps. The more warps
  // a row has, the fewer rows share an SM to hide it.
  const int warps = call.split.warps();
  const auto waits =
      warps * std::max<double>(static_cast<double>(expression_of(problem).stages().size()) - 1, 1);
  const double latency = (0.04 * thread_vectors_) + (overlaps ? 0.025 * waits : 0.8);
  const double crowding = warps > 16 ? 1.5 : 1 + (0.005 * std::max(waits - 8, 0.0));
  return 0.7 + latency + (moving_time(problem, target) * crowding);
}

SplitRows HeldKernel::split_of(const Problem& problem, const Target& target) const {
  SplitRows call{Rows(problem)};
  call.split = held_split(call.rows, thread_vectors_, target);
  return call;
}

Status HeldKernel::accepts(const Problem& problem, const Target& target) const {
  const SplitRows call = split_of(problem, target);
  if (!can_hold(problem, call, thread_vectors_)) {
    return decline("rows of {} elements of these operands do not suit {} vectors a thread on {}",
                   call.rows.n, thread_vectors_, to_string(target));
  }
  // Unlike a reduction's, the order of a scan depends on the split.
  if (scan_words(problem) > 0 &&
      thread_vectors_ != most_thread_vectors(problem, call.rows, target)) {
    return decline("a scan takes the most vectors a thread that its row allows");
  }
  return accepts_split(problem, call);
}

void provide_cuda_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  for (const int vectors : thread_vector_choices) {
    kernels.push_back(std::make_unique<HeldKernel>(op, vectors));
  }
  kernels.push_back(std::make_unique<ColumnsKernel>(op));
  kernels.push_back(std::make_unique<SegmentsKernel>(op, false));
  kernels.push_back(std::make_unique<SegmentsKernel>(op, true));
}

}  // namespace opkiln::rowwise

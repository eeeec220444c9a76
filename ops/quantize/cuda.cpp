// The host side of the CUDA kernels: which calls each takes, its source and its launches.
#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/strided_axes.hpp"
#include "cuda/general.hpp"
#include "cuda/instantiate.hpp"
#include "expression/emit.hpp"
#include "ops/quantize/parameters.cuh"
#include "ops/quantize/quantize.hpp"

namespace opkiln::quantize {
namespace {

using cuda::max_grid;
using tile::fp8::block_side;

KernelMetadata tuned_metadata(const Op& op, std::string name, int thread_chunks) {
  const CallView view(op);
  return {.name = std::move(name),
          .op = op.name,
          .targets = {Backend::cuda, oldest_architecture},
          .design = {{"thread_chunks", thread_chunks}},
          .needs = {{.slot = view.x.slot, .contiguous_rows = true, .row_alignment = max_alignment},
                    {.slot = view.codes.slot,
                     .contiguous_rows = true,
                     .row_alignment = chunk_size,
                     .row_multiple = chunk_size}},
          .batch_invariant = true};
}

/// The kernels' module, which defines `Gate` and has no entries yet.
KernelSource module_for(const Blocks& blocks) {
  return cuda::instantiate(
      "ops/quantize/kernels.cuh", {},
      blocks.gate != nullptr ? emit_device_code(*blocks.gate, "Gate") : "using Gate = void;\n");
}

template <class Index>
void bind_tensors(Launch& launch, Tensors<Index>& tensors, const Blocks& blocks) {
  tensors = {.scale_stride = blocks.scales.stride(-1),
             .rows = row_axes<Index>(blocks.x, blocks.codes),
             .bands = row_axes<Index>(blocks.scales)};
  launch.bind_pointer(tensors.x, blocks.call.x.slot);
  launch.bind_pointer(tensors.codes, blocks.call.codes.slot);
  launch.bind_pointer(tensors.scales, blocks.call.scales.slot);
}

/// Whether letting the next kernel start at once pays, as it does for the norms.
bool is_tiny(const Blocks& blocks) {
  return blocks.x.numel() * size_of(blocks.x.dtype) <= 256 << 10;
}

/// For given scales. A thread takes `step` neighbouring elements at a time.
KernelSource given_source(const KernelMetadata& metadata, const Blocks& blocks, int step) {
  const char* index = step > 1 ? "tile::u32" : "tile::i64";
  KernelSource source = module_for(blocks);
  cuda::add_entry(
      source,
      {.name = cuda::entry_name(metadata.op, metadata.name, {blocks.x.dtype, blocks.given->dtype}),
       .function =
           cuda::templated("quantize_by_given", blocks.x.dtype, blocks.given->dtype, step, index),
       .parameters = cuda::templated("GivenParameters", index),
       .threads = given_block_threads});
  return source;
}

template <class Index>
void describe_given(const Blocks& blocks, int step, LaunchList& launches) {
  using Divisor = tile::DivisorOf<Index>;
  const Piece piece = piece_for(step);
  const std::int64_t row_pieces = ceil_div(blocks.width, piece.columns);
  const std::int64_t pieces = blocks.x.numel() / blocks.width * row_pieces;
  Launch& launch = cuda::add_launch(
      launches, std::min(ceil_div(pieces, given_block_threads / piece.lanes), max_grid),
      given_block_threads);
  auto& p = launch.parameters<GivenParameters<Index>>();
  p = {.pieces = static_cast<Index>(pieces),
       .width = static_cast<Index>(blocks.width),
       .row_pieces = Divisor::of(row_pieces),
       .block_pieces = Divisor::of(ceil_div(blocks.columns, piece.columns)),
       .matrix_rows = Divisor::of(blocks.matrix_rows),
       .band_rows = Divisor::of(blocks.rows),
       .matrix_bands = static_cast<Index>(blocks.matrix_bands),
       .releases_early = is_tiny(blocks),
       .column_strides = {{blocks.x.stride(-1), blocks.codes.stride(-1)}},
       .given_stride = blocks.given->stride(-1),
       .given_bands = row_axes<Index>(*blocks.given)};
  launch.bind_pointer(p.given, blocks.call.scale.slot);
  bind_tensors(launch, p.tensors, blocks);
}

static_assert(piece_for(chunk_size).columns == block_side);

class GivenKernel final : public CudaKernel {
 public:
  explicit GivenKernel(const Op& op)
      : CudaKernel(tuned_metadata(op, "cuda_given", piece_for(chunk_size).steps)) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    return 0.9 + (roofline(problem).bytes / (2.3e4 * target.sm_count));
  }

  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    return given_source(metadata(), Blocks(problem), chunk_size);
  }

  void describe(const Problem& problem, const Target& /*target*/,
                LaunchList& launches) const override {
    describe_given<tile::u32>(Blocks(problem), chunk_size, launches);
  }

 private:
  Status accepts(const Problem& problem, const Target& /*target*/) const override {
    const CallView call(problem);
    if (!call.scale) return decline("scale is missing, needs one");
    if (call.block[1] == 1) {
      return decline("block is {}, needs 128 columns or whole rows", to_string(call.block));
    }
    if (call.n > max_grid || call.rows * ceil_div(call.n, block_side) > max_grid) {
      return decline("x is {}, needs at most {} columns and runs of 128", to_string(*call.x),
                     max_grid);
    }
    return {};
  }
};

class BlocksKernel final : public CudaKernel {
 public:
  BlocksKernel(const Op& op, int thread_chunks)
      : CudaKernel(
            tuned_metadata(op, fmt::format("cuda_blocks_x{}", thread_chunks), thread_chunks)),
        thread_chunks_(thread_chunks) {}

  /// Two loads a thread saturate memory, unless a team is so large that few share an SM.
  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    const Blocks blocks(problem);
    const int loads = thread_chunks_ * (blocks.gate != nullptr ? 2 : 1);
    const double moving = roofline(problem).bytes / (2.3e4 * target.sm_count);
    const double slowness = (loads < 2 ? 0.15 : 0) + (team_for(blocks) > 512 ? 0.2 : 0);
    return 0.9 + (0.05 * std::abs(loads - 2)) + (moving * (1 + slowness));
  }

  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    const Blocks blocks(problem);
    const int team = team_for(blocks);
    KernelSource source = module_for(blocks);
    cuda::add_entry(source, {.name = cuda::entry_name(metadata().op, metadata().name,
                                                      {blocks.x.dtype}, {{"n", blocks.width}}),
                             .function = cuda::templated("quantize_blocks", blocks.x.dtype, "Gate",
                                                         blocks.width, blocks.rows, blocks.columns,
                                                         team, teams_for(team)),
                             .parameters = "BlocksParameters",
                             .threads = team * teams_for(team),
                             .resident_blocks = team > 512 ? 1 : 0});
    return source;
  }

  void describe(const Problem& problem, const Target& /*target*/,
                LaunchList& launches) const override {
    const Blocks blocks(problem);
    const int team = team_for(blocks);
    Launch& launch = cuda::add_launch(launches, ceil_div(blocks.scales.numel(), teams_for(team)),
                                      team * teams_for(team));
    auto& p = launch.parameters<BlocksParameters>();
    p.blocks = static_cast<tile::u32>(blocks.scales.numel());
    p.matrix_rows = static_cast<tile::u32>(blocks.matrix_rows);
    p.matrix_bands = tile::Divisor::of(blocks.matrix_bands);
    p.releases_early = is_tiny(blocks);
    if (blocks.rows > 1) p.row_strides = {{blocks.x.stride(-2), blocks.codes.stride(-2)}};
    bind_tensors(launch, p.tensors, blocks);
  }

 private:
  static constexpr int max_team = 1024;
  static constexpr int least_block_threads = 128;

  static int teams_for(int team) { return std::max(least_block_threads / team, 1); }
  static std::int64_t threads_for(const Blocks& blocks, int thread_chunks) {
    return ceil_div(blocks.rows * blocks.columns, std::int64_t{chunk_size} * thread_chunks);
  }
  [[nodiscard]] int team_for(const Blocks& blocks) const {
    const auto threads = static_cast<int>(threads_for(blocks, thread_chunks_));
    return threads <= tile::warp_size ? tile::ceil_power_of_two(threads)
                                      : static_cast<int>(round_up(threads, tile::warp_size));
  }

  Status accepts(const Problem& problem, const Target& /*target*/) const override {
    const Blocks blocks(problem);
    const Integers& block = blocks.call.block;
    if (blocks.given) return decline("scale is given, needs to find the scales itself");
    if (block[1] == 1 || (block[0] != 1 && block != Integers{block_side, block_side})) {
      return decline("block is {}, needs [1, 128], [1, -1] or [128, 128]", to_string(block));
    }
    if (blocks.width == 0 || blocks.width > max_grid / 2) {
      return decline("out has rows of {} elements, needs 1 to {}", blocks.width, max_grid / 2);
    }
    // An empty call passes the layout checks, yet its kernel may be compiled, so check the width.
    if (blocks.width % chunk_size != 0) {
      return decline("out has rows of {} elements, needs a multiple of {}", blocks.width,
                     chunk_size);
    }
    // A thread has 64 registers in the largest team, and needs some of them for other things.
    const int words = thread_chunks_ * size_of(blocks.x.dtype) * (blocks.gate != nullptr ? 4 : 2);
    const int most = words > 32 ? max_team * 32 / words : max_team;
    if (threads_for(blocks, thread_chunks_) > most) {
      return decline("a block has {} elements, needs at most {}", blocks.rows * blocks.columns,
                     most * thread_chunks_ * chunk_size);
    }
    if (thread_chunks_ > 4 && threads_for(blocks, 4) <= 256) {
      return decline("a block has {} elements, needs more than 8192", blocks.rows * blocks.columns);
    }
    if (std::max(blocks.scales.numel(), blocks.codes.numel() / blocks.width) > max_grid / 2) {
      return decline("x is {}, needs at most {} rows and blocks", to_string(blocks.x),
                     max_grid / 2);
    }
    return {};
  }

  int thread_chunks_;
};

/// A lane takes `step` neighbouring elements at a time. With 1, this is the general kernel.
class StripsKernel final : public CudaKernel {
 public:
  StripsKernel(KernelMetadata metadata, int step) : CudaKernel(std::move(metadata)), step_(step) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& target) const override {
    return (step_ > 1 ? 4 : 5) +
           (roofline(problem).bytes / ((step_ > 1 ? 1.2e4 : 3e3) * target.sm_count));
  }

  [[nodiscard]] KernelSource source(const Problem& problem,
                                    const Target& /*target*/) const override {
    const Blocks blocks(problem);
    if (blocks.given) return given_source(metadata(), blocks, step_);
    const std::string strips = cuda::templated("Strips", blocks.x.dtype, "Gate", step_);
    KernelSource source = module_for(blocks);
    for (const std::string pass : passes) {
      cuda::add_entry(source, {.name = cuda::entry_name(metadata().op, metadata().name + "_" + pass,
                                                        {blocks.x.dtype}),
                               .function = strips + "::" + pass,
                               .parameters = "StripsParameters",
                               .threads = strips_block_threads,
                               .resident_blocks = 2});
    }
    return source;
  }

  void describe(const Problem& problem, const Target& target, LaunchList& launches) const override {
    constexpr std::int64_t blocks_per_sm = 8;
    const Blocks blocks(problem);
    if (blocks.given) {
      describe_given<tile::i64>(blocks, step_, launches);
      return;
    }
    const std::int64_t strip_columns =
        std::min(blocks.columns, std::int64_t{strip_steps} * tile::warp_size * step_);
    const std::int64_t row_strips = ceil_div(blocks.width, strip_columns);
    const StripsParameters sizes{
        .strips = blocks.codes.numel() / blocks.width * row_strips,
        .row_strips = row_strips,
        .strip_columns = strip_columns,
        .width = blocks.width,
        .matrix_rows = blocks.matrix_rows,
        .matrix_bands = blocks.matrix_bands,
        .band_rows = blocks.rows,
        .band_blocks = blocks.scales.size(-1),
        .blocks = blocks.scales.numel(),
        .column_strides = {{blocks.x.stride(-1), blocks.codes.stride(-1)}}};
    for (std::size_t pass = 0; pass < passes.size(); ++pass) {
      const std::int64_t wanted =
          pass == 0 ? ceil_div(sizes.blocks, strips_block_threads)
                    : ceil_div(sizes.strips, strips_block_threads / tile::warp_size);
      Launch& launch = cuda::add_launch(launches, std::min(wanted, blocks_per_sm * target.sm_count),
                                        strips_block_threads);
      launch.entry = pass;
      auto& p = launch.parameters<StripsParameters>() = sizes;
      bind_tensors(launch, p.tensors, blocks);
    }
  }

 private:
  static constexpr std::array passes{"reset_scales", "raise_scales", "write_codes"};

  Status accepts(const Problem& problem, const Target& /*target*/) const override {
    if (step_ == 1) return {};
    const CallView call(problem);
    if (call.scale) return decline("scale is given, needs to find the scales itself");
    if (call.block[1] == tile::fp8::whole_axis) return {};
    return decline("block is {}, needs whole rows", to_string(call.block));
  }

  int step_;
};

}  // namespace

void provide_cuda_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  for (const int thread_chunks : {1, 2, 4, 8}) {
    kernels.push_back(std::make_unique<BlocksKernel>(op, thread_chunks));
  }
  if (CallView(op).has_scale) kernels.push_back(std::make_unique<GivenKernel>(op));
  kernels.push_back(
      std::make_unique<StripsKernel>(tuned_metadata(op, "cuda_strips", strip_steps), chunk_size));
  kernels.push_back(
      std::make_unique<StripsKernel>(cuda::general_metadata(op, strips_block_threads), 1));
}

}  // namespace opkiln::quantize

// Memory is free for a call once its last user is an earlier call. That holds under PDL too: a
// kernel touches mutable memory only after its wait, which ends when the kernel before it has
// ended, and that one waited in turn.
#include "program/workspace.hpp"

#include <algorithm>
#include <bit>
#include <map>

#include "core/arithmetic.hpp"

namespace opkiln::program {
namespace {

constexpr std::int64_t block_alignment = 256;

struct Block {
  std::int64_t bytes = 0;
  std::size_t first_step = std::numeric_limits<std::size_t>::max();
  std::size_t last_step = 0;
  std::int64_t* offset = nullptr;
};

std::int64_t scratch_start(const WorkspaceNeed& need) {
  return round_up(static_cast<std::int64_t>(need.zeroed_bytes), max_alignment);
}

/// Hands out the lowest offset that no block alive at the same time holds.
class Allocator {
 public:
  explicit Allocator(std::int64_t start) : start_(start), end_(start) {}

  std::int64_t place(const Block& block) {
    std::int64_t offset = start_;
    const std::int64_t bytes = round_up(block.bytes, block_alignment);
    for (const ByteRange& range : taken_during(block)) {
      if (offset + bytes <= range.begin) break;
      offset = std::max(offset, range.end);
    }
    taken_[std::bit_ceil(block.last_step - block.first_step)].emplace(
        block.first_step, Taken{block.last_step, {offset, offset + bytes}});
    end_ = std::max(end_, offset + bytes);
    return offset;
  }
  [[nodiscard]] std::int64_t end() const noexcept { return end_; }

 private:
  struct Taken {
    std::size_t last_step;
    ByteRange range;
  };

  /// By offset.
  [[nodiscard]] std::vector<ByteRange> taken_during(const Block& block) const {
    std::vector<ByteRange> ranges;
    for (const auto& [longest_life, blocks] : taken_) {
      const std::size_t earliest = block.first_step - std::min(block.first_step, longest_life);
      for (auto held = blocks.lower_bound(earliest);
           held != blocks.end() && held->first <= block.last_step; ++held) {
        if (held->second.last_step >= block.first_step) ranges.push_back(held->second.range);
      }
    }
    std::ranges::sort(ranges, {}, &ByteRange::begin);
    return ranges;
  }

  std::int64_t start_;
  std::int64_t end_;
  /// By the power of two that bounds their life, and then by their first step, so that a search
  /// skips the blocks of distant steps.
  std::map<std::size_t, std::multimap<std::size_t, Taken>> taken_;
};

WorkspaceLayout::Offsets lay_out(const List& list, Allocator& allocator) {
  WorkspaceLayout::Offsets offsets;
  offsets.intermediates.resize(list.intermediate_bytes.size());
  offsets.steps.resize(list.steps.size());
  std::vector<Block> blocks(list.intermediate_bytes.size());
  for (std::size_t index = 0; index < list.steps.size(); ++index) {
    const Step& step = list.steps[index];
    for (const Use& use : step.uses) {
      if (use.place.kind != Place::Kind::intermediate) continue;
      Block& block = blocks[use.place.index];
      block = {list.intermediate_bytes[use.place.index], std::min(block.first_step, index), index,
               &offsets.intermediates[use.place.index]};
    }
    const std::int64_t zeroed = scratch_start(step.workspace);
    const Block scratch{
        std::max<std::int64_t>(static_cast<std::int64_t>(step.workspace.bytes) - zeroed, 0), index,
        index, &offsets.steps[index]};
    if (zeroed > 0) {
      // Placed before all others, so it starts right where the zeroed bytes end.
      offsets.steps[index] = allocator.place(scratch) - zeroed;
    } else {
      blocks.push_back(scratch);
    }
  }
  std::erase_if(blocks, [](const Block& block) { return block.bytes == 0; });
  std::ranges::stable_sort(blocks, std::greater(), &Block::bytes);
  for (const Block& block : blocks) *block.offset = allocator.place(block);
  return offsets;
}

}  // namespace

WorkspaceLayout::WorkspaceLayout(const Contents& contents) {
  for (const List& list : contents.lists) {
    for (const Step& step : list.steps) {
      zeroed_bytes =
          std::max(zeroed_bytes, round_up(scratch_start(step.workspace), block_alignment));
    }
  }
  for (const List& list : contents.lists) {
    Allocator allocator(zeroed_bytes);
    lists.push_back(lay_out(list, allocator));
    bytes = std::max(bytes, allocator.end());
  }
}

}  // namespace opkiln::program

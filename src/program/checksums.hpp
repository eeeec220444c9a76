#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "opkiln/artifact.hpp"
#include "opkiln/device.hpp"
#include "opkiln/tensor.hpp"

namespace opkiln::program {

/// A checksum for each block of a tensor's memory, to notice a write that bypassed the ops. Each
/// use reads only the blocks that a view reaches, so that the layers of a stacked cache cost no
/// more than the whole. On a GPU it waits for every stream, since such a write could be on any.
class Checksums {
 public:
  /// Watches nothing.
  Checksums() = default;
  explicit Checksums(const Tensor& whole);

  [[nodiscard]] bool hold_for(const Tensor& view) const;
  void refresh(const Tensor& view);

 private:
  using Visit = std::function<void(std::size_t block, std::uint64_t sum)>;

  void for_each_block(const Tensor& view, const Visit& visit) const;
  /// Of `count` blocks.
  [[nodiscard]] std::vector<std::uint64_t> sum_on_gpu(std::int64_t first, std::int64_t count) const;

  Device device_;
  const std::byte* memory_ = nullptr;
  std::int64_t size_ = 0;
  std::int64_t block_bytes_ = 1;
  std::shared_ptr<const Artifact> kernel_;
  std::vector<std::uint64_t> sums_;
};

}  // namespace opkiln::program

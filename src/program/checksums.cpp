#include "program/checksums.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/digest.hpp"
#include "core/fail.hpp"
#include "cuda/artifact_cache.hpp"
#include "cuda/entry_name.hpp"
#include "cuda/gpu.hpp"
#include "opkiln/internal/interceptor.hpp"
#include "opkiln/options.hpp"
#include "program/byte_set.hpp"
#include "program/checksum.cuh"
#include "program/contents.hpp"

namespace opkiln::program {
namespace {

constexpr std::int64_t host_block_bytes = 4096;

/// Null where it cannot be compiled, as on a host that has only a bundle.
std::shared_ptr<const Artifact> checksum_kernel(Device device) try {
  const std::string entry = cuda::entry_name("program", "checksum");
  const KernelSource source{
      fmt::format(
          "#include \"src/program/checksum.cuh\"\n"
          "using namespace opkiln::program;\n"
          "extern \"C\" __global__ void {}(const ChecksumParameters p) {{ sum_blocks(p); }}\n",
          entry),
      {entry}};
  return cuda::obtain_artifact(cuda::Recipe(source, target_of(device)), [] {
    if (!current_options().jit) fail(ErrorCode::unavailable, "jit is off");
  });
} catch (const Error& error) {
  if (error.code() != ErrorCode::unavailable) throw;
  return nullptr;
}

std::uint64_t sum_on_host(const std::byte* bytes, std::int64_t size) {
  return short_digest({reinterpret_cast<const char*>(bytes), static_cast<std::size_t>(size)});
}

}  // namespace

Checksums::Checksums(const Tensor& whole)
    : device_(whole.device),
      memory_(static_cast<const std::byte*>(whole.data) + whole.byte_range().begin),
      size_(whole.byte_range().end - whole.byte_range().begin),
      block_bytes_(device_ == Device::cpu() ? host_block_bytes : checksum_block_bytes),
      sums_(static_cast<std::size_t>(ceil_div(size_, block_bytes_))) {
  if (device_ != Device::cpu()) kernel_ = checksum_kernel(device_);
  refresh(whole);
}

bool Checksums::hold_for(const Tensor& view) const {
  bool hold = true;
  for_each_block(view, [&](std::size_t block, std::uint64_t sum) { hold &= sums_[block] == sum; });
  return hold;
}

void Checksums::refresh(const Tensor& view) {
  for_each_block(view, [&](std::size_t block, std::uint64_t sum) { sums_[block] = sum; });
}

void Checksums::for_each_block(const Tensor& view, const Visit& visit) const {
  const auto lowest = reinterpret_cast<std::intptr_t>(memory_);
  const ByteRange reach{std::max<std::int64_t>(addresses_of(view).begin - lowest, 0),
                        std::min(addresses_of(view).end - lowest, size_)};
  if (reach.begin >= reach.end) return;
  const Interceptor::Pause own_copies;
  if (device_ != Device::cpu()) cuda::synchronize_streams(device_.index);
  const std::int64_t first = reach.begin / block_bytes_;
  std::vector<std::uint64_t> summed;
  if (kernel_) summed = sum_on_gpu(first, ceil_div(reach.end, block_bytes_) - first);
  std::vector<std::byte> copy;
  const auto sum_of = [&](std::int64_t block) {
    if (kernel_) return summed[static_cast<std::size_t>(block - first)];
    const std::byte* bytes = memory_ + (block * block_bytes_);
    const std::int64_t size = std::min(block_bytes_, size_ - (block * block_bytes_));
    if (device_ == Device::cpu()) return sum_on_host(bytes, size);
    copy.resize(static_cast<std::size_t>(size));
    copy_bytes(device_, copy.data(), bytes, copy.size());
    synchronize(device_);
    return sum_on_host(copy.data(), size);
  };
  const ByteSet reached(view);
  const auto next_from = [&](std::int64_t at) {
    return reached.run_from(lowest + at).begin - lowest;
  };
  for (std::int64_t at = next_from(reach.begin); at < reach.end;) {
    const std::int64_t block = at / block_bytes_;
    visit(static_cast<std::size_t>(block), sum_of(block));
    at = next_from((block + 1) * block_bytes_);
  }
}

std::vector<std::uint64_t> Checksums::sum_on_gpu(std::int64_t first, std::int64_t count) const {
  std::vector<std::uint64_t> sums(static_cast<std::size_t>(count));
  const Buffer results(device_, sums.size() * sizeof(std::uint64_t));
  fill_bytes(device_, results.data(), std::byte{0}, results.size());
  Launch launch;
  launch.grid.x = static_cast<std::uint32_t>(count);
  launch.block.x = checksum_threads;
  launch.parameters<ChecksumParameters>() = {
      .memory = reinterpret_cast<const tile::u8*>(memory_) + (first * block_bytes_),
      .size = static_cast<tile::u64>(size_ - (first * block_bytes_)),
      .sums = reinterpret_cast<tile::u64*>(results.data())};
  cuda::perform(cuda::load_module(device_.index, *kernel_), launch, {}, false, nullptr);
  copy_bytes(device_, sums.data(), results.data(), results.size());
  synchronize(device_);
  return sums;
}

}  // namespace opkiln::program

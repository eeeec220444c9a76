// Packing on the CPU.
#include "cpu/thread_pool.hpp"
#include "ops/int4/int4.hpp"

namespace opkiln::int4 {
namespace {

/// By value, as no byte that it writes can then alias them.
void pack_brick(LooseCodes codes, Bricks<tile::u8> packed, std::int64_t slab, std::int64_t brick) {
  for (int row = 0; row < slab_rows / 2; ++row) {
#pragma GCC unroll 64
    for (int column = 0; column < brick_columns; ++column) {
      const std::int64_t upper = (slab * slab_rows) + row;
      const std::int64_t k = (brick * brick_columns) + column;
      packed.at(slab, brick, byte_of(row, column)) =
          static_cast<tile::u8>(codes.code(upper, k) | (codes.code(upper + 8, k) << 4));
    }
  }
}

class CpuPacking final : public CpuKernel {
 public:
  explicit CpuPacking(const Op& op)
      : CpuKernel({.name = "cpu_general", .op = op.name, .batch_invariant = true}) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& /*target*/) const override {
    return roofline(problem).bytes / 2e3;
  }

  void run(const Problem& problem, const Bindings& bindings) const override {
    constexpr std::int64_t bricks_per_task = 64;
    const Tensor& result = problem.tensor(packed_slot);
    const auto codes = loose_codes_of(problem.tensor(loose_slot), bindings.pointer(loose_slot));
    const auto packed = bricks_of<tile::u8>(result, bindings.pointer(packed_slot));
    const std::int64_t across = result.size(1);
    cpu::parallel_for(result.size(0) * across, bricks_per_task,
                      [&](std::int64_t begin, std::int64_t end, int /*worker*/) {
                        for (std::int64_t index = begin; index < end; ++index) {
                          pack_brick(codes, packed, index / across, index % across);
                        }
                      });
  }
};

}  // namespace

void provide_cpu_packing(const Op& op, const Target& target, KernelList& kernels) {
  if (target.backend == Backend::cpu) kernels.push_back(std::make_unique<CpuPacking>(op));
}

}  // namespace opkiln::int4

// Two-level accumulation. The tensor cores truncate as they add, so a very long sum drifts toward
// zero. At fixed intervals the sums are therefore promoted: added to a total in ordinary float32
// arithmetic, and set to zero.
#pragma once

#include "tile/accumulator_rows.cuh"

namespace tile {

/// The terms between promotions. Over this many, a sum of one sign loses about 1/4 ulp of a float16
/// result, or 1/8 ulp of a bfloat16 one.
template <class T>
inline constexpr int promotion_interval = is_same<T, float16> ? 1 << 15 : 1 << 17;

/// Whether to promote at the block of terms that begins at `k`. It follows from `k` alone, so a
/// row's bits do not depend on the rows beside it.
template <class T, int block_terms>
TILE_DEVICE bool promotes_at(u32 k) {
  return k % promotion_interval<T> >= promotion_interval<T> - block_terms;
}

/// The total lies in local memory, since no register is free. Declare this as a variable of its
/// own: as a member, it would take the whole object out of registers.
template <int count>
struct PromotedMemory {
  static constexpr int quads = count / 4;
  static constexpr int staged_quads = min(quads, 8);

  float4 total[quads];
  float4 staged[staged_quads];
  float2 corrections;  ///< What each row of the total has yet to be multiplied by.
};

/// The promoted part of a lane's two rows of sums.
template <int count>
class PromotedSums {
 public:
  using Memory = PromotedMemory<count>;

  PromotedSums() = default;
  TILE_DEVICE explicit PromotedSums(Memory& memory) : memory_(&memory) {}

  TILE_DEVICE bool is_empty() const { return is_empty_; }

  /// Adds the sums to the total, and leaves them zero.
  TILE_DEVICE void promote(float (&sums)[count]) {
#pragma unroll
    for (int first = 0; first < Memory::quads; first += Memory::staged_quads) {
      const int quads = min(Memory::staged_quads, Memory::quads - first);
#pragma unroll
      for (int i = 0; i < quads; ++i) {
        const float* own = sums + 4 * (first + i);
        memory_->staged[i] = {own[0], own[1], own[2], own[3]};
      }
      // Unrolled, its loads would all be issued at once and spill the sums.
#pragma unroll 1
      for (int i = 0; i < quads; ++i) add(memory_->total[first + i], memory_->staged[i]);
    }
#pragma unroll
    for (float& sum : sums) sum = 0;
    memory_->corrections = {1, 1};
    is_empty_ = false;
  }

  /// Multiplies each row of the sums and of the total.
  TILE_DEVICE void rescale(float (&sums)[count], const float (&corrections)[2]) const {
    scale_rows(sums, corrections);
    if (is_empty_) return;
    memory_->corrections.x *= corrections[0];
    memory_->corrections.y *= corrections[1];
  }

  /// Adds the total back into the sums.
  TILE_DEVICE void restore(float (&sums)[count]) {
    if (is_empty_) return;
    promote(sums);
#pragma unroll
    for (int i = 0; i < count; i += 4) {
      const float4 quad = memory_->total[i / 4];
      sums[i] = quad.x;
      sums[i + 1] = quad.y;
      sums[i + 2] = quad.z;
      sums[i + 3] = quad.w;
    }
    is_empty_ = true;
  }

 private:
  TILE_DEVICE void add(float4& total, float4 more) const {
    if (!is_empty_) {
      const auto [first, second] = memory_->corrections;
      more = {fmaf(total.x, first, more.x), fmaf(total.y, first, more.y),
              fmaf(total.z, second, more.z), fmaf(total.w, second, more.w)};
    }
    total = more;
  }

  Memory* memory_ = nullptr;
  bool is_empty_ = true;
};

}  // namespace tile

// The tensor cores truncate as they accumulate, so a sum over very many keys drifts toward zero. At
// fixed keys, the sums therefore move to a float32 total and start again.
#pragma once

#include "tile/numeric.cuh"

namespace opkiln::attention {

/// Over this many keys, a sum of one sign loses about a quarter of a step of a float16 result, and
/// an eighth of a bfloat16 one.
template <class T>
inline constexpr int keys_per_sum = tile::is_same<T, tile::float16> ? 1 << 15 : 1 << 17;

/// Whether the sums start again at the block that begins at `key`. It follows from the key alone,
/// so a row's bits do not depend on the rows beside it.
template <class T, int block_keys>
TILE_DEVICE bool restarts_sums(tile::u32 key) {
  return key % keys_per_sum<T> >= keys_per_sum<T> - block_keys;
}

/// Multiplies each of a lane's two rows.
template <int count>
TILE_DEVICE void scale_rows(float (&values)[count], const float (&factors)[2]) {
#pragma unroll
  for (int i = 0; i < count; ++i) values[i] *= factors[i / 2 % 2];
}

/// Local memory, since no register is free. It must be a variable of its own: as a member it would
/// take its neighbours there with it.
template <int count>
struct TotalMemory {
  static constexpr int quads = count / 4;
  static constexpr int staged_quads = tile::min(quads, 8);

  float4 total[quads];
  float4 staged[staged_quads];
  float2 corrections;  ///< What the two rows were rescaled by, since their sums came here.
};

/// The total of a lane's two rows of sums.
template <int count>
class Total {
 public:
  using Memory = TotalMemory<count>;

  Total() = default;
  TILE_DEVICE explicit Total(Memory& memory) : memory_(&memory) {}

  TILE_DEVICE bool is_empty() const { return is_empty_; }

  /// Leaves the sums zero.
  TILE_DEVICE void take(float (&sums)[count]) {
#pragma unroll
    for (int first = 0; first < Memory::quads; first += Memory::staged_quads) {
      const int quads = tile::min(Memory::staged_quads, Memory::quads - first);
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

  /// Makes the sums whole.
  TILE_DEVICE void give_back(float (&sums)[count]) {
    if (is_empty_) return;
    take(sums);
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

}  // namespace opkiln::attention

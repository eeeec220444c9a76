// The epilogue of the grouped product on Hopper, where the operands are swapped.
#pragma once

#include "ops/moe/cuda/parameters.cuh"
#include "tile/scalar.cuh"

namespace opkiln::moe {

/// A product's results are Activation(sums * gain + bias), where any of those types may be void.
/// The sums are rounded to Output before the activation.
template <class Output_, class Gain, class Bias, class Activation_>
struct ExpertEpilogue {
  using Output = Output_;
  using Activation = Activation_;

  /// The gains and biases of rows r and r + 8 of a group's weight.
  class Affine {
   public:
    TILE_DEVICE Affine(const HopperParameters& p, int group, int row, int last_row) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        gains_[half] = read<Gain>(p.gain, group, tile::min(row + 8 * half, last_row), 1);
        biases_[half] = read<Bias>(p.bias, group, tile::min(row + 8 * half, last_row), -0.0F);
      }
    }
    static TILE_DEVICE void prefetch(const HopperParameters& p, int group, int row) {
      if constexpr (!tile::is_same<Gain, void>) tile::prefetch_to_l2(p.gain.at<Gain>(group, row));
      if constexpr (!tile::is_same<Bias, void>) tile::prefetch_to_l2(p.bias.at<Bias>(group, row));
    }
    TILE_DEVICE float operator()(float sum, int half) const {
      if constexpr (tile::is_same<Gain, void> && tile::is_same<Bias, void>) return sum;
      return fmaf(sum, gains_[half], biases_[half]);
    }

   private:
    template <class T>
    static TILE_DEVICE float read(const MatrixView& view, int group, int row, float otherwise) {
      if constexpr (tile::is_same<T, void>) {
        return otherwise;
      } else {
        return tile::load_scalar(view.at<const T>(group, row)).real;
      }
    }

    float gains_[2];
    float biases_[2];
  };
};

}  // namespace opkiln::moe

// The epilogue of the grouped product on Hopper, where the operands are swapped.
#pragma once

#include "ops/moe/cuda/schedule.cuh"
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
    Affine() = default;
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

/// The Affine of a consumer thread in one tile. It is made a tile ahead, with the decoder, so that
/// their loads overlap. Without registers to hold it in, it is only prefetched.
template <class E, TileConfig config, bool holds>
class TileAffine {
  using Affine = typename E::Affine;

 public:
  TILE_DEVICE TileAffine(const HopperParameters& p, const GroupTile& own, int warp) {
    if constexpr (holds) {
      held_ = Affine(p, own.group, first_row(p, own, warp), last_row(p));
    } else {
      Affine::prefetch(p, own.group, tile::min(first_row(p, own, warp), last_row(p)));
    }
  }
  TILE_DEVICE Affine get(const HopperParameters& p, const GroupTile& own, int warp) const {
    return holds ? held_ : Affine(p, own.group, first_row(p, own, warp), last_row(p));
  }

 private:
  static TILE_DEVICE int first_row(const HopperParameters& p, const GroupTile& own, int warp) {
    const u32 row = warp * 16 + tile::fresh_lane_index() / 4;
    return row / config.columns() * p.inputs.grid.n + own.column + row % config.columns();
  }
  static TILE_DEVICE int last_row(const HopperParameters& p) {
    return config.parts * p.inputs.grid.n - 1;
  }

  Affine held_;
};

/// Stands in where the operands are not swapped, and the products' own epilogue runs.
struct NoAffine {
  TILE_DEVICE NoAffine(const HopperParameters&, const GroupTile&, int /*warp*/) {}
};

}  // namespace opkiln::moe

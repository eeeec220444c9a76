// A thread's part of each input and result: where it lies, and the registers that hold it.
#pragma once

#include "ops/rowwise/cuda/parameters.cuh"
#include "tile/scalar.cuh"

namespace opkiln::rowwise {

using tile::Scalar;

/// Which rows and columns a thread has. Outside the tensor it reads other elements again and drops
/// what it makes of them, since a branch would keep its loads from overlapping.
template <Split split>
struct Place {
  static TILE_DEVICE int member() { return threadIdx.x % split.span() / split.lanes; }
  /// Counted from the tile's first.
  static TILE_DEVICE int column(int chunk) {
    return (chunk * split.members + member()) * split.width;
  }

  /// Whether every thread's chunk of that number lies within the row.
  static TILE_DEVICE constexpr bool is_whole(int chunk) {
    return (chunk + 1) * split.members * split.width <=
           split.n - (split.blocks - 1) * split.tile_columns;
  }
  TILE_DEVICE bool holds(int chunk, int i = 0) const {
    return is_whole(chunk) || column(chunk) + (split.is_ragged ? i : 0) < columns;
  }
  /// The thread's first, counted within the row. Hiding how it is made keeps the compiler from
  /// mixing each chunk's step into it, so that the step goes into the instruction.
  TILE_DEVICE i64 own_column() const {
    i64 own = first_column + column(0);
    asm("" : "+l"(own));
    return own;
  }
  static TILE_DEVICE constexpr int step(int chunk) { return chunk * split.members * split.width; }
  /// From there to an element that exists.
  TILE_DEVICE int step_to_read(int chunk, int i = 0) const {
    if (split.is_ragged) return holds(chunk, i) ? step(chunk) + i : -column(0);
    return (holds(chunk) ? step(chunk) : -column(0)) + i;
  }
  TILE_DEVICE int row_to_read(int row) const { return row == 0 || row < rows ? row : 0; }

  int rows;  ///< Those that exist.
  int columns;
  i64 first_column;
};

/// The `argument`th of the parameters, which is the expression's `place`th input or result. With
/// `is_repeated` a team's rows are the same. `stages` has a bit for each one that reads it.
template <Split split, int argument, int place_, class T, Access access, bool is_repeated = false,
          u32 stages = 0>
class Operand {
 public:
  static constexpr int place = place_;

  TILE_DEVICE void locate(const auto& offsets) { start_ = offsets[argument]; }

  /// What is constant along the row.
  TILE_DEVICE void load_row(const auto& p, const Place<split>& at, int row, Scalar* in) const {
    if constexpr (access == Access::number) {
      in[place] = tile::is_integer<T> ? Scalar::of(p.arguments[argument].integer)
                                      : Scalar{p.arguments[argument].real};
    } else if constexpr (access == Access::row_index) {
      in[place] = Scalar::of(offset(p, at.row_to_read(row)));
    } else if constexpr (access == Access::per_row) {
      in[place] = tile::load_scalar(row_at(p, at.row_to_read(row)));
    }
  }
  /// `out[row]` has a row's results.
  TILE_DEVICE void store_rows(const auto& p, const Place<split>& at, const auto& out) const {
    Scalar values[split.rows];
#pragma unroll
    for (int row = 0; row < split.rows; ++row) {
      values[row] = out[row][place];
      if (access == Access::per_row && row < at.rows)
        *row_at(p, row) = values[row].template as<T>();
    }
    if constexpr (access == Access::row_vector) {
      if (at.rows > 0) tile::ScalarVector<T, split.rows>::of(values).store(row_at(p, 0));
    }
  }

  /// What every row shares is fetched by the first blocks alone. A long contiguous row gains
  /// nothing.
  template <u32 wanted_stages>
  TILE_DEVICE void prefetch(const auto& p, const Place<split>& at) const {
    if constexpr ((stages & wanted_stages) == 0) {
      return;
    } else if constexpr (access == Access::across) {
#pragma unroll
      for (int i = 0; i < split.width; ++i) tile::prefetch_to_l2(across_at(p, at, 0, i));
    } else if constexpr (access == Access::along && split.rows == 1 && split.n >= 0) {
      // The loads start from the same address, which is then ready before the PDL wait.
      const T* own = row_at(p, 0) + at.own_column();
      if ((p.streamed >> argument & 1) == 0 && blockIdx.x >= split.blocks) return;
      // Narrow chunks do not each need a request.
      constexpr int length = tile::max<int>(split.width, 16 / sizeof(T));
#pragma unroll
      for (int first = 0; first < split.tile_columns; first += split.members * length) {
        const int step = first + at.member() * (length - split.width);
        if (at.column(0) + step < at.columns) tile::prefetch_to_l2(own + step);
      }
    }
  }

  /// Does nothing unless one of `wanted_stages` reads it, and none of `other_stages`.
  template <u32 wanted_stages, u32 other_stages>
  TILE_DEVICE void load(const auto& p, const Place<split>& at) {
    if constexpr (access >= Access::along && (stages & wanted_stages) && !(stages & other_stages)) {
      const i64 stride = p.column_strides[argument];
#pragma unroll
      for (int c = 0; c < split.chunks; ++c) {
#pragma unroll
        for (int v = 0; v < vectors; ++v) {
          if constexpr (access == Access::across) {
            held_[c][v].load(across_at(p, at, c, v));
          } else if constexpr (access == Access::along) {
            held_[c][v].load(row_at(p, at.row_to_read(v)) + at.own_column() + at.step_to_read(c));
          } else {
            const T* row = row_at(p, at.row_to_read(v)) + at.own_column() * stride;
            held_[c][v] = Vector::of_bits(
                [&](int i) { return Vector::bits_at(row + at.step_to_read(c, i) * stride); });
          }
        }
      }
    }
  }

  /// Makes the compiler work out again what it made of these elements in an earlier stage, and not
  /// keep all of that in registers. It cannot tell that `zero` is.
  TILE_DEVICE void rematerialize(u32 zero) {
    if constexpr (access >= Access::along) {
#pragma unroll
      for (int c = 0; c < split.chunks; ++c) {
#pragma unroll
        for (int i = 0; i < vectors * Vector::word_count; ++i) {
          held_[c][i % vectors].packed.words[i / vectors] += zero;
        }
      }
    }
  }

  TILE_DEVICE void get(const auto& p, const Place<split>& at, int chunk, int row, int i,
                       Scalar* in) const {
    if constexpr (access == Access::column || access == Access::position) {
      const i64 wide = at.first_column + (at.column(chunk) + i);
      const i64 column = split.n >= 0 ? static_cast<u32>(wide) : wide;
      in[place] = Scalar::of(access == Access::column ? column : offset(p, row) + column);
    } else if constexpr (access == Access::across) {
      in[place] = held_[chunk][i][row];
    } else if constexpr (access >= Access::along) {
      in[place] = held_[chunk][is_repeated ? 0 : row][i];
    }
  }

  /// `out[row][i]` has the results of one element of the chunk.
  TILE_DEVICE void store(const auto& p, const Place<split>& at, int chunk, const auto& out) const {
    if constexpr (access >= Access::along) {
      const i64 stride = p.column_strides[argument];
      const auto address = [&](int row, int i, i64 apart) {
        return row_at(p, row) + at.own_column() * apart + (at.step(chunk) + i) * apart;
      };
      constexpr bool across = access == Access::across;
#pragma unroll
      for (int v = 0; v < vectors; ++v) {
        if ((across ? 0 : v) >= at.rows || !at.holds(chunk, across ? v : 0)) continue;
        Scalar values[length];
#pragma unroll
        for (int i = 0; i < length; ++i) {
          values[i] = out[across ? i : v][across ? v : i][place];
          if (access == Access::single && at.holds(chunk, i)) {
            *address(v, i, stride) = values[i].template as<T>();
          }
        }
        if constexpr (access != Access::single) {
          Vector::of(values).store(across ? address(0, v, stride) : address(v, 0, 1));
        }
      }
    }
  }

 private:
  static constexpr int length = access == Access::across ? split.rows : split.width;
  static constexpr int vectors = access == Access::across ? split.width
                                 : is_repeated            ? 1
                                                          : split.rows;
  using Vector = tile::ScalarVector<T, length>;

  TILE_DEVICE i64 offset(const auto& p, int row) const {
    return start_ + row * p.row_strides[argument];
  }
  TILE_DEVICE T* row_at(const auto& p, int row) const {
    return static_cast<T*>(p.arguments[argument].data) + offset(p, row);
  }

  TILE_DEVICE const T* across_at(const auto& p, const Place<split>& at, int chunk, int i) const {
    const i64 stride = p.column_strides[argument];
    return row_at(p, 0) + at.own_column() * stride + at.step_to_read(chunk, i) * stride;
  }

  i64 start_;
  Vector held_[access >= Access::along && stages != 0 ? split.chunks : 1][vectors];
};

}  // namespace opkiln::rowwise

// The running softmax of a warp's 16 rows, in the layout that mma and wgmma share: lane l holds
// values[4 j + 2 h + e] at row l / 4 + 8 h and column 8 j + 2 (l % 4) + e.
#pragma once

#include "ops/attention/finish.cuh"
#include "ops/attention/long_sums.cuh"
#include "tile/mma.cuh"

namespace opkiln::attention {

/// Which queries a warp's rows are. Row r is token r / pack in head first_head + r % pack, counted
/// from `first_token`. Rows of `end_token` or later are made but not stored.
template <int pack>
struct RowMap {
  int first_token;
  int end_token;
  int first_head;
  int first_row;

  /// Of this lane's row h.
  TILE_DEVICE u32 row(int h) const { return first_row + tile::lane_index() / 4 + 8 * h; }
  TILE_DEVICE int token(int h) const { return first_token + row(h) / pack; }
  TILE_DEVICE int head(int h) const { return first_head + row(h) % pack; }
  TILE_DEVICE bool is_live(int h) const { return token(h) < end_token; }
  TILE_DEVICE ResultRow result(const Sequence<int>& sequence, int h) const {
    return {sequence.index, sequence.q_begin + token(h), head(h)};
  }
};

/// The keys that a warp's rows see.
template <int pack>
class RowMask {
 public:
  TILE_DEVICE RowMask(const View& view, const Sequence<int>& sequence, const RowMap<pack>& rows)
      : view_(view),
        first_end_(view.seen_by(sequence, rows.first_token, rows.first_token).end),
        first_row_(rows.first_row) {}

  /// Whether any of the first `rows` misses one of the `keys` from `first_key` on.
  TILE_DEVICE bool hides_any(int rows, int first_key, int keys) const {
    return end_of(0, first_key) < keys || end_of(rows - 1, first_key) > window();
  }

  /// For the 16 rows from 16 * slab on. Most blocks reach neither edge.
  template <int count>
  TILE_DEVICE void apply(float (&scores)[count], int first_key, int slab = 0) const {
    const auto slab_end = [&](u32 row) { return end_of(16 * slab + row, first_key); };
    const int lane = tile::lane_index();
    const auto own_end = [&](int h) { return slab_end(lane / 4 + 8 * h) - lane % 4 * 2; };
    if (slab_end(0) < 2 * count) {
      const int ends[2] = {own_end(0), own_end(1)};
#pragma unroll
      for (int i = 0; i < count; ++i) {
        if (i / 4 * 8 + i % 2 >= ends[i / 2 % 2]) scores[i] = -infinity;
      }
    }
    if (slab_end(15) > window()) {
      const int begins[2] = {own_end(0) - window(), own_end(1) - window()};
#pragma unroll
      for (int i = 0; i < count; ++i) {
        if (i / 4 * 8 + i % 2 < begins[i / 2 % 2]) scores[i] = -infinity;
      }
    }
  }

 private:
  TILE_DEVICE int window() const { return static_cast<int>(view_.window); }
  /// Of the keys that a row sees, counted from `first_key`.
  TILE_DEVICE int end_of(u32 row, int first_key) const {
    return first_end_ - first_key + static_cast<int>(view_.causal ? (first_row_ + row) / pack : 0);
  }

  const View& view_;
  int first_end_;
  int first_row_;
};

/// A row's peak need not be its highest score, only near enough that no weight overflows. So each
/// block is weighed against the old peaks first, and only if that fails is its maximum sought and
/// the sums corrected. What happens to a row depends on that row alone.
///
/// The first try scales a score and subtracts the peak in one fused step. A peak is a rounded
/// product, though, so wherever one is set the scores are first rounded as it was.
class Softmax {
 public:
  Softmax() = default;
  /// With the peaks of a first block.
  template <int count>
  TILE_DEVICE Softmax(const float (&scores)[count], float factor)
      : masses_{{top(scores, factor, 0), 0}, {top(scores, factor, 1), 0}} {
    note_peaks();
  }

  /// Makes a block's weights, as the left operand of their product with the values. The scores are
  /// used up. With `restarts`, the sums so far move to the total.
  template <class T, int count, int sum_count>
  TILE_DEVICE void weigh(tile::Fragment (&weights)[count / 8], float (&scores)[count], float factor,
                         float (&sums)[sum_count], Total<sum_count>& total, bool restarts) {
    float added[2];
    exponentiate<T>(weights, added, scores, {factor, factor});
    // Both are rare, and each branch that is jumped over costs time.
    if (__any_sync(tile::all_lanes, restarts || fmaxf(added[0], added[1]) > retry_above_)) {
      float corrections[2];
      bool moves[2];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const u32 own_quad = 0xfU << (tile::lane_index() / 4 * 4);
        const bool fails = added[h] > heaviest || is_huge(h);
        moves[h] = (__ballot_sync(tile::all_lanes, fails) & own_quad) != 0;
        const float highest = fmaxf(top(scores, factor, h), masses_[h].peak);
        corrections[h] = raise(masses_[h], moves[h] ? highest : masses_[h].peak);
      }
      note_peaks();
      total.rescale(sums, corrections);
      scale_rows(scores, {moves[0] ? factor : 1, moves[1] ? factor : 1});
      exponentiate<T>(weights, added, scores, {moves[0] ? 1 : factor, moves[1] ? 1 : factor});
      if (restarts) total.take(sums);
    }
    masses_[0].sum += added[0];
    masses_[1].sum += added[1];
  }

  /// The same, where the peaks have been set for this very block and its scores scaled.
  template <class T, int count>
  TILE_DEVICE void weigh(tile::Fragment (&weights)[count / 8], const float (&scores)[count]) {
    float added[2];
    exponentiate<T>(weights, added, scores, {1, 1});
    masses_[0].sum += added[0];
    masses_[1].sum += added[1];
  }

  /// The same, where registers are too few to keep the scores for a second try, so it first looks
  /// for any far above the peaks. `correct` gets what each row's sums must be multiplied by.
  template <class T, int count, class Correct>
  TILE_DEVICE void weigh_once(tile::Fragment (&weights)[count / 8], float (&scores)[count],
                              float factor, Correct correct) {
    constexpr float near = 8;
    const float own[2] = {own_top(scores, factor, 0), own_top(scores, factor, 1)};
    const auto must_move = [&](int h, float highest) {
      return highest > (is_huge(h) ? -infinity : masses_[h].peak + near);
    };
    float corrections[2] = {1, 1};
    float factors[2] = {factor, factor};
    if (__any_sync(tile::all_lanes, must_move(0, own[0]) | must_move(1, own[1]))) {
      bool moves[2];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const float highest = fmaxf(quad_max(own[h]), masses_[h].peak);
        moves[h] = must_move(h, highest);
        corrections[h] = raise(masses_[h], moves[h] ? highest : masses_[h].peak);
        if (moves[h]) factors[h] = 1;
      }
      scale_rows(scores, {moves[0] ? factor : 1, moves[1] ? factor : 1});
    }
    correct(corrections);
    float added[2];
    exponentiate<T>(weights, added, scores, factors);
    masses_[0].sum += added[0];
    masses_[1].sum += added[1];
  }

  TILE_DEVICE float peak(int h) const { return masses_[h].peak; }

  /// Of the whole of this lane's row h. Until now, each lane has summed only its own columns.
  TILE_DEVICE Mass mass(int h) const {
    Mass mass = masses_[h];
    mass.sum += __shfl_xor_sync(tile::all_lanes, mass.sum, 1);
    mass.sum += __shfl_xor_sync(tile::all_lanes, mass.sum, 2);
    return mass;
  }

 private:
  /// The most that a lane's weights of one block may add up to. float16 holds that much.
  static constexpr float heaviest = 0x1P14F;

  /// Past this, a fused weight and a rounded one differ by more than float16 would hide. Far past
  /// it, the fused one overflows or vanishes.
  TILE_DEVICE bool is_huge(int h) const {
    return fabsf(masses_[h].peak) > 0x1P15F && masses_[h].peak != no_peak;
  }

  template <int count>
  static TILE_DEVICE float top(const float (&scores)[count], float factor, int h) {
    return quad_max(own_top(scores, factor, h));
  }

  /// Of this lane's columns alone.
  template <int count>
  static TILE_DEVICE float own_top(const float (&scores)[count], float factor, int h) {
    float pair[2] = {scores[2 * h], scores[2 * h + 1]};
#pragma unroll
    for (int i = 4 + 2 * h; i < count; i += 4) {
      pair[0] = fmaxf(pair[0], scores[i]);
      pair[1] = fmaxf(pair[1], scores[i + 1]);
    }
    return fmaxf(fmaxf(pair[0], pair[1]) * factor, no_peak);
  }

  static TILE_DEVICE float quad_max(float highest) {
    highest = fmaxf(highest, __shfl_xor_sync(tile::all_lanes, highest, 1));
    return fmaxf(highest, __shfl_xor_sync(tile::all_lanes, highest, 2));
  }

  TILE_DEVICE void note_peaks() { retry_above_ = is_huge(0) || is_huge(1) ? -1 : heaviest; }

  template <class T, int count>
  TILE_DEVICE void exponentiate(tile::Fragment (&weights)[count / 8], float (&added)[2],
                                const float (&scores)[count], const float (&factors)[2]) const {
#pragma unroll
    for (int i = 0; i < count; i += 2) {
      const int h = i / 2 % 2;
      const float first = tile::fn::quick_exp2(fmaf(scores[i], factors[h], -masses_[h].peak));
      const float second = tile::fn::quick_exp2(fmaf(scores[i + 1], factors[h], -masses_[h].peak));
      added[h] = i < 4 ? first + second : added[h] + first + second;
      weights[i / 8].blocks[i / 2 % 4] = tile::pack_pair<T>(first, second);
    }
  }

  Mass masses_[2] = {{no_peak, 0}, {no_peak, 0}};
  float retry_above_ = heaviest;  ///< Negative with a huge peak, whose first try is never kept.
};

/// A lane's columns of a row of sums: as mma leaves them, or four neighbours in each 16.
enum class ColumnOrder { pairs, fours };

/// Element i of this lane's run among the 8 or 16 columns from `column` on, in its row h.
template <ColumnOrder order, class Float, int count>
TILE_DEVICE Float& sum_at(Float (&sums)[count], int h, int column, int i) {
  return sums[column / 2 + 2 * h + (order == ColumnOrder::pairs ? i : i % 2 * 4 + i / 2)];
}

/// By a whole warp: stores `width` columns of each lane's row h, from `out` on.
template <int width, ColumnOrder order = ColumnOrder::pairs, class T, int count>
TILE_DEVICE void store_row(T* out, bool is_live, float factor, const float (&sums)[count], int h) {
  const int quad_lane = tile::lane_index() % 4;
  const auto result = [&](int column, int i) { return sum_at<order>(sums, h, column, i) * factor; };
  if constexpr (order == ColumnOrder::fours) {
    if (!is_live) return;
#pragma unroll
    for (int column = 0; column < width; column += 16) {
      tile::store_vector(out + column + 4 * quad_lane,
                         tile::Vector<T, 4>::generate([&](int i) { return result(column, i); }));
    }
  } else {
    out += 8 * quad_lane;
#pragma unroll
    for (int column = 0; column < width; column += 32) {
      tile::Vector<T, 8> vector{};
#pragma unroll
      for (int j = 0; j < 4 && column + 8 * j < width; ++j) {
        vector.words[j] = tile::pack_pair<T>(result(column + 8 * j, 0), result(column + 8 * j, 1));
      }
      tile::transpose_in_quad(vector.words);
      tile::store_vector_if(is_live && (column + 32 <= width || column + 8 * quad_lane < width),
                            out + column, vector);
    }
  }
}

/// Finishes and stores a warp's rows. It does all that it can before `wait_for_sums()`.
template <class T, int dv, ColumnOrder order = ColumnOrder::pairs, int pack, int count, class Wait>
TILE_DEVICE void store_rows(const View& view, const Sequence<int>& sequence,
                            const RowMap<pack>& rows, const Softmax& softmax, float (&sums)[count],
                            Total<count>& total, Wait wait_for_sums) {
  const int quad_lane = tile::lane_index() % 4;
  // The even lanes finish the first row while the odd ones finish the second.
  const int own = quad_lane % 2;
  const Mass masses[2] = {softmax.mass(0), softmax.mass(1)};
  const Mass own_mass{own == 0 ? masses[0].peak : masses[1].peak,
                      own == 0 ? masses[0].sum : masses[1].sum};
  float own_factor = view.v_scale.number * reciprocal_or_zero(own_mass.sum);
  T* const outs[2] = {rows.result(sequence, 0).template out<T>(view),
                      rows.result(sequence, 1).template out<T>(view)};
  wait_for_sums();
  // One branch for all that most calls lack.
  if (view.has_extras || !total.is_empty()) {
    total.give_back(sums);
    own_factor =
        read(view.v_scale) *
        rows.result(sequence, own).finish(view, own_mass, quad_lane < 2 && rows.is_live(own));
  }
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const bool is_live = rows.is_live(h);
    const float factor = __shfl_sync(tile::all_lanes, own_factor, h, 4);
    store_row<dv, order>(outs[h], is_live, factor, sums, h);
  }
}

}  // namespace opkiln::attention

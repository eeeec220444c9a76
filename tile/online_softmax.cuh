// The online softmax of a warp's 16 rows of scores, which arrive a block of columns at a time.
//
// Scores and sums are in the accumulator layout of mma and wgmma: lane l holds values[4 j + 2 h +
// e] at row l / 4 + 8 h and column 8 j + 2 (l % 4) + e. A score times its row's factor, which is
// positive, is an exponent of 2.
#pragma once

#include "tile/functions.cuh"
#include "tile/promoted_sums.cuh"
#include "tile/wgmma.cuh"

namespace tile {

/// The maximum before any score. Being finite, it needs no special case for a fully masked row.
inline constexpr float lowest_max = -fn::largest;

/// One row's softmax so far: `sum` adds up 2^(score - max).
struct alignas(8) SoftmaxState {
  /// Returns the correction: what the row's weighted sums must be multiplied by.
  TILE_DEVICE float raise_max(float higher) {
    const float correction = fn::quick_exp2(max - higher);
    *this = {higher, sum * correction};
    return correction;
  }

  float max;
  float sum;
};

/// The factors of a lane's two rows.
struct RowFactors {
  TILE_DEVICE RowFactors(float both) : of{both, both} {}  // NOLINT(google-explicit-constructor)
  TILE_DEVICE RowFactors(float first, float second) : of{first, second} {}

  float of[2];
};

struct NoWait {
  TILE_DEVICE void operator()(u32 /*zero*/) const {}
};

/// Rescales lazily: a row's `max` need only be near enough to its highest score that no weight (an
/// element of P) overflows. So most blocks skip both the row max and the rescaling of the sums. A
/// row's bits do not depend on the other rows.
///
/// The fast path scales a score and subtracts the max in one FMA. But a max is a rounded product,
/// so a row whose max changes has its scores scaled and rounded first, to cancel exactly.
class OnlineSoftmax {
 public:
  OnlineSoftmax() = default;
  /// Starts from the maxima of a first block, which first_step() then takes.
  template <int count>
  TILE_DEVICE OnlineSoftmax(const float (&scores)[count], RowFactors factors)
      : states_{{row_max(scores, factors.of[0], 0), 0}, {row_max(scores, factors.of[1], 1), 0}} {
    update_retry_limit();
  }

  /// step() for the constructor's block, whose scores the caller has multiplied by the factor.
  template <class T, int count>
  TILE_DEVICE void first_step(Fragment (&weights)[count / 8], const float (&scores)[count]) {
    float added[2];
    exponentiate<T>(weights, added, scores, {1, 1});
    add_to_sums(added);
  }

  /// Turns a block's scores, which it overwrites, into the left operand of a product that adds to
  /// `sums`. It tries the old maxima first, and rescales only if a weight comes out too large.
  /// With `promotes`, it also moves the sums so far to `promoted`.
  ///
  /// The last block's product may still be using `weights` and `sums`, until
  /// `wait_for_product(zero)`. The first `early` fragments are worked out before that, in registers
  /// of their own. ptxas would move them past a wait that does not use `zero`, which depends on
  /// them.
  template <class T, int early = 0, int count, int sum_count, class Wait = NoWait>
  TILE_DEVICE void step(Fragment (&weights)[count / 8], float (&scores)[count], RowFactors factors,
                        float (&sums)[sum_count], PromotedSums<sum_count>& promoted, bool promotes,
                        Wait wait_for_product = {}) {
    float added[2];
    exponentiate<T, early>(weights, added, scores, factors.of, wait_for_product);
    // Both cases are rare, and share a branch because even a skipped one costs time.
    if (__any_sync(all_lanes, promotes || fmaxf(added[0], added[1]) > retry_limit_)) {
      float corrections[2];
      bool moves[2];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const u32 own_quad = 0xfU << (lane_index() / 4 * 4);
        const bool fails = added[h] > weight_limit || is_huge(h);
        moves[h] = (__ballot_sync(all_lanes, fails) & own_quad) != 0;
        const float highest = fmaxf(row_max(scores, factors.of[h], h), states_[h].max);
        corrections[h] = states_[h].raise_max(moves[h] ? highest : states_[h].max);
      }
      update_retry_limit();
      promoted.rescale(sums, corrections);
      const auto [first, second] = factors.of;
      scale_rows(scores, {moves[0] ? first : 1, moves[1] ? second : 1});
      exponentiate<T>(weights, added, scores, {moves[0] ? 1 : first, moves[1] ? 1 : second});
      if (promotes) promoted.promote(sums);
    }
    add_to_sums(added);
  }

  /// step() for a kernel with too few registers to keep the scores for a retry: it checks them
  /// against the maxima first. `correct` gets what each row's sums must be multiplied by.
  template <class T, int count, class Correct>
  TILE_DEVICE void step_without_retry(Fragment (&weights)[count / 8], float (&scores)[count],
                                      float factor, Correct correct) {
    constexpr float headroom = 8;
    const float own[2] = {lane_max(scores, factor, 0), lane_max(scores, factor, 1)};
    const auto must_move = [&](int h, float highest) {
      return highest > (is_huge(h) ? -infinity : states_[h].max + headroom);
    };
    float corrections[2] = {1, 1};
    float factors[2] = {factor, factor};
    if (__any_sync(all_lanes, must_move(0, own[0]) | must_move(1, own[1]))) {
      bool moves[2];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const float highest = fmaxf(quad_max(own[h]), states_[h].max);
        moves[h] = must_move(h, highest);
        corrections[h] = states_[h].raise_max(moves[h] ? highest : states_[h].max);
        if (moves[h]) factors[h] = 1;
      }
      scale_rows(scores, {moves[0] ? factor : 1, moves[1] ? factor : 1});
    }
    correct(corrections);
    float added[2];
    exponentiate<T>(weights, added, scores, factors);
    add_to_sums(added);
  }

  TILE_DEVICE float max(int h) const { return states_[h].max; }

  /// By a whole warp: the state of this lane's row h. Each lane has summed only its own columns.
  TILE_DEVICE SoftmaxState state(int h) const {
    SoftmaxState state = states_[h];
    state.sum += __shfl_xor_sync(all_lanes, state.sum, 1);
    state.sum += __shfl_xor_sync(all_lanes, state.sum, 2);
    return state;
  }

 private:
  /// The most that a lane's weights of one block may add up to, so that each fits float16.
  static constexpr float weight_limit = 0x1P14F;

  /// With a max this large, the FMA's different rounding changes a weight by more than float16's
  /// precision, and may even overflow it. Such a row never takes the fast path.
  TILE_DEVICE bool is_huge(int h) const {
    return fabsf(states_[h].max) > 0x1P15F && states_[h].max != lowest_max;
  }
  TILE_DEVICE void update_retry_limit() {
    retry_limit_ = is_huge(0) || is_huge(1) ? -1 : weight_limit;
  }

  template <int count>
  static TILE_DEVICE float row_max(const float (&scores)[count], float factor, int h) {
    return quad_max(lane_max(scores, factor, h));
  }
  template <int count>
  static TILE_DEVICE float lane_max(const float (&scores)[count], float factor, int h) {
    float pair[2] = {scores[2 * h], scores[2 * h + 1]};
#pragma unroll
    for (int i = 4 + 2 * h; i < count; i += 4) {
      pair[0] = fmaxf(pair[0], scores[i]);
      pair[1] = fmaxf(pair[1], scores[i + 1]);
    }
    return fmaxf(fmaxf(pair[0], pair[1]) * factor, lowest_max);
  }

  /// `added` gets the sum of this lane's weights in each of its rows. `early` is as in step().
  template <class T, int early = 0, int count, class Wait = NoWait>
  TILE_DEVICE void exponentiate(Fragment (&weights)[count / 8], float (&added)[2],
                                const float (&scores)[count], const float (&factors)[2],
                                Wait wait = {}) const {
    const auto weight_of = [&](int i) {
      return fn::quick_exp2(fmaf(scores[i], factors[i / 2 % 2], -states_[i / 2 % 2].max));
    };
    const auto add = [&](int i, float first, float second) {
      added[i / 2 % 2] = i < 4 ? first + second : added[i / 2 % 2] + first + second;
    };
    float held[8 * tile::max(early, 1)];
#pragma unroll
    for (int i = 0; i < 8 * early; i += 2)
      add(i, held[i] = weight_of(i), held[i + 1] = weight_of(i + 1));
    wait(early > 0 && added[0] + added[1] < 0);
#pragma unroll
    for (int i = 0; i < count; i += 2) {
      const float first = i < 8 * early ? held[i] : weight_of(i);
      const float second = i < 8 * early ? held[i + 1] : weight_of(i + 1);
      if (i >= 8 * early) add(i, first, second);
      weights[i / 8].blocks[i / 2 % 4] = pack_pair<T>(first, second);
    }
  }
  TILE_DEVICE void add_to_sums(const float (&added)[2]) {
    states_[0].sum += added[0];
    states_[1].sum += added[1];
  }

  SoftmaxState states_[2] = {{lowest_max, 0}, {lowest_max, 0}};
  float retry_limit_ = weight_limit;  ///< Negative with a huge max, so that every block retries.
};

}  // namespace tile

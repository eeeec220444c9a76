// One thread's part of a tile, and the stages of an expression over it.
#pragma once

#include "ops/rowwise/cuda/operands.cuh"
#include "ops/rowwise/cuda/team.cuh"

namespace opkiln::rowwise {

template <class Expression, Split split, class Inputs, class Results>
class Tile;

/// `Expression` is as emit_row_code() writes it.
template <class Expression, Split split_, class... Inputs, class... Results>
class Tile<Expression, split_, tile::TypeList<Inputs...>, tile::TypeList<Results...>> : Inputs...,
                                                                                        Results... {
 public:
  static constexpr Split split = split_;
  static constexpr int last_stage = Expression::stage_count - 1;
  static constexpr int fold_count = tile::max(Expression::fold_count, 1);
  template <int stage>
  using Reductions = decltype(Expression::reductions(tile::StageTag<stage>()));
  template <int stage>
  using Scans = decltype(Expression::scans(tile::StageTag<stage>()));

  /// `group` counts the blocks, or the clusters, that have different rows.
  template <class Index>
  TILE_DEVICE Tile(const auto& p, Index group) {
    const Index own = (group * split.spans + threadIdx.x / split.span()) * split.lanes +
                      threadIdx.x % split.lanes;
    const bool exists = split.spans * split.lanes == 1 || own < p.items;
    const Index index = exists ? own : p.items - 1;
    item = index;
    place.rows = exists ? 1 : 0;
    if constexpr (split.rows > 1) {
      const i64 first = (index - p.line_items.quotient(index) * p.line_items.value) * split.rows;
      place.rows = exists ? tile::min<i64>(p.line_rows - first, split.rows) : 0;
    }
    const auto offsets = p.axes.locate(index);
    (Inputs::locate(offsets), ...);
    (Results::locate(offsets), ...);
  }

  template <u32 stages>
  TILE_DEVICE void prefetch(const auto& p) const {
    (Inputs::template prefetch<stages>(p, place), ...);
  }
  template <u32 stages, u32 other_stages = 0>
  TILE_DEVICE void load(const auto& p) {
    (Inputs::template load<stages, other_stages>(p, place), ...);
  }
  TILE_DEVICE void rematerialize(u32 zero) { (Inputs::rematerialize(zero), ...); }

  /// Works out what is constant along each row, from the totals of the stages before.
  template <int stage>
  TILE_DEVICE void begin(const auto& p) {
#pragma unroll
    for (int r = 0; r < split.rows; ++r) {
      Scalar in[Expression::input_count];
      if constexpr (stage == 0) (Inputs::load_row(p, place, r, in), ...);
      const auto width = static_cast<float>(split.n >= 0 ? split.n : p.n);
      rows_[r].template begin<stage>(in, totals[r], width, row_results_[r]);
    }
  }

  /// Takes each chunk's totals into `running`. The last stage writes the results instead.
  template <int stage>
  TILE_DEVICE void sweep(const auto& p) {
#pragma unroll
    for (int c = 0; c < split.chunks; ++c) {
      Scalar out[split.rows][split.width][Expression::result_count];
#pragma unroll
      for (int r = 0; r < split.rows; ++r) {
        Scalar own[fold_count];
#pragma unroll
        for (int fold = 0; fold < fold_count; ++fold) own[fold] = running[c][r][fold];
        reset(own, Reductions<stage>(), Scans<stage>());
        reset(running[c][r], Reductions<stage>(), Scans<stage>());
#pragma unroll
        for (int i = 0; i < split.width; ++i) {
          Scalar in[Expression::input_count];
          (Inputs::get(p, place, c, r, i, in), ...);
          rows_[r].template step<stage>(in, own, out[r][i]);
          if (split.is_ragged || i == split.width - 1) {
            keep_if(place.holds(c, i), own, running[c][r], Reductions<stage>(), Scans<stage>());
          }
        }
      }
      if constexpr (stage == last_stage) (Results::store(p, place, c, out), ...);
    }
  }

  /// Sets the totals of a stage's folds to their identities.
  template <int stage>
  TILE_DEVICE void reset_totals() {
#pragma unroll
    for (int r = 0; r < split.rows; ++r) reset(totals[r], Reductions<stage>(), Scans<stage>());
  }

  /// Takes the thread's chunks into `totals`. With `is_first` they are all that it has so far.
  template <class... Folds>
  TILE_DEVICE void add_chunks(tile::TypeList<Folds...>, bool is_first) {
    (add_chunks_of<Folds>(is_first), ...);
  }

  TILE_DEVICE void store_row_results(const auto& p) const {
    if (place.member() == 0) (Results::store_rows(p, place, row_results_), ...);
  }

  i64 item;
  Place<split> place;
  Scalar totals[split.rows][fold_count];
  /// A chunk's own totals. For a scan that has been through the team, the total before the chunk.
  Scalar running[split.chunks][split.rows][fold_count];

 private:
  template <class... Some, class... Others>
  static TILE_DEVICE void reset(Scalar* own, tile::TypeList<Some...>, tile::TypeList<Others...>) {
    ((Some::in(own) = Some::identity()), ...);
    ((Others::in(own) = Others::identity()), ...);
  }
  template <class... Some, class... Others>
  static TILE_DEVICE void keep_if(bool keeps, Scalar* from, Scalar* to, tile::TypeList<Some...>,
                                  tile::TypeList<Others...>) {
    ((Some::in(to) = keeps ? Some::in(from) : Some::in(to)), ...);
    ((Others::in(to) = keeps ? Others::in(from) : Others::in(to)), ...);
  }
  template <class Fold>
  TILE_DEVICE void add_chunks_of(bool is_first) {
#pragma unroll
    for (int r = 0; r < split.rows; ++r) {
      typename Fold::Value terms[split.chunks];
#pragma unroll
      for (int c = 0; c < split.chunks; ++c) terms[c] = Fold::in(running[c][r]);
      const auto total = tile::tree_reduce(terms, Fold());
      Fold::in(totals[r]) = is_first ? total : Fold::combine(Fold::in(totals[r]), total);
    }
  }

  Expression rows_[split.rows];
  Scalar row_results_[split.rows][Expression::result_count];
};

}  // namespace opkiln::rowwise

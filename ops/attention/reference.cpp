// The exact answer of the three attention ops, one query of one head at a time.
#include <algorithm>
#include <cmath>

#include "core/reading.hpp"
#include "ops/attention/attention.hpp"

namespace opkiln::attention {
namespace {

Batch host_view(const Problem& problem, const Call& host) {
  Bindings bindings;
  for (const Slot slot : host.tensor_slots()) bindings.set_pointer(slot, host.tensor(slot).data);
  for (Slot slot = 0; slot < problem.call().inputs.size(); ++slot) {
    if (const auto* number = std::get_if<double>(&problem.call().inputs[slot])) {
      bindings.set_number(slot, *number);
    }
  }
  return view_of(problem, Roles(problem.op()), bindings);
}

/// One head of one query: the keys that it sees, and their shares of its output.
struct Query {
  /// `row` counts the rows of q, over all its axes but the last.
  Query(const Batch& view, const Call& host, i64 row) {
    const i64 head = row % view.heads;
    kv_head = head / (view.heads / view.kv_heads);
    i64 token = row / view.heads;
    if (view.indexing.is_dense()) {
      sequence = view.read_sequence(token / view.q_rows, view.indexing);
      token %= view.q_rows;
    }
    MinOffsets<i64> least;
    for (i64 index = 0; !holds(token) && index < view.padded_sequences(); ++index) {
      sequence = view.next_sequence(index, least);
    }
    token -= sequence.q_begin;
    keys = view.visible_keys(sequence, token, token);

    const std::vector<double> q = read_row(host.tensor(q_slot), row);
    const double scale = double{view.scale} * number_at(view.k_scale);
    const double sink = number_at(view.sinks, head);
    double peak = sink;
    for (i64 key = keys.begin; key < keys.end; ++key) {
      i64 offset = view.key_offset(view.k, sequence, key, kv_head);
      double score = 0;
      for (const double value : q) {
        score += value * read_offset(host.tensor(k_slot), offset);
        offset += view.k.column;
      }
      score *= scale;
      shares.push_back(view.caps_scores() ? view.softcap * std::tanh(score / view.softcap) : score);
      peak = std::max(peak, shares.back());
    }
    if (std::isinf(peak) && peak < 0) peak = 0;
    double total = std::exp(sink - peak);
    for (double& share : shares) total += share = std::exp(share - peak);
    for (double& share : shares) share = total == 0 ? 0 : share / total;
    lse = peak + std::log(total);
  }

  [[nodiscard]] bool holds(i64 token) const {
    return token >= sequence.q_begin && token < sequence.q_begin + sequence.q_len;
  }

  Sequence<i64> sequence{};
  Range<i64> keys{};
  i64 kv_head = 0;
  std::vector<double> shares;
  double lse = 0;
};

}  // namespace

void reference(const Problem& problem, const Call& host, std::size_t result, std::int64_t row,
               std::span<const std::int64_t> columns, double* values) {
  const Batch view = host_view(problem, host);
  if (result_slot(result) == lse_slot) {
    for (const std::int64_t head : columns) {
      *values++ = Query(view, host, (row * view.heads) + head).lse;
    }
    return;
  }
  const Query query(view, host, row);
  const double v_scale = number_at(view.v_scale);
  std::fill_n(values, columns.size(), 0.0);
  i64 key = query.keys.begin;
  for (const double share : query.shares) {
    const i64 offset = view.key_offset(view.v, query.sequence, key++, query.kv_head);
    for (std::size_t i = 0; i < columns.size(); ++i) {
      values[i] +=
          share * v_scale * read_offset(host.tensor(v_slot), offset + (columns[i] * view.v.column));
    }
  }
}

}  // namespace opkiln::attention

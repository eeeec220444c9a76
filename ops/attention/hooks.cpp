// What attention.op cannot say: the rules of the caches, the cost, and valid example indices.
#include <algorithm>
#include <numeric>
#include <random>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/reading.hpp"
#include "ops/attention/batch.hpp"

namespace opkiln::attention {

void check_caches(Inference& inference) {
  const CallView call(inference);
  const Op& op = *inference.call.op;
  if (call.q->dtype == DType::float8_e4m3fn) {
    if (call.k->dtype != call.q->dtype) {
      op.refuse(fmt::format("k_cache has dtype {}, expected float8_e4m3fn as q has",
                            to_string(call.k->dtype)));
    }
    if (!call.has_out_dtype) inference.results[0].dtype = DType::bfloat16;
  } else if (inference.results[0].dtype != call.q->dtype) {
    op.refuse(fmt::format("out_dtype is {}, expected {} as q has",
                          to_string(inference.results[0].dtype), to_string(call.q->dtype)));
  }
  if (call.k->dtype != call.q->dtype && call.k->dtype != DType::float8_e4m3fn) {
    op.refuse(fmt::format("k_cache has dtype {}, expected {} as q has, or float8_e4m3fn",
                          to_string(call.k->dtype), to_string(call.q->dtype)));
  }
  if (call.v->dtype != call.k->dtype) {
    op.refuse(fmt::format("v_cache has dtype {}, expected {} as k_cache has",
                          to_string(call.v->dtype), to_string(call.k->dtype)));
  }
}

void check_table(Inference& inference) {
  const CallView call(inference);
  const Op& op = *inference.call.op;
  const Tensor& table = *call.page_table;
  if (call.kv_offsets ? table.rank() != 1 : table.rank() != 2 || table.size(0) != call.batch) {
    op.refuse(fmt::format(
        "page_table has shape {}, expected [{}, max_pages], or one axis with page_offsets",
        to_string(table.shape), call.batch));
  }
  if (table.size(-1) > (i64{1} << 58) / call.page_size) {
    op.refuse("page_table reaches past the limit of 2^58 keys");
  }
}

/// The softmax's weights may be rounded to 16 bits. The fp8 tensor cores' short sums show only in
/// the log-sum-exp, whose steps are finer.
Tolerance tolerance(const Problem& problem) {
  const CallView call(problem);
  return {.slack = call.lse && call.q->dtype == DType::float8_e4m3fn ? 8.0 : 2.0};
}

Cost cost(const Problem& problem) {
  const CallView call(problem);
  const Batch batch = batch_of(call);
  const double sequences = real(batch.sequences);
  const double q_len =
      real(batch.q_rows) / (batch.indexing.is_dense() ? 1 : std::max(sequences, 1.0));
  const double kv_len = mean_kv_len(batch);
  const double window = real(batch.window);
  // The number of visible (query, key) pairs in the first `queries` rows of a square causal mask.
  const auto pairs_in = [&](double queries) {
    const double ramp = std::clamp(queries, 0.0, window);
    return (ramp * (ramp + 1) / 2) + (std::max(queries - window, 0.0) * window);
  };
  double pairs = q_len * kv_len;
  // The host never reads spans, so they count as the causal mask that they usually resemble.
  if (batch.causal || call.spans) {
    pairs = pairs_in(kv_len) - pairs_in(kv_len - q_len);
  } else if (batch.masking.is_two_sided) {
    const double later = pairs_in(q_len) - q_len;
    pairs = std::min(pairs, pairs_in(kv_len) - pairs_in(kv_len - q_len) + later);
  }
  double keys = sequences * std::min(kv_len, window + std::max(q_len - 1, 0.0));
  if (call.slots) keys = std::min(keys, real(call.pages * call.page_size));
  // The values of a latent cache lie within its keys.
  const bool is_latent = call.dv < call.d && call.kv_heads == 1 && batch.v.row == batch.k.row &&
                         batch.v.outer == batch.k.outer;
  const i64 key_elements = call.kv_heads * (is_latent ? call.d : call.d + call.dv);
  double bytes = keys * real(key_elements) * size_of(call.k->dtype);
  for (const Tensor* whole : {call.q.tensor, call.output.tensor, call.spans.tensor,
                              call.mask.tensor, call.slots.tensor}) {
    if (whole != nullptr) bytes += real(whole->numel()) * size_of(whole->dtype);
  }
  return {.flops = 2 * sequences * pairs * real(call.heads) * real(call.d + call.dv),
          .bytes = bytes,
          .matrix_units = call.q->dtype != DType::float32};
}

/// Gives k_cache the columns of q that k_rope_cache does not have.
void complete_caches(const Workload& /*workload*/, Call& example) {
  const CallView call(example);
  Extents shape = call.k->shape;
  shape.back() = call.q->size(-1) - (call.k_rope_cache ? call.k_rope_cache->size(-1) : 0);
  example.inputs[call.k.slot] = Tensor::fake(shape, call.k->dtype);
}

/// Sizes the table and the offsets of a workload, whose sequences share the cache's pages evenly.
void complete_table(const Workload& /*workload*/, Call& example) {
  const CallView call(example);
  const i64 batch = call.kv_lens->size(0);
  const i64 width = std::max<i64>(call.k->size(0) / std::max<i64>(batch, 1), 1);
  example.inputs[call.page_table.slot] =
      Tensor::fake(call.kv_offsets ? Extents{batch * width} : Extents{batch, width}, DType::int32);
  for (const Slot slot : {call.q_offsets.slot, call.kv_offsets.slot}) {
    if (Tensor* offsets = example.find_tensor(slot)) offsets->shape[0] = batch + 1;
  }
  if (!call.q_offsets && call.q->size(0) < batch)
    example.find_tensor(call.q.slot)->shape[0] = batch;
}

/// Sequences of equal length that fill their tables with shuffled pages, as the cost assumes.
void fill_indices(const Call& host, std::uint64_t seed) {
  const CallView call(host);
  const auto fill = [](const TensorArgument& indices, const auto& value) {
    for (i64 i = 0; indices && i < indices->numel(); ++i)
      write_element(*indices, i, real(value(i)));
  };
  const i64 sequences = call.kv_lens ? call.kv_lens->size(0) : call.q_offsets->size(0) - 1;
  const auto offsets_into = [&](i64 total) {
    return [=](i64 i) { return total * i / std::max<i64>(sequences, 1); };
  };
  const auto kv_offset = offsets_into(call.page_table ? call.page_table->numel() : call.k->size(0));
  fill(call.q_offsets, offsets_into(call.q->size(0)));
  fill(call.kv_offsets, kv_offset);
  if (!call.page_table) return;
  fill(call.kv_lens, [&](i64 i) { return (kv_offset(i + 1) - kv_offset(i)) * call.k->size(1); });
  std::vector<i64> pages(static_cast<std::size_t>(std::max<i64>(call.k->size(0), 1)));
  std::iota(pages.begin(), pages.end(), 0);
  std::ranges::shuffle(pages, std::mt19937_64(seed));
  fill(call.page_table, [&](i64 i) { return pages[static_cast<std::size_t>(i) % pages.size()]; });
}

/// Each query's keys lie all over the caches.
void fill_slots(const Call& host, std::uint64_t seed) {
  const CallView call(host);
  const auto count = std::max<std::uint64_t>(call.k->size(0) * call.k->size(1), 1);
  std::mt19937_64 random(seed);
  for (i64 i = 0; i < call.slots->numel(); ++i) {
    write_element(*call.slots, i, static_cast<double>(random() % count));
  }
}

/// Causal text in which every fourth block of queries is an image, whose tokens see each other.
void fill_spans(const Call& host, std::uint64_t /*seed*/) {
  const TensorArgument spans = CallView(host).spans;
  if (!spans) return;
  const Problem problem(host);
  const CallView call(problem);
  Batch batch = batch_of(call);
  for_each_value(
      batch, call,
      [&](auto*& field, Slot slot) {
        if (const Tensor* given = host.find_tensor(slot)) field = given->data;
      },
      [](float& /*field*/, Slot /*slot*/) {});
  MinOffsets<i64> least;
  for (i64 index = 0; index < batch.padded_sequences(); ++index) {
    const Sequence<i64> sequence = batch.next_sequence(index, least);
    const i64 first = batch.indexing.is_dense() ? index * batch.q_rows : sequence.q_begin;
    const i64 block = std::clamp<i64>(sequence.q_len / 4, 2, 256);
    for (i64 query = 0; query < sequence.q_len; ++query) {
      const i64 end = query / block % 4 == 1 ? round_up(query + 1, block) : query + 1;
      write_element(*spans, 2 * (first + query), 0);
      write_element(*spans, (2 * (first + query)) + 1,
                    real(sequence.kv_len - sequence.q_len + end));
    }
  }
}

}  // namespace opkiln::attention

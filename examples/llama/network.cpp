#include "network.hpp"

#include <algorithm>
#include <limits>
#include <numeric>
#include <opkiln/ops.hpp>

namespace llama {
namespace {

template <class Arguments>
opkiln::Call call(const Arguments& arguments, const Tensor& output) {
  return opkiln::make_call(arguments).add_output(output);
}

opkiln::Call project(const Linear& linear, const Tensor& x, const Tensor& output,
                     opkiln::LinearArguments arguments = {}) {
  arguments.x = x;
  arguments.weight = linear.weight;
  arguments.bias = linear.bias;
  arguments.constant_weight = true;
  return call(arguments, output);
}

/// Columns of a matrix as [rows, count, width], from head `first` on.
Tensor heads_of(const Tensor& matrix, i64 first, i64 count, i64 width) {
  Tensor heads = part_of(matrix, first * width, {matrix.size(0), count, width});
  heads.strides[0] = matrix.stride(0);
  return heads;
}

}  // namespace

std::vector<opkiln::Call> Pass::calls() const {
  using namespace opkiln::typed;
  const Config& c = model_.config;
  std::vector calls{call(EmbeddingArguments{.table = model_.embedding, .ids = ids}, x)};
  for (i64 index = 0; index < c.layers; ++index) {
    const Layer& layer = model_.layers[index];
    const RopeAppendKvArguments rope{
        .q = heads_of(qkv_, 0, c.heads, c.head_dim),
        .k = heads_of(qkv_, c.heads, c.kv_heads, c.head_dim),
        .v = heads_of(qkv_, c.heads + c.kv_heads, c.kv_heads, c.head_dim),
        .positions = positions_,
        .cos_sin = cache_.cos_sin,
        .k_cache = cache_.keys[index],
        .v_cache = cache_.values[index],
        .slots = slots_,
        .q_norm = layer.q_norm,
        .k_norm = layer.k_norm,
        .eps = c.eps,
        .constant_indices = true};
    const PagedAttentionArguments attention{.q = q_,
                                            .k_cache = cache_.keys[index],
                                            .v_cache = cache_.values[index],
                                            .page_table = cache_.page_table,
                                            .kv_lens = lengths,
                                            .q_offsets = q_offsets_,
                                            .window = c.windows[index],
                                            .constant_indices = true};
    calls.push_back(call(RmsNormArguments{x, layer.attention_norm, c.eps}, normed));
    calls.push_back(project(layer.qkv, normed, qkv_));
    calls.push_back(call(rope, q_));
    calls.push_back(call(attention, heads_of(attended_, 0, c.heads, c.head_dim)));
    calls.push_back(project(layer.output, attended_, x, {.residual = x}));
    calls.push_back(call(RmsNormArguments{x, layer.mlp_norm, c.eps}, normed));
    calls.push_back(project(layer.gate_up, normed, gated_, {.gated = true}));
    calls.push_back(project(layer.down, gated_, x, {.residual = x}));
  }
  return calls;
}

Step::Step(const Model& model, const Cache& cache, const Sampling& sampling,
           const opkiln::Stream& stream)
    : pass(model, cache, Pass::Kind::decode, cache.page_table.size(0)), calls(pass.calls()) {
  const i64 batch = pass.ids.size(0);
  const auto for_each_row = [&](DType dtype, auto value) {
    const Tensor setting = pass.memory.allocate(dtype, {batch});
    upload(setting, std::vector(batch, value), stream);
    return setting;
  };
  logits = pass.memory.allocate(DType::float32, {batch, model.config.vocab});
  // A sequence's length numbers its draws.
  opkiln::SampleArguments draw{.logits = logits,
                               .seeds = pass.memory.allocate(DType::int64, {batch}),
                               .offsets = pass.lengths,
                               .temperature = for_each_row(DType::float32, sampling.temperature)};
  std::vector<std::uint64_t> seeds(batch);
  std::iota(seeds.begin(), seeds.end(), static_cast<std::uint64_t>(sampling.seed));
  upload(draw.seeds, seeds, stream);
  if (sampling.top_k > 0) draw.top_k = for_each_row(DType::int32, sampling.top_k);
  if (sampling.top_p < 1) draw.top_p = for_each_row(DType::float32, sampling.top_p);
  if (sampling.min_p > 0) draw.min_p = for_each_row(DType::float32, sampling.min_p);

  calls.push_back(
      call(opkiln::RmsNormArguments{pass.x, model.norm, model.config.eps}, pass.normed));
  calls.push_back(project({model.head}, pass.normed, logits, {.out_dtype = DType::float32}));
  calls.push_back(call(draw, pass.ids));
}

Pass::Pass(const Model& model, const Cache& cache, Kind kind, i64 rows)
    : memory(model.embedding.device), model_(model), cache_(cache) {
  const Config& c = model.config;
  ids = memory.allocate(DType::int64, {rows});
  x = memory.allocate(model.dtype, {rows, c.hidden});
  normed = memory.allocate(model.dtype, {rows, c.hidden});
  qkv_ = memory.allocate(model.dtype, {rows, c.qkv_width()});
  q_ = memory.allocate(model.dtype, {rows, c.heads, c.head_dim});
  attended_ = memory.allocate(model.dtype, {rows, c.heads * c.head_dim});
  gated_ = memory.allocate(model.dtype, {rows, c.ffn});

  const i64 batch = cache.page_table.size(0);
  const i64 pitch = 4 * ceil_div(std::max(rows, batch + 1), 4);
  indices_ = memory.allocate(DType::int32, {4, pitch});
  host_indices_.resize(indices_.numel());
  positions_ = part_of(indices_, 0, {rows});
  slots_ = part_of(indices_, pitch, {rows});
  lengths = part_of(indices_, 2 * pitch, {batch});
  if (kind == Kind::prefill) q_offsets_ = part_of(indices_, 3 * pitch, {batch + 1});
}

void Pass::place(std::span<const Span> spans, const opkiln::Stream& stream) {
  const i64 pitch = indices_.size(1);
  const auto write = [&](i64 list, i64 index, i64 value) {
    host_indices_[(list * pitch) + index] = static_cast<std::int32_t>(value);
  };
  enum List : std::uint8_t { position_list, slot_list, length_list, offset_list };
  i64 row = 0;
  for (i64 sequence = 0; sequence < std::ssize(spans); ++sequence) {
    for (i64 position = spans[sequence].begin; position < spans[sequence].end; ++position, ++row) {
      write(position_list, row, position);
      write(slot_list, row, cache_.slot(sequence, position));
    }
    write(length_list, sequence, spans[sequence].end);
    write(offset_list, sequence + 1, row);
  }
  for (; row < ids.size(0); ++row) write(slot_list, row, -1);
  copy(indices_, host_indices_.data(), stream);
}

Cache::Cache(const Model& model, const std::vector<i64>& lengths, i64 page_size,
             const opkiln::Stream& stream)
    : memory(stream.device()), tables(stream.device()), page_size_(page_size) {
  const Config& c = model.config;
  const i64 longest = std::ranges::max(lengths);
  if (const i64 most = std::min(c.max_positions, most_positions); longest > most) {
    fail("a sequence would reach {} positions, and the model takes {}", longest, most);
  }
  i64 pages = 0;
  for (const i64 length : lengths) pages += ceil_div(length, page_size);
  if (pages * page_size > std::numeric_limits<std::int32_t>::max()) {
    fail("the cache would hold {} tokens, expected fewer than 2^31", pages * page_size);
  }
  const opkiln::Extents shape{pages, page_size, c.kv_heads, c.head_dim};
  const i64 layer_bytes = 2 * bytes_of(Tensor::fake(shape, model.dtype));
  // No machine has 2^50 bytes, and the product with the layers must not overflow.
  require_room(stream.device(),
               model.memory.bytes() + (c.layers * std::min(layer_bytes, i64{1} << 50)),
               "the weights and the cache");
  for (i64 layer = 0; layer < c.layers; ++layer) {
    keys.push_back(memory.allocate(model.dtype, shape));
    values.push_back(memory.allocate(model.dtype, shape));
  }

  // As scattered as a server's pages are after a while.
  std::vector<std::int32_t> free_pages(pages);
  std::iota(free_pages.begin(), free_pages.end(), 0);
  std::ranges::shuffle(free_pages, std::mt19937());
  page_table = tables.allocate(DType::int32, {std::ssize(lengths), ceil_div(longest, page_size)});
  pages_.resize(page_table.numel());
  auto next = free_pages.begin();
  for (i64 sequence = 0; sequence < std::ssize(lengths); ++sequence) {
    for (i64 page = 0; page * page_size < lengths[sequence]; ++page) {
      pages_[(sequence * page_table.size(1)) + page] = *next++;
    }
  }
  upload(page_table, pages_, stream);

  cos_sin = tables.allocate(DType::float32, {longest, c.head_dim});
  upload(cos_sin, opkiln::rope_table(longest, c.head_dim, opkiln::default_rope_base, c.rope),
         stream);
}

i64 Cache::slot(i64 sequence, i64 position) const {
  const i64 page = pages_[(sequence * page_table.size(1)) + (position / page_size_)];
  return (page * page_size_) + (position % page_size_);
}

}  // namespace llama

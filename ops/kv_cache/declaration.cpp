// append_kv.
#include <vector>

#include "core/fail.hpp"
#include "core/reading.hpp"
#include "ops/kv_cache/kv_cache.hpp"

namespace opkiln::kv_cache {
namespace {

void refine(Inference& inference) {
  const Call& call = inference.call;
  for (const Half& half : halves) {
    const Tensor* scale = call.find_tensor(half.scale);
    if (scale == nullptr || scale->numel() == 1) continue;
    call.op->refuse(fmt::format("{} has shape {}, expected one element", call.slot_name(half.scale),
                                to_string(scale->shape)));
  }
}

/// The rest of the caches is never moved.
Cost cost(const Problem& problem) {
  const Tensor& places = problem.tensor(places_slot);
  Cost total{.bytes = static_cast<double>(places.numel() * size_of(places.dtype))};
  for (const Half& half : halves) {
    const Tensor& rows = problem.tensor(half.rows);
    const auto elements = static_cast<double>(rows.numel());
    total.flops += elements;
    total.bytes += elements * (size_of(rows.dtype) + size_of(problem.tensor(half.cache).dtype));
    total.bytes += sizeof(float);  // The scale.
  }
  return total;
}

/// Each head of each token is one write.
std::vector<std::int64_t> written_rows(const Problem& problem, const Call& host, Slot /*cache*/) {
  const Tensor& k = host.tensor(keys.rows);
  std::vector<std::int64_t> rows;
  for (std::int64_t token = 0; token < k.size(0); ++token) {
    const std::int64_t place = place_of(problem, host.tensor(places_slot).data, token);
    for (std::int64_t head = 0; head < k.size(1); ++head) {
      rows.push_back(place < 0 ? Mutation::skipped : (place * k.size(1)) + head);
    }
  }
  return rows;
}

void reference(const Problem& problem, const Call& host, Slot cache, std::int64_t write,
               std::span<const std::int64_t> columns, double* stored) {
  const Half& half = cache == keys.cache ? keys : values;
  const Tensor* given = host.find_tensor(half.scale);
  const double scale = given != nullptr
                           ? read_offset(*given, 0)
                           : static_cast<float>(problem.call().get<double>(half.scale));
  for (const std::int64_t column : columns) {
    *stored++ = read_at(host.tensor(half.rows), write, column) / scale;
  }
}

Parameter cache_scale(const char* name, const char* shape, const char* doc) {
  return {.name = name,
          .kind = ParameterKind::tensor_or_number,
          .shape = shape,
          .dtypes = floating_dtypes,
          .keyword_only = true,
          .default_value = 1.0,
          .doc = doc};
}

}  // namespace

void register_ops(Registry& registry) {
  Op op{.name = "append_kv",
        .doc =
            "Writes the keys and values of new tokens into paged caches, divided by their scales.\n"
            "With a scale of 1 and a cache of the same dtype, the bits are copied. If tokens\n"
            "share a slot, each of its elements comes from any one of them.",
        .axes = {{"tokens", true, "New tokens."},
                 {"pages", true, "Pages in the cache."},
                 {"page_size", false, "Tokens in a page."},
                 {"heads", false, "Key and value heads."},
                 {"d", false, "The width of a key."},
                 {"dv", false, "The width of a value."},
                 {"k_one", false, "Any axes of size 1."},
                 {"v_one", false, "Any axes of size 1."}},
        .parameters = {
            {.name = "k",
             .shape = "tokens, heads, d",
             .dtypes = floating_dtypes,
             .doc = "The new keys."},
            {.name = "v", .shape = "tokens, heads, dv", .dtype_of = "k", .doc = "The new values."},
            {.name = "k_cache",
             .shape = "pages, page_size, heads, d",
             .dtypes = floating_dtypes,
             .mutated = true,
             .doc = "The cached keys."},
            {.name = "v_cache",
             .shape = "pages, page_size, heads, dv",
             .dtype_of = "k_cache",
             .mutated = true,
             .doc = "The cached values."},
            {.name = "slots",
             .shape = "tokens",
             .dtypes = index_dtypes,
             .doc = "page * page_size + offset for each token. "
                    "One outside the cache, such as -1, is skipped."},
            cache_scale("k_scale", "k_one...", "Divides the keys."),
            cache_scale("v_scale", "v_one...", "Divides the values.")}};
  op.refine = refine;
  op.cost = cost;
  op.mutation = {.rows = written_rows, .reference = reference};
  add_examples(op);
  const std::string name = registry.add_op(std::move(op)).name;
  registry.add_provider(name, provide_cuda_kernels);
  registry.add_provider(name, provide_cpu_kernels);
}

}  // namespace opkiln::kv_cache

// attention, varlen_attention and paged_attention.
#include <algorithm>

#include "core/fail.hpp"
#include "core/promises.hpp"
#include "ops/attention/attention.hpp"

namespace opkiln::attention {
namespace {

void check_cache_dtypes(const Call& call) {
  const DType queries = call.tensor(q_slot).dtype;
  const DType keys = call.tensor(k_slot).dtype;
  const DType values = call.tensor(v_slot).dtype;
  if (keys != queries && keys != DType::float8_e4m3fn) {
    call.op->refuse(fmt::format("k_cache has dtype {}, expected {} as q has, or float8_e4m3fn",
                                to_string(keys), to_string(queries)));
  }
  if (values != keys) {
    call.op->refuse(fmt::format("v_cache has dtype {}, expected {} as k_cache has",
                                to_string(values), to_string(keys)));
  }
}

void check_pages(const Call& call, const Roles& roles) {
  const Op& op = *call.op;
  const Tensor& table = call.tensor(roles.page_table);
  const std::int64_t batch = call.tensor(roles.kv_lens).size(0);
  if (call.has(roles.kv_offsets) ? table.rank() != 1
                                 : table.rank() != 2 || table.size(0) != batch) {
    op.refuse(fmt::format(
        "page_table has shape {}, expected [{}, max_pages], or one axis with page_offsets",
        to_string(table.shape), batch));
  }
  const std::int64_t page_size = call.tensor(k_slot).size(1);
  if (page_size == 0) op.refuse("k_cache has pages of 0 keys, expected at least 1");
  if (table.size(-1) > (std::int64_t{1} << 58) / page_size) {
    op.refuse("page_table reaches past the limit of 2^58 keys");
  }
  if (!call.has(roles.q_offsets) && call.tensor(q_slot).size(0) < batch) {
    op.refuse(
        fmt::format("q has {} tokens, expected one for each of the {} in kv_lens, or q_offsets",
                    call.tensor(q_slot).size(0), batch));
  }
  for (const Slot slot : {roles.k_scale, roles.v_scale}) {
    if (const Tensor* scale = call.find_tensor(slot); scale != nullptr && scale->numel() != 1) {
      op.refuse(fmt::format("{} has shape {}, expected one element", call.slot_name(slot),
                            to_string(scale->shape)));
    }
  }
}

void refine(const Call& call, const Roles& roles) {
  const Op& op = *call.op;
  const std::int64_t heads = call.tensor(q_slot).size(-2);
  const std::int64_t kv_heads = call.tensor(k_slot).size(-2);
  if (kv_heads == 0 ? heads != 0 : heads % kv_heads != 0) {
    op.refuse(fmt::format("q has {} heads, expected a multiple of the {} in {}", heads, kv_heads,
                          call.slot_name(k_slot)));
  }
  const bool has_window = call.has(roles.window) && call.get<std::int64_t>(roles.window) > 0;
  if (has_window && !call.get<bool>(roles.causal)) op.refuse("window needs causal");
  const Tensor* lens = call.find_tensor(roles.kv_lens);
  for (const Slot slot : {roles.q_offsets, roles.kv_offsets}) {
    const Tensor* offsets = call.find_tensor(slot);
    if (offsets == nullptr) continue;
    if (lens != nullptr ? offsets->size(0) != lens->size(0) + 1 : offsets->size(0) == 0) {
      op.refuse(fmt::format("{} has {} elements, expected one more than {}", call.slot_name(slot),
                            offsets->size(0),
                            lens != nullptr ? fmt::format("the {} of kv_lens", lens->size(0))
                                            : "there are sequences"));
    }
  }
  if (lens == nullptr) return;
  check_cache_dtypes(call);
  check_pages(call, roles);
}

Cost cost(const Problem& problem) {
  const Batch view = shape_of(problem, Roles(problem.op()));
  const double batch = real(std::max<i64>(view.sequences, 1));
  const double q_len = real(view.q_rows) / (view.indexing.is_dense() ? 1 : batch);
  const double kv_len = mean_kv_len(view);
  const double window = real(view.window);
  // The pairs that the first `queries` of a square causal mask hold.
  const auto pairs_in = [&](double queries) {
    const double ramp = std::clamp(queries, 0.0, window);
    return (ramp * (ramp + 1) / 2) + (std::max(queries - window, 0.0) * window);
  };
  const double pairs = view.causal ? pairs_in(kv_len) - pairs_in(kv_len - q_len) : q_len * kv_len;
  const double keys = std::min(kv_len, window + std::max(q_len - 1, 0.0));
  const DType dtype = problem.tensor(q_slot).dtype;
  const double widths = real(view.sequences) * real(view.d + view.dv);
  // The values of a latent cache lie within its keys.
  const bool is_latent = view.dv < view.d && view.kv_heads == 1 && view.v.row == view.k.row &&
                         view.v.outer == view.k.outer;
  const double key_bytes = real(view.kv_heads * (is_latent ? view.d : view.d + view.dv)) *
                           size_of(problem.tensor(k_slot).dtype);
  return {.flops = 2 * widths * pairs * real(view.heads),
          .bytes = (widths * size_of(dtype) * q_len * real(view.heads)) +
                   (real(view.sequences) * keys * key_bytes),
          .matrix_units = dtype != DType::float32};
}

Parameter indices(const char* name, const char* shape, bool optional, const char* doc) {
  return {.name = name, .shape = shape, .dtypes = index_dtypes, .optional = optional, .doc = doc};
}

Parameter flag(const char* name, bool value, const char* doc) {
  return {.name = name,
          .kind = ParameterKind::flag,
          .keyword_only = true,
          .default_value = value,
          .doc = doc};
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

struct Form {
  const char* name;
  const char* doc;
  std::vector<Axis> axes;
  std::string q_rows;
  std::string kv_rows;
  std::string kv_suffix;
  std::vector<Parameter> indices;
  std::vector<Parameter> settings;
  bool causal = false;
  std::string token_axis;
};

void add(Registry& registry, const Form& form) {
  Op op{.name = form.name, .doc = form.doc, .axes = form.axes, .token_axis = form.token_axis};
  op.axes.insert(op.axes.end(), {{"heads", false, "Query heads, a multiple of kv_heads."},
                                 {"kv_heads", false, "Key and value heads."},
                                 {"d", false, "The width of a query or key."},
                                 {"dv", false, "The width of a value."}});
  op.parameters = {{.name = "q",
                    .shape = form.q_rows + ", heads, d",
                    .dtypes = floating_dtypes,
                    .doc = "The queries. A sequence's last one lines up with its last key."},
                   {.name = "k" + form.kv_suffix,
                    .shape = form.kv_rows + ", kv_heads, d",
                    .dtype_of = "q",
                    .doc = "The keys."},
                   {.name = "v" + form.kv_suffix,
                    .shape = form.kv_rows + ", kv_heads, dv",
                    .dtype_of = "q",
                    .doc = "The values."}};
  if (!form.kv_suffix.empty()) {
    for (const Slot slot : {k_slot, v_slot}) {
      op.parameters[slot].dtype_of.clear();
      op.parameters[slot].dtypes = {DType::bfloat16, DType::float16, DType::float32,
                                    DType::float8_e4m3fn};
    }
    op.parameters[k_slot].doc = "The keys, in the dtype of q or in float8_e4m3fn.";
    op.parameters[v_slot].doc = "The values, in the dtype of k_cache.";
  }
  op.parameters.insert(op.parameters.end(), form.indices.begin(), form.indices.end());
  op.parameters.insert(
      op.parameters.end(),
      {{.name = "sinks",
        .shape = "heads",
        .dtypes = floating_dtypes,
        .optional = true,
        .doc = "Logits that join the softmax's denominator only."},
       flag("causal", form.causal, "Hide the keys after each query's own."),
       {.name = "scale",
        .kind = ParameterKind::number,
        .optional = true,
        .keyword_only = true,
        .doc = "Multiplies the scores. By default 1 / sqrt(d)."},
       {.name = "window",
        .kind = ParameterKind::integer,
        .optional = true,
        .keyword_only = true,
        .minimum = 0,
        .doc = "How many keys a query sees, its own included. 0 is all; any other needs causal."},
       {.name = "softcap",
        .kind = ParameterKind::number,
        .optional = true,
        .keyword_only = true,
        .minimum = 0,
        .doc = "Unless 0 or infinite, scaled scores become softcap * tanh(score / softcap)."},
       flag("return_lse", false, "Return the log-sum-exp as well.")});
  op.parameters.insert(op.parameters.end(), form.settings.begin(), form.settings.end());
  op.results = {{.name = "output",
                 .shape = form.q_rows + ", heads, dv",
                 .dtype_of = "q",
                 .doc = "Zeros for a query that sees no key."},
                {.name = "lse",
                 .shape = form.q_rows + ", heads",
                 .only_if = "return_lse",
                 .doc = "The natural log of the softmax's denominator, with the sink."}};
  op.refine = [roles = Roles(op)](Inference& inference) { refine(inference.call, roles); };
  op.cost = cost;
  op.reference = reference;
  // Probabilities may be rounded to the dtype of q.
  op.tolerance = [](const Problem& /*problem*/) { return Tolerance{.slack = 2}; };
  add_examples(op);
  registry.add_op(std::move(op));
  registry.add_provider(form.name, provide_cuda_kernels);
  registry.add_provider(form.name, provide_cpu_kernels);
}

}  // namespace

void register_ops(Registry& registry) {
  const Axis batch{"batch", true, "Sequences."};
  const Axis tokens{"tokens", true, "The queries of all sequences."};
  const Axis bounds{"bounds", true, "One more than there are sequences."};
  add(registry,
      {.name = "attention",
       .doc = "softmax(q k^T * scale) v, over a batch of sequences of one length.",
       .axes = {batch, {"sq", true, "Queries in a sequence."}, {"sk", true, "Keys in a sequence."}},
       .q_rows = "batch, sq",
       .kv_rows = "batch, sk",
       .token_axis = "sq"});
  add(registry,
      {.name = "varlen_attention",
       .doc = "Attention over sequences of any lengths, packed along the first axis.\n"
              "Each offset is held between the one before it and the end of its axis, so\n"
              "spare ones may be 0 or -1. Queries outside every sequence see no key.",
       .axes = {tokens, {"keys", true, "The keys of all sequences."}, bounds},
       .q_rows = "tokens",
       .kv_rows = "keys",
       .indices = {indices("q_offsets", "bounds", false,
                           "Sequence i has the queries from entry i up to entry i + 1."),
                   indices("kv_offsets", "bounds", false, "The same for keys and values.")}});
  add(registry,
      {.name = "paged_attention",
       .doc = "Attention over the caches of append_kv: decode, prefill, or both in one batch.\n"
              "Cache slots and table entries past kv_lens, or behind every window, may hold\n"
              "anything. Queries outside every sequence see no key. For DeepSeek's latent\n"
              "attention, pass one KV head of 576 and v_cache = k_cache[..., :512].",
       .axes = {tokens,
                batch,
                {bounds.name, true, bounds.doc, "batch"},
                {"pages", true, "Pages in the cache."},
                {"page_size", false, "Keys in a page."},
                {"table", true, "batch and max_pages, or the one axis of a flat table.", "batch"},
                {"k_one", false, "Any axes of size 1."},
                {"v_one", false, "Any axes of size 1."}},
       .q_rows = "tokens",
       .kv_rows = "pages, page_size",
       .kv_suffix = "_cache",
       .indices = {indices("page_table", "table...", false, "Each sequence's pages, in order."),
                   indices("kv_lens", "batch", false, "Each sequence's number of keys."),
                   indices("q_offsets", "bounds", true,
                           "Sequence i has the queries from entry i up to entry i + 1. "
                           "Each entry is held between the one before it and tokens. "
                           "By default each sequence has one query."),
                   indices("page_offsets", "bounds", true,
                           "Where each sequence starts in a flat page_table.")},
       .settings = {cache_scale("k_scale", "k_one...", "Multiplies the cached keys."),
                    cache_scale("v_scale", "v_one...", "Multiplies the cached values."),
                    constant_indices("table, lengths and offsets")},
       .causal = true});
}

}  // namespace opkiln::attention

// append_kv, rope and rope_append_kv.
#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "core/fail.hpp"
#include "core/promises.hpp"
#include "core/reading.hpp"
#include "ops/kv_cache/kv_cache.hpp"

namespace opkiln::kv_cache {
namespace {

void refine(Inference& inference) {
  const Call& call = inference.call;
  const Roles& roles = roles_of(*call.op);
  for (const Slot slot : {roles.keys.scale, roles.values.scale}) {
    const Tensor* scale = call.find_tensor(slot);
    if (scale == nullptr || scale->numel() == 1) continue;
    call.op->refuse(fmt::format("{} has shape {}, expected one element", call.slot_name(slot),
                                to_string(scale->shape)));
  }
  if (!roles.turns()) return;
  const std::int64_t turned = call.tensor(roles.table).size(1);
  const std::int64_t width = call.tensor(roles.queries.rows).size(2);
  if (turned % 2 != 0 || turned > width) {
    call.op->refuse(
        fmt::format("cos_sin has {} elements along r, expected an even number up to {}'s d of {}",
                    turned, call.slot_name(roles.queries.rows), width));
  }
}

/// The rest of the caches and of the table is never moved.
Cost cost(const Problem& problem) {
  const Roles& roles = roles_of(problem.op());
  const auto bytes_of = [&](Slot slot) {
    const Tensor* tensor = problem.call().find_tensor(slot);
    return tensor != nullptr ? static_cast<double>(tensor->numel() * size_of(tensor->dtype)) : 0;
  };
  Cost total{.bytes = bytes_of(roles.places) + bytes_of(roles.positions)};
  for (const Part* part : {&roles.queries, &roles.keys, &roles.values}) {
    if (part->rows == no_slot) continue;
    const auto elements = static_cast<double>(problem.tensor(part->rows).numel());
    total.bytes += bytes_of(part->rows) + bytes_of(part->norm) +
                   (elements * size_of(problem.tensor(part->target).dtype));
    if (part->scale != no_slot) {
      total.flops += elements;
      total.bytes += sizeof(float);
    }
    if (problem.call().has(part->norm)) total.flops += 4 * elements;
    if (roles.turns() && part != &roles.values) total.flops += 3 * elements;
  }
  if (roles.turns()) {
    const Tensor& table = problem.tensor(roles.table);
    const std::int64_t rows = std::min(problem.tensor(roles.positions).size(0), table.size(0));
    total.bytes += static_cast<double>(rows * table.size(1) * size_of(table.dtype));
  }
  return total;
}

void normalize(std::vector<double>& head, const Problem& problem, const Tensor& weight) {
  const Roles& roles = roles_of(problem.op());
  double squares = 0;
  for (const double value : head) squares += value * value;
  const double mean = squares / static_cast<double>(head.size());
  const double scale = 1 / std::sqrt(mean + problem.call().get<double>(roles.eps));
  const double offset = problem.call().get<double>(roles.weight_offset);
  std::int64_t column = 0;
  for (double& value : head) value *= scale * (read_at(weight, 0, column++) + offset);
}

void turn(std::vector<double>& head, const Call& host, std::int64_t token) {
  const Roles& roles = roles_of(*host.op);
  const Tensor& table = host.tensor(roles.table);
  const Tensor& positions = host.tensor(roles.positions);
  const std::int64_t position = index_at(positions, positions.data, token, table.size(0));
  const std::vector<double> row = position >= 0
                                      ? read_row(table, position)
                                      : std::vector(static_cast<std::size_t>(table.size(1)),
                                                    std::numeric_limits<double>::quiet_NaN());
  const bool interleaved = host.get<bool>(roles.interleaved);
  const std::size_t pairs = row.size() / 2;
  for (std::size_t pair = 0; pair < pairs; ++pair) {
    double& first = head[interleaved ? 2 * pair : pair];
    double& second = head[interleaved ? (2 * pair) + 1 : pairs + pair];
    const double cos = row[pair];
    const double sin = row[pairs + pair];
    const double turned_first = (first * cos) - (second * sin);
    second = (second * cos) + (first * sin);
    first = turned_first;
  }
}

/// One head of one token, as its result or cache should hold it.
void exact_head(const Problem& problem, const Call& host, const Part& part, std::int64_t row,
                std::span<const std::int64_t> columns, double* stored) {
  const Roles& roles = roles_of(problem.op());
  const Tensor& rows = host.tensor(part.rows);
  std::vector<double> head = read_row(rows, row);
  if (const Tensor* weight = host.find_tensor(part.norm)) normalize(head, problem, *weight);
  if (roles.turns() && &part != &roles.values) turn(head, host, row / rows.size(1));
  double scale = 1;
  if (const Tensor* given = host.find_tensor(part.scale)) {
    scale = read_offset(*given, 0);
  } else if (part.scale != no_slot) {
    scale = static_cast<float>(problem.call().get<double>(part.scale));
  }
  const bool saturates = problem.tensor(part.target).dtype == DType::float8_e4m3fn;
  const double most = saturates ? 448 : std::numeric_limits<double>::infinity();
  for (const std::int64_t column : columns) {
    *stored++ = std::clamp(head[static_cast<std::size_t>(column)] / scale, -most, most);
  }
}

void result_reference(const Problem& problem, const Call& host, std::size_t /*result*/,
                      std::int64_t row, std::span<const std::int64_t> columns, double* values) {
  exact_head(problem, host, roles_of(problem.op()).queries, row, columns, values);
}

void cache_reference(const Problem& problem, const Call& host, Slot cache, std::int64_t write,
                     std::span<const std::int64_t> columns, double* values) {
  const Roles& roles = roles_of(problem.op());
  exact_head(problem, host, cache == roles.keys.target ? roles.keys : roles.values, write, columns,
             values);
}

/// Each head of each token is one write.
std::vector<std::int64_t> written_rows(const Problem& problem, const Call& host, Slot /*cache*/) {
  const Roles& roles = roles_of(problem.op());
  const Tensor& k = host.tensor(roles.keys.rows);
  const Tensor& places = host.tensor(roles.places);
  std::vector<std::int64_t> rows;
  for (std::int64_t token = 0; token < k.size(0); ++token) {
    const std::int64_t place = index_at(places, places.data, token, capacity_of(problem));
    for (std::int64_t head = 0; head < k.size(1); ++head) {
      rows.push_back(place < 0 ? Mutation::skipped : (place * k.size(1)) + head);
    }
  }
  return rows;
}

Parameter setting(const char* name, ParameterKind kind, const Argument& value, const char* doc) {
  return {.name = name, .kind = kind, .keyword_only = true, .default_value = value, .doc = doc};
}

Parameter cache_scale(const char* name, const char* shape, const char* doc) {
  Parameter scale = setting(name, ParameterKind::tensor_or_number, 1.0, doc);
  scale.shape = shape;
  scale.dtypes = floating_dtypes;
  return scale;
}

Parameter norm_weight(const char* name, const char* doc) {
  return {.name = name, .shape = "d", .dtypes = floating_dtypes, .optional = true, .doc = doc};
}

/// The parameters that two of the ops have.
struct Shared {
  Parameter v{.name = "v", .shape = "tokens, heads, dv", .dtype_of = "k", .doc = "The new values."};
  Parameter k_cache{
      .name = "k_cache",
      .shape = "pages, page_size, heads, d",
      .dtypes = {DType::bfloat16, DType::float16, DType::float32, DType::float8_e4m3fn},
      .mutated = true,
      .doc = "The cached keys. In float8_e4m3fn, what lies past 448 saturates."};
  Parameter v_cache{.name = "v_cache",
                    .shape = "pages, page_size, heads, dv",
                    .dtype_of = "k_cache",
                    .mutated = true,
                    .doc = "The cached values."};
  Parameter slots{.name = "slots",
                  .shape = "tokens",
                  .dtypes = index_dtypes,
                  .doc =
                      "page * page_size + offset for each token. "
                      "One outside the cache, such as -1, is skipped."};
  Parameter k_scale = cache_scale("k_scale", "k_one...", "Divides the keys.");
  Parameter v_scale = cache_scale("v_scale", "v_one...", "Divides the values.");
  Parameter positions{
      .name = "positions",
      .shape = "tokens",
      .dtypes = index_dtypes,
      .doc = "Each token's row of cos_sin. One outside it makes the features that turn NaN."};
  Parameter cos_sin{.name = "cos_sin",
                    .shape = "max_positions, r",
                    .dtypes = floating_dtypes,
                    .doc = "r/2 cosines, then r/2 sines, as rope_table makes them."};
  Parameter interleaved = setting("interleaved", ParameterKind::flag, false,
                                  "Pairs features (2i, 2i + 1) instead of (i, i + r/2).");
};

std::vector<Axis> append_axes() {
  return {{"tokens", true, "New tokens."},           {"pages", true, "Pages in the cache."},
          {"page_size", false, "Tokens in a page."}, {"heads", false, "Key and value heads."},
          {"d", false, "The width of a key."},       {"dv", false, "The width of a value."},
          {"k_one", false, "Any axes of size 1."},   {"v_one", false, "Any axes of size 1."}};
}

std::vector<Axis> with_table_axes(std::vector<Axis> axes) {
  axes.push_back({"max_positions", true, "Rows of the table."});
  axes.push_back({"r", false, "The leading features of a head that turn: even, and at most d."});
  return axes;
}

Op declare_append(const Shared& shared) {
  return {
      .name = "append_kv",
      .doc =
          "Writes the keys and values of new tokens into paged caches, divided by their scales.\n"
          "With a scale of 1 and a cache of the same dtype, the bits are copied. If tokens\n"
          "share a slot, each of its elements comes from any one of them.",
      .axes = append_axes(),
      .parameters = {{.name = "k",
                      .shape = "tokens, heads, d",
                      .dtypes = floating_dtypes,
                      .doc = "The new keys."},
                     shared.v,
                     shared.k_cache,
                     shared.v_cache,
                     shared.slots,
                     shared.k_scale,
                     shared.v_scale},
      .mutation = {.rows = written_rows, .reference = cache_reference}};
}

Op declare_rope(const Shared& shared) {
  return {.name = "rope",
          .doc =
              "Rotary position embedding: turns each pair (a, b) of a head's first r features\n"
              "into (a cos - b sin, b cos + a sin), and keeps the rest. out=x works in place.",
          .axes = with_table_axes({{"tokens", true, "Tokens."},
                                   {"heads", false, "Heads of a token."},
                                   {"d", false, "The width of a head."}}),
          .parameters = {{.name = "x",
                          .shape = "tokens, heads, d",
                          .dtypes = floating_dtypes,
                          .doc = "Queries or keys."},
                         shared.positions,
                         shared.cos_sin,
                         shared.interleaved,
                         constant_indices("positions")},
          .results = {{.name = "y",
                       .shape = "tokens, heads, d",
                       .dtype_of = "x",
                       .may_be = {"x"},
                       .doc = "The turned heads."}},
          .reference = result_reference};
}

Op declare_fused(const Shared& shared) {
  std::vector<Axis> axes = with_table_axes(append_axes());
  axes.push_back({"q_heads", false, "Query heads."});
  Parameter eps = setting("eps", ParameterKind::number, 1e-6, "Added under the norms' roots.");
  eps.minimum = 0;
  return {
      .name = "rope_append_kv",
      .doc =
          "All between the QKV projection and attention, in one kernel: rms_norm of each head of\n"
          "q and k where a weight is given, rope on both, then append_kv. Nothing is rounded on\n"
          "the way. q, k and v may be views of one projection, and out=q works in place.",
      .axes = std::move(axes),
      .parameters = {{.name = "q",
                      .shape = "tokens, q_heads, d",
                      .dtypes = floating_dtypes,
                      .doc = "The queries."},
                     {.name = "k",
                      .shape = "tokens, heads, d",
                      .dtype_of = "q",
                      .doc = "The new keys, which are left as they are."},
                     shared.v,
                     shared.positions,
                     shared.cos_sin,
                     shared.k_cache,
                     shared.v_cache,
                     shared.slots,
                     norm_weight("q_norm", "The weight of the queries' norm."),
                     norm_weight("k_norm", "The weight of the keys' norm."),
                     eps,
                     setting("weight_offset", ParameterKind::number, 0.0,
                             "Added to the norms' weights. Gemma uses 1."),
                     shared.interleaved,
                     shared.k_scale,
                     shared.v_scale,
                     constant_indices("positions and slots")},
      .results = {{.name = "y",
                   .shape = "tokens, q_heads, d",
                   .dtype_of = "q",
                   .may_be = {"q"},
                   .doc = "The turned queries, of skipped tokens too."}},
      .reference = result_reference,
      .mutation = {.rows = written_rows, .reference = cache_reference}};
}

}  // namespace

void register_ops(Registry& registry) {
  const Shared shared;
  for (Op op : {declare_append(shared), declare_rope(shared), declare_fused(shared)}) {
    op.refine = refine;
    op.cost = cost;
    add_examples(op);
    const std::string name = registry.add_op(std::move(op)).name;
    registry.add_provider(name, provide_cuda_kernels);
    registry.add_provider(name, provide_cpu_kernels);
  }
}

}  // namespace opkiln::kv_cache

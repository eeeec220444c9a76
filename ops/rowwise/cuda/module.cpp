#include "ops/rowwise/cuda/module.hpp"

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/strided_axes.hpp"
#include "core/text.hpp"
#include "cuda/instantiate.hpp"
#include "expression/emit.hpp"

namespace opkiln::rowwise {
namespace {

static_assert(capacities[2] == Rows::max_streams);

/// Up to this size of its inputs, a kernel lets the next one launch before its own PDL wait.
constexpr std::int64_t tiny_bytes = 256 << 10;
constexpr int static_shared_bytes = 48 << 10;

bool is_held(const Rows& rows, std::size_t stream) {
  return stream < rows.input_count && rows.varies[stream] && !rows.streams[stream].is_index();
}

bool is_repeated(const SplitRows& call, std::size_t stream) {
  return call.split.rows > 1 && is_held(call.rows, stream) && call.rows.strides[stream].back() == 0;
}

int capacity_of(const Rows& rows) {
  const auto extra = std::max(static_cast<int>(rows.numbers.size()) - spare_arguments, 0);
  return *std::ranges::lower_bound(capacities, static_cast<int>(rows.streams.size()) + extra);
}

/// A bit for each stage that reads the elements of an input.
std::uint32_t stages_reading(const expression::Expression& parsed, std::size_t input) {
  std::uint32_t stages = 0;
  for (std::size_t stage = 0; stage < parsed.stages().size(); ++stage) {
    for (const expression::NodeIndex index : parsed.stages()[stage].element_nodes) {
      const expression::Node& node = parsed.nodes()[index];
      if (node.operation == expression::Operation::input && node.number == input) {
        stages |= 1U << stage;
      }
    }
  }
  return stages;
}

template <class Index, int capacity>
void bind_as(Launch& launch, const SplitRows& call) {
  const Rows& rows = call.rows;
  auto& p = launch.parameters<Parameters<Index, capacity>>();
  Extents shape = rows.shape;
  auto strides = rows.strides;
  std::int64_t largest = 0;
  for (std::size_t s = 0; s < rows.streams.size(); ++s) {
    const Rows::Stream& stream = rows.streams[s];
    if (!stream.is_index()) launch.bind_pointer(p.arguments[s].data, stream.slot);
    if (std::ranges::count(strides[s], 0) == 0) p.streamed |= 1U << s;
    if (is_held(rows, s)) largest = std::max(largest, rows.count * rows.n * size_of(stream.dtype));
    p.column_strides[s] = rows.column_strides[s];
    p.row_strides[s] = strides[s].back();
    strides[s].back() *= call.split.rows;
  }
  for (auto* argument = &p.arguments[rows.streams.size()];
       const Rows::Number& number : rows.numbers) {
    number.is_whole ? launch.bind_integer(argument->integer, number.slot)
                    : launch.bind_number(argument->real, number.slot);
    ++argument;
  }
  p.line_rows = shape.back();
  shape.back() = ceil_div(shape.back(), call.split.rows);
  p.line_items = p.line_items.of(shape.back());
  p.axes = strided_axes<decltype(p.axes)>(shape, std::span(strides));
  p.items = static_cast<Index>(call.items());
  p.releases_early = largest <= tiny_bytes;
  p.n = rows.n;
  p.segment_columns = call.segment_columns;
  p.segments = call.segments;
  if (call.split.n < 0) launch.bind_workspace(p.partials);
}

template <class Index>
void bind_with(Launch& launch, const SplitRows& call) {
  const int capacity = capacity_of(call.rows);
  if (capacity == capacities[0]) return bind_as<Index, capacities[0]>(launch, call);
  if (capacity == capacities[1]) return bind_as<Index, capacities[1]>(launch, call);
  bind_as<Index, capacities[2]>(launch, call);
}

}  // namespace

int vector_length(const Rows& rows) {
  int size = 2;
  bool is_first = true;
  for (std::size_t s = 0; s < rows.streams.size(); ++s) {
    const bool counts =
        s < rows.input_count ? is_held(rows, s) && std::exchange(is_first, false) : rows.varies[s];
    if (counts) size = std::max(size, size_of(rows.streams[s].dtype));
  }
  return 16 / size;
}

int held_words(const Rows& rows, int count) {
  int words = 0;
  for (std::size_t s = 0; s < rows.input_count; ++s) {
    if (is_held(rows, s)) words += tile::ceil_div(count * size_of(rows.streams[s].dtype), 4);
  }
  return words;
}

std::int64_t SplitRows::items() const {
  return rows.count == 0 ? 0
                         : rows.count / rows.shape.back() * ceil_div(rows.shape.back(), split.rows);
}

std::int64_t SplitRows::groups() const { return ceil_div(items(), split.spans * split.lanes); }

Access SplitRows::access_of(const Problem& problem, std::size_t stream) const {
  const Rows::Stream& own = rows.streams[stream];
  const bool varies = rows.varies[stream];
  if (own.is_index()) {
    if (!varies) return Access::row_index;
    const expression::Expression& parsed = expression_of(problem);
    const std::size_t named = parsed.input_count() - parsed.indices().size();
    return parsed.indices()[own.place - named].axis ? Access::column : Access::position;
  }
  Extents steps = rows.strides[stream];
  if (!is_general && rows.column_strides[stream] == 1 && rows.n % split.width == 0 &&
      rows.is_aligned(stream, steps, split.width)) {
    return Access::along;
  }
  const bool is_across = std::exchange(steps.back(), rows.column_strides[stream]) == 1 &&
                         split.rows > 1 && rows.shape.back() % split.rows == 0 &&
                         rows.is_aligned(stream, steps, split.rows);
  if (varies) return is_across ? Access::across : Access::single;
  return is_across && stream >= rows.input_count ? Access::row_vector : Access::per_row;
}

Assumptions SplitRows::assumptions(const Problem& problem) const {
  Assumptions assumed{.exact = static_cast<std::uint64_t>(split.lanes)};
  for (std::size_t s = 0; s < rows.streams.size(); ++s) {
    const Access access = access_of(problem, s);
    const unsigned bits = (access == Access::along ? 1U : 0U) |
                          (access == Access::across || access == Access::row_vector ? 2U : 0U) |
                          (is_repeated(*this, s) ? 4U : 0U);
    assumed.needed |= std::uint64_t{bits} << (3 * s);
  }
  return assumed;
}

std::string SplitRows::source(const Problem& problem) const {
  constexpr std::array names{"number",   "per_row", "row_vector", "row_index", "column",
                             "position", "along",   "across",     "single"};
  const expression::Expression& parsed = expression_of(problem);
  std::vector<std::string> inputs;
  std::vector<std::string> results;
  const auto operand = [&](std::size_t argument, std::size_t place, DType dtype, Access access,
                           auto... rest) {
    return cuda::templated("Operand", "split", argument, place, dtype,
                           fmt::format("Access::{}", names[static_cast<std::size_t>(access)]),
                           rest...);
  };
  for (std::size_t s = 0; s < rows.streams.size(); ++s) {
    const bool is_input = s < rows.input_count;
    const std::size_t place = rows.streams[s].place;
    (is_input ? inputs : results)
        .push_back(operand(s, place, rows.streams[s].dtype, access_of(problem, s),
                           is_repeated(*this, s), is_input ? stages_reading(parsed, place) : 0));
  }
  for (std::size_t s = rows.streams.size(); const Rows::Number& number : rows.numbers) {
    inputs.push_back(operand(s++, number.place, number.is_whole ? DType::int64 : DType::float32,
                             Access::number));
  }
  return fmt::format(
      "{}constexpr Split split{{{}, {}, {}, {}, {}, {}, {}, {}, {}, {}}};\n"
      "using Own = Tile<Expression, split,\n  tile::TypeList<{}>,\n  tile::TypeList<{}>>;\n",
      emit_row_code(parsed, "Expression"), split.rows, split.width, split.chunks, split.members,
      split.lanes, split.spans, split.blocks, split.tile_columns, split.n, split.is_ragged,
      join(inputs, ",\n    "), join(results, ",\n    "));
}

std::string SplitRows::parameters_type() const {
  return cuda::templated("Parameters", is_general ? "i64" : "u32", capacity_of(rows));
}

Status SplitRows::fits_shared_memory(const Problem& problem) const {
  int bytes = 0;
  for (const expression::Node& node : expression_of(problem).nodes()) {
    if (!node.is_fold()) continue;
    const bool scans = node.operation == expression::Operation::scan;
    int values = split.blocks + 4;  // With a barrier, and padding.
    if (split.warps() > 1 && (!scans || split.n < 0)) values += split.rows * split.threads();
    if (scans) values += split.chunks * split.rows * split.spans * split.warps() * split.lanes;
    bytes += values * (node.kind == expression::Kind::integer ? 8 : 4);
  }
  if (bytes <= static_shared_bytes) return {};
  return decline("its reductions take {} bytes of shared memory, needs at most {}", bytes,
                 static_shared_bytes);
}

void SplitRows::bind(Launch& launch) const {
  is_general ? bind_with<i64>(launch, *this) : bind_with<u32>(launch, *this);
}

}  // namespace opkiln::rowwise

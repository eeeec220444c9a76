// A real is a float, an integer an int64, and a boolean a float with all its bits set or none.
// Loops over floats round their counts up to whole vectors.
#include "expression/blocks.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "core/arithmetic.hpp"
#include "core/reading.hpp"
#include "cpu/simd_targets.hpp"
#include "expression/exact.hpp"
#include "tile/exact_functions.cuh"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "expression/blocks.cpp"
#include <hwy/foreach_target.h>

#include "cpu/float8-inl.hpp"
#include "expression/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::expression::HWY_NAMESPACE {
namespace {

using namespace cpu::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)
using std::int64_t;
using Arguments = std::array<const void*, max_arity>;

template <Kind kind>
using Lane = std::conditional_t<kind == Kind::real, float,
                                std::conditional_t<kind == Kind::integer, int64_t, std::int32_t>>;

template <auto function, std::size_t... place>
HWY_NOINLINE void map_vectors(Arguments from, void* to, int64_t count,
                              std::index_sequence<place...> /*arity*/) {
  for (int64_t i = 0; i < count; i += lanes) {
    store(function(load(static_cast<const float*>(from[place]) + i)...),
          static_cast<float*>(to) + i);
  }
}

/// The compiler vectorises these loops where the processor has the instructions.
template <Operation operation, class Function, std::size_t... place>
HWY_NOINLINE void map_lanes(Function function, Arguments from, void* to, int64_t count,
                            std::index_sequence<place...> /*arity*/) {
  constexpr Kind kind = info(operation).kind(sizeof...(place));
  auto* __restrict results = static_cast<Lane<kind>*>(to);
  for (int64_t i = 0; i < count; ++i) {
    const auto result =
        function(static_cast<const Lane<info(operation).kind(place)>*>(from[place])[i]...);
    results[i] = kind == Kind::boolean ? -Lane<kind>{result} : Lane<kind>{result};
  }
}

bool has_vectors(DType dtype) {
  return floating_dtypes.contains(dtype) || dtype == DType::float8_e4m3fn;
}

template <class Body>
HWY_INLINE void with_integer_type(DType dtype, const Body& body) {
  if (dtype == DType::int64) return body(std::type_identity<int64_t>());
  if (dtype == DType::int32) return body(std::type_identity<std::int32_t>());
  if (dtype == DType::int16) return body(std::type_identity<std::int16_t>());
  if (dtype == DType::int8) return body(std::type_identity<std::int8_t>());
  body(std::type_identity<std::uint8_t>());
}

/// Unit strides get a loop of their own, which is vectorised.
// NOLINTBEGIN(bugprone-signed-char-misuse): an int8 is a number here
template <class From, class To, class Convert>
HWY_INLINE void convert_each(const From* __restrict from, int64_t from_stride, To* __restrict to,
                             int64_t to_stride, int64_t count, const Convert& convert) {
  if (from_stride == 1 && to_stride == 1) {
    for (int64_t i = 0; i < count; ++i) to[i] = static_cast<To>(convert(from[i]));
  } else {
    for (int64_t i = 0; i < count; ++i) {
      to[i * to_stride] = static_cast<To>(convert(from[i * from_stride]));
    }
  }
}
// NOLINTEND(bugprone-signed-char-misuse)

std::byte* address_of(const Run& run) {
  return static_cast<std::byte*>(run.data) + (run.offset * size_of(run.dtype));
}

/// Calls `body` with the operation as a function of two float vectors.
template <class Body>
HWY_INLINE void with_real_combine(Operation combine, const Body& body) {
  if (combine == Operation::add) return body([](auto a, auto b) HWY_ATTR { return hn::Add(a, b); });
  if (combine == Operation::multiply) {
    return body([](auto a, auto b) HWY_ATTR { return hn::Mul(a, b); });
  }
  // NaN is passed on from either side.
  if (combine == Operation::minimum) {
    return body([](auto a, auto b)
                    HWY_ATTR { return hn::IfThenElse(hn::Or(hn::Lt(a, b), hn::IsNaN(a)), a, b); });
  }
  body([](auto a, auto b)
           HWY_ATTR { return hn::IfThenElse(hn::Or(hn::Lt(b, a), hn::IsNaN(a)), a, b); });
}

template <class Body>
HWY_INLINE void with_integer_combine(Operation combine, const Body& body) {
  using namespace tile::fn;  // NOLINT(google-build-using-namespace)
  if (combine == Operation::integer_add) {
    return body([](int64_t a, int64_t b) HWY_ATTR { return integer_add(a, b); });
  }
  if (combine == Operation::integer_multiply) {
    return body([](int64_t a, int64_t b) HWY_ATTR { return integer_multiply(a, b); });
  }
  if (combine == Operation::integer_minimum) {
    return body([](int64_t a, int64_t b) HWY_ATTR { return integer_minimum(a, b); });
  }
  body([](int64_t a, int64_t b) HWY_ATTR { return integer_maximum(a, b); });
}

/// tile::fn::to_int32, whose branches the compiler would not vectorise.
void truncate_lanes(const void* from, void* to, int64_t count) {
  for (int64_t i = 0; i < count; i += lanes) {
    const Floats x = load(static_cast<const float*>(from) + i);
    std::int32_t narrow[lanes];
    hn::StoreU(hn::ConvertTo(i32, hn::IfThenZeroElse(hn::IsNaN(x), x)), i32, narrow);
    std::copy_n(narrow, lanes, static_cast<int64_t*>(to) + i);
  }
}

void count_lanes(Run run, int64_t* to, int64_t count) {
  constexpr hn::ScalableTag<int64_t> i64;
  constexpr auto step = static_cast<int64_t>(hn::MaxLanes(i64));
  int64_t first[step];
  for (int64_t i = 0; i < step; ++i) first[i] = run.offset + (i * run.stride);
  auto indices = hn::LoadU(i64, first);
  for (int64_t i = 0; i < count; i += step) {
    hn::StoreU(indices, i64, to + i);
    indices = hn::Add(indices, hn::Set(i64, step * run.stride));
  }
}

void round_lanes(DType dtype, const float* from, float* to, int64_t count) {
  if (!has_vectors(dtype)) {
    return convert_each(from, 1, to, 1, count, [&](float x) { return rounded_to(dtype, x); });
  }
  with_stored_type(dtype, [&]<class T>(std::type_identity<T>) HWY_ATTR {
    for (int64_t i = 0; i < count; i += lanes) {
      T rounded[lanes];
      store(load(from + i), rounded);
      store(load(rounded), to + i);
    }
  });
}

}  // namespace

void compute_lanes(const Node& node, const Arguments& from, void* to, int64_t count) {
  if (node.operation == Operation::to_int32) return truncate_lanes(from[0], to, count);
  switch (node.operation) {
#define OPKILN_ROW(name, kinds, formula)          \
  case Operation::name:                           \
    return map_vectors<fn::name>(from, to, count, \
                                 std::make_index_sequence<info(Operation::name).arity()>());
    OPKILN_FLOAT_OPERATIONS(OPKILN_ROW)
#undef OPKILN_ROW
#define OPKILN_ROW(name, kinds, formula)                                                \
  case Operation::name:                                                                 \
    return map_lanes<Operation::name>(                                                  \
        [](auto... each) HWY_ATTR { return tile::fn::name(each...); }, from, to, count, \
        std::make_index_sequence<info(Operation::name).arity()>());
    OPKILN_EXACT_OPERATIONS(OPKILN_ROW)
#undef OPKILN_ROW
    case Operation::round_to:
      return round_lanes(node.dtype, static_cast<const float*>(from[0]), static_cast<float*>(to),
                         count);
    default:
      return;
  }
}

/// Repeats each of the first `rows` lanes of `from`, `width` times.
void spread_lanes(Kind kind, const void* from, void* to, int64_t rows, int64_t width) {
  const auto spread = [&]<class T>(std::type_identity<T>) HWY_ATTR {
    for (int64_t row = 0; row < rows; ++row) {
      std::fill_n(static_cast<T*>(to) + (row * width), width, T{static_cast<const T*>(from)[row]});
    }
  };
  kind == Kind::integer ? spread(std::type_identity<int64_t>())
                        : spread(std::type_identity<float>());
}

void load_lanes(const Run& run, void* to, int64_t count) {
  if (run.data == nullptr) return count_lanes(run, static_cast<int64_t*>(to), count);
  const void* from = address_of(run);
  const int64_t stride = run.stride;
  auto* floats = static_cast<float*>(to);
  const int64_t distinct = stride == 0 ? 1 : count;
  const bool is_integer = integer_dtypes.contains(run.dtype);
  if (is_integer) {
    with_integer_type(run.dtype, [&]<class T>(std::type_identity<T>) HWY_ATTR {
      convert_each(static_cast<const T*>(from), stride, static_cast<int64_t*>(to), 1, distinct,
                   std::identity());
    });
  } else if (run.dtype == DType::boolean) {
    convert_each(static_cast<const std::uint8_t*>(from), stride, floats, 1, distinct,
                 [](std::uint8_t byte) HWY_ATTR { return byte != 0 ? 1 : 0; });
  } else if (has_vectors(run.dtype)) {
    with_stored_type(run.dtype, [&]<class T>(std::type_identity<T>) HWY_ATTR {
      for_each_vector(distinct, [&](int64_t i, int64_t size) HWY_ATTR {
        const T* first = static_cast<const T*>(from) + (i * stride);
        T packed[lanes] = {};
        if (size < lanes || stride != 1) copy_strided(first, stride, packed, 1, size);
        store(load(size < lanes || stride != 1 ? packed : first), floats + i);
      });
    });
  } else {
    convert_each(static_cast<const std::byte*>(from), stride, floats, 1, distinct,
                 [&](const std::byte& code) { return load_element(&code, run.dtype); });
  }
  if (stride == 0) spread_lanes(is_integer ? Kind::integer : Kind::real, to, to, 1, count);
}

void store_lanes(const void* from, const Run& run, int64_t count) {
  void* to = address_of(run);
  const int64_t stride = run.stride;
  const auto* floats = static_cast<const float*>(from);
  if (integer_dtypes.contains(run.dtype)) {
    with_integer_type(run.dtype, [&]<class T>(std::type_identity<T>) HWY_ATTR {
      convert_each(static_cast<const int64_t*>(from), 1, static_cast<T*>(to), stride, count,
                   std::identity());
    });
  } else if (run.dtype == DType::boolean) {
    convert_each(floats, 1, static_cast<std::uint8_t*>(to), stride, count,
                 [](float value) HWY_ATTR { return value != 0 ? 1 : 0; });
  } else if (has_vectors(run.dtype)) {
    with_stored_type(run.dtype, [&]<class T>(std::type_identity<T>) HWY_ATTR {
      for_each_vector(count, [&](int64_t i, int64_t size) HWY_ATTR {
        T* first = static_cast<T*>(to) + (i * stride);
        T packed[lanes];
        store(load(floats + i), size < lanes || stride != 1 ? packed : first);
        if (size < lanes || stride != 1) copy_strided(packed, 1, first, stride, size);
      });
    });
  } else {
    for (int64_t i = 0; i < count; ++i)
      store_element(address_of(run.after(i)), run.dtype, floats[i]);
  }
}

/// Gives `totals` a lane for each of the rows that lie one after another in `terms`.
void reduce_lanes(const Node& fold, const void* terms, void* totals, int64_t rows, int64_t width) {
  const Scalar identity = identity_of(fold.combine);
  if (fold.kind == Kind::integer) {
    return with_integer_combine(fold.combine, [&](auto combine) HWY_ATTR {
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t* first = static_cast<const int64_t*>(terms) + (row * width);
        static_cast<int64_t*>(totals)[row] =
            std::accumulate(first, first + width, identity.integer, combine);
      }
    });
  }
  const Floats none = fn::all(static_cast<float>(identity.real));
  with_real_combine(fold.combine, [&](auto combine) HWY_ATTR {
    for (int64_t row = 0; row < rows; ++row) {
      const float* floats = static_cast<const float*>(terms) + (row * width);
      // Two chains, since each step waits for the one before it.
      Floats even = none;
      Floats odd = none;
      int64_t i = 0;
      for (; i + (2 * lanes) <= width; i += 2 * lanes) {
        even = combine(even, load(floats + i));
        odd = combine(odd, load(floats + i + lanes));
      }
      for (; i < width; i += lanes) {
        even = combine(even, hn::IfThenElse(hn::FirstN(f32, width - i), load(floats + i), none));
      }
      Floats all = combine(even, odd);
      for (int step = lanes / 2; step > 0; step /= 2) {
        const auto partners = hn::Xor(hn::Iota(i32, 0), hn::Set(i32, step));
        all = combine(all, hn::TableLookupLanes(all, hn::IndicesFromVec(f32, partners)));
      }
      static_cast<float*>(totals)[row] = hn::GetLane(all);
    }
  });
}

/// Real totals are float64, as a row may be far too long to sum in float32 one by one.
void fold_lanes(const Node& fold, const void* terms, void* totals, int64_t count) {
  if (fold.kind == Kind::integer) {
    return with_integer_combine(fold.combine, [&](auto combine) HWY_ATTR {
      auto* __restrict values = static_cast<int64_t*>(totals);
      for (int64_t i = 0; i < count; ++i) {
        values[i] = combine(values[i], static_cast<const int64_t*>(terms)[i]);
      }
    });
  }
  constexpr hn::ScalableTag<double> f64;
  constexpr hn::Rebind<float, decltype(f64)> halves;
  with_real_combine(fold.combine, [&](auto combine) HWY_ATTR {
    auto* values = static_cast<double*>(totals);
    for (int64_t i = 0; i < count; i += hn::MaxLanes(f64)) {
      const auto term = hn::PromoteTo(f64, hn::LoadU(halves, static_cast<const float*>(terms) + i));
      hn::StoreU(combine(hn::LoadU(f64, values + i), term), f64, values + i);
    }
  });
}

}  // namespace opkiln::expression::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::expression {
namespace {

HWY_EXPORT(compute_lanes);
HWY_EXPORT(spread_lanes);
HWY_EXPORT(load_lanes);
HWY_EXPORT(store_lanes);
HWY_EXPORT(reduce_lanes);
HWY_EXPORT(fold_lanes);

constexpr std::int64_t widest_vector = 16;
constexpr std::int64_t largest_block = 512;
/// A load into the middle of a block may write most of a vector past its end, so this many bytes
/// follow the block of an input.
constexpr std::int64_t gap = 4 * widest_vector;

std::int64_t lane_bytes(const Node& node) { return node.kind == Kind::integer ? 8 : 4; }
std::int64_t scratch_for(const Node& node) { return node.is_fold() ? 16 : lane_bytes(node); }

}  // namespace

std::int64_t Blocks::most_for(const Expression& expression) {
  constexpr std::int64_t most_inputs = 2 * (max_operands + 2);  // A number may have two forms.
  constexpr std::int64_t room = scratch_bytes - ((most_inputs + 1) * gap);
  static_assert((max_nodes + max_folds) * 8 * widest_vector <= room);
  std::int64_t bytes = 0;
  for (const Node& node : expression.nodes()) bytes += scratch_for(node);
  return std::min(largest_block,
                  room / std::max<std::int64_t>(bytes, 1) / widest_vector * widest_vector);
}

Blocks::Blocks(const Expression& expression, std::int64_t wanted)
    : expression_(&expression),
      size_(std::min(most_for(expression),
                     round_up(std::max<std::int64_t>(wanted, 1), widest_vector))) {
  std::int64_t start = 0;
  for (NodeIndex index = 0; const Node& node : expression.nodes()) {
    starts_[index] = static_cast<std::uint16_t>(start);
    start += (size_ * scratch_for(node)) + (node.operation == Operation::input ? gap : 0);
    values_[index] = own(index);
    if (node.operation == Operation::constant) fill(index, node.constant, size_);
    ++index;
  }
}

void Blocks::fill(NodeIndex node, Scalar value, std::int64_t count) {
  const Kind kind = node_at(node).kind;
  if (kind == Kind::integer) {
    std::memcpy(own(node), &value.integer, sizeof value.integer);
  } else {
    const auto real = static_cast<float>(value.real);
    const std::int32_t bits =
        kind == Kind::real ? std::bit_cast<std::int32_t>(real) : -std::int32_t{real != 0};
    std::memcpy(own(node), &bits, sizeof bits);
  }
  HWY_DYNAMIC_DISPATCH(spread_lanes)(kind, own(node), own(node), 1, count);
}

void Blocks::load(NodeIndex node, const Run& from, std::int64_t count, std::int64_t at) {
  // An input that is also a result is copied, as an earlier result may replace it. So is one that a
  // reduction might read past the end of, since a short row's last vector may reach beyond it.
  const bool stays = from.dtype == DType::float32 && from.stride == 1 && count == size_ &&
                     expression_->stages().size() == 1 &&
                     std::ranges::count(expression_->results(), node, &Result::node) == 0;
  if (stays) {
    values_[node] = static_cast<const float*>(from.data) + from.offset;
    return;
  }
  values_[node] = own(node);
  HWY_DYNAMIC_DISPATCH(load_lanes)(from, own(node) + (at * lane_bytes(node_at(node))), count);
}

void Blocks::store(NodeIndex node, const Run& to, std::int64_t count, std::int64_t at) const {
  const auto* values = static_cast<const std::byte*>(values_[node]);
  HWY_DYNAMIC_DISPATCH(store_lanes)(values + (at * lane_bytes(node_at(node))), to, count);
}

void Blocks::compute(NodeIndex node, std::int64_t count) {
  const auto [a, b, c] = node_at(node).arguments;
  HWY_DYNAMIC_DISPATCH(compute_lanes)
  (node_at(node), {values_[a], values_[b], values_[c]}, own(node), count);
}

void Blocks::compute_all(std::int64_t count) {
  for (NodeIndex node = 0; node < expression_->nodes().size(); ++node) compute(node, count);
}

void Blocks::compute_once(NodeIndex node, std::int64_t count) {
  compute(node, 1);
  HWY_DYNAMIC_DISPATCH(spread_lanes)(node_at(node).kind, own(node), own(node), 1, count);
}

void Blocks::reduce(const Node& fold, std::int64_t count, Scalar& total) const {
  float real = 0;
  std::int64_t integer = 0;
  void* own_total = fold.kind == Kind::integer ? static_cast<void*>(&integer) : &real;
  HWY_DYNAMIC_DISPATCH(reduce_lanes)(fold, values_[fold.arguments[0]], own_total, 1, count);
  total = apply(fold.combine, total, {real, integer});
}

void Blocks::reduce_rows(NodeIndex fold, std::int64_t rows, std::int64_t width,
                         Blocks& per_row) const {
  const Node& node = node_at(fold);
  HWY_DYNAMIC_DISPATCH(reduce_lanes)(node, values_[node.arguments[0]], per_row.own(fold), rows,
                                     width);
}

void Blocks::spread_rows(NodeIndex node, std::int64_t rows, std::int64_t width,
                         const Blocks& per_row) {
  HWY_DYNAMIC_DISPATCH(spread_lanes)(node_at(node).kind, per_row.values_[node], own(node), rows,
                                     width);
}

void Blocks::scan(NodeIndex fold, std::int64_t count, Scalar& total, std::int64_t at) {
  const Node& node = node_at(fold);
  const auto run = [&]<class Lane>(std::type_identity<Lane>, auto& sum, auto combine) {
    const auto* terms = static_cast<const Lane*>(values_[node.arguments[0]]);
    auto* prefixes = reinterpret_cast<Lane*>(own(fold));
    auto running = sum;
    for (std::int64_t i = at; i < at + count; ++i) {
      running = combine(running, terms[i]);
      prefixes[i] = static_cast<Lane>(running);
    }
    sum = running;
  };
  const std::type_identity<float> reals;
  const std::type_identity<std::int64_t> integers;
  if (node.combine == Operation::add) run(reals, total.real, std::plus());
  if (node.combine == Operation::multiply) run(reals, total.real, std::multiplies());
  if (node.combine == Operation::integer_add) run(integers, total.integer, tile::fn::integer_add);
  if (node.combine == Operation::integer_multiply) {
    run(integers, total.integer, tile::fn::integer_multiply);
  }
}

void Blocks::reset_totals(NodeIndex fold) {
  const Node& node = node_at(fold);
  const Scalar identity = identity_of(node.combine);
  if (node.kind == Kind::integer) {
    std::fill_n(reinterpret_cast<std::int64_t*>(totals(fold)), size_, identity.integer);
  } else {
    std::fill_n(reinterpret_cast<double*>(totals(fold)), size_, identity.real);
  }
}

void Blocks::add_to_totals(NodeIndex fold, std::int64_t count) {
  const Node& node = node_at(fold);
  HWY_DYNAMIC_DISPATCH(fold_lanes)(node, values_[node.arguments[0]], totals(fold), count);
}

void Blocks::read_totals(NodeIndex fold, std::int64_t count) {
  if (node_at(fold).kind == Kind::integer) {
    std::memcpy(own(fold), totals(fold), static_cast<std::size_t>(count) * 8);
    return;
  }
  std::transform(reinterpret_cast<const double*>(totals(fold)),
                 reinterpret_cast<const double*>(totals(fold)) + count,
                 reinterpret_cast<float*>(own(fold)),
                 [](double total) { return static_cast<float>(total); });
}

}  // namespace opkiln::expression
#endif

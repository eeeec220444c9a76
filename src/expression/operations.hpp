// The tables of operations, which every back end expands.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

// X(name, kinds, float64 formula over a, b and c). `kinds` has a Kind's letter for each argument
// and then for the result. `name` is also the function in simd-inl.hpp and in tile/functions.cuh.
// clang-format off
#define OPKILN_EXPRESSION_OPERATORS(X)           \
  X(negate,                "rr",   -a)           \
  X(add,                   "rrr",  a + b)        \
  X(subtract,              "rrr",  a - b)        \
  X(multiply,              "rrr",  a * b)        \
  X(divide,                "rrr",  a / b)        \
  X(add_to_product,        "rrrr", (a * b) + c)  \
  X(subtract_from_product, "rrrr", (a * b) - c)  \
  X(subtract_product,      "rrrr", c - (a * b))  \
  X(less,                  "rrb",  a < b)        \
  X(less_equal,            "rrb",  a <= b)       \
  X(equal,                 "rrb",  a == b)       \
  X(not_equal,             "rrb",  a != b)       \
  X(both,                  "bbb",  a * b)        \
  X(either,                "bbb",  a + b > 0)    \
  X(just_one,              "bbb",  a != b)

// Text reaches these by name.
#define OPKILN_EXPRESSION_FUNCTIONS(X)                                                   \
  X(abs,       "rr",   std::abs(a))                                                      \
  X(ceil,      "rr",   std::ceil(a))                                                     \
  X(cos,       "rr",   std::cos(a))                                                      \
  X(erf,       "rr",   std::erf(a))                                                      \
  X(exp,       "rr",   std::exp(a))                                                      \
  X(expm1,     "rr",   std::expm1(a))                                                    \
  X(floor,     "rr",   std::floor(a))                                                    \
  X(gelu,      "rr",   a * std::erfc(-a / std::sqrt(2.0)) / 2)                           \
  X(gelu_tanh, "rr",   a / (1 + std::exp(-1.5957691216057308 * (a + (0.044715 * a * a * a))))) \
  X(log,       "rr",   std::log(a))                                                      \
  X(log1p,     "rr",   std::log1p(a))                                                    \
  X(maximum,   "rrr",  std::isnan(a) || a > b ? a : b)                                   \
  X(minimum,   "rrr",  std::isnan(a) || a < b ? a : b)                                   \
  X(pow,       "rrr",  std::pow(a, b))                                                   \
  X(relu,      "rr",   a < 0 ? 0 : a)                                                    \
  X(round,     "rr",   std::nearbyint(a))                                                \
  X(rsqrt,     "rr",   1 / std::sqrt(a))                                                 \
  X(sigmoid,   "rr",   1 / (1 + std::exp(-a)))                                           \
  X(silu,      "rr",   a / (1 + std::exp(-a)))                                           \
  X(sin,       "rr",   std::sin(a))                                                      \
  X(softplus,  "rr",   std::fmax(a, 0) + std::log1p(std::exp(-std::abs(a))))             \
  X(sqrt,      "rr",   std::sqrt(a))                                                     \
  X(tanh,      "rr",   std::tanh(a))                                                     \
  X(trunc,     "rr",   std::trunc(a))                                                    \
  X(where,     "brrr", a != 0 ? b : c)

// Each back end calls the function of that name in tile/exact_functions.cuh.
#define OPKILN_EXACT_OPERATIONS(X)  \
  X(integer_add,          "iii", )  \
  X(integer_subtract,     "iii", )  \
  X(integer_multiply,     "iii", )  \
  X(integer_floor_divide, "iii", )  \
  X(integer_remainder,    "iii", )  \
  X(integer_pow,          "iii", )  \
  X(integer_and,          "iii", )  \
  X(integer_or,           "iii", )  \
  X(integer_xor,          "iii", )  \
  X(shift_left,           "iii", )  \
  X(shift_right,          "iii", )  \
  X(extend_sign,          "iii", )  \
  X(integer_minimum,      "iii", )  \
  X(integer_maximum,      "iii", )  \
  X(integer_less,         "iib", )  \
  X(integer_equal,        "iib", )  \
  X(integer_where,        "biii", ) \
  X(to_real,              "ir", )   \
  X(to_int32,             "ri", )   \
  X(to_int64,             "ri", )   \
  X(real_floor_divide,    "rrr", )  \
  X(real_remainder,       "rrr", )  \
  X(argmax_key,           "rii", )  \
  X(uniform,              "iir", )

// Each back end has a case of its own for these. "?" is the node's own kind.
#define OPKILN_SPECIAL_OPERATIONS(X) \
  X(input,    "?", )                 \
  X(constant, "?", )                 \
  X(width,    "r", )                 \
  X(round_to, "rr", )                \
  X(reduce,   "??", )                \
  X(scan,     "??", )
// clang-format on

#define OPKILN_FLOAT_OPERATIONS(X) OPKILN_EXPRESSION_OPERATORS(X) OPKILN_EXPRESSION_FUNCTIONS(X)
#define OPKILN_ALL_OPERATIONS(X) \
  OPKILN_SPECIAL_OPERATIONS(X) OPKILN_FLOAT_OPERATIONS(X) OPKILN_EXACT_OPERATIONS(X)

namespace opkiln::expression {

/// What a value is computed in: float32 (float64 in the reference), int64, or one bit.
enum class Kind : char { real = 'r', integer = 'i', boolean = 'b' };

/// An exact value of any kind. A boolean is 1 or 0 in `real`.
struct Scalar {
  double real = 0;
  std::int64_t integer = 0;
};

enum class Operation : std::uint8_t {
#define OPKILN_ROW(name, kinds, formula) name,
  OPKILN_ALL_OPERATIONS(OPKILN_ROW)
#undef OPKILN_ROW
};

inline constexpr std::size_t max_arity = 3;

struct OperationInfo {
  Operation operation;
  std::string_view name;
  std::string_view kinds;

  [[nodiscard]] constexpr std::size_t arity() const noexcept { return kinds.size() - 1; }
  /// Of an argument, or at arity() of the result.
  [[nodiscard]] constexpr Kind kind(std::size_t place) const noexcept { return Kind{kinds[place]}; }
};

#define OPKILN_ROW(name, kinds, formula) OperationInfo{Operation::name, #name, kinds},
inline constexpr std::array functions{OPKILN_EXPRESSION_FUNCTIONS(OPKILN_ROW)};
inline constexpr std::array operations{OPKILN_ALL_OPERATIONS(OPKILN_ROW)};
#undef OPKILN_ROW

constexpr const OperationInfo& info(Operation operation) noexcept {
  return operations[static_cast<std::size_t>(operation)];
}

/// Any but the special operations, in float64 or int64. Arguments past the arity are ignored.
Scalar apply(Operation operation, Scalar first, Scalar second = {}, Scalar third = {}) noexcept;

/// What a reduction or a scan by this operation starts from.
Scalar identity_of(Operation combine) noexcept;

}  // namespace opkiln::expression

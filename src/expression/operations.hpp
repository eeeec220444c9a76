// The one table of operations, which the parser and every back end expand.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

// X(name, arity, float64 formula over a, b and c). `name` is also the function in simd-inl.hpp and
// in tile/functions.cuh. Text reaches the operators by their symbols and the functions by name.
// clang-format off
#define OPKILN_EXPRESSION_OPERATORS(X)      \
  X(negate,                1, -a)           \
  X(add,                   2, a + b)        \
  X(subtract,              2, a - b)        \
  X(multiply,              2, a * b)        \
  X(divide,                2, a / b)        \
  X(add_to_product,        3, (a * b) + c)  \
  X(subtract_from_product, 3, (a * b) - c)  \
  X(subtract_product,      3, c - (a * b))  \
  X(less,                  2, a < b)        \
  X(less_equal,            2, a <= b)       \
  X(equal,                 2, a == b)       \
  X(not_equal,             2, a != b)

#define OPKILN_EXPRESSION_FUNCTIONS(X)                                              \
  X(abs,       1, std::abs(a))                                                      \
  X(ceil,      1, std::ceil(a))                                                     \
  X(cos,       1, std::cos(a))                                                      \
  X(erf,       1, std::erf(a))                                                      \
  X(exp,       1, std::exp(a))                                                      \
  X(floor,     1, std::floor(a))                                                    \
  X(gelu,      1, a * std::erfc(-a / std::sqrt(2.0)) / 2)                           \
  X(gelu_tanh, 1, a / (1 + std::exp(-1.5957691216057308 * (a + (0.044715 * a * a * a))))) \
  X(log,       1, std::log(a))                                                      \
  X(maximum,   2, std::isnan(a) || a > b ? a : b)                                   \
  X(minimum,   2, std::isnan(a) || a < b ? a : b)                                   \
  X(pow,       2, std::pow(a, b))                                                   \
  X(relu,      1, a < 0 ? 0 : a)                                                    \
  X(rsqrt,     1, 1 / std::sqrt(a))                                                 \
  X(sigmoid,   1, 1 / (1 + std::exp(-a)))                                           \
  X(silu,      1, a / (1 + std::exp(-a)))                                           \
  X(sin,       1, std::sin(a))                                                      \
  X(sqrt,      1, std::sqrt(a))                                                     \
  X(tanh,      1, std::tanh(a))                                                     \
  X(where,     3, a != 0 ? b : c)
// clang-format on

#define OPKILN_EXPRESSION_OPERATIONS(X) \
  OPKILN_EXPRESSION_OPERATORS(X) OPKILN_EXPRESSION_FUNCTIONS(X)

namespace opkiln::expression {

enum class Operation : std::uint8_t {
  input,
  constant,
#define OPKILN_ROW(name, arity, formula) name,
  OPKILN_EXPRESSION_OPERATIONS(OPKILN_ROW)
#undef OPKILN_ROW
};

inline constexpr std::size_t max_arity = 3;

struct OperationInfo {
  Operation operation;
  std::string_view name;
  std::size_t arity;
};

#define OPKILN_ROW(name, arity, formula) OperationInfo{Operation::name, #name, arity},
inline constexpr std::array functions{OPKILN_EXPRESSION_FUNCTIONS(OPKILN_ROW)};
inline constexpr std::array operations{OPKILN_ROW(input, 0, ) OPKILN_ROW(constant, 0, )
                                           OPKILN_EXPRESSION_OPERATIONS(OPKILN_ROW)};
#undef OPKILN_ROW

constexpr const OperationInfo& info(Operation operation) noexcept {
  return operations[static_cast<std::size_t>(operation)];
}

/// In float64, with 1 and 0 for true and false. Arguments past the arity are ignored.
double apply(Operation operation, double a, double b, double c) noexcept;

}  // namespace opkiln::expression

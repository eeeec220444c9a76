#include "opkiln/dtype.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/fail.hpp"
#include "core/fork.hpp"
#include "core/text.hpp"

namespace opkiln {
namespace {

struct Description {
  DType dtype;
  std::string_view name;
  int dlpack_code;
};

constexpr std::array<Description, all_dtypes.size()> descriptions{{
    {DType::bfloat16, "bfloat16", 4},
    {DType::float16, "float16", 2},
    {DType::float32, "float32", 2},
    {DType::float8_e4m3fn, "float8_e4m3fn", 10},
    {DType::int32, "int32", 0},
    {DType::int64, "int64", 0},
    {DType::uint8, "uint8", 1},
    {DType::boolean, "bool", 6},
    {DType::int8, "int8", 0},
    {DType::int16, "int16", 0},
    {DType::float8_e5m2, "float8_e5m2", 12},
    {DType::float8_e8m0fnu, "float8_e8m0fnu", 14},
}};

/// A binary floating-point format narrower than float32.
struct SmallFloat {
  int exponent_bits;
  int mantissa_bits;
  bool has_infinity;  // Without it, only the all-ones pattern is NaN and overflow saturates.

  [[nodiscard]] int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  [[nodiscard]] unsigned sign() const { return 1U << (exponent_bits + mantissa_bits); }
  [[nodiscard]] unsigned nan() const { return sign() - 1; }
  [[nodiscard]] unsigned largest() const {
    return has_infinity ? sign() - (1U << mantissa_bits) : nan() - 1;
  }

  [[nodiscard]] double decode(unsigned bits) const {
    const unsigned magnitude = bits & nan();
    if (magnitude > largest()) return std::numeric_limits<double>::quiet_NaN();
    double value = std::numeric_limits<double>::infinity();
    if (!has_infinity || magnitude != largest()) {
      const int exponent = std::max(static_cast<int>(magnitude >> mantissa_bits), 1);
      const unsigned significand =
          magnitude - (static_cast<unsigned>(exponent - 1) << mantissa_bits);
      value = std::ldexp(significand, exponent - bias() - mantissa_bits);
    }
    return (bits & sign()) != 0 ? -value : value;
  }

  [[nodiscard]] unsigned encode(double value) const {
    if (std::isnan(value)) return nan();
    const double magnitude = std::min(std::fabs(value), 1e300);
    const int exponent = std::max(std::ilogb(std::max(magnitude, 1e-300)), 1 - bias());
    // A significand that rounds up to the next power of two carries into the exponent.
    const double bits = std::nearbyint(std::ldexp(magnitude, mantissa_bits - exponent)) +
                        std::ldexp(exponent + bias() - 1, mantissa_bits);
    return static_cast<unsigned>(std::min<double>(bits, largest())) |
           (std::signbit(value) ? sign() : 0);
  }
};

constexpr SmallFloat bfloat16_format{8, 7, true};
constexpr SmallFloat float16_format{5, 10, true};
constexpr SmallFloat e4m3_format{4, 3, false};
constexpr SmallFloat e5m2_format{5, 2, true};

constexpr int e8m0_bias = 127;
constexpr int e8m0_nan = 255;

double decode_e8m0(int bits) {
  return bits == e8m0_nan ? std::numeric_limits<double>::quiet_NaN()
                          : std::ldexp(1, bits - e8m0_bias);
}

/// As PyTorch converts: the sign is dropped, a tie rounds up, and overflow gives NaN. Only what is
/// at most 2^-127 gets the lowest code.
int encode_e8m0(double value) {
  const double magnitude = std::fabs(value);
  if (!std::isfinite(magnitude)) return e8m0_nan;
  if (magnitude <= decode_e8m0(0)) return 0;
  const int exponent = std::ilogb(magnitude);
  const int rounded = magnitude < std::ldexp(1.5, exponent) ? exponent : exponent + 1;
  return std::clamp(rounded + e8m0_bias, 1, e8m0_nan);
}

template <class T>
T read(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T, class From>
void write(void* address, From from) {
  const auto value = static_cast<T>(from);
  std::memcpy(address, &value, sizeof value);
}

}  // namespace

std::string_view to_string(DType dtype) noexcept {
  return descriptions[static_cast<std::size_t>(dtype)].name;
}

DType parse_dtype(std::string_view name) {
  std::vector<std::string> names;
  for (const Description& description : descriptions) {
    if (description.name == name) return description.dtype;
    names.emplace_back(description.name);
  }
  fail(ErrorCode::invalid_argument, "dtype is {}, expected {}", quoted(name), one_of(names));
}

int dlpack_code(DType dtype) noexcept {
  return descriptions[static_cast<std::size_t>(dtype)].dlpack_code;
}

std::optional<DType> from_dlpack(int code, int bits, int lanes) noexcept {
  for (const Description& description : descriptions) {
    if (description.dlpack_code == code && 8 * size_of(description.dtype) == bits && lanes == 1) {
      return description.dtype;
    }
  }
  return std::nullopt;
}

double load_element(const void* address, DType dtype) noexcept {
  switch (dtype) {
    case DType::bfloat16: {
      // The top half of a float32. References spend most of their time here.
      const std::uint32_t bits = std::uint32_t{read<std::uint16_t>(address)} << 16U;
      return read<float>(&bits);
    }
    case DType::float16: {
      const auto& table = made_once([] {
        std::array<float, 1U << 16U> values{};
        for (unsigned bits = 0; bits < values.size(); ++bits) {
          values[bits] = static_cast<float>(float16_format.decode(bits));
        }
        return values;
      });
      return table[read<std::uint16_t>(address)];
    }
    case DType::float32:
      return read<float>(address);
    case DType::float8_e4m3fn:
      return e4m3_format.decode(read<std::uint8_t>(address));
    case DType::int32:
      return read<std::int32_t>(address);
    case DType::int64:
      return static_cast<double>(read<std::int64_t>(address));
    case DType::uint8:
      return read<std::uint8_t>(address);
    case DType::boolean:
      return read<std::uint8_t>(address) != 0 ? 1 : 0;
    case DType::int8:
      return read<std::int8_t>(address);
    case DType::int16:
      return read<std::int16_t>(address);
    case DType::float8_e5m2:
      return e5m2_format.decode(read<std::uint8_t>(address));
    case DType::float8_e8m0fnu:
      return decode_e8m0(read<std::uint8_t>(address));
  }
  return 0;
}

void store_element(void* address, DType dtype, double value) noexcept {
  switch (dtype) {
    case DType::bfloat16:
      return write<std::uint16_t>(address, bfloat16_format.encode(value));
    case DType::float16:
      return write<std::uint16_t>(address, float16_format.encode(value));
    case DType::float32:
      return write<float>(address, value);
    case DType::float8_e4m3fn:
      return write<std::uint8_t>(address, e4m3_format.encode(value));
    case DType::float8_e5m2:
      return write<std::uint8_t>(address, e5m2_format.encode(value));
    case DType::float8_e8m0fnu:
      return write<std::uint8_t>(address, encode_e8m0(value));
    case DType::boolean:
      return write<std::uint8_t>(address, value != 0);
    case DType::int8:
    case DType::uint8:
      return write<std::uint8_t>(address, std::llrint(value));
    case DType::int16:
      return write<std::int16_t>(address, std::llrint(value));
    case DType::int32:
      return write<std::int32_t>(address, std::llrint(value));
    case DType::int64:
      return write<std::int64_t>(address, std::llrint(value));
  }
}

std::string to_string(DTypeSet dtypes) {
  std::vector<std::string> names;
  for (const Description& description : descriptions) {
    if (dtypes.contains(description.dtype)) names.emplace_back(description.name);
  }
  return one_of(names);
}

}  // namespace opkiln

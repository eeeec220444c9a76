#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "opkiln/export.h"

namespace opkiln {

enum class DType : std::uint8_t {
  bfloat16,
  float16,
  float32,
  float8_e4m3fn,
  int32,
  int64,
  uint8,
  boolean,  ///< Named "bool". One byte, which is true unless it is zero.
  int8,
  int16,
  float8_e5m2,
  float8_e8m0fnu,  ///< A power of two with no sign and no zero: the scale of the MX formats.
};

/// In the order of the enum.
inline constexpr std::array all_dtypes{
    DType::bfloat16, DType::float16, DType::float32,     DType::float8_e4m3fn,
    DType::int32,    DType::int64,   DType::uint8,       DType::boolean,
    DType::int8,     DType::int16,   DType::float8_e5m2, DType::float8_e8m0fnu};

constexpr int size_of(DType dtype) noexcept {
  switch (dtype) {
    case DType::float8_e4m3fn:
    case DType::float8_e5m2:
    case DType::float8_e8m0fnu:
    case DType::boolean:
    case DType::int8:
    case DType::uint8:
      return 1;
    case DType::bfloat16:
    case DType::float16:
    case DType::int16:
      return 2;
    case DType::float32:
    case DType::int32:
      return 4;
    case DType::int64:
      return 8;
  }
  return 0;
}

/// The name that PyTorch and NumPy use, such as "bfloat16".
OPKILN_API std::string_view to_string(DType dtype) noexcept;
OPKILN_API DType parse_dtype(std::string_view name);

/// DLPack's `code` for a dtype; its `bits` is 8 * size_of(dtype).
OPKILN_API int dlpack_code(DType dtype) noexcept;
OPKILN_API std::optional<DType> from_dlpack(int code, int bits, int lanes) noexcept;

/// One element as a double, and back with a single rounding to nearest even. For references and
/// tests: kernels convert whole vectors.
OPKILN_API double load_element(const void* address, DType dtype) noexcept;
OPKILN_API void store_element(void* address, DType dtype, double value) noexcept;

class DTypeSet {
 public:
  constexpr DTypeSet() = default;
  constexpr DTypeSet(std::initializer_list<DType> dtypes) {
    for (const DType dtype : dtypes) bits_ |= 1U << static_cast<unsigned>(dtype);
  }
  [[nodiscard]] constexpr bool contains(DType dtype) const noexcept {
    return ((bits_ >> static_cast<unsigned>(dtype)) & 1U) != 0;
  }
  [[nodiscard]] constexpr bool empty() const noexcept { return bits_ == 0; }

  friend constexpr DTypeSet operator|(DTypeSet a, DTypeSet b) noexcept {
    a.bits_ |= b.bits_;
    return a;
  }
  friend constexpr bool operator==(DTypeSet, DTypeSet) = default;

 private:
  unsigned bits_ = 0;
};

/// "bfloat16, float16 or float32".
OPKILN_API std::string to_string(DTypeSet dtypes);

inline constexpr DTypeSet half_dtypes{DType::bfloat16, DType::float16};
inline constexpr DTypeSet floating_dtypes{DType::bfloat16, DType::float16, DType::float32};
inline constexpr DTypeSet index_dtypes{DType::int32, DType::int64};
inline constexpr DTypeSet integer_dtypes =
    index_dtypes | DTypeSet{DType::uint8, DType::int8, DType::int16};

}  // namespace opkiln

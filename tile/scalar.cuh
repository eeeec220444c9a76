// What a compiled expression works on: elements of any dtype, singly and in vectors.
#pragma once

#include "tile/exact_functions.cuh"
#include "tile/functions.cuh"
#include "tile/memory.cuh"

namespace tile {

/// An input or a result. An expression uses the field that suits it, and the other compiles away.
/// A bool is 1 or 0 in `real`.
struct Scalar {
  template <class T>
  static TILE_DEVICE Scalar of(T element) {
    if constexpr (is_same<T, bool>) {
      return {element ? 1.0F : 0.0F};
    } else if constexpr (is_integer<T>) {
      return {static_cast<float>(element), element};
    } else {
      return {to_float(element)};
    }
  }
  template <class T>
  TILE_DEVICE T as() const {
    if constexpr (is_same<T, bool>) {
      return real != 0;
    } else if constexpr (is_integer<T>) {
      return static_cast<T>(integer);
    } else {
      return from_float<T>(real);
    }
  }

  float real;
  i64 integer;
};

/// `count` elements as they lie in memory, held in registers. Index it with constants only.
template <class T, int count>
struct ScalarVector {
  static constexpr int bytes = count * sizeof(T);
  static constexpr int word_count = ceil_div(bytes, 4);
  /// An element's bits. Any byte but zero is a true bool.
  using Bits = Conditional<sizeof(T) == 1, u8,
                           Conditional<sizeof(T) == 2, u16, Conditional<sizeof(T) == 4, u32, u64>>>;

  /// `address` is aligned to the vector's size, or to 16 bytes if that is less.
  TILE_DEVICE void load(const T* address) {
    if constexpr (bytes >= 4) {
      packed = load_vector<word_count>(reinterpret_cast<const u32*>(address));
    } else {
      packed.words[0] = *reinterpret_cast<const Conditional<bytes == 1, u8, u16>*>(address);
    }
  }
  TILE_DEVICE void store(T* address) const {
    if constexpr (bytes >= 4) {
      store_vector(reinterpret_cast<u32*>(address), packed);
    } else {
      *reinterpret_cast<Conditional<bytes == 1, u8, u16>*>(address) = packed.words[0];
    }
  }

  TILE_DEVICE Scalar operator[](int i) const {
    if constexpr (is_vector_element<T>) {
      return {Vector<T, 4 / sizeof(T)>{packed.words[i * sizeof(T) / 4]}[i % (4 / sizeof(T))]};
    } else if constexpr (sizeof(T) == 8) {
      return Scalar::of(static_cast<i64>(packed.words[2 * i] | u64{packed.words[2 * i + 1]} << 32));
    } else {
      const auto bits =
          static_cast<Bits>(packed.words[i * sizeof(T) / 4] >> (i * sizeof(T) % 4 * 8));
      if constexpr (is_same<T, bool>) return Scalar::of(bits != 0);
      return Scalar::of(bit_cast<T>(bits));
    }
  }

  /// Element i has the bits `bits(i)`.
  static TILE_DEVICE ScalarVector of_bits(auto bits) {
    ScalarVector vector{};
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const Bits element = bits(i);
      vector.packed.words[i * sizeof(T) / 4] |= static_cast<u32>(element)
                                                << (i * sizeof(T) % 4 * 8);
      if constexpr (sizeof(T) == 8) vector.packed.words[2 * i + 1] = element >> 32;
    }
    return vector;
  }
  static TILE_DEVICE Bits bits_at(const T* address) {
    return *reinterpret_cast<const Bits*>(address);
  }

  /// Rounds each value to T.
  static TILE_DEVICE ScalarVector of(const Scalar (&values)[count]) {
    if constexpr (bytes >= 4 && (is_vector_element<T> || is_same<T, float8_e4m3fn>)) {
      return bit_cast<ScalarVector>(
          Vector<T, count>::generate([&](int i) { return values[i].real; }));
    } else {
      return of_bits([&](int i) { return bit_cast<Bits>(values[i].template as<T>()); });
    }
  }

  Vector<u32, word_count> packed;
};

template <class T>
TILE_DEVICE Scalar load_scalar(const T* address) {
  ScalarVector<T, 1> element;
  element.load(address);
  return element[0];
}

/// Loads a vector, and prefetches its neighbours, which are needed next, to L2.
template <int count, class S>
TILE_DEVICE ScalarVector<S, count> load_with_neighbours(const S* address) {
  ScalarVector<S, count> vector;
  u32* const w = vector.packed.words;
#define TILE_LOAD(text, ...) \
  asm volatile("ld.global.L2::256B." text : __VA_ARGS__ : "l"(address) : "memory")
  if constexpr (vector.bytes == 1) TILE_LOAD("u8 %0, [%1];", "=r"(w[0]));
  if constexpr (vector.bytes == 2) TILE_LOAD("u16 %0, [%1];", "=r"(w[0]));
  if constexpr (vector.bytes == 4) TILE_LOAD("b32 %0, [%1];", "=r"(w[0]));
  if constexpr (vector.bytes == 8) TILE_LOAD("v2.b32 {%0, %1}, [%2];", "=r"(w[0]), "=r"(w[1]));
  if constexpr (vector.bytes == 16) {
    TILE_LOAD("v4.b32 {%0, %1, %2, %3}, [%4];", "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]));
  }
#undef TILE_LOAD
  return vector;
}

/// Converting a pair is four times as fast as converting one value.
template <class T>
TILE_DEVICE float round_to(float value) {
  if constexpr (is_same<T, bfloat16>) return __uint_as_float(pack_pair<T>(0, value));
  return to_float(from_float<T>(value));
}

/// For an expression of two floats with one result, such as a gate.
template <class Expression>
TILE_DEVICE float apply_to_pair(float first, float second) {
  const Scalar in[] = {{first}, {second}};
  Scalar out;
  Expression::apply(in, &out);
  return out.real;
}

template <class... Types>
struct TypeList {};

template <int stage>
struct StageTag {};

/// The `index`th reduction or scan of an expression.
template <int index_, class Value_, Value_ (*combine_)(Value_, Value_), u64 identity_bits>
struct Fold {
  using Value = Value_;
  static constexpr int index = index_;

  static TILE_DEVICE Value combine(Value a, Value b) { return combine_(a, b); }
  TILE_DEVICE Value operator()(Value a, Value b) const { return combine(a, b); }
  static TILE_DEVICE Value identity() {
    if constexpr (is_same<Value, float>) return __uint_as_float(static_cast<u32>(identity_bits));
    return static_cast<i64>(identity_bits);
  }
  /// Its place among an expression's totals.
  static TILE_DEVICE Value& in(Scalar* totals) {
    if constexpr (is_same<Value, float>) {
      return totals[index].real;
    } else {
      return totals[index].integer;
    }
  }
};

}  // namespace tile

#include "harness/random.hpp"

#include <cmath>
#include <map>
#include <numbers>
#include <vector>

#include "core/fork.hpp"
#include "harness/memory.hpp"

namespace opkiln::harness {
namespace {

constexpr unsigned palette_bits = 16;
constexpr std::uint64_t palette_size = 1U << palette_bits;

double palette_value(DType dtype, std::uint64_t index) {
  if (dtype == DType::boolean) return static_cast<double>(index % 2);
  if (dtype == DType::int8 || dtype == DType::int16) return static_cast<double>(index % 256) - 128;
  if (integer_dtypes.contains(dtype)) return static_cast<double>(index % 128);
  const auto uniform = [&](std::uint64_t seed) {
    return static_cast<double>((random_bits(seed, index) >> 11U) + 1) * 0x1p-53;
  };
  return std::sqrt(-2 * std::log(uniform(1))) * std::cos(2 * std::numbers::pi * uniform(2));
}

/// Values already rounded to a dtype. Drawing from these is far cheaper than making each afresh.
template <class Word>
const Word* palette_of(DType dtype) {
  static Mutex mutex;
  auto& palettes = made_once([] { return std::map<DType, std::vector<Word>>(); });
  const std::scoped_lock lock(mutex);
  std::vector<Word>& palette = palettes[dtype];
  if (palette.empty()) {
    palette.resize(palette_size);
    for (std::uint64_t i = 0; i < palette_size; ++i) {
      store_element(&palette[i], dtype, palette_value(dtype, i));
    }
  }
  return palette.data();
}

/// Writes `count` values of the sequence, from its `position`th on. One draw gives four of them.
template <class Word>
void draw(const Word* palette, std::uint64_t seed, std::uint64_t position, std::uint64_t count,
          Word* to) {
  constexpr unsigned per_draw = 64 / palette_bits;
  const auto pick = [&](std::uint64_t bits, std::uint64_t part) {
    return palette[(bits >> (part * palette_bits)) % palette_size];
  };
  for (const std::uint64_t end = position + count; position < end;) {
    const std::uint64_t bits = random_bits(seed, position / per_draw);
    if (position % per_draw == 0 && end - position >= per_draw) {
      for (unsigned part = 0; part < per_draw; ++part) *to++ = pick(bits, part);
      position += per_draw;
    } else {
      *to++ = pick(bits, position++ % per_draw);
    }
  }
}

}  // namespace

void randomize(const Tensor& tensor, std::uint64_t seed) {
  const std::int64_t lowest = tensor.byte_range().begin;
  with_word(tensor.dtype, [&]<class Word>(Word) {
    const Word* palette = palette_of<Word>(tensor.dtype);
    Footprint(tensor).for_each_run([&](std::int64_t offset, std::int64_t size) {
      draw(palette, seed, static_cast<std::uint64_t>(offset - lowest) / sizeof(Word),
           static_cast<std::uint64_t>(size) / sizeof(Word),
           reinterpret_cast<Word*>(bytes_of(tensor) + offset));
    });
  });
}

}  // namespace opkiln::harness

// Micro-kernels on x86's bfloat16 instructions. They are intrinsics because Highway has no AMX, and
// older releases of it have no native dot product.
#include "ops/matmul/cpu/micro_kernel.hpp"

#if defined(__x86_64__) && defined(__linux__)

#include <cpuid.h>
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>

#include "core/fork.hpp"

#define OPKILN_DOT [[gnu::target("avx512f,avx512bw,avx512bf16")]]
#define OPKILN_AMX [[gnu::target("amx-tile,amx-bf16")]]

namespace opkiln::matmul {
namespace {

using Step = MicroKernel::Step;

/// The cells in a vector, and in a row or a column of an AMX tile.
constexpr std::int64_t width = 16;
constexpr std::int64_t panel_columns = 2 * width;

template <int Height>
OPKILN_DOT void dot_rows(const Step& step, std::int64_t first_row) {
  const float* a = step.a + (first_row * packed_a_stride);
  const float* b = step.b;
  __m512 sums[Height][2] = {};
  for (const float* end = a + step.cells; a != end; ++a, b += panel_columns) {
    const auto left = reinterpret_cast<__m512bh>(_mm512_load_ps(b));
    const auto right = reinterpret_cast<__m512bh>(_mm512_load_ps(b + width));
#pragma GCC unroll 16
    for (int row = 0; row < Height; ++row) {
      const auto pair = reinterpret_cast<__m512bh>(_mm512_set1_ps(a[row * packed_a_stride]));
      sums[row][0] = _mm512_dpbf16_ps(sums[row][0], left, pair);
      sums[row][1] = _mm512_dpbf16_ps(sums[row][1], right, pair);
    }
  }
  float* const corner = step.sums + (first_row * packed_sums_stride);
  const bool first = step.first;
#pragma GCC unroll 32
  for (int i = 0; i < 2 * Height; ++i) {
    float* to = corner + (i / 2 * packed_sums_stride) + (i % 2 * width);
    const __m512 sum = sums[i / 2][i % 2];
    _mm512_store_ps(to, first ? sum : _mm512_add_ps(sum, _mm512_load_ps(to)));
  }
}

constexpr int dot_height = 12;
constexpr int dot_tail = 4;

void multiply_with_dot(const Step& step) {
  if (step.rows > dot_height - dot_tail) return dot_rows<dot_height>(step, 0);
  for (std::int64_t row = 0; row < step.rows; row += dot_tail) dot_rows<dot_tail>(step, row);
}

/// What LDTILECFG reads: eight tiles of 16 rows of 64 bytes.
struct alignas(64) TileShapes {
  std::uint8_t palette = 1;
  std::array<std::uint8_t, 15> zeros{};
  std::array<std::uint16_t, 16> row_bytes{64, 64, 64, 64, 64, 64, 64, 64};
  std::array<std::uint8_t, 16> rows{16, 16, 16, 16, 16, 16, 16, 16};
};
static_assert(sizeof(TileShapes) == 64);
constexpr TileShapes tile_shapes;

OPKILN_AMX void configure_tiles() { _tile_loadconfig(&tile_shapes); }
OPKILN_AMX void release_tiles() { _tile_release(); }

/// Tiles 0 to 3 are the sums, 4 and 5 the upper and lower rows of a, and 6 and 7 the halves of b.
/// The instruction sums its 32 products before accumulating, so blocks need no separate sums.
OPKILN_AMX void multiply_with_amx(const Step& step) {
  constexpr std::int64_t a_pitch = packed_a_stride * sizeof(float);
  constexpr std::int64_t b_pitch = panel_columns * sizeof(float);
  constexpr std::int64_t sums_pitch = packed_sums_stride * sizeof(float);
  float* const upper = step.sums;
  float* const lower = upper + (width * packed_sums_stride);
  if (step.first) {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  } else {
    _tile_loadd(0, upper, sums_pitch);
    _tile_loadd(1, upper + width, sums_pitch);
    _tile_loadd(2, lower, sums_pitch);
    _tile_loadd(3, lower + width, sums_pitch);
  }
  for (std::int64_t cell = 0; cell < step.cells; cell += width) {
    const float* a = step.a + cell;
    const float* b = step.b + (cell * panel_columns);
    // a is loaded with the streaming hint, so that L1 keeps the panel of b for the next step.
    _tile_stream_loadd(4, a, a_pitch);
    _tile_loadd(6, b, b_pitch);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, b + width, b_pitch);
    _tile_dpbf16ps(1, 4, 7);
    _tile_stream_loadd(5, a + (width * packed_a_stride), a_pitch);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }
  _tile_stored(0, upper, sums_pitch);
  _tile_stored(1, upper + width, sums_pitch);
  _tile_stored(2, lower, sums_pitch);
  _tile_stored(3, lower + width, sums_pitch);
}
static_assert(depth_step % width == 0);

bool amx_is_granted() {
  constexpr unsigned bfloat16_and_tiles = (1U << 22) | (1U << 24);
  unsigned unused = 0;
  unsigned features = 0;
  if (__get_cpuid_count(7, 0, &unused, &unused, &unused, &features) == 0) return false;
  if ((features & bfloat16_and_tiles) != bfloat16_and_tiles) return false;
  constexpr long request_permission = 0x1023;  // ARCH_REQ_XCOMP_PERM, from Linux 5.16 on.
  constexpr long tile_data = 18;
  return syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
}

}  // namespace

const MicroKernel* bfloat16_dot_micro_kernel() {
  static constexpr MicroKernel kernel{.rows = dot_height,
                                      .row_multiple = dot_tail,
                                      .columns = panel_columns,
                                      .pairs = true,
                                      .multiply = multiply_with_dot};
  return __builtin_cpu_supports("avx512bf16") ? &kernel : nullptr;
}

// On Intel its throughput is so far below the FMA's that two products at a time gain nothing.
bool bfloat16_dot_is_fast() { return __builtin_cpu_is("amd"); }

const MicroKernel* amx_micro_kernel() {
  static constexpr MicroKernel kernel{.rows = 2 * width,
                                      .row_multiple = 2 * width,
                                      .columns = panel_columns,
                                      .pairs = true,
                                      .multiply = multiply_with_amx,
                                      .enter = configure_tiles,
                                      .leave = release_tiles};
  const bool granted = made_once([] { return amx_is_granted(); });
  return granted ? &kernel : nullptr;
}

}  // namespace opkiln::matmul

#else

namespace opkiln::matmul {

const MicroKernel* bfloat16_dot_micro_kernel() { return nullptr; }
bool bfloat16_dot_is_fast() { return false; }
const MicroKernel* amx_micro_kernel() { return nullptr; }

}  // namespace opkiln::matmul

#endif

// Quantising on the CPU. A block is read in pieces, once for its amax and once for its codes.
#include <algorithm>
#include <array>
#include <atomic>

#include "core/arithmetic.hpp"
#include "core/reading.hpp"
#include "core/strided_axes.hpp"
#include "cpu/general.hpp"
#include "cpu/simd_targets.hpp"
#include "cpu/thread_pool.hpp"
#include "expression/blocks.hpp"
#include "ops/quantize/quantize.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/quantize/cpu.cpp"
#include <hwy/foreach_target.h>

#include "cpu/float8-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::quantize::HWY_NAMESPACE {

using namespace cpu::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

float peak_of_values(const void* values, DType dtype, std::int64_t size) {
  Floats peak = hn::Zero(f32);
  with_element_type(dtype, [&]<class T>(std::type_identity<T>) HWY_ATTR {
    const Floats largest = hn::Set(f32, std::numeric_limits<float>::max());
    for_each_vector(size, [&](std::int64_t i, std::int64_t count) HWY_ATTR {
      const Floats sizes = hn::Abs(load(static_cast<const T*>(values) + i, count));
      peak = hn::Max(peak, hn::IfThenElseZero(hn::Le(sizes, largest), sizes));
    });
  });
  return hn::GetLane(hn::MaxOfLanes(f32, peak));
}

/// A given scale may have no finite reciprocal, and its codes are those of a true division.
void encode_values(const void* values, DType dtype, std::int64_t size, float scale, bool is_given,
                   std::uint8_t* codes, std::int64_t stride) {
  with_element_type(dtype, [&]<class T>(std::type_identity<T>) HWY_ATTR {
    const Floats inverse = hn::Set(f32, 1 / scale);
    for_each_vector(size, [=](std::int64_t i, std::int64_t count) HWY_ATTR {
      const Floats x = load(static_cast<const T*>(values) + i, count);
      store(is_given ? hn::Div(x, hn::Set(f32, scale)) : hn::Mul(x, inverse),
            reinterpret_cast<Float8*>(codes) + (i * stride), count, stride);
    });
  });
}

/// One piece of values from `x` on, contiguous and in the dtype of x: in place if they can be,
/// and else in `scratch`.
const void* gather_values(const Blocks& blocks, const void* x, std::int64_t size, void* scratch) {
  const std::int64_t stride = blocks.x.stride(-1);
  if (blocks.gate == nullptr && stride == 1) return x;
  if (blocks.gate == nullptr) {
    with_element_type(blocks.x.dtype, [&]<class T>(std::type_identity<T>) HWY_ATTR {
      copy_strided(static_cast<const T*>(x), stride, static_cast<T*>(scratch), 1, size);
    });
    return scratch;
  }
  expression::Blocks values(*blocks.gate, size);
  const expression::Run gates{const_cast<void*>(x), blocks.x.dtype, 0, stride};
  for (expression::NodeIndex index = 0; const expression::Node& node : blocks.gate->nodes()) {
    if (node.operation == expression::Operation::input) {
      values.load(index, gates.after(node.number == 0 ? 0 : blocks.width), size);
    }
    values.compute(index++, size);
  }
  values.store(blocks.gate->results()[0].node, {scratch, blocks.x.dtype}, size);
  return scratch;
}

}  // namespace opkiln::quantize::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::quantize {
namespace {

using tile::fp8::scale_for;

HWY_EXPORT(peak_of_values);
HWY_EXPORT(encode_values);
HWY_EXPORT(gather_values);

/// A piece is a part of one row of a block, of at most this many elements.
constexpr std::int64_t piece_size = 256;

/// Quantises the blocks of one call.
class Quantizer {
 public:
  Quantizer(const Problem& problem, const Bindings& bindings)
      : blocks_(problem),
        rows_(row_axes<tile::i64>(blocks_.x, blocks_.codes)),
        x_(static_cast<const std::byte*>(bindings.pointer(blocks_.call.x.slot))),
        codes_(static_cast<std::uint8_t*>(bindings.pointer(blocks_.call.codes.slot))),
        scales_(static_cast<float*>(bindings.pointer(blocks_.call.scales.slot))) {
    if (blocks_.given) blocks_.given->data = bindings.pointer(blocks_.call.scale.slot);
  }

  void run() const {
    const std::int64_t count = blocks_.scales.numel();
    const std::int64_t size = blocks_.rows * blocks_.columns;
    if (count < cpu::thread_count() && size > cpu::task_size) {
      for (std::int64_t index = 0; index < count; ++index) quantize_together(block_at(index));
      return;
    }
    cpu::parallel_for(count, ceil_div(cpu::task_size, size),
                      [&](std::int64_t begin, std::int64_t end, int /*worker*/) {
                        for (auto index = begin; index < end; ++index) quantize(block_at(index));
                      });
  }

 private:
  static constexpr std::int64_t grain = cpu::task_size / piece_size;

  struct Block {
    std::int64_t first_row;
    std::int64_t first_column;
    std::int64_t end_column;
    std::int64_t row_pieces;
    std::int64_t pieces;
    float* scale;
    std::optional<float> given;
  };

  [[nodiscard]] Block block_at(std::int64_t index) const {
    const std::int64_t band = index / blocks_.scales.size(-1);
    const std::int64_t in_band = index % blocks_.scales.size(-1);
    const std::int64_t above = band % blocks_.matrix_bands * blocks_.rows;
    const std::int64_t first_column = in_band * blocks_.columns;
    const std::int64_t columns = std::min(blocks_.columns, blocks_.width - first_column);
    const std::int64_t row_pieces = ceil_div(columns, piece_size);
    return {
        .first_row = (band / blocks_.matrix_bands * blocks_.matrix_rows) + above,
        .first_column = first_column,
        .end_column = first_column + columns,
        .row_pieces = row_pieces,
        .pieces = std::min(blocks_.rows, blocks_.matrix_rows - above) * row_pieces,
        .scale = scales_ + blocks_.scales.row_offset(band) + (in_band * blocks_.scales.stride(-1)),
        .given = blocks_.given
                     ? std::optional(static_cast<float>(read_at(*blocks_.given, band, in_band)))
                     : std::nullopt};
  }

  /// Calls `body(values, size, codes)` for these pieces of a block.
  template <class Body>
  void for_each_piece(const Block& block, std::int64_t begin, std::int64_t end,
                      const Body& body) const {
    alignas(64) std::array<float, piece_size> scratch;
    for (std::int64_t piece = begin; piece < end; ++piece) {
      const auto [input, output] = rows_.locate(block.first_row + (piece / block.row_pieces)).of;
      const std::int64_t column = block.first_column + (piece % block.row_pieces * piece_size);
      const std::int64_t size = std::min(piece_size, block.end_column - column);
      const std::byte* x = x_ + ((input + (column * blocks_.x.stride(-1))) * size_of(dtype()));
      body(HWY_DYNAMIC_DISPATCH(gather_values)(blocks_, x, size, scratch.data()), size,
           codes_ + output + (column * blocks_.codes.stride(-1)));
    }
  }

  [[nodiscard]] DType dtype() const { return blocks_.x.dtype; }

  [[nodiscard]] float peak_of(const Block& block, std::int64_t begin, std::int64_t end) const {
    float peak = 0;
    for_each_piece(block, begin, end, [&](const void* values, std::int64_t size, auto /*codes*/) {
      peak = std::max(peak, finite_peak(values, dtype(), size));
    });
    return peak;
  }

  /// A block of one piece finds its scale here, and so is read only once.
  void write_codes(const Block& block, std::int64_t begin, std::int64_t end) const {
    for_each_piece(block, begin, end, [&](const void* values, std::int64_t size, auto codes) {
      if (block.pieces == 1 && !block.given) {
        *block.scale = scale_for(finite_peak(values, dtype(), size));
      }
      HWY_DYNAMIC_DISPATCH(encode_values)
      (values, dtype(), size, *block.scale, block.given.has_value(), codes,
       blocks_.codes.stride(-1));
    });
  }

  void quantize(const Block& block) const {
    if (block.given) {
      *block.scale = *block.given;
    } else if (block.pieces > 1) {
      *block.scale = scale_for(peak_of(block, 0, block.pieces));
    }
    write_codes(block, 0, block.pieces);
  }

  [[nodiscard]] float peak_together(const Block& block) const {
    std::atomic<float> peak = 0;
    cpu::parallel_for(block.pieces, grain, [&](std::int64_t begin, std::int64_t end, int) {
      const float own = peak_of(block, begin, end);
      float known = peak.load();
      while (known < own && !peak.compare_exchange_weak(known, own)) {
      }
    });
    return peak.load();
  }

  /// Shares one block among all threads, for a call with too few blocks to keep them busy.
  void quantize_together(const Block& block) const {
    *block.scale = block.given ? *block.given : scale_for(peak_together(block));
    cpu::parallel_for(block.pieces, grain, [&](std::int64_t begin, std::int64_t end, int) {
      write_codes(block, begin, end);
    });
  }

  Blocks blocks_;
  tile::StridedAxes<tile::i64, 2> rows_;
  const std::byte* x_;
  std::uint8_t* codes_;
  float* scales_;
};

class GeneralKernel final : public cpu::GeneralKernel {
 public:
  using cpu::GeneralKernel::GeneralKernel;

  void run(const Problem& problem, const Bindings& bindings) const override {
    Quantizer(problem, bindings).run();
  }
};

}  // namespace

float finite_peak(const void* values, DType dtype, std::int64_t count) {
  return HWY_DYNAMIC_DISPATCH(peak_of_values)(values, dtype, count);
}

void encode(const void* values, DType dtype, std::int64_t count, float scale, std::uint8_t* codes,
            std::int64_t code_stride) {
  HWY_DYNAMIC_DISPATCH(encode_values)(values, dtype, count, scale, false, codes, code_stride);
}

void provide_cpu_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  kernels.push_back(std::make_unique<GeneralKernel>(op));
}

}  // namespace opkiln::quantize
#endif

// elementwise on the CPU. Each block of elements is widened to float32, evaluated and rounded back.
// A block may span several rows, so that short rows still fill the vectors.
#include <algorithm>
#include <array>

#include "core/arithmetic.hpp"
#include "core/collapse.hpp"
#include "cpu/simd_targets.hpp"
#include "cpu/thread_pool.hpp"
#include "ops/elementwise/elementwise.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/elementwise/cpu.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::elementwise::HWY_NAMESPACE {
namespace {

using namespace cpu::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

constexpr std::int64_t block_size = expression::block_size;

/// One block, padded so that a whole vector can start at any element.
struct Buffer {
  HWY_ALIGN float values[block_size + lanes];
};

/// One tensor of a call, indexed by the elements of the result in row-major order.
class Elements {
 public:
  Elements(const Problem& problem, const Bindings& bindings, const Layout& layout,
           std::size_t tensor)
      : data_(static_cast<std::byte*>(bindings.pointer(layout.slots[tensor])) +
              layout.displacements[tensor]),
        dtype_(problem.tensor(layout.slots[tensor]).dtype),
        shape_(&layout.shape),
        strides_(&layout.strides[tensor]) {}

  /// The block at `begin` if it is whole, contiguous and float32, and otherwise null.
  [[nodiscard]] float* block_in_place(std::int64_t begin) const {
    const bool is_dense = dtype_ == DType::float32 && strides_->back() == 1 &&
                          (begin % shape_->back()) + block_size <= shape_->back();
    return is_dense ? static_cast<float*>(data_) + offset_at(*shape_, *strides_, begin) : nullptr;
  }

  void read(std::int64_t begin, std::int64_t size, float* to) const {
    const std::int64_t stride = strides_->back();
    for_each_run(begin, size, [=](const auto* run, std::int64_t at, std::int64_t length) HWY_ATTR {
      if (stride != 0) return widen(run, stride, length, to + at);
      const Floats value = hn::Set(f32, hn::GetLane(load(run, 1)));
      for (std::int64_t i = 0; i < length; i += lanes) store(value, to + at + i);
    });
  }

  void write(std::int64_t begin, std::int64_t size, const float* from) const {
    const std::int64_t stride = strides_->back();
    for_each_run(begin, size, [=](auto* run, std::int64_t at, std::int64_t length) HWY_ATTR {
      narrow(from + at, length, run, stride);
    });
  }

 private:
  /// Calls `body(address, place in the block, length)` for each part of a row.
  template <class Body>
  HWY_INLINE void for_each_run(std::int64_t begin, std::int64_t size, const Body& body) const {
    with_element_type(dtype_, [&]<class T>(std::type_identity<T>) HWY_ATTR {
      std::int64_t column = begin % shape_->back();
      for (std::int64_t at = 0; at < size; column = 0) {
        const std::int64_t length = std::min(size - at, shape_->back() - column);
        body(static_cast<T*>(data_) + offset_at(*shape_, *strides_, begin + at), at, length);
        at += length;
      }
    });
  }

  void* data_;
  DType dtype_;
  const Extents* shape_;
  const Extents* strides_;
};

}  // namespace

void map_blocks(const Problem& problem, const Bindings& bindings, const Layout& layout,
                std::int64_t first_block, std::int64_t end_block) {
  const Call& call = problem.call();
  std::array<Buffer, max_operands> input_buffers;
  std::array<Buffer, max_results> result_buffers;
  InlineVector<const float*, max_operands> inputs;
  inputs.resize(expression_of(problem).input_count());
  for (std::size_t operand = 0; operand < call.operand_names.size(); ++operand) {
    const Slot slot = call.operand_slot(operand);
    float* values = input_buffers[operand].values;
    if (call.find_tensor(slot) == nullptr) std::fill_n(values, block_size, bindings.number(slot));
    inputs[operand] = values;
  }
  InlineVector<Elements, Layout::max_tensors> tensors;
  for (std::size_t t = 0; t < layout.slots.size(); ++t)
    tensors.emplace_back(problem, bindings, layout, t);
  const std::span outputs = std::span(tensors).subspan(layout.operands.size());

  for (std::int64_t block = first_block; block < end_block; ++block) {
    const std::int64_t begin = block * block_size;
    const std::int64_t size = std::min(block_size, layout.count - begin);
    for (std::size_t t = 0; t < layout.operands.size(); ++t) {
      float* buffer = input_buffers[layout.operands[t]].values;
      const float* in_place = tensors[t].block_in_place(begin);
      if (in_place == nullptr) tensors[t].read(begin, size, buffer);
      inputs[layout.operands[t]] = in_place != nullptr ? in_place : buffer;
    }
    InlineVector<float*, max_results> results;
    for (std::size_t r = 0; r < outputs.size(); ++r) {
      float* in_place = outputs[r].block_in_place(begin);
      results.push_back(in_place != nullptr ? in_place : result_buffers[r].values);
    }
    evaluate_block(expression_of(problem), inputs, results, static_cast<std::size_t>(size));
    for (std::size_t r = 0; r < outputs.size(); ++r) {
      if (results[r] == result_buffers[r].values) outputs[r].write(begin, size, results[r]);
    }
  }
}

}  // namespace opkiln::elementwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::elementwise {
namespace {

HWY_EXPORT(map_blocks);

class GeneralKernel final : public CpuKernel {
 public:
  explicit GeneralKernel(const Op& op)
      : CpuKernel({.name = "cpu_general", .op = op.name, .batch_invariant = true}) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& /*target*/) const override {
    return roofline(problem).bytes / 1e4;
  }

  void run(const Problem& problem, const Bindings& bindings) const override {
    // The least work that pays for handing it to another thread.
    constexpr std::int64_t blocks_per_task = 64;
    const Layout layout(problem);
    cpu::parallel_for(ceil_div(layout.count, expression::block_size), blocks_per_task,
                      [&](std::int64_t begin, std::int64_t end, int /*worker*/) {
                        HWY_DYNAMIC_DISPATCH(map_blocks)(problem, bindings, layout, begin, end);
                      });
  }
};

}  // namespace

void provide_cpu_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  kernels.push_back(std::make_unique<GeneralKernel>(op));
}

}  // namespace opkiln::elementwise
#endif

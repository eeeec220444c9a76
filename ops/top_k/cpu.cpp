// top_k on the CPU. A row streams past a bound, and what beats it joins the candidates. Whenever
// they fill their room, the best k stay and raise the bound.
#include <algorithm>
#include <array>

#include "core/arithmetic.hpp"
#include "cpu/general.hpp"
#include "cpu/simd_targets.hpp"
#include "cpu/thread_pool.hpp"
#include "formula/arguments.hpp"
#include "ops/top_k/declared.hpp"
#include "ops/top_k/keys.cuh"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/top_k/cpu.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::top_k::HWY_NAMESPACE {

using namespace cpu::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

constexpr i64 least_room = 32;
using Keys = std::array<i64, (2 * max_k) + least_room + lanes>;

/// Leaves the keys of the best k of `length` elements at the start of `keys`, in any order.
template <class T>
void find_best(tile::StridedPointer<const T> x, i64 length, i64 k, Keys& keys) {
  i64* const kth = &keys[k - 1];
  i64* next = keys.data();
  bool has_bound = false;
  Floats bound = hn::Zero(f32);
  for_each_vector(length, [&](i64 first, i64 count) HWY_ATTR {
    // A later element loses a tie, so it has to be above the bound.
    const Floats vector = load(x.at(first), count, x.stride);
    if (has_bound && hn::AllFalse(f32, hn::Gt(vector, bound))) return;
    float values[lanes];
    store(vector, values);
    for (i64 i = 0; i < count; ++i) {
      *next = key_of(values[i], static_cast<u32>(first + i));
      next += !has_bound || *next > *kth ? 1 : 0;
    }
    if (next - keys.data() < (2 * k) + least_room) return;
    std::nth_element(keys.data(), kth, next, std::greater());
    next = kth + 1;
    has_bound = true;
    bound = hn::Set(f32, tile::from_ordinal(ordinal_in(*kth)));
  });
  std::nth_element(keys.data(), kth, next, std::greater());
}

void select_rows(const Arguments& p, i64 begin, i64 end) {
  Keys keys;
  with_element_type(dtype_of(p.x), [&]<class T>(std::type_identity<T>) HWY_ATTR {
    for (i64 row = begin; row < end; ++row) {
      const auto x = p.x.row(row).pointer<const T>();
      const i64 length = p.has_lengths ? std::clamp<i64>(p.lengths.get(row), 0, p.n) : p.n;
      const i64 kept = std::min(p.k, length);
      if (kept > 0) find_best(x, length, kept, keys);
      if (p.sorted) {
        std::sort(keys.begin(), keys.begin() + kept, std::greater());
      } else {
        std::ranges::sort(keys.begin(), keys.begin() + kept, {}, id_in);
      }

      const auto values = p.values.row(row).pointer<T>();
      const auto ids = p.ids.row(row).pointer<int>();
      const auto pages = p.page_table.row(p.has_sequences ? p.sequences.get(row) : row);
      const auto slot_of = [&, size = static_cast<u32>(p.page_size)](u32 id) {
        return pages.holds(id / size) ? slot_in(pages[id / size], size, id % size) : -1;
      };
      for (i64 rank = 0; rank < kept; ++rank) {
        const u32 id = id_in(keys[rank]);
        copy_strided(x.at(id), 1, values.at(rank), 1, 1);
        *ids.at(rank) = p.has_page_table ? slot_of(id) : static_cast<int>(id);
      }
      for (i64 rank = kept; rank < p.k; ++rank) {
        store(hn::Set(f32, -tile::infinity), values.at(rank), 1);
        *ids.at(rank) = -1;
      }
    }
  });
}

}  // namespace opkiln::top_k::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::top_k {
namespace {

HWY_EXPORT(select_rows);

class GeneralKernel final : public cpu::GeneralKernel {
 public:
  using cpu::GeneralKernel::GeneralKernel;

  void run(const Problem& problem, const Bindings& bindings) const override {
    const formula::HostArguments arguments(problem, bindings);
    const auto& p = arguments.as<Arguments>();
    cpu::parallel_for(p.rows, ceil_div(cpu::task_size, std::max(p.n, p.k)),
                      [&](std::int64_t begin, std::int64_t end, int /*worker*/) {
                        HWY_DYNAMIC_DISPATCH(select_rows)(p, begin, end);
                      });
  }
};

}  // namespace

void provide_cpu_kernels(const Op& op, const Target& /*target*/, KernelList& kernels) {
  kernels.push_back(std::make_unique<GeneralKernel>(op));
}

}  // namespace opkiln::top_k
#endif

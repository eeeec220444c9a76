// merge_attention's formula in SIMD.
#include "cpu/simd_targets.hpp"
#include "ops/attention_merge/declared.hpp"
#include "ops/attention_merge/shares.cuh"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/attention_merge/cpu.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace opkiln::attention_merge::HWY_NAMESPACE {

using namespace cpu::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

template <class T>
void merge_row(const Arguments& p, std::int64_t row) {
  const auto shares = Shares<float>::of(p.lse_a.get(row), p.lse_b.get(row));
  p.lse.set(shares.lse, row);
  const auto a = p.out_a.row(row).pointer<const T>();
  const auto b = p.out_b.row(row).pointer<const T>();
  const auto output = p.output.row(row).pointer<T>();
  for_each_vector(p.dv, [&](std::int64_t i, std::int64_t count) HWY_ATTR {
    const auto part = [&](Side<float> side, tile::StridedPointer<const T> values) HWY_ATTR {
      return hn::Mul(hn::Set(f32, side.share),
                     side.is_empty ? hn::Zero(f32) : load(values.at(i), count, values.stride));
    };
    store(hn::Add(part(shares.a, a), part(shares.b, b)), output.at(i), count, output.stride);
  });
}

void merge_rows(const Arguments& p, std::int64_t begin, std::int64_t end) {
  with_element_type(dtype_of(p.out_a), [&]<class T>(std::type_identity<T>) HWY_ATTR {
    for (std::int64_t row = begin; row < end; ++row) merge_row<T>(p, row);
  });
}

}  // namespace opkiln::attention_merge::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opkiln::attention_merge {

HWY_EXPORT(merge_rows);

void merge_on_cpu(const Arguments& p, std::int64_t begin, std::int64_t end) {
  HWY_DYNAMIC_DISPATCH(merge_rows)(p, begin, end);
}

}  // namespace opkiln::attention_merge
#endif

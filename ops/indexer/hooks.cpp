// What indexer.op cannot say: the cache's dtype, the tolerance, and valid examples.
#include <algorithm>
#include <numeric>
#include <random>

#include "core/fail.hpp"
#include "core/reading.hpp"
#include "ops/indexer/declared.hpp"

namespace opkiln::indexer {

using tile::i64;

void check_cache(Inference& inference) {
  const CallView call(inference);
  const DType dtype = call.k_cache->dtype;
  if (dtype == call.q->dtype || dtype == DType::float8_e4m3fn) return;
  inference.call.op->refuse(fmt::format("k_cache has dtype {}, expected {} as q has{}",
                                        to_string(dtype), to_string(call.q->dtype),
                                        size_of(call.q->dtype) > 1 ? ", or float8_e4m3fn" : ""));
}

/// That of any product with a float32 result.
Tolerance tolerance(const Problem& problem) {
  return {.slack = CallView(problem).q->dtype == DType::float8_e4m3fn ? 64.0 : 2.0};
}

void complete_offsets(const Workload& /*workload*/, Call& example) {
  const CallView call(example);
  if (call.q_offsets)
    example.find_tensor(call.q_offsets.slot)->shape[0] = call.kv_lens->size(0) + 1;
}

/// Sequences of equal length that fill their tables with shuffled pages, as the cost assumes.
void fill_indices(const Call& host, std::uint64_t seed) {
  const CallView call(host);
  const auto fill = [](const TensorArgument& indices, const auto& value) {
    for (i64 i = 0; indices && i < indices->numel(); ++i) {
      write_element(*indices, i, static_cast<double>(value(i)));
    }
  };
  std::vector<i64> pages(static_cast<std::size_t>(std::max<i64>(call.k_cache->size(0), 1)));
  std::iota(pages.begin(), pages.end(), 0);
  std::ranges::shuffle(pages, std::mt19937_64(seed));
  const i64 batch = std::max<i64>(call.kv_lens->size(0), 1);
  fill(call.q_offsets, [&](i64 i) { return call.q->size(0) * i / batch; });
  fill(call.kv_lens, [&](i64) { return call.page_table->size(1) * call.k_cache->size(1); });
  fill(call.page_table, [&](i64 i) { return pages[static_cast<std::size_t>(i) % pages.size()]; });
}

}  // namespace opkiln::indexer

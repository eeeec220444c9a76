// The workloads of append_kv, and valid slots for them.
#include <algorithm>
#include <numeric>
#include <random>

#include "ops/kv_cache/kv_cache.hpp"

namespace opkiln::kv_cache {
namespace {

/// Distinct places in shuffled pages, each page taking an even share of the tokens. Tokens that the
/// cache has no room for are skipped.
void make_valid(const Call& host, std::uint64_t seed) {
  const Tensor& places = host.tensor(places_slot);
  const std::int64_t page_count = host.tensor(keys.cache).size(0);
  const std::int64_t page_size = host.tensor(keys.cache).size(1);
  std::vector<std::int64_t> pages(static_cast<std::size_t>(page_count));
  std::iota(pages.begin(), pages.end(), 0);
  std::ranges::shuffle(pages, std::mt19937_64(seed));

  std::int64_t token = 0;
  const auto give = [&](std::int64_t place) {
    const std::int64_t offset = token++ * places.stride(0) * size_of(places.dtype);
    store_element(static_cast<std::byte*>(places.data) + offset, places.dtype,
                  static_cast<double>(place));
  };
  std::int64_t pages_left = page_count;
  for (const std::int64_t page : pages) {
    const std::int64_t share = std::min((places.size(0) - token) / pages_left--, page_size);
    for (std::int64_t i = 0; i < share; ++i) give((page * page_size) + ((page + i) % page_size));
  }
  while (token < places.size(0)) give(-1);
}

}  // namespace

void add_examples(Op& op) {
  const auto workload = [&](const char* name, std::int64_t tokens, std::int64_t pages,
                            std::int64_t heads, std::int64_t d, std::int64_t dv) {
    op.workloads.push_back({name,
                            {{"tokens", tokens},
                             {"pages", pages},
                             {"page_size", 16},
                             {"heads", heads},
                             {"d", d},
                             {"dv", dv}}});
  };
  workload("llama-8b-decode", 64, 64, 8, 128, 128);
  workload("llama-8b-prefill", 8192, 512, 8, 128, 128);
  workload("llama-1b-prefill", 8192, 512, 8, 64, 64);
  workload("deepseek-v3-prefill", 8192, 512, 1, 512, 64);
  op.make_valid = make_valid;
}

}  // namespace opkiln::kv_cache

// What kv_cache.op cannot say: the shape of a scale, and the layouts and indices of the examples.
#include <algorithm>
#include <numeric>
#include <random>

#include "core/fail.hpp"
#include "core/reading.hpp"
#include "ops/kv_cache/declared.hpp"

namespace opkiln::kv_cache {

using tile::i64;

/// The attention ops share it, so it finds its tensors by their public names.
void check_scales(Inference& inference) {
  const Call& call = inference.call;
  const i64 heads = call.tensor(call.op->slot_of("k_cache")).size(-2);
  for (const std::string_view name : {"q_scale", "k_scale", "v_scale"}) {
    const Tensor* scale = call.find_tensor(slot_named(*call.op, name));
    if (scale == nullptr || scale->numel() == 1) continue;
    if (scale->numel() == heads && scale->size(-1) == heads) continue;
    call.op->refuse(
        fmt::format("{} has shape {}, expected one element, or [{}] for the heads of k_cache", name,
                    to_string(scale->shape), heads));
  }
}

/// Gives q, k and v the strides that they have in a model, as parts of one projection.
void view_one_projection(const Workload& /*workload*/, Call& example) {
  const CallView call(example);
  i64 width = 0;
  for (const auto& part : {call.q, call.k, call.v}) width += part->size(1) * part->size(2);
  for (const auto& part : {call.q, call.k, call.v})
    example.find_tensor(part.slot)->strides[0] = width;
}

/// Distinct slots in shuffled pages, each page taking an even share of the tokens. Tokens that the
/// cache has no room for are skipped.
void fill_slots(const Call& host, std::uint64_t seed) {
  const CallView call(host);
  const i64 tokens = call.slots->size(0);
  const i64 page_size = call.k_cache->size(1);
  std::vector<i64> pages(static_cast<std::size_t>(call.k_cache->size(0)));
  std::iota(pages.begin(), pages.end(), 0);
  std::ranges::shuffle(pages, std::mt19937_64(seed));

  i64 token = 0;
  const auto give = [&](i64 slot) {
    write_element(*call.slots, token++, static_cast<double>(slot));
  };
  i64 pages_left = std::ssize(pages);
  for (const i64 page : pages) {
    const i64 share = std::min((tokens - token) / pages_left--, page_size);
    for (i64 i = 0; i < share; ++i) give((page * page_size) + ((page + i) % page_size));
  }
  while (token < tokens) give(-1);
}

/// Consecutive positions, as a prompt has, from anywhere in the table.
void fill_positions(const Call& host, std::uint64_t seed) {
  const CallView call(host);
  const auto rows = std::max<std::uint64_t>(call.cos_sin->size(0), 1);
  const std::uint64_t first = std::mt19937_64(seed)() % rows;
  for (i64 token = 0; token < call.positions->size(0); ++token) {
    write_element(*call.positions, token, static_cast<double>((first + token) % rows));
  }
}

}  // namespace opkiln::kv_cache

// What kv_cache.op cannot say: the shapes of scales and positions, and what the examples hold.
#include <algorithm>
#include <numeric>
#include <random>

#include "core/fail.hpp"
#include "core/reading.hpp"
#include "ops/kv_cache/declared.hpp"
#include "ops/kv_cache/limits.hpp"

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

void check_axes(Inference& inference) {
  const CallView call(inference);
  const Op& op = *inference.call.op;
  if (call.positions->rank() > 2 || (!call.pair_axes && call.axes != 1)) {
    op.refuse(
        fmt::format("positions has shape {}, expected [tokens], or [axes, tokens] with pair_axes",
                    to_string(call.positions->shape)));
  }
  if (call.pairs > max_gathered_pairs) {
    op.refuse(fmt::format("pair_axes has {} elements, expected at most {}", call.pairs,
                          max_gathered_pairs));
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

/// Consecutive positions, as a prompt has, from anywhere in the table. The pairs take the axes in
/// turn.
void fill_positions(const Call& host, std::uint64_t seed) {
  const CallView call(host);
  const auto rows = std::max<std::uint64_t>(call.cos_sin->size(0), 1);
  const std::uint64_t first = std::mt19937_64(seed)() % rows;
  for (i64 i = 0; i < call.positions->numel(); ++i) {
    write_element(*call.positions, i, static_cast<double>((first + i) % rows));
  }
  if (!call.pair_axes) return;
  const i64 axes = call.positions->rank() > 1 ? std::max<i64>(call.positions->size(0), 1) : 1;
  for (i64 pair = 0; pair < call.pair_axes->numel(); ++pair) {
    write_element(*call.pair_axes, pair, static_cast<double>(pair % axes));
  }
}

}  // namespace opkiln::kv_cache

#include <algorithm>

#include "capi/boundary.hpp"
#include "opkiln/rope.hpp"

using namespace opkiln;
using namespace opkiln::capi;

opkiln_status opkiln_rope_table(int64_t positions, int64_t width, double base, const char* scaling,
                                float* table) {
  return guarded([&] {
    const std::vector<float> values = rope_table(
        positions, width, base, scaling != nullptr ? parse_rope_scaling(scaling) : RopeScaling{});
    if (!values.empty()) std::ranges::copy(values, non_null(table, "table"));
  });
}

opkiln_status opkiln_rope_from_config(const char* config, const char* layer_type, int64_t positions,
                                      int64_t* width, float* table, int32_t* pair_axes) {
  return guarded([&] {
    const char* layer = layer_type != nullptr ? layer_type : "";
    const RopeConfig parsed = parse_rope_config(non_null(config, "config"), layer);
    if (width != nullptr) *width = parsed.width;
    if (table != nullptr) std::ranges::copy(rope_table(positions, parsed), table);
    if (pair_axes == nullptr) return;
    std::vector<std::int32_t> axes = rope_pair_axes(config, layer);
    axes.resize(static_cast<std::size_t>(parsed.width / 2));
    std::ranges::copy(axes, pair_axes);
  });
}

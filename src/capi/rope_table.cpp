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

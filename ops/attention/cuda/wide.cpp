#include "ops/attention/cuda/wide.hpp"

#include "core/fail.hpp"

namespace opkiln::attention {

Status WideKernel::accepts() const {
  const Config& config = job_.config;
  const int tail = config.d - config.dv;
  if (!config.is_wide() || config.dv % 256 != 0 || (tail != 0 && tail != tile::tile_depth)) {
    return decline("d is {} and dv is {}, needs 512 and 512, 576 and 512, or 320 and 256", config.d,
                   config.dv);
  }
  if (config.d_rope != 0 && config.d_rope != tail) {
    return decline("k_rope_cache is {} wide, needs d - dv", config.d_rope);
  }
  if (job_.target.sm_count < plan_.cluster_size) return decline("needs two SMs");
  if (has_boxes(config)) {
    return job_.can_map({job_.call.q, job_.call.k, job_.call.k_rope_cache, job_.call.v});
  }
  return plan_.cluster_size == 1 ? Status() : decline("needs pages of a multiple of 8 keys");
}

double WideKernel::block_microseconds() const {
  return 0.3 + (job_.config.d + job_.config.dv) / 840.0;
}

cuda::Entry WideKernel::entry(std::string_view name) const {
  const std::string plan = fmt::format("WidePlan{{{}, {}}}", plan_.cluster_size, plan_.splits_keys);
  return {job_.entry_name(name), job_.function("attend_wide", plan), "WideParameters", wide_threads,
          1};
}

SplitParameters& WideKernel::bind(Launch& launch) const {
  auto& p = launch.parameters<WideParameters>();
  launch.shared_bytes = tile::hopper_shared_bytes;
  if (const int box_keys = wide_tiling(job_.config).box_keys(job_.config); box_keys > 0) {
    job_.bind_map(launch, p.q, job_.call.q, wide_box_heads(job_.config), 1);
    job_.bind_map(launch, p.k, job_.call.k, 1, box_keys);
    job_.bind_map(launch, p.v, job_.call.v, 1, box_keys);
    if (job_.call.k_rope_cache)
      job_.bind_map(launch, p.k_rope, job_.call.k_rope_cache, 1, box_keys);
  }
  return p.split;
}

}  // namespace opkiln::attention

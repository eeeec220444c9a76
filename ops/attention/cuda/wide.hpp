// The host side of wide.cuh, for its decode and prefill launchers.
#pragma once

#include "ops/attention/cuda/support.hpp"

namespace opkiln::attention {

class WideKernel {
 public:
  WideKernel(const Job& job, const WidePlan& plan) : job_(job), plan_(plan) {}

  /// Whether keys come by TMA, and so can be multicast.
  [[nodiscard]] static bool has_boxes(const Config& config) {
    return wide_tiling(config).box_keys(config) > 0;
  }

  [[nodiscard]] Status accepts() const;
  /// The time of one SM for a block of keys, if they arrive in time.
  [[nodiscard]] double block_microseconds() const;
  [[nodiscard]] cuda::Entry entry(std::string_view name) const;
  /// Binds the tensor maps, and returns the parameters that are left to fill.
  SplitParameters& bind(Launch& launch) const;

 private:
  const Job& job_;
  WidePlan plan_;
};

}  // namespace opkiln::attention

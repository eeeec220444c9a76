#include "ops/attention/attention.hpp"

namespace opkiln::attention {

void provide_cpu_kernels(const Op& /*op*/, const Target& /*target*/, KernelList& /*kernels*/) {}

}  // namespace opkiln::attention

#include "ops/attention/attention.hpp"

namespace opkiln::attention {

void provide_cuda_kernels(const Op& /*op*/, const Target& /*target*/, KernelList& /*kernels*/) {}

}  // namespace opkiln::attention

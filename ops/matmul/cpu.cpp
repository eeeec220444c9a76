#include "ops/matmul/product.hpp"

namespace opkiln::matmul {

void provide_cpu_kernels(const Op& /*op*/, const Target& /*target*/, KernelList& /*kernels*/) {}

}  // namespace opkiln::matmul

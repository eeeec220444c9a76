#include "opkiln/kernel.hpp"

#include "core/fail.hpp"
#include "core/needs.hpp"

namespace opkiln {

Status meets(const Call& call, const OperandNeed& need) {
  const Tensor* tensor = call.find_tensor(need.slot);
  if (tensor == nullptr) return {};
  if (!need.dtypes.empty() && !need.dtypes.contains(tensor->dtype)) {
    return decline("{} has dtype {}, needs {}", call.slot_name(need.slot), to_string(tensor->dtype),
                   to_string(need.dtypes));
  }
  // An empty tensor has no layout to judge, but a kernel is still compiled for its dtype.
  if (tensor->numel() == 0) return {};
  const std::int64_t width = tensor->rank() == 0 ? 1 : tensor->size(-1);
  if (need.contiguous_rows && width > 1 && tensor->stride(-1) != 1) {
    return decline("{} has stride {} along its last axis, needs contiguous rows",
                   call.slot_name(need.slot), tensor->stride(-1));
  }
  if (width * size_of(tensor->dtype) % need.row_multiple != 0) {
    return decline("{} has rows of {} bytes, needs a multiple of {}", call.slot_name(need.slot),
                   width * size_of(tensor->dtype), need.row_multiple);
  }
  if (tensor->row_alignment() < need.row_alignment) {
    return decline("{} has rows aligned to {} bytes, needs {}", call.slot_name(need.slot),
                   tensor->row_alignment(), need.row_alignment);
  }
  return {};
}

std::string to_string(const TargetRange& targets) {
  std::string oldest = to_string(Target{targets.backend, targets.oldest});
  if (targets.backend == Backend::cpu || targets.oldest == targets.newest) return oldest;
  if (targets.newest == TargetRange{}.newest) return fmt::format("sm_{} and later", targets.oldest);
  return fmt::format("sm_{} to sm_{}", targets.oldest, targets.newest);
}

Status Kernel::supports(const Problem& problem, const Target& target) const {
  if (problem.op().name != metadata_.op) {
    return decline("it is a kernel of {}, not of {}", metadata_.op, problem.op().name);
  }
  if (!metadata_.targets.contains(target)) {
    return decline("the target is {}, needs {}", to_string(target), to_string(metadata_.targets));
  }
  for (const OperandNeed& need : metadata_.needs) {
    if (Status status = meets(problem.call(), need); !status) return status;
  }
  return accepts(problem, target);
}

}  // namespace opkiln

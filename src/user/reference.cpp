#include "user/reference.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/call_key.hpp"
#include "core/fail.hpp"
#include "core/members.hpp"
#include "core/reading.hpp"
#include "core/text.hpp"
#include "cpu/thread_pool.hpp"

namespace opkiln {
namespace {

/// Calls `visit(index, address)` for each element, by its place in row-major order.
template <class Visit>
void for_each_element(const Tensor& tensor, const Visit& visit) {
  if (tensor.numel() == 0) return;
  auto* const start = static_cast<std::byte*>(tensor.data);
  if (tensor.rank() == 0) return visit(0, start);
  const std::int64_t width = tensor.size(-1);
  const std::int64_t step = tensor.stride(-1) * size_of(tensor.dtype);
  constexpr std::int64_t elements_worth_a_task = 1 << 14;
  cpu::parallel_for(tensor.numel() / width, 1 + (elements_worth_a_task / width),
                    [&](std::int64_t begin, std::int64_t end, int /*worker*/) {
                      for (std::int64_t row = begin; row < end; ++row) {
                        std::byte* first = start + (tensor.row_offset(row) * size_of(tensor.dtype));
                        for (std::int64_t column = 0; column < width; ++column) {
                          visit(static_cast<std::size_t>((row * width) + column),
                                first + (column * step));
                        }
                      }
                    });
}

void require_exact(const Call& host, Slot slot, const ExactTensor& tensor) {
  const auto is_inexact = [](double value) { return std::abs(value) >= 0x1p53; };
  if (tensor.dtype != DType::int64 || std::ranges::none_of(tensor.values, is_inexact)) return;
  host.op->refuse(fmt::format("{} holds an integer of 2^53 or more, past a reference's limit",
                              host.slot_name(slot)));
}

/// Stores each value in the call's own tensors.
class Rounder final : public ExactValues {
 public:
  explicit Rounder(const Call& host) : host_(&host) {}

  void set(Slot slot, std::int64_t index, double value) override {
    write_element(host_->tensor(slot), index, value);
  }

 private:
  const Call* host_;
};

/// A row of a mutated tensor that the reference leaves alone counts as not written.
void report(const Tensor& tensor, Slot slot, std::span<const double> values, ExactValues& exact) {
  const std::int64_t width = tensor.rank() == 0 ? 1 : tensor.size(-1);
  for (std::int64_t first = 0; first < std::ssize(values); first += width) {
    if (slot < first_result_slot) {
      const std::vector<double> old = tensor.rank() == 0 ? std::vector{read_offset(tensor, 0)}
                                                         : read_row(tensor, first / width);
      if (std::memcmp(old.data(), &values[first], old.size() * sizeof(double)) == 0) continue;
    }
    for (std::int64_t index = first; index < first + width; ++index) {
      exact.set(slot, index, values[index]);
    }
  }
}

class ReferenceKernel final : public CpuKernel {
 public:
  explicit ReferenceKernel(const Op& op)
      : CpuKernel({.name = "cpu_general", .op = op.name, .batch_invariant = true}) {}

  [[nodiscard]] double estimate(const Problem& problem, const Target& /*target*/) const override {
    constexpr double bytes_per_microsecond = 200;
    return roofline(problem).bytes / bytes_per_microsecond;
  }

  void run(const Problem& problem, const Bindings& bindings) const override {
    Call host = problem.call();
    for (Slot slot = 0; slot < slot_count; ++slot) {
      if (Tensor* tensor = host.find_tensor(slot)) {
        tensor->data = bindings.pointer(slot);
        tensor->fake_alignment = 0;
      } else if (host.has(slot) && std::holds_alternative<double>(host.inputs[slot])) {
        host.inputs[slot] = double{bindings.number(slot)};
      } else if (host.has(slot) && holds_number(host, slot)) {
        host.inputs[slot] = bindings.integer(slot);
      }
    }
    Rounder rounder(host);
    const std::int64_t only_task = 0;
    problem.op().reference.run(problem, host, 0, {&only_task, 1}, rounder);
  }
};

}  // namespace

ExactCall::ExactCall(const Problem& problem, const Call& host)
    : problem_(&problem), host_(&host), tensors_(slot_count) {
  for (const Slot slot : host.tensor_slots()) {
    const Tensor& given = host.tensor(slot);
    ExactTensor& exact = tensors_[slot];
    exact = {given.dtype, given.shape,
             std::vector<double>(static_cast<std::size_t>(given.numel()))};
    if (slot >= first_result_slot) continue;
    for_each_element(given, [&](std::size_t index, const std::byte* address) {
      exact.values[index] = load_element(address, given.dtype);
    });
    require_exact(host, slot, exact);
  }
}

ExactTensor& ExactCall::tensor(std::string_view name) {
  const Op& op = problem_->op();
  const auto result = std::ranges::find(op.results, name, &Result::name);
  const Member named{.source = Member::Source::result,
                     .index = static_cast<std::size_t>(result - op.results.begin())};
  const Slot slot = result != op.results.end() ? named.slot_in(*host_) : op.slot_of(name);
  if (host_->find_tensor(slot) == nullptr) {
    op.refuse(fmt::format("the reference asks for {}, which is no tensor in this call", name));
  }
  return tensors_[slot];
}

bool ExactCall::has(std::string_view parameter) const {
  return host_->has(problem_->op().slot_of(parameter));
}

double ExactCall::setting(std::string_view name) const {
  const Argument& argument = host_->inputs[problem_->op().slot_of(name)];
  if (const bool* flag = std::get_if<bool>(&argument)) return *flag ? 1 : 0;
  if (const auto number = number_in(argument)) return *number;
  problem_->op().refuse(
      fmt::format("the reference asks for {}, which is no setting in this call", name));
}

std::int64_t ExactCall::axis(std::string_view name) const {
  return problem_->axis(problem_->op().axis_of(name));
}

namespace user {

void run_reference(const ExactReference& reference, const Problem& problem, const Call& host,
                   ExactValues& exact) {
  ExactCall call(problem, host);
  reference(call);
  InlineVector<Slot, slot_count> written;
  for (const Slot slot : host.tensor_slots()) {
    if (!is_written(problem.op(), slot)) continue;
    const ExactTensor& tensor = call.tensor_at(slot);
    if (std::ssize(tensor.values) != host.tensor(slot).numel()) {
      problem.op().refuse(fmt::format("the reference left {} values in {}, expected {}",
                                      tensor.values.size(), host.slot_name(slot),
                                      host.tensor(slot).numel()));
    }
    require_exact(host, slot, tensor);
    written.push_back(slot);
  }
  // Only now, so that a refusal leaves the caller's tensors as they were.
  for (const Slot slot : written) {
    report(host.tensor(slot), slot, call.tensor_at(slot).values, exact);
  }
}

void provide_reference_kernel(const Op& op, const Target& target, KernelList& kernels) {
  if (target.backend == Backend::cpu) kernels.push_back(std::make_unique<ReferenceKernel>(op));
}

}  // namespace user
}  // namespace opkiln

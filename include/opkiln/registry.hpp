#pragma once

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "opkiln/kernel.hpp"

namespace opkiln {

using KernelList = std::vector<std::unique_ptr<Kernel>>;

/// Appends an op's kernels for a target. It is asked once for each back end and architecture.
using KernelProvider = std::function<void(const Op&, const Target&, KernelList&)>;

/// Ops and their kernels. Thread-safe; what it hands out lives as long as it does.
class OPKILN_API Registry {
 public:
  Registry();
  Registry(const Registry&) = delete;
  Registry& operator=(const Registry&) = delete;
  ~Registry();

  /// Refuses a declaration that contradicts itself, or a name that is taken.
  const Op& add_op(Op op);
  void add_provider(std::string_view op, KernelProvider provider);
  /// As `add_op`, but takes the name over. The op that had it keeps its kernels and its plans.
  const Op& replace_op(Op op);
  /// As `add_provider`, but withdraws the kernels of the provider that had this key.
  void replace_provider(const Op& op, std::string_view key, KernelProvider provider);

  /// In the order they were added.
  [[nodiscard]] std::vector<const Op*> ops() const;
  [[nodiscard]] const Op& op(std::string_view name) const;
  /// Every kernel of the target's back end, whether or not it runs on this architecture.
  [[nodiscard]] std::vector<const Kernel*> kernels(const Op& op, const Target& target) const;
  /// The one of those with this name, or null.
  [[nodiscard]] const Kernel* kernel(const Op& op, const Target& target,
                                     std::string_view name) const;
  /// Grows whenever a provider is added.
  [[nodiscard]] std::uint64_t revision() const noexcept;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// The registry that the runtime selects from. It starts with the built-in ops.
OPKILN_API Registry& registry();

}  // namespace opkiln

// What the CUDA kernels of grouped_matmul and moe share. A kernel is one way to run a grouped
// product; for moe it runs two, between a sort and a weighted sum.
#pragma once

#include <algorithm>

#include "ops/matmul/cuda/support.hpp"
#include "ops/moe/steps.hpp"

namespace opkiln::moe {

void bind_picks(Launch& launch, Picks& picks, const Steps& steps);
void bind_groups(Launch& launch, Groups& groups, const GroupedProduct& product, const Steps& steps);

class GroupedKernel : public CudaKernel {
 public:
  GroupedKernel(KernelMetadata metadata, bool sorts)
      : CudaKernel(std::move(metadata)), sorts_(sorts) {}

  [[nodiscard]] WorkspaceNeed workspace(const Problem& problem, const Target& target) const final;
  [[nodiscard]] KernelSource source(const Problem& problem, const Target& target) const final;
  void describe(const Problem& problem, const Target& target, LaunchList& launches) const final;

 protected:
  [[nodiscard]] Steps steps_of(const Problem& problem) const {
    return Steps(problem, may_quantize());
  }
  /// Along the rows. At the most, each group adds one tile that is nearly empty.
  [[nodiscard]] std::int64_t most_row_tiles(const GroupedProduct& product, int tile_m) const {
    return sorts_ ? std::min(product.m, (product.m / tile_m) + product.groups()) : product.m;
  }
  /// What a tensor-core kernel needs of the sizes, and of the rows around its products.
  [[nodiscard]] Status accepts_steps(const Problem& problem, const Steps& steps) const;

  bool sorts_;  ///< If false, each of moe's picks is a group of its own.

 private:
  [[nodiscard]] virtual bool may_quantize() const { return !metadata().is_general(); }
  /// A module that includes the product's headers, and has no entry yet.
  [[nodiscard]] virtual KernelSource empty_module(const GroupedProduct& product) const = 0;
  /// Defines the types that a product's entry needs, among them `epilogue`.
  [[nodiscard]] virtual std::string product_types(const Problem& problem,
                                                  const GroupedProduct& product,
                                                  const Target& target,
                                                  std::string_view epilogue) const;
  /// `epilogue` is the name of the epilogue's type, and `name` is the prefix of the entry's name.
  [[nodiscard]] virtual cuda::Entry product_entry(const GroupedProduct& product,
                                                  std::string_view name,
                                                  std::string_view epilogue) const = 0;
  virtual void add_product(LaunchList& launches, const GroupedProduct& product, const Steps& steps,
                           const Target& target) const = 0;

  [[nodiscard]] int combine_width() const { return metadata().is_general() ? 1 : vector_width; }
  void add_quantize(LaunchList& launches, const Steps& steps, const GroupedProduct& product) const;
  void add_combine(LaunchList& launches, const Steps& steps) const;
};

}  // namespace opkiln::moe

#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "opkiln/error.hpp"
#include "opkiln/problem.hpp"
#include "opkiln/target.hpp"

namespace opkiln {

/// The targets that a kernel runs on.
struct OPKILN_API TargetRange {
  Backend backend = Backend::cpu;
  int oldest = 0;
  int newest = std::numeric_limits<int>::max();

  [[nodiscard]] bool contains(const Target& target) const noexcept {
    return target.backend == backend && target.architecture >= oldest &&
           target.architecture <= newest;
  }
};

/// "cpu", "sm_90a" or "sm_80 and later".
OPKILN_API std::string to_string(const TargetRange& targets);

/// What a kernel needs of one tensor. It is met by a call that leaves the tensor out.
struct OperandNeed {
  Slot slot = 0;
  DTypeSet dtypes;               ///< Empty allows all that the op does.
  bool contiguous_rows = false;  ///< The last axis has stride 1.
  int row_alignment = 1;         ///< Bytes, for the start of every row.
  int row_multiple = 1;          ///< Bytes that must divide the length of a row.
};

struct KernelMetadata {
  std::string name;  ///< Unique among the op's kernels.
  std::string op;
  TargetRange targets;
  std::vector<std::pair<std::string, std::int64_t>> design;  ///< Tile, cluster, stages and so on.
  std::vector<OperandNeed> needs;
  /// Whether a row's bits are the same whatever shares its batch. An op's tuned kernels that say so
  /// also agree with each other, if they accept the call under `Options::batch_invariant`.
  bool batch_invariant = false;

  /// Each op has one kernel on each back end that takes every valid call, and it is named for that.
  [[nodiscard]] bool is_general() const noexcept { return name.ends_with("_general"); }
};

/// The run-time values of one call, by slot. A mask says which slots are set, so that a call pays
/// only for those that it uses.
class Bindings {
 public:
  Bindings() noexcept {}  // NOLINT(modernize-use-equals-default): leaves the values untouched

  void set_pointer(Slot slot, void* pointer) noexcept { set(slot).pointer = pointer; }
  /// Rounds to nearest even.
  void set_number(Slot slot, double number) noexcept {
    set(slot) = {.integer = 0, .number = static_cast<float>(number)};
  }
  /// It can be read as a number too.
  void set_integer(Slot slot, std::int64_t integer) noexcept {
    set(slot) = {.integer = integer, .number = static_cast<float>(integer)};
  }
  /// If the argument is a double or an integer.
  void set_number(Slot slot, const Argument& argument) noexcept {
    if (const auto* number = std::get_if<double>(&argument)) set_number(slot, *number);
    if (const auto* integer = std::get_if<std::int64_t>(&argument)) set_integer(slot, *integer);
  }

  /// Null for a tensor that the call leaves out.
  [[nodiscard]] void* pointer(Slot slot) const noexcept {
    return is_set(slot) ? values_[slot].pointer : nullptr;
  }
  /// Zero for a number that the call leaves out.
  [[nodiscard]] float number(Slot slot) const noexcept {
    return is_set(slot) ? values_[slot].number : 0;
  }

  [[nodiscard]] std::int64_t integer(Slot slot) const noexcept {
    return is_set(slot) ? values_[slot].integer : 0;
  }

  void* workspace = nullptr;

 private:
  struct Value {
    union {
      void* pointer;
      std::int64_t integer;
    };
    float number;
  };
  static_assert(slot_count <= 64, "the mask has a bit for each slot");

  [[nodiscard]] bool is_set(Slot slot) const noexcept { return ((mask_ >> slot) & 1U) != 0; }
  Value& set(Slot slot) noexcept {
    mask_ |= std::uint64_t{1} << slot;
    return values_[slot];
  }

  std::uint64_t mask_ = 0;
  std::array<Value, slot_count> values_;
};

struct WorkspaceNeed {
  std::size_t bytes = 0;
  /// The leading bytes that must be zero before the first run. The kernel leaves them zero, and
  /// starts its scratch at the next multiple of 16 bytes.
  std::size_t zeroed_bytes = 0;
};

/// One configuration of one implementation. Derive from CpuKernel or CudaKernel.
///
/// A plan for a range of sizes calls `accepts`, `workspace` and the back end's launch hook as it
/// runs, so none of them allocates on success. A kernel that takes one size of the dynamic axes
/// takes smaller ones, in no more workspace.
class OPKILN_API Kernel {
 public:
  explicit Kernel(KernelMetadata metadata) : metadata_(std::move(metadata)) {}
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;
  virtual ~Kernel() = default;

  [[nodiscard]] const KernelMetadata& metadata() const noexcept { return metadata_; }
  /// Checks the op, the target and the operand needs, then asks `accepts`.
  Status supports(const Problem& problem, const Target& target) const;
  /// Predicted microseconds for a supported problem. Only the order among kernels matters.
  [[nodiscard]] virtual double estimate(const Problem& problem, const Target& target) const = 0;
  [[nodiscard]] virtual WorkspaceNeed workspace(const Problem& /*problem*/,
                                                const Target& /*target*/) const {
    return {};
  }

 protected:
  /// Needs that the metadata cannot state.
  virtual Status accepts(const Problem& /*problem*/, const Target& /*target*/) const { return {}; }

 private:
  KernelMetadata metadata_;
};

class OPKILN_API CpuKernel : public Kernel {
 public:
  using Kernel::Kernel;
  /// Called when a plan is made, for what `run` may not do.
  virtual void prepare(bool /*may_compile*/) const {}
  /// Never called for an empty problem.
  virtual void run(const Problem& problem, const Bindings& bindings) const = 0;
};

}  // namespace opkiln

// Ops and tile kernels that a program defines as it runs. docs/writing-kernels.md has each field.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "opkiln/problem.hpp"

namespace opkiln {

/// A whole number, or text in the expression language.
struct Rule {
  Rule() = default;
  // NOLINTBEGIN(google-explicit-constructor): a definition spells its rules as plain values
  Rule(const char* rule) : text(rule) {}
  Rule(std::string rule) : text(std::move(rule)) {}
  Rule(std::integral auto number) : text(std::to_string(number)) {}
  // NOLINTEND(google-explicit-constructor)

  std::string text;
};

/// Several values make it tunable.
struct Constant {
  std::string name;
  std::vector<Rule> values;
};

struct SourceFile {
  std::string name = "kernel.cuh";  ///< For compile errors and #include. Folders are dropped.
  std::string text;
};

OPKILN_API SourceFile read_source(const std::string& path);
/// The paths that a .op file gives for its sources, which count from its folder.
OPKILN_API std::vector<std::string> sources_named_by(const SourceFile& declaration);

struct KernelDefinition {
  std::string name = "cuda";
  SourceFile source;
  std::vector<SourceFile> headers;  ///< What the source includes, besides the library's own.
  std::vector<Constant> constants;
  Rule threads;
  Rule grid;  ///< Up to three results.
  /// Each tensor that is copied to shared tiles, and the axis that a tile's rows run along.
  std::vector<std::pair<std::string, std::string>> tiles;
  std::vector<Rule> requirements;  ///< The kernel declines a call for which one is 0.
  Rule workspace;                  ///< Bytes of scratch.
  /// The options that an added kernel obeys, each as "name" or "name=value".
  std::vector<std::string> handles;
  bool cooperative = false;
  bool portable = false;  ///< Use sm_80's instructions on any GPU.
  bool batch_invariant = false;
  bool preferred = true;  ///< Whether an added kernel goes before those that the op has.
  Rule cluster;           ///< Blocks, along the grid's first axis.
  Rule resident_blocks;   ///< That the registers of one SM must hold.
  Rule estimate;          ///< Microseconds, which rank it among the op's kernels.
  /// Tensors whose rows must be contiguous, with the bytes that divide their starts and lengths.
  std::vector<std::pair<std::string, Rule>> aligned;
  /// Compiles in no layout but that, and takes "..." axes that do not merge into one stride.
  bool any_layout = false;
  /// Tensors in the workspace, each as "float32[rule, rule]".
  std::vector<std::pair<std::string, std::string>> scratch;
  /// Functions that run after `kernel`, in turn, each with its grid.
  std::vector<std::pair<std::string, Rule>> launches;
};

/// One source that gives an op's reference and both of its general kernels.
struct FormulaDefinition {
  SourceFile source;
  Rule tasks;  ///< One or two results.
  Rule team;   ///< The threads that share a task on a GPU. By default, a warp.
  Rule state;  ///< The numbers of scratch that a task needs.
};

/// A tensor in float64, in row-major order.
struct ExactTensor {
  DType dtype = DType::float32;  ///< Of the tensor that it stands for.
  Extents shape;
  std::vector<double> values;

  /// By one index for each axis.
  double& operator()(std::integral auto... indices) {
    std::int64_t offset = 0;
    [[maybe_unused]] std::size_t axis = 0;
    ((offset = (offset * shape[axis++]) + static_cast<std::int64_t>(indices)), ...);
    return values[static_cast<std::size_t>(offset)];
  }
};

/// What a reference works on: copies of the inputs, and results that start at zero.
class OPKILN_API ExactCall {
 public:
  /// Borrows both. The call's tensors are in host memory.
  ExactCall(const Problem& problem, const Call& host);

  [[nodiscard]] const Call& call() const noexcept { return *host_; }
  /// An input or a result. Refuses one that the call leaves out.
  ExactTensor& tensor(std::string_view name);
  ExactTensor& tensor_at(Slot slot) { return tensors_[slot]; }
  [[nodiscard]] bool has(std::string_view parameter) const;
  /// A number, an integer or a flag.
  [[nodiscard]] double setting(std::string_view name) const;
  /// For "name...", the product.
  [[nodiscard]] std::int64_t axis(std::string_view name) const;

 private:
  const Problem* problem_;
  const Call* host_;
  std::vector<ExactTensor> tensors_;
};

/// Fills in the results, and changes the `mut` tensors. Several threads may call it at once.
using ExactReference = std::function<void(ExactCall&)>;

struct OpDefinition {
  /// "scale(x: float[rows..., n], by: number = 2) -> (y: x[rows..., n])".
  std::string signature;
  std::vector<std::string> static_axes;
  std::vector<std::pair<std::string, Rule>> derived_axes;
  std::optional<KernelDefinition> kernel;
  ExactReference reference;
  Rule flops;
  double slack = Tolerance{}.slack;
  /// By name: sizes of axes, and values of integers and flags.
  std::vector<std::pair<std::string, std::vector<std::pair<std::string, std::int64_t>>>> workloads;
  std::string doc;
  std::optional<FormulaDefinition> formula;
  /// In place of `signature`: the text of a .op file, and the sources that it names.
  std::string declaration;
  std::vector<SourceFile> files;
};

/// An equal definition gives the same op, with the new reference. A changed one takes the name
/// over, and the earlier op and its plans keep working. A built-in op's name is refused.
OPKILN_API const Op& define_op(const OpDefinition& definition);
/// To a built-in op or a defined one. It replaces an added kernel of the same name.
OPKILN_API void add_kernel(const Op& op, const KernelDefinition& definition);

/// From JSON, which holds everything but the reference.
OPKILN_API OpDefinition parse_op_definition(std::string_view json);
OPKILN_API KernelDefinition parse_kernel_definition(std::string_view json);

}  // namespace opkiln

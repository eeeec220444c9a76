// The declaration of an op. Validation, result shapes, the typed C++ API, the C ABI, the Python
// function, the command line, the reference page and the conformance tests all derive from it.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "opkiln/call.hpp"

namespace opkiln {

class Problem;
namespace declare {
struct Declaration;
}

inline constexpr std::size_t max_axes = 32;

struct Axis {
  std::string name;
  /// A dynamic axis (tokens, batch, length) is never compiled in. A static one (a width) may be.
  bool dynamic = false;
  std::string doc;
  /// Optional: an axis that this one's first extent grows and shrinks with, as a list of offsets
  /// does with the batch.
  std::string follows;
};

enum class ParameterKind : std::uint8_t {
  tensor,
  number,
  tensor_or_number,
  integer,
  flag,
  text,
  dtype,
  operands,  ///< Stands for the call's named operands. Its own slot stays empty.
  integers,
};

struct Parameter {
  std::string name;
  ParameterKind kind = ParameterKind::tensor;
  /// Axis names, as in "rows..., n". One of them may end in "..." to take any number of axes.
  std::string shape;
  DTypeSet dtypes;
  std::string dtype_of;  ///< An earlier tensor whose dtype this one must share.
  bool optional = false;
  bool keyword_only = false;
  bool mutated = false;
  Argument default_value;  ///< Having one makes the parameter omissible; `optional` allows none.
  double minimum = -std::numeric_limits<double>::infinity();
  std::vector<std::string> choices;  ///< For text; empty allows any.
  std::string doc;
};

struct Result {
  std::string name;
  std::string shape;
  std::string dtype_of;  ///< The tensor parameter that gives the dtype; if empty, `dtype` does.
  DType dtype = DType::float32;
  std::string dtype_parameter;  ///< A dtype parameter that overrides both, if the call gives it.
  std::string only_if;          ///< A flag parameter that asks for this result.
  /// Inputs that the output may be exactly, for work in place; "*" stands for any of them.
  std::vector<std::string> may_be;
  std::string doc;
};

/// What an op's own rules see and complete, once the declared ones have passed.
struct Inference {
  const Call& call;
  /// By declared axis: one extent, or several for "name...". Empty if no tensor names the axis.
  InlineVector<Extents, max_axes> axes;
  /// The declared results whose shapes follow from `axes`, as fakes.
  InlineVector<Tensor, max_results> results;
  /// Anything worked out from the settings alone, such as a parsed expression. It arrives set
  /// when a plan re-checks a smaller call, and then the rules must not allocate.
  std::shared_ptr<const void> details;
  /// A bit for each named operand that has to stay a whole number. The others become doubles.
  std::uint32_t integer_operands = 0;
};

struct Cost {
  double flops = 0;
  double bytes = 0;           ///< With each tensor moved once.
  bool matrix_units = false;  ///< Whether the flops are bound by the tensor cores' rate.
};

/// An element passes within `step * (|exact| + slack * usual)`, where `step` is the spacing of the
/// result's dtype and `usual` is the root mean square of its row.
struct Tolerance {
  double slack = 0.25;
  /// For an op whose tuned GPU kernels may quantise what they multiply: the root mean square of the
  /// error that this leaves, as a share of `usual`. They are judged by that of rows and of the
  /// whole.
  double noise = 0;
  double noise_spread = 0;  ///< By how many times `noise` one row's error may exceed it.
  /// Among millions of elements, one may lie this many times further off than its row.
  double noise_tail = 4;
};

/// A named model shape.
struct Workload {
  std::string name;
  std::vector<std::pair<std::string, std::int64_t>> axes;
  std::vector<std::string> optional_tensors;               ///< The ones that it passes.
  std::vector<std::pair<std::string, Argument>> settings;  ///< Text must outlive the workload.
  DType dtype = DType::bfloat16;
  std::vector<std::pair<std::string, DType>> dtypes;  ///< Of the tensors that have their own.
  std::string layout;                                 ///< A word for `complete_example` to go by.
};

/// A call's work, cut into parts that do not depend on each other. A task may be an element, a row
/// or a whole sequence.
struct Tasks {
  std::int64_t rows = 1;
  std::int64_t columns = 1;
};

/// Takes the exact values of what a call writes.
class ExactValues {
 public:
  /// `index` counts the tensor's elements in row-major order.
  virtual void set(Slot slot, std::int64_t index, double value) = 0;

 protected:
  ~ExactValues() = default;
};

/// What an op computes, in float64. An element of a mutated tensor that it does not set must keep
/// its bits, and one that it sets twice has no one right answer.
struct Reference {
  /// By default, the call is one task.
  std::function<Tasks(const Problem&)> tasks;
  /// Runs some tasks of one row. `host` has the tensors from before the call, in host memory.
  /// Several threads call it at once.
  std::function<void(const Problem& problem, const Call& host, std::int64_t row,
                     std::span<const std::int64_t> columns, ExactValues& exact)>
      run;
};

struct OPKILN_API Op {
  std::string name;
  std::string doc;
  std::vector<Axis> axes;
  std::vector<Parameter> parameters;
  std::vector<Result> results;
  /// Whether `refine` chooses the number of results; the one declared result then describes each.
  bool variable_results = false;
  /// The op whose kernels this one runs, so that its overrides and tuning reach this one too.
  std::string built_on;
  /// The axis that a bundle's range of tokens bounds. By default, one named "tokens" or "rows".
  std::string token_axis;
  /// Of an op that define_op() made: the JSON that makes it again in another process.
  std::string definition;
  /// What the op was built from, which owns the text of its defaults and workloads.
  std::shared_ptr<const declare::Declaration> declaration;

  /// Optional: rules that shapes and dtypes cannot express. Throws Error to refuse a call.
  std::function<void(Inference&)> refine;
  /// The operations of a call. Bytes default to those of its tensors when left at zero.
  std::function<Cost(const Problem&)> cost;
  Reference reference;
  /// Optional: for calls that need another than the default.
  std::function<Tolerance(const Problem&)> tolerance;
  /// Optional: for a result, such as an index, that rounding may tip to quite another value. It is
  /// asked about each element that misses the reference, and several threads call it at once.
  std::function<bool(const Problem& problem, const Call& host, std::size_t result, std::int64_t row,
                     std::int64_t column, double value)>
      also_accepts;

  /// Optional: text that is equal for the problems that one tuning result should serve, of this op
  /// and of those built on the same one. By default a result serves only its own problem.
  std::function<std::string(const Problem&)> tuning_class;

  std::vector<Workload> workloads;
  /// Optional: completes the fake call derived from a workload, with layouts or operands.
  std::function<void(const Workload&, Call&)> complete_example;
  /// Optional: makes randomly filled host tensors valid, where not every value is.
  std::function<void(const Call& host, std::uint64_t seed)> make_valid;

  [[nodiscard]] Slot slot_of(std::string_view parameter) const;
  [[nodiscard]] std::size_t axis_of(std::string_view axis) const;
  [[nodiscard]] const Workload& workload(std::string_view workload_name) const;
  /// Throws Error(invalid_argument) with "[name] " before the message.
  [[noreturn]] void refuse(const std::string& message) const;
};

/// A call of fake tensors for a workload. It borrows text from the workload.
OPKILN_API Call example_call(const Op& op, const Workload& workload);

}  // namespace opkiln

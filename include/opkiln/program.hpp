// Programs: a function's op calls, recorded once and then run, saved or exported as a whole.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "opkiln/plan.hpp"

namespace opkiln {

namespace program {
struct Contents;
}  // namespace program

inline namespace internal {
class Recording;
}  // namespace internal

enum class WithConstants : bool { no, yes };

/// Immutable, cheap to copy and thread-safe.
class OPKILN_API Program {
 public:
  /// Where a tensor lies in the memory that a program uses.
  struct Place {
    enum class Kind : std::uint8_t { input, constant, output, intermediate };

    Kind kind = Kind::input;
    std::size_t index = 0;
    std::int64_t offset = 0;  ///< Bytes from that tensor's pointer.
  };

  /// What one launch list takes and gives. Every tensor is a fake.
  struct Interface {
    struct View {
      Place place;
      Tensor layout;
    };

    std::vector<Tensor> inputs;
    std::vector<bool> mutated;    ///< For each input, whether a call writes it.
    std::vector<Tensor> outputs;  ///< The contiguous tensors that the caller provides for a run.
    /// What the function returned, as views of inputs and outputs. Usually just the outputs.
    std::vector<View> results;
  };

  static constexpr std::size_t max_inputs = 1024;
  static constexpr std::size_t max_outputs = 256;

  /// Needs no GPU, NVRTC or cache. A program is code: load only what you would trust as a library.
  static Program load(const std::string& path);
  /// Replaces the file atomically.
  void save(const std::string& path, WithConstants constants = WithConstants::yes) const;
  /// The same program on other constants of the same layouts, which must outlive it.
  [[nodiscard]] Program with_constants(std::span<const Tensor> constants) const;

  [[nodiscard]] Target target() const noexcept;
  [[nodiscard]] std::size_t list_count() const noexcept;
  [[nodiscard]] const Interface& interface(std::size_t list = 0) const;
  /// The launch list for tensors of these layouts. The error names those that there are.
  [[nodiscard]] std::size_t list_for(std::span<const Tensor> inputs) const;
  /// Op names in order, repeats included.
  [[nodiscard]] std::vector<std::string> calls(std::size_t list = 0) const;
  /// Whether the function gave its results as a sequence, even of one or none.
  [[nodiscard]] bool returns_sequence() const noexcept;

  /// Of each distinct kernel in turn. All three are empty on the CPU.
  [[nodiscard]] std::string device_source() const;
  [[nodiscard]] std::string module_source() const;
  /// C99 that makes the same launches. `name` starts each of its symbols.
  [[nodiscard]] std::string host_source(std::string_view name = "program") const;
  /// Writes NAME.h, NAME.c and NAME_data.c. It replaces only unedited files of an earlier export.
  void export_to(const std::string& folder, std::string_view name = "program",
                 WithConstants constants = WithConstants::yes) const;

  /// Loads the code on a device, and copies there the constants that are elsewhere. The first run
  /// on a device does it otherwise, unless it would have to copy during a capture.
  void prepare(Device device) const;
  /// For intermediates and kernels' scratch, in any launch list.
  [[nodiscard]] std::size_t workspace_size() const noexcept;
  /// Once for each workspace, before its first run.
  void initialize_workspace(Device device, const RunOptions& options) const;
  /// Once prepared, it never compiles, allocates, locks or synchronises.
  void run(std::span<const Tensor> inputs, std::span<const Tensor> outputs,
           const RunOptions& options = {}) const;

 private:
  friend class internal::Recording;
  class State;

  explicit Program(program::Contents contents);
  [[nodiscard]] const program::Contents& contents() const noexcept;

  std::shared_ptr<const State> state_;
};

/// What a function may ask for while it is recorded. Only `record` makes one.
class OPKILN_API Recorder {
 public:
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  virtual ~Recorder() = default;

  /// Memory for an intermediate or a result, until the function returns.
  virtual Tensor empty(const Extents& shape, DType dtype) = 0;
  /// The constants as the function must use them: fakes among them have gained addresses.
  [[nodiscard]] virtual std::span<const Tensor> constants() const noexcept = 0;

 private:
  friend class internal::Recording;
  Recorder() = default;
};

struct RecordOptions {
  std::vector<Tensor> constants;
  std::optional<Target> target;
  /// More sets of inputs, such as other token counts. Each gets a launch list.
  std::vector<std::vector<Tensor>> also;
};

/// Takes its intermediates from `Recorder::empty`, and returns its results.
using RecordedFunction = std::function<std::vector<Tensor>(Recorder&, std::span<const Tensor>)>;

/// Runs `function` once for each set of inputs.
OPKILN_API Program record(const RecordedFunction& function, const std::vector<Tensor>& inputs,
                          const RecordOptions& options = {});

}  // namespace opkiln

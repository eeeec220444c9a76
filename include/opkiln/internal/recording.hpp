// Not installed, and no part of the API.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "opkiln/internal/interceptor.hpp"
#include "opkiln/program.hpp"

namespace opkiln::program {
class Trace;
}

namespace opkiln::inline internal {

/// Keeps the op calls that its thread makes between `begin` and `end`: the steps of `record`, for
/// a front end whose function and tensors are not those of C++.
class OPKILN_API Recording final : public Interceptor, public Recorder {
 public:
  /// The constants must outlive the program. The target defaults to the tensors' device.
  Recording(std::span<const Tensor> constants, const std::optional<Target>& target);
  ~Recording() override;

  /// This thread's, unless it is running a kernel.
  static Recording* current() noexcept { return dynamic_cast<Recording*>(Interceptor::current()); }
  /// Gives a fake a pretend address of its own, by which it and its views can be traced.
  static void give_address(Tensor& tensor);

  /// Starts a launch list, and returns the inputs as the function must use them.
  std::span<const Tensor> begin(std::span<const Tensor> inputs);
  [[nodiscard]] std::span<const Tensor> constants() const noexcept override;
  /// False if an input or a constant is a fake.
  [[nodiscard]] bool runs_calls() const noexcept override;
  Tensor empty(const Extents& shape, DType dtype) override;
  /// As `empty`, for memory that the caller keeps until `end`. Traced memory is left as it is.
  void adopt(const Tensor& fresh);
  void add(const Call& call, const Choice& choice, const std::function<void()>& run) override;
  /// Refuses one that would change traced memory.
  void check_plain_write(const void* to, std::size_t size) const override;
  /// Whether any of these bytes belongs to an input, a constant or an intermediate.
  [[nodiscard]] bool traces(ByteRange addresses) const;
  void end(std::span<const Tensor> results);
  /// Drops an unfinished launch list.
  void abandon() noexcept;
  [[nodiscard]] Program finish(bool returns_sequence = true) const;

 private:
  [[nodiscard]] program::Trace& trace() const;

  std::unique_ptr<program::Contents> contents_;
  std::unique_ptr<program::Trace> trace_;
  std::optional<Target> target_;
};

}  // namespace opkiln::inline internal

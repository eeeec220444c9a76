// Not installed, and no part of the API.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <functional>
#include <thread>

#include "opkiln/export.h"

namespace opkiln::inline internal {

/// Lets a front end stop long work, as Ctrl-C should.
class OPKILN_API Interruption {
 public:
  /// Makes one the thread's own for a scope. With null, its work cannot be stopped.
  class Scope {
   public:
    explicit Scope(Interruption* interruption) noexcept;
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    Interruption* outer_;
  };

  static constexpr std::chrono::milliseconds interval{20};

  /// `ask` throws to stop the work. Only this thread calls it, and never under a library lock.
  explicit Interruption(std::function<void()> ask) : ask_(std::move(ask)) {}

  static Interruption* current() noexcept;
  /// A point at which the thread's work may end. Once `ask` has thrown, every thread throws that.
  static void poll();
  /// Asks nothing, so it is safe anywhere.
  [[nodiscard]] bool has_happened() const noexcept { return has_happened_; }

 private:
  std::function<void()> ask_;
  std::thread::id owner_ = std::this_thread::get_id();
  std::chrono::steady_clock::time_point last_asked_ = std::chrono::steady_clock::now();
  std::exception_ptr cause_;
  std::atomic<bool> has_happened_ = false;
};

}  // namespace opkiln::inline internal

#include "opkiln/internal/interruption.hpp"

#include <utility>

namespace opkiln {
namespace {

constinit thread_local Interruption* of_this_thread = nullptr;

}  // namespace

Interruption::Scope::Scope(Interruption* interruption) noexcept
    : outer_(std::exchange(of_this_thread, interruption)) {}

Interruption::Scope::~Scope() { of_this_thread = outer_; }

Interruption* Interruption::current() noexcept { return of_this_thread; }

void Interruption::poll() {
  Interruption* const own = of_this_thread;
  if (own == nullptr) return;
  if (own->has_happened_) std::rethrow_exception(own->cause_);
  const auto now = std::chrono::steady_clock::now();
  if (own->owner_ != std::this_thread::get_id() || now - own->last_asked_ < interval) return;
  own->last_asked_ = now;
  try {
    const Scope unstoppable(nullptr);  // A signal's handler may call an op.
    own->ask_();
  } catch (...) {
    own->cause_ = std::current_exception();
    own->has_happened_ = true;
    throw;
  }
}

}  // namespace opkiln

#include "interpreter.hpp"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "opkiln/error.hpp"

namespace nb = nanobind;

namespace opkiln::python {
namespace {

/// A call that is stuck must not keep the process from ending.
constexpr std::chrono::seconds longest_wait{10};

struct ThreadState {
  int visits = 0;
  bool is_exiting = false;
};

constinit thread_local ThreadState this_thread;
constinit std::atomic<int> visiting_threads = 0;
constinit std::atomic<bool> is_closed = false;
constinit bool has_run_exit_handlers = false;

bool is_shut_out() { return is_closed.load(std::memory_order_relaxed) && !this_thread.is_exiting; }

/// Without the GIL.
[[noreturn]] void sleep_for_ever() {
  --visiting_threads;
  for (;;) pause();
}

void close() noexcept {
  if (!has_run_exit_handlers) return;  // They were only cleared, as in a forked child.
  this_thread.is_exiting = true;
  is_closed = true;
  const auto deadline = std::chrono::steady_clock::now() + longest_wait;
  const nb::gil_scoped_release released;
  while (visiting_threads > 0 && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace

Visit::Visit() noexcept {
  if (this_thread.visits++ > 0) return;
  ++visiting_threads;
  if (!is_shut_out()) return;
  PyEval_SaveThread();
  sleep_for_ever();
}

Visit::~Visit() {
  if (--this_thread.visits == 0) --visiting_threads;
}

Unlocked::~Unlocked() {
  if (is_shut_out()) sleep_for_ever();
  PyEval_RestoreThread(state_);
}

Interruptible::Interruptible()
    : interruption_([] {
        if (is_shut_out()) throw Error(ErrorCode::unavailable, "the interpreter is exiting");
        const nb::gil_scoped_acquire locked;
        if (PyErr_CheckSignals() != 0) throw nb::python_error();
      }) {}

void await_calls_at_exit() {
  // Another handler may still wait for a thread that calls ops. Python drops the handlers'
  // arguments only once all of them have run, so it is this capsule's end that closes.
  nb::module_::import_("atexit").attr("register")(
      nb::cpp_function([](nb::handle /*capsule*/) { has_run_exit_handlers = true; }),
      nb::capsule(&is_closed, [](void* /*unused*/) noexcept { close(); }));
  pthread_atfork(nullptr, nullptr, [] { visiting_threads = this_thread.visits > 0 ? 1 : 0; });
}

}  // namespace opkiln::python

// Leaving and entering the interpreter, in ways that survive its end.
//
// As Python exits, it ends each daemon thread that asks for the GIL by unwinding its stack, which
// C++ frames that own Python objects do not survive. Nor does a compile survive NVRTC's own exit.
// So the exiting thread first waits for the calls in progress, and those threads then sleep.
#pragma once

#include <nanobind/nanobind.h>

#include "opkiln/internal/interruption.hpp"

namespace opkiln::python {

/// Around all native code that runs Python code, or that Unlocked does not cover.
class Visit {
 public:
  Visit() noexcept;
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;
  ~Visit();
};

/// Releases the GIL for a scope.
class Unlocked {
 public:
  Unlocked() noexcept : state_(PyEval_SaveThread()) {}
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked();

 private:
  Visit visit_;
  PyThreadState* state_;
};

/// Unlocked, for long work that an exception from a signal's handler stops.
class Interruptible {
 public:
  Interruptible();

 private:
  Interruption interruption_;
  Interruption::Scope scope_{&interruption_};
  Unlocked unlocked_;
};

/// Once, as the module is imported.
void await_calls_at_exit();

}  // namespace opkiln::python

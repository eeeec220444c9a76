#pragma once

#ifdef __SSE__
#include <xmmintrin.h>
#endif

namespace opkiln::cpu {

/// While it lives, this thread's subnormal floats count as zero on x86, where arithmetic on one
/// takes over a hundred cycles. Elsewhere it does nothing.
class [[maybe_unused]] FlushSubnormals {
#ifdef __SSE__
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | flush_to_zero | denormals_are_zero); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned flush_to_zero = 0x8000;
  static constexpr unsigned denormals_are_zero = 0x40;
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace opkiln::cpu

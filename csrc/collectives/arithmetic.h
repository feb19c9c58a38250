#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include <cstdint>

namespace multiworld::collectives {

// While this guard lives, the thread rounds to nearest and keeps denormals. Those modes are per
// thread and a program may change them (torch.set_flush_denormal does), but ranks must get
// identical bits whichever thread reduces.
class StandardArithmetic {
 public:
  StandardArithmetic() {
    if ((before_ & kModes) != 0) set(before_ & ~kModes);
  }
  StandardArithmetic(StandardArithmetic&&) = delete;
  ~StandardArithmetic() {
    if ((before_ & kModes) != 0) set(before_);
  }

 private:
#ifdef __x86_64__
  static constexpr uint32_t kModes = 0xE040;  // Flush to zero, rounding, denormals are zero.
  static uint32_t get() { return _mm_getcsr(); }
  static void set(uint32_t state) { _mm_setcsr(state); }
#elif defined(__aarch64__)
  static constexpr uint32_t kModes = 0x1C00000;  // Flush to zero, rounding.
  static uint32_t get() {
    uint64_t state = 0;
    asm volatile("mrs %0, fpcr" : "=r"(state));
    return static_cast<uint32_t>(state);
  }
  static void set(uint32_t state) { asm volatile("msr fpcr, %0" : : "r"(uint64_t{state})); }
#else
  static constexpr uint32_t kModes = 0;
  static uint32_t get() { return 0; }
  static void set(uint32_t /*state*/) {}
#endif

  const uint32_t before_ = get();
};

}  // namespace multiworld::collectives

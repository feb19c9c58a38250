#pragma once

#include <cstddef>
#include <cstdint>

namespace multiworld {

// Identifies the running kernel: two processes get the same id only if they share one.
uint64_t hostId();

int usableCores();

size_t descriptorLimit();

// Whether the kernel refuses to overcommit memory. True if the setting cannot be read.
bool isOvercommitDisabled();

// Hints to the CPU that the caller is spinning.
inline void cpuRelax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace multiworld

#pragma once

#include <cstddef>
#include <cstdint>

namespace multiworld {

// The same for all processes under one running kernel, and different elsewhere.
uint64_t hostId();

// The cores that this process may run on.
int usableCores();

// How many descriptors this process may have open.
size_t descriptorLimit();

// Also true if that cannot be told.
bool overcommitsNever();

// Tells the core that this is a spin loop.
inline void relaxCore() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace multiworld

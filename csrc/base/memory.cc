#include "base/memory.h"

#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <thread>

#include "base/bytes.h"
#include "base/timing.h"

namespace multiworld {
namespace {

// The reserve's pages are never touched. It is this large because a thread without a malloc arena
// maps at least a page for each allocation.
constexpr size_t kReserveSize = 2 * kMiB;

constexpr size_t kProbeSize = 32 * kKiB;

std::atomic<void*> reserve = nullptr;

}  // namespace

void reserveMemory() {
  if (reserve != nullptr) return;
  void* fresh =
      mmap(nullptr, kReserveSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (fresh == MAP_FAILED) return;
  if (void* other = reserve.exchange(fresh)) munmap(other, kReserveSize);
}

void releaseReservedMemory() {
  if (void* held = reserve.exchange(nullptr)) munmap(held, kReserveSize);
}

void awaitMemory() {
  for (;;) {
    void* volatile probe = std::malloc(kProbeSize);  // Volatile, or the compiler drops the call.
    if (probe != nullptr) return std::free(probe);
    releaseReservedMemory();
    std::this_thread::sleep_for(kOutOfMemoryRetryDelay);
  }
}

}  // namespace multiworld

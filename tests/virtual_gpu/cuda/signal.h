#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdint>

namespace virtual_gpu {

// A condition variable without a mutex. It works between processes, and survives the death of any.
class Signal {
 public:
  void await(const auto& condition) {
    for (uint32_t seen = changes_; !condition(); seen = changes_) {
      ++sleepers_;
      syscall(SYS_futex, &changes_, FUTEX_WAIT, seen, nullptr);
      --sleepers_;
    }
  }

  void notify() {
    ++changes_;
    if (sleepers_ > 0) syscall(SYS_futex, &changes_, FUTEX_WAKE, INT_MAX);
  }

 private:
  std::atomic<uint32_t> changes_ = 0;
  std::atomic<uint32_t> sleepers_ = 0;
};

}  // namespace virtual_gpu

#pragma once

// The library tries a few system calls that it can do without. A seccomp filter may answer one by
// killing the caller instead of returning an error, as systemd's SystemCallFilter= does, and a
// process cannot read its own filters. So under a filter, a child process makes the call first.

#include <cstdint>

namespace multiworld {

enum class OptionalCall : uint8_t {
  kCreateSharedMemory,  // memfd_create, and the calls that size and seal its file.
  kReadOtherProcess,    // process_vm_readv
  kCount
};

// Whether the calling thread survives `call`, which may still fail. It is false if no child can be
// started to find out. This reads a file in /proc, and forks once per set of filters.
bool isSafeToCall(OptionalCall call);

// isSafeToCall() for a call that is made often. It asks again only on another thread, or once a
// thread that had no filter has one. Only one thread may use it at a time.
class CallGuard {
 public:
  explicit CallGuard(OptionalCall call) : call_(call) {}

  bool isSafe();

 private:
  const OptionalCall call_;
  uint64_t safeThread_ = 0;  // The thread that was last found safe, or 0.
  bool isFiltered_ = false;  // Whether that thread had a filter.
};

}  // namespace multiworld

#pragma once

// The library tries a few system calls that it can do without. A seccomp filter may answer one by
// killing the caller instead of returning an error, as systemd's SystemCallFilter= does, and a
// process cannot read its own filters. So under a filter, a child process makes the call first.

#include <cstdint>
#include <string_view>

namespace multiworld {

enum class OptionalCall : uint8_t {
  kCreateSharedMemory,  // memfd_create, and the calls that size and seal its file.
  kReadOtherProcess,    // process_vm_readv
};

// Finds out which calls the calling thread survives, and caches the result, even that of a failed
// trial. Under a filter it reads a file in /proc, and forks if the thread's filters are new. A fork
// of a large process is slow, so never call this under the control loop's lock.
void tryOptionalCalls();

// Whether the calling thread survives `call`, which may still fail. It is false if the trial
// failed. This is cheap: it calls tryOptionalCalls() only once the thread has its first filter, and
// after another thread has found new ones.
bool isSafeToCall(OptionalCall call);

// Throws std::system_error with the reason unless the calling thread is known to survive `call`.
// It never forks, so call tryOptionalCalls() on the same thread first.
void requireSafeToCall(OptionalCall call, std::string_view action);

}  // namespace multiworld

// One short-lived child tries all the optional calls. If it dies, one more child per call finds out
// which is fatal. The program gets no SIGCHLD and no core dump from them, but the kernel may log
// their deaths. So a filter must not kill on clone, wait4 or prctl.
//
// Filters may differ between threads, and a thread's first filter may come at any time. A filter
// that is added to an already filtered thread is noticed only when that thread next creates a world
// or opens a link, and only from Linux 5.9 on.

#include "io/seccomp.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <fstream>
#include <string>

#include "base/error.h"
#include "base/text.h"
#include "io/machine.h"

namespace multiworld {
namespace {

constexpr int kUnknownFilters = -1;

// A set of OptionalCall values.
using CallSet = uint16_t;
constexpr CallSet bitOf(OptionalCall call) {
  return static_cast<CallSet>(1U << static_cast<unsigned>(call));
}
constexpr CallSet kAllCalls =
    bitOf(OptionalCall::kCreateSharedMemory) | bitOf(OptionalCall::kReadOtherProcess);

// A kernel without seccomp answers EINVAL. Any other error comes from a filter.
bool hasFilter() {
  const int mode = prctl(PR_GET_SECCOMP, 0L, 0L, 0L, 0L);
  return mode > 0 || (mode < 0 && errno != EINVAL);
}

// The number of filters on the calling thread. Before Linux 5.9, any number is reported as 1.
int countFilters() {
  if (!hasFilter()) return 0;
  std::ifstream status("/proc/thread-self/status");
  int count = 0;
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("Seccomp:")) count = line.ends_with('0') ? 0 : 1;
    if (line.starts_with("Seccomp_filters:")) return std::stoi(line.substr(line.find(':') + 1));
  }
  return status.eof() && count > 0 ? count : kUnknownFilters;
}

// Filters are only ever added. So the threads that still have as many as the process had when it
// loaded this library have the same ones, and share one trial.
const int kInheritedFilters = countFilters();

// A filter can tell calls apart by their flags, so these are the flags of the real calls.
void makeCalls(CallSet calls, bool reservesPages) {
  if ((calls & bitOf(OptionalCall::kCreateSharedMemory)) != 0) {
    const int file = memfd_create("multiworld", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if ((reservesPages ? fallocate(file, 0, 0, 1) : ftruncate(file, 1)) == 0) {
      fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL);
    }
  }
  if ((calls & bitOf(OptionalCall::kReadOtherProcess)) != 0) {
    const std::array<iovec, 2> empty{};
    process_vm_readv(getppid(), empty.data(), empty.size(), empty.data(), empty.size(), 0);
  }
}

// Unlike fork(), this runs no fork handlers and raises no SIGCHLD, and the program's wait() does
// not see the child. The child must not share this process's memory: before Linux 5.16, a signal
// that dumps core kills every process that does.
pid_t cloneProcess() {
  const auto cloneWith = [](intptr_t exitSignal) {
    return static_cast<pid_t>(syscall(SYS_clone, exitSignal, nullptr, nullptr, nullptr, nullptr));
  };
  const pid_t child = cloneWith(0);
  return child < 0 && errno == EINVAL ? cloneWith(SIGCHLD) : child;  // Emulators need the signal.
}

// It fits a lock-free atomic, so a fork never finds it locked.
struct alignas(8) TrialResult {
  int filters = 0;  // How many the thread had.
  CallSet safeCalls = kAllCalls;
  int16_t error = 0;  // The errno, if a child could not be run to its end.
};

// Has one child make `calls`. The result has all of them as safe, or none.
TrialResult tryInChild(int filters, CallSet calls) {
  const auto failed = [filters](int error) {
    return TrialResult{filters, 0, static_cast<int16_t>(error)};
  };
  const bool reservesPages = isOvercommitDisabled();
  // With signals blocked, the child runs none of the program's handlers. A filter that raises
  // SIGSYS then kills it, as it would kill one of the library's threads.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const pid_t child = cloneProcess();
  if (child == 0) {
    prctl(PR_SET_DUMPABLE, 0L, 0L, 0L, 0L);  // Its death must leave no core dump.
    makeCalls(calls, reservesPages);
    syscall(SYS_exit_group, 0);
  }
  const int cloneError = errno;
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (child < 0) return failed(cloneError);

  int status = 0;
  while (waitpid(child, &status, __WALL) < 0) {
    if (errno != EINTR) return failed(errno);
  }
  if (WIFSIGNALED(status) && WTERMSIG(status) != SIGSYS) return failed(EINTR);
  return {filters, status == 0 ? calls : CallSet{0}};
}

// Most filters allow both calls, so one child makes both. Only if it dies is each tried alone.
TrialResult runTrial(int filters) {
  TrialResult result = tryInChild(filters, kAllCalls);
  if (result.safeCalls != 0 || result.error != 0) return result;
  for (const auto call : {OptionalCall::kCreateSharedMemory, OptionalCall::kReadOtherProcess}) {
    const TrialResult alone = tryInChild(filters, bitOf(call));
    result.safeCalls |= alone.safeCalls;
    if (alone.error != 0) result.error = alone.error;
  }
  return result;
}

std::atomic<TrialResult> inheritedResult;  // For the threads that have kInheritedFilters.
thread_local TrialResult threadResult;

// A filter can be added to all threads at once. So after any trial, each thread counts again.
std::atomic<uint64_t> trialCount = 0;
thread_local uint64_t trialCountSeen = 0;

}  // namespace

void tryOptionalCalls() {
  trialCountSeen = trialCount;
  const int filters = countFilters();
  if (filters == threadResult.filters) return;
  const bool isInherited = filters == kInheritedFilters && filters != kUnknownFilters;
  if (const TrialResult shared = inheritedResult; isInherited && shared.filters == filters) {
    threadResult = shared;
    return;
  }
  threadResult = runTrial(filters);
  if (isInherited) inheritedResult = threadResult;
  ++trialCount;
  ++trialCountSeen;
}

bool isSafeToCall(OptionalCall call) {
  if (threadResult.filters == 0 ? hasFilter() : trialCountSeen != trialCount) tryOptionalCalls();
  return (threadResult.safeCalls & bitOf(call)) != 0;
}

void requireSafeToCall(OptionalCall call, std::string_view action) {
  if (threadResult.filters == 0 && hasFilter()) {
    throw systemError(EPERM, concat(action, " under a seccomp filter that has not been tried"));
  }
  if ((threadResult.safeCalls & bitOf(call)) != 0) return;
  if (threadResult.error != 0) {
    throw systemError(threadResult.error,
                      concat("run the child process that tests whether it is safe to ", action));
  }
  throw systemError(EPERM, concat(action, " safely under this process's seccomp filter"));
}

}  // namespace multiworld

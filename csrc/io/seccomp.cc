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
#include <optional>
#include <string>

#include "io/machine.h"

namespace multiworld {
namespace {

constexpr int kUnknownFilters = -1;

// The number of filters on the calling thread. Before Linux 5.9, any number is reported as 1.
int countFilters() {
  std::ifstream status("/proc/thread-self/status");
  int count = 0;
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("Seccomp:")) count = line.ends_with('0') ? 0 : 1;
    if (line.starts_with("Seccomp_filters:")) return std::stoi(line.substr(line.find(':') + 1));
  }
  return status.eof() ? count : kUnknownFilters;
}

// Filters are only ever added. So the threads that still have as many as the process had when it
// loaded this library have the same ones, and share one trial.
const int kInheritedFilters = countFilters();

// A filter can tell calls apart by their flags, so these are the flags of the real calls.
void makeCall(OptionalCall call, bool reservesPages) {
  if (call == OptionalCall::kCreateSharedMemory) {
    const int file = memfd_create("multiworld", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if ((reservesPages ? fallocate(file, 0, 0, 1) : ftruncate(file, 1)) == 0) {
      fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL);
    }
  } else {
    const std::array<iovec, 2> empty{};
    process_vm_readv(getppid(), empty.data(), empty.size(), empty.data(), empty.size(), 0);
  }
}

// Unlike fork(), this runs no fork handlers and raises no SIGCHLD, and the program's wait() does
// not see the child. The child must not share this process's memory: before Linux 5.16, a signal
// that dumps core kills every process that does.
pid_t forkUnnoticed() {
  const auto cloneWith = [](intptr_t exitSignal) {
    return static_cast<pid_t>(syscall(SYS_clone, exitSignal, nullptr, nullptr, nullptr, nullptr));
  };
  const pid_t child = cloneWith(0);
  return child < 0 && errno == EINVAL ? cloneWith(SIGCHLD) : child;  // Emulators need the signal.
}

// Whether a child survives `call`. Empty if there is no telling.
std::optional<bool> tryInChild(OptionalCall call) {
  const bool reservesPages = isOvercommitDisabled();
  // With signals blocked, the child runs none of the program's handlers. A filter that raises
  // SIGSYS then kills it, as it would kill one of the library's threads.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const pid_t child = forkUnnoticed();
  if (child == 0) {
    prctl(PR_SET_DUMPABLE, 0L, 0L, 0L, 0L);  // Its death must leave no core dump.
    makeCall(call, reservesPages);
    syscall(SYS_exit_group, 0);
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (child < 0) return std::nullopt;

  int status = 0;
  while (waitpid(child, &status, __WALL) < 0) {
    if (errno != EINTR) return std::nullopt;
  }
  if (WIFSIGNALED(status) && WTERMSIG(status) != SIGSYS) return std::nullopt;
  return status == 0;
}

// The outcome of a trial. It fits a lock-free atomic, so a fork never finds it locked.
struct alignas(8) Verdict {
  int filters = 0;
  int isSafe = 1;
};

bool isSafeUnder(int filters, OptionalCall call) {
  if (filters == 0) return true;
  using Verdicts = std::array<std::atomic<Verdict>, static_cast<size_t>(OptionalCall::kCount)>;
  static Verdicts ofProcess;
  thread_local Verdicts ofThread;
  auto& known = (filters == kInheritedFilters ? ofProcess : ofThread).at(static_cast<size_t>(call));
  if (const Verdict verdict = known; verdict.filters == filters) return verdict.isSafe != 0;
  const std::optional<bool> survived = tryInChild(call);
  if (survived) known = Verdict{filters, *survived ? 1 : 0};
  return survived.value_or(false);
}

// Unlike a thread's id, this number is never reused.
uint64_t threadSerial() {
  static std::atomic<uint64_t> last = 0;
  thread_local const uint64_t serial = ++last;
  return serial;
}

// A kernel without seccomp answers EINVAL. Any other error comes from a filter.
bool hasFilter() {
  const int mode = prctl(PR_GET_SECCOMP, 0L, 0L, 0L, 0L);
  return mode > 0 || (mode < 0 && errno != EINVAL);
}

}  // namespace

bool isSafeToCall(OptionalCall call) {
  return isSafeUnder(countFilters(), call);
}

bool CallGuard::isSafe() {
  if (safeThread_ == threadSerial() && (isFiltered_ || !hasFilter())) return true;
  const int filters = countFilters();
  const bool safe = isSafeUnder(filters, call_);
  safeThread_ = safe ? threadSerial() : 0;
  isFiltered_ = filters != 0;
  return safe;
}

}  // namespace multiworld

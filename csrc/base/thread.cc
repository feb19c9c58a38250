#include "base/thread.h"

#include <pthread.h>

#include <algorithm>
#include <csignal>
#include <future>
#include <new>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/text.h"
#include "base/timing.h"

namespace multiworld {
namespace {

// Blocks asynchronous signals within a scope. Threads started in that scope inherit the mask.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, fault);
    pthread_sigmask(SIG_BLOCK, &all, &before_);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

// The C library allocates a shared library's thread-local data on first use, and aborts the process
// if that fails. Touch the data early, or its first use could be the throwing of std::bad_alloc.
void allocateThreadLocals() {
  awaitMemory();
  thread_local volatile int ours = 0;
  ours = std::uncaught_exceptions() + ours;
}

void logFailure(const std::exception& error) {
  try {
    logLine(LogLevel::kWarning, concat("error in a background thread: ", explain(error)));
  } catch (const std::bad_alloc&) {
    releaseReservedMemory();
  }
}

}  // namespace

void startThread(const char* name, std::function<void()> body) {
  const SignalsBlocked blocked;
  try {
    std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      allocateThreadLocals();
      runLogged(body);
    }).detach();
  } catch (const std::system_error& error) {
    throw systemError(error.code().value(), "start a thread");
  }
  reserveMemory();
}

bool runLogged(const std::function<void()>& task) {
  try {
    task();
  } catch (const std::bad_alloc& error) {
    releaseReservedMemory();
    logFailure(error);
    return true;
  } catch (const std::exception& error) {
    logFailure(error);
  }
  return false;
}

bool runUntil(Time deadline, const Interrupt& interrupt, const char* name,
              std::function<void()> task) {
  const auto packaged = std::make_shared<std::packaged_task<void()>>(std::move(task));
  std::future<void> result = packaged->get_future();
  startThread(name, [packaged] { (*packaged)(); });
  while (result.wait_until(std::min(deadline, deadlineIn(kInterruptPeriod))) !=
         std::future_status::ready) {
    if (Clock::now() >= deadline) return false;
    if (interrupt) interrupt();
  }
  result.get();
  return true;
}

}  // namespace multiworld

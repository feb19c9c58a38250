#include "base/thread.h"

#include <pthread.h>

#include <csignal>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"

namespace multiworld {
namespace {

// A new thread inherits the mask of the thread that starts it.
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

}  // namespace

void startThread(const char* name, std::function<void()> body) {
  const SignalsBlocked blocked;
  try {
    std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      runLogged(body);
    }).detach();
  } catch (const std::system_error& error) {
    throw systemError(error.code().value(), "start a thread");
  }
}

void runLogged(const std::function<void()>& task) {
  try {
    task();
  } catch (const std::exception& error) {
    logLine(LogLevel::kWarning, concat("error in a background thread: ", explain(error)));
  }
}

}  // namespace multiworld

#pragma once

#include <functional>

#include "base/clock.h"

namespace multiworld {

// Starts a detached thread with asynchronous signals blocked, so that they reach the user's
// threads. Exceptions from `body` are logged. Throws std::system_error if the thread cannot be
// created.
void startThread(const char* name, std::function<void()> body);

// Runs `task` and logs its exceptions, so that an error in one world cannot stop a shared thread.
// Never throws. Returns true if `task` ran out of memory.
bool runLogged(const std::function<void()>& task);

// A Ctrl-C check, which may be empty. A long wait calls it every kInterruptPeriod with no lock
// held, and it ends the wait by throwing.
using Interrupt = std::function<void()>;

// Runs an uninterruptible task, such as a DNS lookup, on a new thread, and rethrows its exception.
// Returns false at `deadline`. The task keeps running after a timeout or an interrupt, so it must
// own everything that it uses.
bool runUntil(Time deadline, const Interrupt& interrupt, const char* name,
              std::function<void()> task);

}  // namespace multiworld

#pragma once

#include <functional>

#include "base/clock.h"

namespace multiworld {

// Starts a detached thread that takes no signals: they belong to the user's threads. Whatever
// `body` throws is logged. Throws std::system_error if no thread can be had.
void startThread(const char* name, std::function<void()> body);

// Runs `task` and logs what it throws, so that one world's trouble cannot stop a shared thread.
// It does not throw even if memory has run out, and returns whether that is why `task` failed.
bool runLogged(const std::function<void()>& task);

// Lets a long wait yield to Ctrl-C. It is called every kInterruptPeriod, with no lock held, and
// ends the wait by throwing. May be empty.
using Interrupt = std::function<void()>;

// For a task that may block where nothing can wake it, such as in the resolver. Runs it on a new
// thread, and rethrows what it throws. Returns false at `deadline`. The task then goes on, as it
// does if `interrupt` throws, so it must own all that it uses.
bool runUntil(Time deadline, const Interrupt& interrupt, const char* name,
              std::function<void()> task);

}  // namespace multiworld
